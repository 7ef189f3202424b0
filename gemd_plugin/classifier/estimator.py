"""`ImageClassifier`: a few photos per class go in, class names come out."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import nn

from gemd_plugin.classifier.corrections import Correction, Corrections, corrected, fitted_rows, read_corrections
from gemd_plugin.classifier.fitted import Contents, Fitted, learn
from gemd_plugin.classifier.gallery import merged, read_entries, widened, without_pool
from gemd_plugin.classifier.labels import Answers, Label, as_classes, label_array, labelled_photos, plain_labels
from gemd_plugin.classifier.model import photo_model
from gemd_plugin.classifier.report import fit_report
from gemd_plugin.classifier.scoring import ScoreReport, score_photos, with_corrections
from gemd_plugin.classifier.storage import CLASSIFIER, read_classifier, write_classifier
from gemd_plugin.classifier.suggestion import Suggestion, suggest
from gemd_plugin.contract import Head, check_support_size
from gemd_plugin.data.given import find_photos, listed_photos
from gemd_plugin.data.photo import Photo
from gemd_plugin.devices import choose_device
from gemd_plugin.errors import DataError, DataWarning, NotFittedError, check_integer, check_number
from gemd_plugin.files import PathLike, user_path
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import say

_SAVED_SETTINGS = ("backbone", "head", "checkpoint", "image_size", "crop", "reject", "folds")


class _NotFittedError(NotFittedError, exceptions.NotFittedError):
    """Ours and scikit-learn's, so that either `except` clause catches it."""


class Prediction(NamedTuple):
    """One photo's answer.

    Attributes:
        label: the likeliest class; None for "none of these", or if the photo could not be read.
        probabilities: of each of `classes_`, given that it shows one of them; NaN if it could not be read.
        error: why it could not be read.
    """

    name: str
    label: Label | None
    probabilities: np.ndarray
    error: DataError | None = None


