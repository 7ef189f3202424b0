"""`ImageClassifier`: a few photos per class go in, and class names come out.

The class checks its settings, reads its arguments and holds one `FittedClassifier`. Every fit or correction makes a
new `FittedClassifier` with `fit_classifier`, and `_set_fitted` then replaces the old one.
"""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from torch import nn

from gemd_plugin.classifier.correction_tables import read_fitted_corrections
from gemd_plugin.classifier.corrections import Corrections, apply_corrections
from gemd_plugin.classifier.embeddings import embedding_size, embeddings, fitted_embeddings
from gemd_plugin.classifier.fitted import FitInput, FittedClassifier, fit_classifier
from gemd_plugin.classifier.labels import (
    Label,
    as_classes,
    label_array,
    labelled_photos,
    plain_labels,
    with_one_spelling,
)
from gemd_plugin.classifier.matching import Correction
from gemd_plugin.classifier.model import checked_views, photo_model
from gemd_plugin.classifier.predicted_labels import PredictedLabels
from gemd_plugin.classifier.prediction import (
    AnswerRule,
    Prediction,
    check_reject,
    check_threshold,
    predictions,
    raising_errors,
)
from gemd_plugin.classifier.report import FitReport, fit_report, reject_cautions, unknown_classes
from gemd_plugin.classifier.rounds import Rounds, apply_rounds
from gemd_plugin.classifier.scoring import ScoreReport, ScoreSetup, right_answers, score_photos
from gemd_plugin.classifier.sklearn_errors import NotFittedError
from gemd_plugin.classifier.storage import CLASSIFIER, read_classifier, write_classifier
from gemd_plugin.classifier.suggestion import Suggestions, suggest
from gemd_plugin.contract import Head, check_support_size
from gemd_plugin.data.given import expected_count, find_photos, picture_shapes
from gemd_plugin.data.photo import Photo
from gemd_plugin.devices import choose_device
from gemd_plugin.errors import ModelWarning, check_integer
from gemd_plugin.files import PathLike, user_path
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import say

_MODEL_SETTINGS = ("backbone", "head", "checkpoint", "image_size", "crop", "views")  # only `fit` follows their changes
_SAVED_SETTINGS = (*_MODEL_SETTINGS, "reject", "folds")


class ImageClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn classifier for photos, which needs as little as one photo per class.

    A frozen backbone describes each photo once, and a few-shot head is fitted on the descriptions. The classifier
    keeps the descriptions, so you can add, remove or relabel photos later without the old files.

    A photo is a path, an open file, a file's bytes, a PIL image, or pixels as an array or a tensor. Every method takes
    as `X` one photo, an iterable or a stack of photos, a data frame's column, or a torch Dataset. Labels are strings or
    whole numbers.

    Args:
        backbone: A name or a module, as for `create_backbone`. A module is copied, and stays as it is. The default is
            "facebook/dinov2-small+resnet18.a1_in1k@128", or only the first of those for a head that reads one backbone.
        head: A name, a name with options such as "gemd_t:dim=128", or a module. The default is the checkpoint's head,
            or else gemd_multi.
        checkpoint: A file of trained weights or a run's folder, instead of `backbone`.
        image_size: The side, in pixels, to which photos are resized. The default is the backbone's. Smaller is faster.
        crop: Whether the backbone sees only its usual square from the centre. By default it sees the whole photo.
        views: Any of "mirror", "zoom", "shift" and "turn". Every photo, new ones too, is then described by the mean
            over itself and 1, 2, 4 or 2 changed copies. Each copy takes as long as a photo.
        reject: If it is set, a photo that is unlike every class gets the label `None`, for "none of these". The value,
            such as 0.05, is the share of photos of the known classes that may be rejected by mistake. You can change it
            after fitting.
        folds: The number of folds of the cross-validation, which gives `report_` and calibrates the probabilities.
            0 skips it. Above 3,000 photos, a linear head is fitted in parts that test each other, in place of folds.
            The folds skip the structured layers of gemd_m and deepemd, which would take too long.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        verbose: Whether to show progress bars, and to print `report_` after each fit. "progress" shows only the bars.

    Attributes:
        classes_: The sorted labels. The columns of `predict_proba` are in this order.
        report_: A `FitReport`, with the cross-validated `accuracy`, its `interval`, the `suspects` (photos that
            may be mislabelled), and the share of an `unknown` class that `reject` would catch.

    Raises:
        NotFittedError: From every method that does not fit or load, if the classifier is not fitted.

    Examples:
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)  # tiny, to be quick
        >>> classifier = gp.ImageClassifier(backbone).fit("photos")
        Fitted 3 classes on 18 photos.
        Cross-validated accuracy: 81% to 100% (95% interval; 18 of 18 held-out photos right).
        With reject=0.05, about 100% of the photos of an unknown class get 'none of these' (18 of 18, leaving out ...
        >>> classifier.predict(["photos/red/0.png", "photos/blue/0.png"]).tolist()
        ['red', 'blue']
    """

    def __init__(
        self,
        backbone: str | nn.Module | None = None,
        head: str | Head | None = None,
        *,
        checkpoint: PathLike | None = None,
        image_size: int | None = None,
        crop: bool = False,
        views: str | Sequence[str] = (),
        reject: float | None = None,
        folds: int = 5,
        device: str | torch.device = "auto",
        verbose: bool | Literal["progress"] = True,
    ) -> None:
        self.backbone = backbone
        self.head = head
        self.checkpoint = checkpoint
        self.image_size = image_size
        self.crop = crop
        self.views = views
        self.reject = reject
        self.folds = folds
        self.device = device
        self.verbose = verbose

    # Fitting.

    def fit(self, X: Any, y: Iterable[Label] | None = None, unlabelled: Any = None) -> "ImageClassifier":
        """Learn from labelled photos, and forget any earlier fit.

        Args:
            X: Photos. Without `y`, a labelled dataset, such as a folder with one sub-folder per class. If the dataset
                has train and test images of the same classes, the train images are used.
            y: One label for each photo.
            unlabelled: More photos, or folders of them, without labels and mostly of the same classes. The classifier
                keeps their descriptions, and every later fit uses them.

        Returns:
            The classifier itself.

        Raises:
            DataError: If photos cannot be read. The message names them.
            ValueError: If a setting or a label is not valid, if there are fewer than two classes, or if the head is
                transductive or cannot use `unlabelled`.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False)
            >>> classifier.fit(["photos/red/0.png", "photos/blue/0.png"], ["warm", "cold"]).classes_.tolist()
            ['cold', 'warm']
        """
        self._add_photos(None, X, y, unlabelled)
        return self

    def partial_fit(
        self, X: Any, y: Iterable[Label] | None = None, classes: Any = None, unlabelled: Any = None
    ) -> "ImageClassifier":
        """Add photos of old or new classes. The result is that of one `fit` on all photos, old and new.

        Only the new photos are described. A photo that was fitted before takes its new label, and a file that has
        changed replaces its old version. If this method fails, the earlier fit stays as it was.

        Args:
            X: As in `fit`.
            y: As in `fit`.
            classes: Classes to add to `classes_` now. Their probability is 0 until they have photos. Unlike in
                scikit-learn, classes need not be declared.
            unlabelled: As in `fit`. These photos join the earlier unlabelled ones.

        Returns:
            The classifier itself.

        Raises:
            DataError: As in `fit`.
            ValueError: As in `fit`.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False)
            >>> classifier = classifier.fit(["photos/red/0.png", "photos/blue/0.png"], ["red", "blue"])
            >>> classifier.partial_fit(["photos/green/0.png"], ["green"]).predict("photos/green/1.png").tolist()
            ['green']
        """
        earlier = self._fitted if self.__sklearn_is_fitted__() else None
        self._add_photos(earlier, X, y, unlabelled, classes)
        return self

    # Predicting.

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class of each photo.

        Args:
            X: Photos. A folder stands for all the photos below it.

        Returns:
            Labels [photos]. With `reject`, a rejected photo's label is `None`. `numpy.asarray` and scikit-learn's
            metrics see it as one more class instead: "none of these" for text labels, or else a number below all
            labels, such as -1.

        Raises:
            DataError: If a photo cannot be read. `stream` goes on after such a photo.
            ValueError: If an array [3, H, W] or [4, H, W] could be one colour picture or several grey ones. That
                happens only after a fit on grey arrays.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, reject=0.01, verbose=False).fit("photos")
            >>> classifier.predict(["photos/red/0.png", torch.rand(3, 32, 32)]).tolist()
            ['red', None]
        """
        labels: list[Any] = [prediction.label for prediction in raising_errors(self.stream(X))]
        if self.reject is None:
            return label_array(labels, self._fitted.classes)
        return PredictedLabels.of(labels, self._fitted.classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return calibrated probabilities. They assume that each photo shows one of the classes.

        Args:
            X: As in `predict`.

        Returns:
            Probabilities [photos, classes]. Column k belongs to `classes_[k]`.

        Raises:
            DataError: If a photo cannot be read.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> classifier.predict_proba("photos/green/0.png").round(1)
            array([[0., 1., 0.]])
        """
        rows = [prediction.probabilities for prediction in raising_errors(self.stream(X))]
        return np.array(rows).reshape(-1, len(self.classes_))

    def stream(self, X: Any) -> Iterator[Prediction]:
        """Classify any number of photos, with only a few batches in memory. An unreadable photo does not stop it.

        Args:
            X: As in `predict`.

        Returns:
            An iterator with one `Prediction` for each photo, in order.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> for prediction in classifier.stream(["missing.png", "photos/red/0.png"]):
            ...     print(prediction.error or prediction.label)
            missing.png does not exist.
            red
        """
        fitted = fitted_state(self)
        return predictions(fitted, fitted.find_photos(X), self.reject)

    # Embedding.

    def transform(self, X: Any) -> np.ndarray:
        """Return a compact vector for each photo, for clustering, search, or the next step of a `Pipeline`.

        The vectors have length 1, so their dot products are cosines. They stress the features that the fit relies on.
        Vectors of two fits cannot be compared, so transform your photos again after a fit or a correction.

        Args:
            X: As in `predict`. The photos may be of any classes.

        Returns:
            Vectors [photos, D] in float32. D is 4,096, or less for a head whose own vectors are shorter. For a folder,
            the rows are in the order in which `stream` names its photos.

        Raises:
            DataError: If a photo cannot be read.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> red, other_red, blue = classifier.transform([f"photos/{n}.png" for n in ("red/0", "red/1", "blue/0")])
            >>> bool(red @ other_red > red @ blue)
            True
        """
        fitted = fitted_state(self)
        return embeddings(fitted, fitted.find_photos(X))

    def fit_transform(self, X: Any, y: Iterable[Label] | None = None, unlabelled: Any = None) -> np.ndarray:
        """Call `fit`, and return the `transform` of its labelled photos. Each photo is described only once.

        Args:
            X: As in `fit`.
            y: As in `fit`.
            unlabelled: As in `fit`.

        Returns:
            Vectors [photos, D], in the order of `X`. A dataset gives only the photos that are fitted, class by class.

        Raises:
            DataError: As in `fit`.
            ValueError: As in `fit`.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> len(gp.ImageClassifier(backbone, verbose=False).fit_transform("photos"))
            18
        """
        photos = self._add_photos(None, X, y, unlabelled)
        return fitted_embeddings(self._fitted, photos)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of `transform`, as scikit-learn's `set_output` and `ColumnTransformer` need.

        Args:
            input_features: Not used.

        Returns:
            The names "embedding0", "embedding1" and so on.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> gp.ImageClassifier(backbone, verbose=False).fit("photos").get_feature_names_out()[0]
            'embedding0'
        """
        return np.array([f"embedding{column}" for column in range(embedding_size(fitted_state(self)))], dtype=object)

    # Scoring.

    def score(self, X: Any, y: Iterable[Label] | None = None, sample_weight: Any = None) -> float:
        """Return the accuracy. A photo whose label is not in `classes_` counts as right if it is rejected.

        Args:
            X: As in `fit`. If a dataset has train and test images of the same classes, the test images are used.
            y: One label for each photo.
            sample_weight: One weight for each photo.

        Returns:
            The share of right answers, from 0 to 1.

        Raises:
            DataError: If a photo cannot be read.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False)
            >>> classifier = classifier.fit(["photos/red/0.png", "photos/blue/0.png"], ["red", "blue"])
            >>> classifier.score(["photos/red/1.png", "photos/blue/1.png"], ["red", "red"])
            0.5
        """
        fitted = fitted_state(self)
        photos, labels = labelled_photos(X, y, "score")
        right = right_answers(fitted, photos, labels, self.reject)
        return float(np.average(right, weights=sample_weight))

    def score_report(
        self,
        X: Any,
        y: Iterable[Label] | None = None,
        corrections: PathLike | Sequence[PathLike] | None = None,
        threshold: float | None = None,
    ) -> ScoreReport:
        """Measure the classifier as `gemd score` does. Unreadable photos are left out, with a warning.

        Args:
            X: As in `score`.
            y: One label for each photo.
            corrections: A CSV file that was saved from the report's page, or several, the oldest first. Their rows for
                test photos are applied before scoring.
            threshold: If it is set, a photo whose highest probability is below it gets the answer "unsure".

        Returns:
            A `ScoreReport`. Print it, read its figures, or call its `save_page`.

        Raises:
            DataError: If no readable photo is of a class in `classes_`, or if `corrections` cannot be applied.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False)
            >>> classifier = classifier.fit(["photos/red/0.png", "photos/blue/0.png"], ["red", "blue"])
            >>> report = classifier.score_report(["photos/red/1.png", "photos/blue/1.png"], ["red", "blue"])
            >>> report.accuracy, report.classes["red"]
            (1.0, ClassScore(photos=1, precision=1.0, recall=1.0))
        """
        fitted = fitted_state(self)
        check_threshold(threshold)
        photos, labels = labelled_photos(X, y, "score", show=bool(self.verbose))
        files = [corrections] if isinstance(corrections, str | os.PathLike) else corrections
        rounds = Rounds()
        if files:
            photos, labels, rounds = apply_rounds(files, fitted, photos, labels)
        setup = ScoreSetup(fitted, AnswerRule(self.reject, threshold), rounds, show=bool(self.verbose))
        return score_photos(setup, photos, labels)

    def suggest(self, X: Any, count: int = 10) -> Suggestions:
        """Choose the photos that are most worth labelling next: doubtful, typical, and unlike each other.

        Args:
            X: Unlabelled photos, as in `predict`. Unreadable ones, copies and fitted photos are skipped.
            count: The most photos to choose, from 1 to 1,000.

        Returns:
            A list with one `Suggestion` for each chosen photo, the most useful first. Its attribute `new_classes` holds
            groups of photos that look like a class that the classifier lacks.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False)
            >>> classifier = classifier.fit(["photos/red/0.png", "photos/blue/0.png"], ["red", "blue"])
            >>> classifier.suggest("photos", count=1)[0].name
            'photos/green/...png'
        """
        fitted = fitted_state(self)
        return suggest(fitted, fitted.find_photos(X), count, show=bool(self.verbose))

    # Correcting. Each method fits again on the kept descriptions. If it fails, the earlier fit stays as it was.

    def remove(self, X: Any) -> "ImageClassifier":
        """Forget photos. Their files need not exist any more.

        Args:
            X: The photos themselves, the paths that they had when they were fitted, or a folder above those paths.

        Returns:
            The classifier itself.

        Raises:
            ValueError: If the classifier never held one of the photos, or fewer than two classes would be left.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> classifier.remove("photos/red/0.png").report_.photos
            17
        """
        photos = fitted_state(self).listed_photos(X)
        return self.correct(Corrections([Correction(photo, None) for photo in photos]))

    def relabel(self, X: Any, y: Label | Iterable[Label]) -> "ImageClassifier":
        """Change the labels of fitted photos, or give labels to the classifier's unlabelled photos.

        Args:
            X: As in `remove`.
            y: One label for all the photos, or one for each. A label may be a new class.

        Returns:
            The classifier itself.

        Raises:
            ValueError: As in `remove`, or if a new class differs from an old one only in case, spaces or underscores.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> classifier.relabel("photos/red/0.png", "crimson").remove("photos/green").classes_.tolist()
            ['blue', 'crimson', 'red']
        """
        if np.isscalar(y):  # one label for all
            X = fitted_state(self).listed_photos(X)
            y = plain_labels(y) * len(X)
        photos, labels = labelled_photos(X, y, "fit")
        changes = [Correction(photo, label) for photo, label in zip(photos, labels, strict=True)]
        return self.correct(Corrections(changes))

    def rename(self, names: Mapping[Label, Label]) -> "ImageClassifier":
        """Rename classes.

        Args:
            names: The new name for each old one, as in {"old": "new"}. Classes may swap their names.

        Returns:
            The classifier itself.

        Raises:
            ValueError: If an old name is not a class, or two classes would have the same name.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> classifier.rename({"red": "warm"}).classes_.tolist()
            ['blue', 'green', 'warm']
        """
        return self.correct(Corrections(renamed=dict(zip(names, plain_labels(names.values()), strict=True))))

    def merge(self, classes: Iterable[Label], into: Label) -> "ImageClassifier":
        """Join classes into one.

        Args:
            classes: The classes to join.
            into: The class that gets their photos: one of `classes`, another class, or a new one.

        Returns:
            The classifier itself.

        Raises:
            ValueError: If one of `classes` is not a class, or fewer than two classes would be left.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> classifier.merge(["blue", "green"], into="cold").rename({"red": "warm"}).classes_.tolist()
            ['cold', 'warm']
        """
        [joined] = plain_labels(into)
        return self.correct(Corrections(merged=dict.fromkeys(plain_labels(classes), joined)))

    def drop(self, classes: Label | Iterable[Label]) -> "ImageClassifier":
        """Forget classes, with their photos.

        Args:
            classes: One class, or several.

        Returns:
            The classifier itself.

        Raises:
            ValueError: If one of `classes` is not a class, or fewer than two classes would be left.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> classifier.drop("green").classes_.tolist()
            ['blue', 'red']
        """
        return self.correct(Corrections(dropped=plain_labels(classes)))

    def correct(self, corrections: PathLike | Corrections) -> "ImageClassifier":
        """Remove, relabel or add the photos that a table lists, in one fit. Only added photos are described.

        Args:
            corrections: A CSV file with the column `path`, and the column `label` or `action`. The page of
                `score_report` saves such a file. Its rows for test photos are skipped, with a warning. Applying a file
                a second time changes nothing.

        Returns:
            The classifier itself.

        Raises:
            DataError: If a row cannot be applied. The message names its line.
            ValueError: If fewer than two classes would be left.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
            >>> with open("fixes.csv", "w") as file:
            ...     print("path,label", "photos/red/0.png,crimson", sep="\\n", file=file)
            >>> classifier.correct("fixes.csv").classes_.tolist()
            ['blue', 'crimson', 'green', 'red']
        """
        fitted = fitted_state(self)
        if not isinstance(corrections, Corrections):
            corrections = Corrections(read_fitted_corrections(corrections, fitted.classes))
        return self._refit(fitted.model, apply_corrections(fitted, corrections), fitted)

    # Saving and loading.

    def save(self, path: PathLike) -> None:
        """Write one .safetensors file. It holds the backbone's weights too, so it loads without a download.

        Args:
            path: The file to write. It may replace a saved classifier.

        Raises:
            ValueError: If a file of another kind exists at `path`.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> gp.ImageClassifier(backbone, verbose=False).fit("photos").save("colours.safetensors")
        """
        fitted = fitted_state(self)
        check_outputs(Output(path, CLASSIFIER, "path"), announce=False)
        settings = {name: getattr(self, name) for name in _SAVED_SETTINGS} | self._model_settings
        write_classifier(user_path(path), fitted, settings)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: str | torch.device = "auto",
        verbose: bool | Literal["progress"] = True,
        backbone: nn.Module | str | None = None,
        head: Head | None = None,
    ) -> "ImageClassifier":
        """Read a classifier that `save` or `gemd fit` wrote, in this release or an earlier one.

        Args:
            path: The .safetensors file.
            device: As in `ImageClassifier`.
            verbose: As in `ImageClassifier`.
            backbone: If the backbone was a module that you wrote, a module like it, or the "package.module:function"
                that makes one. It gets the saved weights.
            head: The same for the head.

        Returns:
            The fitted classifier.

        Raises:
            DataError: If the file is missing, damaged, of another kind or of a newer format, or if it needs `backbone`
                or `head`.

        Examples:
            >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
            >>> gp.ImageClassifier(backbone, verbose=False).fit("photos").save("colours.safetensors")
            >>> gp.ImageClassifier.load("colours.safetensors").predict("photos/blue/0.png").tolist()
            ['blue']
        """
        fitted, saved = read_classifier(user_path(path), choose_device(device), backbone, head)
        settings = {name: saved[name] for name in _SAVED_SETTINGS if name in saved}
        settings["views"] = fitted.views
        if backbone is not None:
            settings["backbone"] = backbone
        if head is not None:
            settings["head"] = head
        classifier = cls(**settings, device=device, verbose=verbose)
        classifier._set_fitted(fitted, new_model=True)
        return classifier

    @property
    def report_(self) -> FitReport:
        """What the fit has measured. Its share of unknown classes follows the present value of `reject`."""
        fitted = fitted_state(self)
        unknown = unknown_classes(fitted.decision, self.reject)
        if unknown is not None:
            unknown = unknown._replace(cautions=reject_cautions(unknown, fitted.decision, fitted.gallery))
        return replace(self._report, unknown=unknown)

    @property
    def model_(self) -> FewShotModel:
        """The fitted `FewShotModel`. Its labels are indices into `classes_`. It does not apply `views`."""
        return fitted_state(self).model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        """Tell scikit-learn that `X` is a list of paths or a stack of pictures, and not a table of features."""
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.one_d_array = True
        tags.input_tags.three_d_array = True
        tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _check_settings(self) -> None:
        check_integer("folds (0 skips cross-validation)", self.folds, 2 if self.folds else 0)
        check_reject(self.reject)

    def _add_photos(
        self, earlier: FittedClassifier | None, X: Any, y: Any, unlabelled: Any, classes: Any = None
    ) -> list[Photo]:
        """Fit on the photos of the `earlier` fit, if there is one, and on the new photos. Return those of `X`."""
        self._check_settings()
        photos, labels = labelled_photos(X, y, "fit", show=bool(self.verbose))
        check_support_size(len(photos))
        if earlier is None:
            model = photo_model(self.backbone, self.head, self.checkpoint, self.image_size, self.crop, self.device)
            data = FitInput(views=checked_views(model, self.views))
        else:
            model = earlier.model
            data = FitInput.of(earlier)
            if y is None:  # folder names are text, but the classes may be numbers
                labels = as_classes(labels, earlier.classes)
        labels = with_one_spelling(labels, () if earlier is None else earlier.classes)

        data = data._replace(array_shapes=data.array_shapes | picture_shapes(X, len(photos)))
        if classes is not None:
            data = data._replace(declared_classes=[*data.declared_classes, *plain_labels(classes)])
        pool: Iterable[Photo] = ()
        if unlabelled is not None:
            model.head.check_unlabelled()
            pool = find_photos(unlabelled, expected_count(unlabelled, data.array_shapes))
        self._refit(model, data.with_photos(photos, labels, pool), earlier)
        return photos

    def _refit(self, model: FewShotModel, data: FitInput, earlier: FittedClassifier | None) -> "ImageClassifier":
        if earlier is not None:
            self._warn_of_changed_settings()
        fitted = fit_classifier(model, data, earlier, self.folds, show=bool(self.verbose))
        self._set_fitted(fitted, new_model=earlier is None)
        if self.verbose and self.verbose != "progress":
            say(self.report_)
        return self

    def _warn_of_changed_settings(self) -> None:
        changed = [name for name, value in self._model_settings.items() if getattr(self, name) != value]
        if changed:
            message = f"The classifier keeps its model, although {', '.join(changed)} changed. Call fit to start anew."
            warnings.warn(message, ModelWarning, stacklevel=4)

    def _set_fitted(self, fitted: FittedClassifier, *, new_model: bool) -> None:
        """Only this method changes the fitted state. So a fit that fails leaves the earlier fit as it was."""
        gallery = fitted.gallery
        report = fit_report(gallery.entries, gallery.classes, fitted.decision.held_out, len(fitted.pool_entries))
        fitted.fit_head_()
        if new_model:
            self._model_settings = {name: getattr(self, name) for name in _MODEL_SETTINGS}
        self._report = report
        self.classes_ = label_array(fitted.classes, fitted.classes)
        self._fitted = fitted


def fitted_state(classifier: ImageClassifier) -> FittedClassifier:
    """Return what a classifier has learned. This is not a method, because it is for use inside this package only."""
    if not classifier.__sklearn_is_fitted__():
        raise NotFittedError("The classifier is not fitted. Call fit(folder) or ImageClassifier.load(file).")
    classifier._check_settings()  # `set_params` may have changed them since the fit
    return classifier._fitted
