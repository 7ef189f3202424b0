"""`ImageClassifier`: a few photos per class go in, class names come out."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import nn

from gemd_plugin.classifier.decision import decide
from gemd_plugin.classifier.embedding import described, frozen_model
from gemd_plugin.classifier.gallery import Gallery, collect
from gemd_plugin.classifier.photos import Label, Photo, find_photos, labelled_photos, plain_labels
from gemd_plugin.classifier.report import fit_report
from gemd_plugin.classifier.storage import Fitted, read_classifier, write_classifier
from gemd_plugin.contract import Head
from gemd_plugin.devices import choose_device
from gemd_plugin.errors import DataError, NotFittedError, check_integer, check_number
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel

_SAVED_SETTINGS = ("backbone", "head", "checkpoint", "image_size", "reject", "folds")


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

    Photos are paths, PIL images or the bytes of image files.

    Args:
        backbone: a name or a module; by default facebook/dinov2-small.
        head: a name, a name with options such as "gemd_t:dim=128", or a module; by default the checkpoint's,
            or gemd_multi.
        checkpoint: trained weights or a run's folder, instead of `backbone`.
        reject: answer None for a photo unlike every class. The value, such as 0.05, is the share of photos of
            the known classes that may be lost that way. It can be changed after fitting.
        folds: of the cross-validation behind the report and the calibration; 0 skips it.
        verbose: show progress and print `report_` when fitting.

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
        reject: float | None = None,
        folds: int = 5,
        device: str | torch.device = "auto",
        verbose: bool = True,
    ) -> None:
        self.backbone, self.head, self.checkpoint, self.image_size = backbone, head, checkpoint, image_size
        self.reject, self.folds, self.device, self.verbose = reject, folds, device, verbose

    def fit(self, X: Any, y: Iterable[Label] | None = None) -> "ImageClassifier":
        """Learn from a folder with one sub-folder per class, or from photos `X` and their labels `y`."""
        self._check_settings()
        photos, labels = labelled_photos(X, y)
        model = frozen_model(self.backbone, self.head, self.checkpoint, self.image_size, self.device)
        return self._learn(model, collect(model, photos, labels, None, self.verbose))

    def partial_fit(self, X: Any, y: Iterable[Label] | None = None, classes: object = None) -> "ImageClassifier":
        """Add photos, of old classes or new ones, without embedding or needing the old photos again.

        A photo that is held already takes its new label. `classes` need not be declared and is ignored.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        self._check_settings()
        model, held, _ = self._fitted
        return self._learn(model, collect(model, *labelled_photos(X, y), held, self.verbose))

    def predict(self, X: Any) -> np.ndarray:
        """The class of each photo of `X`: one photo, many, or a folder. A rejected photo's is None."""
        labels = [prediction.label for prediction in _all_read(self.stream(X))]
        return np.array(labels, dtype=self.classes_.dtype if self.reject is None else object)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities [photos, classes]."""
        rows = [prediction.probabilities for prediction in _all_read(self.stream(X))]
        return np.array(rows).reshape(-1, len(self.classes_))

    def score(self, X: Any, y: Iterable[Label] | None = None, sample_weight: Any = None) -> float:
        """The accuracy on what `fit` takes. "None of these" is right for a label outside `classes_`."""
        classes = set(self._require_fitted().gallery.classes)
        photos, labels = labelled_photos(X, y)
        plain_labels([labels[0], next(iter(classes))])
        right = [
            prediction.label == (label if label in classes else None)
            for prediction, label in zip(_all_read(self._predictions(photos)), labels, strict=True)
        ]
        return float(np.average(right, weights=sample_weight))

    def stream(self, X: Any) -> Iterator[Prediction]:
        """One `Prediction` after another, in flat memory. An unreadable photo gives one with an `error`."""
        self._require_fitted()
        return self._predictions(find_photos(X))

    def save(self, path: PathLike) -> None:
        """Write one .safetensors file that holds the backbone too, so that it needs nothing else."""
        self._check_settings()
        settings = {name: _plain(getattr(self, name)) for name in _SAVED_SETTINGS}
        write_classifier(Path(path).expanduser(), self._require_fitted(), settings)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: str | torch.device = "auto",
        verbose: bool = True,
        backbone: nn.Module | None = None,
        head: Head | None = None,
    ) -> "ImageClassifier":
        """The classifier in a file. If it was made of your own modules, pass them to be filled."""
        fitted, saved = read_classifier(Path(path).expanduser(), choose_device(device), backbone, head)
        modules = {name: part for name, part in (("backbone", backbone), ("head", head)) if part is not None}
        settings: dict[str, Any] = {name: saved[name] for name in _SAVED_SETTINGS if name in saved} | modules
        return cls(**settings, device=device, verbose=verbose)._adopt(fitted)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def _require_fitted(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise _NotFittedError("The classifier is not fitted. Call fit(folder) or ImageClassifier.load(file).")
        return self._fitted

    def _check_settings(self) -> None:
        check_integer("folds (0 skips cross-validation)", self.folds, 2 if self.folds else 0)
        if self.reject is not None:
            check_number("reject (the share of known photos to lose, such as 0.05)", self.reject, below=1)

    def _learn(self, model: FewShotModel, gallery: Gallery) -> "ImageClassifier":
        self._adopt(Fitted(model, gallery, decide(model.head, gallery.descriptions, gallery.targets, self.folds)))
        if self.verbose:
            print(self.report_)
        return self

    def _adopt(self, fitted: Fitted) -> "ImageClassifier":
        """The only place that changes the fitted state, so a fit that fails leaves the earlier one whole."""
        model, gallery, decision = fitted
        classes = gallery.classes
        self.report_ = fit_report(gallery.entries, classes, decision.held_out)
        model.head.fit_described_(gallery.descriptions, gallery.targets, decision.state)
        self.classes_ = np.array(classes, dtype=object if isinstance(classes[0], str) else None)
        self.model_, self._fitted = model, fitted
        return self

    def _predictions(self, photos: Iterable[Photo]) -> Iterator[Prediction]:
        self._check_settings()
        model, gallery, decision = self._fitted
        classes = gallery.classes
        limit = None if self.reject is None else decision.familiarity.limit(self.reject)
        for outcomes, descriptions in described(model, photos):
            answers = []
            if descriptions is not None:
                rows = decision.probabilities(model.head, descriptions).numpy()
                labels: list[Label | None] = [classes[row.argmax()] for row in rows]
                if limit is not None:
                    for place in (decision.distances(model.head, descriptions) > limit).nonzero()[:, 0].tolist():
                        labels[place] = None
                answers = list(zip(labels, rows, strict=True))[::-1]
            for photo, error in outcomes:
                label, row = (None, np.full(len(classes), np.nan)) if error else answers.pop()
                yield Prediction(photo.name, label, row, error)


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