class ImageClassifier(ClassifierMixin, BaseEstimator):
    """Classifies photos from one example per class upward, on a frozen backbone.

    A photo is a path, an open file, a file's bytes, a PIL image, or pixels as an array or a tensor. `X` is one photo,
    any iterable or stack of them, a data frame's column, or a torch Dataset. Labels are strings or whole numbers.

    Args:
        backbone: a name or a module; by default facebook/dinov2-small.
        head: a name, a name with options such as "gemd_t:dim=128", or a module; by default the checkpoint's,
            or gemd_multi.
        checkpoint: trained weights or a run's folder, instead of `backbone`.
        image_size: by default the backbone's own. Smaller is faster.
        crop: show the backbone its usual square from the centre of each photo, and not the whole photo.
        reject: answer None for a photo unlike every class. The value, such as 0.05, is the share of photos of
            the known classes that may be lost that way. It can be changed after fitting.
        folds: of the cross-validation behind the report and the calibration; 0 skips it.
        verbose: show progress, and print `report_` after each fit. "progress" shows only the former.

    Attributes:
        classes_: the sorted labels, which the columns of `predict_proba` follow.
        report_: the cross-validated `accuracy`, its `interval`, and the `suspects` for wrong labels.
        model_: the fitted `FewShotModel`. Its labels are indices into `classes_`.
    """

    def __init__(
        self,
        backbone: str | nn.Module | None = None,
        head: str | Head | None = None,
        *,
        checkpoint: PathLike | None = None,
        image_size: int | None = None,
        crop: bool = False,
        reject: float | None = None,
        folds: int = 5,
        device: str | torch.device = "auto",
        verbose: bool | Literal["progress"] = True,
    ) -> None:
        self.backbone, self.head, self.checkpoint, self.image_size = backbone, head, checkpoint, image_size
        self.crop, self.reject, self.folds, self.device, self.verbose = crop, reject, folds, device, verbose

    def fit(self, X: Any, y: Iterable[Label] | None = None, unlabelled: Any = None) -> "ImageClassifier":
        """Learn from photos `X` and their labels `y`, or from a labelled dataset such as a folder of class folders.

        Where the dataset has train and test parts of the same classes, the first is taken. `unlabelled` holds more
        photos, mostly of the same classes. The classifier keeps their descriptions, and every later fit uses them.
        """
        return self._add(None, X, y, unlabelled, None)

    def partial_fit(
        self, X: Any, y: Iterable[Label] | None = None, classes: Any = None, unlabelled: Any = None
    ) -> "ImageClassifier":
        """Add photos, of old classes or new ones, without embedding or needing the old photos again.

        A photo that is held already takes its new label, and a file that has changed replaces its old version.
        `classes` need not be declared. Those that are join `classes_`, with a probability of 0 until they have photos.
        """
        return self._add(getattr(self, "_fitted", None), X, y, unlabelled, classes)

    def predict(self, X: Any) -> np.ndarray:
        """The class of each photo of `X`, in which folders are searched in depth.

        A rejected photo's is None. To `numpy.asarray`, and so to scikit-learn's metrics, it is one more class:
        "none of these", or among numbers one that is below them all, such as -1.
        """
        labels: list[Any] = [prediction.label for prediction in _all_read(self.stream(X))]
        return (label_array if self.reject is None else Answers.of)(labels, self._fitted.classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities [photos, classes]."""
        rows = [prediction.probabilities for prediction in _all_read(self.stream(X))]
        return np.array(rows).reshape(-1, len(self.classes_))

    def stream(self, X: Any) -> Iterator[Prediction]:
        """One `Prediction` after another, in flat memory. An unreadable photo gives one with an `error`."""
        return self._predictions(self._require_fitted(), self._photos(X))

    def score(self, X: Any, y: Iterable[Label] | None = None, sample_weight: Any = None) -> float:
        """The accuracy on what `fit` takes; of train and test parts, on the second.

        "None of these" is right for a label outside `classes_`.
        """
        fitted = self._require_fitted()
        photos, labels = labelled_photos(X, y, "score")
        classes, predictions = set(fitted.classes), _all_read(self._predictions(fitted, photos))
        right = [
            prediction.label == (label if label in classes else None)
            for label, prediction in zip(as_classes(labels, fitted.classes), predictions, strict=True)
        ]
        return float(np.average(right, weights=sample_weight))

    def score_report(
        self, X: Any, y: Iterable[Label] | None = None, corrections: PathLike | None = None
    ) -> ScoreReport:
        """All that `gemd score` says of what `score` takes. Print it, read its figures, or `save_page`.

        `corrections` is a table saved from such a page, whose rows for test photos are applied first.
        """
        fitted, table = self._require_fitted(), None if corrections is None else read_corrections(corrections)
        photos, labels = labelled_photos(X, y, "score", bool(self.verbose))
        if table is not None:
            if not table[1]:
                warnings.warn(
                    f'{corrections} corrects no test photo: no row has the set "test".', DataWarning, stacklevel=2
                )
            photos, labels = with_corrections(photos, labels, table[1])
        return score_photos(fitted, photos, labels, self.reject, bool(self.verbose))

    def suggest(self, X: Any, count: int = 10) -> list[Suggestion]:
        """The `count` photos of `X` that are most worth labelling next, the most useful first."""
        return suggest(self._require_fitted(), self._photos(X), count, bool(self.verbose))

    def remove(self, X: Any) -> "ImageClassifier":
        """Forget photos, given as themselves, by the paths that they had, or by a folder above them."""
        return self.correct(Corrections([Correction(photo, None) for photo in listed_photos(X)]))

    def relabel(self, X: Any, y: Label | Iterable[Label]) -> "ImageClassifier":
        """Give photos that it holds one new label, or one each. They are named as for `remove`."""
        photos = listed_photos(X)
        photos, labels = labelled_photos(photos, [y] * len(photos) if np.isscalar(y) else y, "fit")
        return self.correct(Corrections(list(map(Correction, photos, labels))))

    def rename(self, names: Mapping[Label, Label]) -> "ImageClassifier":
        """Rename classes, as in {"old": "new"}."""
        return self.correct(Corrections(renamed=dict(zip(names, plain_labels(names.values()), strict=True))))

    def merge(self, classes: Iterable[Label], into: Label) -> "ImageClassifier":
        """Join classes into one, which may be among them, another class, or new."""
        return self.correct(Corrections(merged=dict.fromkeys(plain_labels(classes), *plain_labels(into))))

    def drop(self, classes: Label | Iterable[Label]) -> "ImageClassifier":
        """Forget one class or several, with their photos."""
        return self.correct(Corrections(dropped=plain_labels(classes)))

    def correct(self, corrections: PathLike | Corrections) -> "ImageClassifier":
        """Apply a table that removes, relabels or adds photos. Like every correction, it embeds no photo again."""
        fitted = self._require_fitted()
        if not isinstance(corrections, Corrections):
            corrections = Corrections(fitted_rows(corrections))
        return self._learn(fitted.model, corrected(fitted, corrections), fitted)

    def save(self, path: PathLike) -> None:
        """Write one .safetensors file that holds the backbone too, so that it needs nothing else."""
        fitted, settings = self._require_fitted(), {name: _plain(getattr(self, name)) for name in _SAVED_SETTINGS}
        check_outputs(Output(path, CLASSIFIER, "path"), announce=False)
        write_classifier(user_path(path), fitted, settings)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: str | torch.device = "auto",
        verbose: bool | Literal["progress"] = True,
        backbone: nn.Module | None = None,
        head: Head | None = None,
    ) -> "ImageClassifier":
        """The classifier in a file. If it was made of your own modules, pass them to be filled."""
        fitted, saved = read_classifier(user_path(path), choose_device(device), backbone, head)
        modules = {name: part for name, part in (("backbone", backbone), ("head", head)) if part is not None}
        settings: dict[str, Any] = {name: saved[name] for name in _SAVED_SETTINGS if name in saved} | modules
        return cls(**settings, device=device, verbose=verbose)._adopt(fitted)

    @property
    def model_(self) -> FewShotModel:
        return self._require_fitted().model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.two_d_array, inputs.one_d_array, inputs.three_d_array, inputs.string = False, True, True, True
        return tags

    def _require_fitted(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise _NotFittedError("The classifier is not fitted. Call fit(folder) or ImageClassifier.load(file).")
        self._check_settings()
        return self._fitted

    def _check_settings(self) -> None:
        check_integer("folds (0 skips cross-validation)", self.folds, 2 if self.folds else 0)
        if self.reject is not None:
            check_number("reject (the share of known photos to lose, such as 0.05)", self.reject, below=1)

    def _photos(self, X: Any) -> Iterator[Photo]:
        """After a fit on grey pictures [N, H, W], three more of that size are not taken for one in colour."""
        stacked = tuple(getattr(X, "shape", ())[1:]) == getattr(self, "_stacked_size", None)
        return find_photos(X, len(X) if stacked else None)

    def _add(self, before: Fitted | None, X: Any, y: Any, unlabelled: Any, classes: Any) -> "ImageClassifier":
        self._check_settings()
        photos, labels = labelled_photos(X, y, "fit", bool(self.verbose))
        check_support_size(len(photos))
        if before is None:
            model = photo_model(self.backbone, self.head, self.checkpoint, self.image_size, self.crop, self.device)
        else:
            model, labels = before.model, labels if y is not None else as_classes(labels, before.classes)
        if unlabelled is not None:
            model.head.check_unlabelled()
        entries, sources = read_entries(photos, labels)
        pooled, pool_sources = read_entries(() if unlabelled is None else find_photos(unlabelled), repeat(""))
        contents = Contents(
            merged(before.gallery.entries if before else [], without_pool(entries, pooled)),
            merged(before.pooled if before else [], list({entry.key: entry for entry in pooled}.values())),
            pool_sources | sources,
            [] if classes is None else plain_labels(classes),
        )
        self._learn(model, contents, before)
        self._stacked_size = tuple(X.shape[1:]) if getattr(X, "ndim", None) == 3 and len(photos) > 1 else None
        return self

    def _learn(self, model: FewShotModel, contents: Contents, before: Fitted | None) -> "ImageClassifier":
        self._adopt(learn(model, contents, before, self.folds, bool(self.verbose)))
        if self.verbose and self.verbose != "progress":
            say(self.report_)
        return self

    def _adopt(self, fitted: Fitted) -> "ImageClassifier":
        """The only place that changes the fitted state, so a fit that fails leaves the earlier one whole."""
        model, gallery, decision, *_ = fitted
        self.report_ = fit_report(gallery.entries, gallery.classes, decision.held_out, len(fitted.pooled))
        shaped = widened(gallery.descriptions[:1]).expand(len(fitted.columns), *gallery.descriptions.shape[1:])
        model.head.fit_described_(shaped, fitted.columns, decision.state)
        self.classes_, self._fitted = label_array(fitted.classes, fitted.classes), fitted
        return self

    def _predictions(self, fitted: Fitted, photos: Iterable[Photo]) -> Iterator[Prediction]:
        classes = fitted.classes
        for (photo, _, fault), row, rejected, _ in fitted.answers(photos, self.reject):
            yield Prediction(photo.name, None if fault or rejected else classes[row.argmax()], row, fault)


def _all_read(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    for prediction in predictions:
        if prediction.error:
            raise prediction.error
        yield prediction


def _plain(setting: object) -> object:
    """A setting as JSON. A module cannot be, and is passed to `load` again."""
    if isinstance(setting, os.PathLike):
        return os.fspath(setting)
    if isinstance(setting, np.generic):  # from a parameter grid
        return setting.item()
    return None if isinstance(setting, nn.Module) else setting
