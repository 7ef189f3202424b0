"""What a user may hand to ImageClassifier, and scikit-learn's rules."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from scipy.sparse import issparse
from sklearn import metrics
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.utils import estimator_checks
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import gemd_plugin as gp
from gemd_plugin.classifier.predicted_labels import PredictedLabels
from gemd_plugin.errors import DataWarning
from tests.photo_helpers import class_folders, classifier, labelled, photo

PICTURES, NAMES = labelled(count=2)
PIXELS = np.stack(PICTURES)
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
STRANGER = np.kron(np.indices((8, 8)).sum(0) % 2, np.full((5, 5), 255)).astype(np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("photos"), count=2)


@pytest.fixture(scope="module")
def fitted():
    return classifier("protonet", folds=0).fit(PICTURES, NAMES)


def frame(paths):
    return pytest.importorskip("pandas").DataFrame({"path": list(map(str, paths))}, index=range(9, 3, -1))


KINDS = {
    "open files": lambda paths: [io.BytesIO(path.read_bytes()) for path in paths],
    "bytearrays": lambda paths: [bytearray(path.read_bytes()) for path in paths],
    "a column of paths": lambda paths: np.array(list(map(str, paths)))[:, None],
    "arrays": lambda _: list(PIXELS),
    "a stack of bytes": lambda _: PIXELS,
    "a stack of floats": lambda _: PIXELS.astype(float),
    "a tensor": lambda _: TENSOR,
    "a series": lambda paths: frame(paths)["path"],
    "a data frame": frame,
    "a TensorDataset": lambda _: TensorDataset(TENSOR),
    "an ImageFolder": lambda paths: ImageFolder(paths[0].parents[1], ToTensor()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_photos_gives_the_same_classifier(kind, folder, fitted):
    given = KINDS[kind](sorted(folder.glob("*/*.png")))
    model = classifier("protonet", folds=0).fit(given, NAMES)
    np.testing.assert_allclose(model.predict_proba(given), fitted.predict_proba(PICTURES), atol=1e-5)
    assert model.score(given, NAMES) == 1


def test_one_photo_gives_one_answer(folder, fitted):
    with (folder / "blue" / "0.png").open("rb") as file:
        for one in (file, file, PIXELS[0], TENSOR[0], TENSOR[0].numpy()):
            assert fitted.predict(one).tolist() == ["blue"]
    assert len(fitted.predict(STRANGER)) == 1


def test_three_grey_pictures_are_not_taken_for_one_in_colour():
    greys = PIXELS[::2, :, :, 1] // np.array([1, 1, 4], np.uint8)[:, None, None]
    assert classifier("protonet").fit(greys, [5, 6, 7]).predict(greys).tolist() == [5, 6, 7]


GREYS = np.stack([np.asarray(photo("red", seed))[:, :, 1] // 4 + 60 * seed for seed in range(4)])


@pytest.mark.parametrize("form", [np.array, torch.tensor, list])
def test_a_loaded_classifier_reads_grey_stacks_as_the_saved_one_did(form, tmp_path):
    model = classifier("protonet").fit(form(GREYS), [5, 6, 7, 8])
    model.partial_fit([PICTURES[0]], [9]).rename({9: 10}).save(tmp_path / "model")
    for same in (model, gp.ImageClassifier.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for count in (1, 2, 3, 4):
            assert same.predict(GREYS[:count]).tolist() == [5, 6, 7, 8][:count]
        assert same.predict_proba(torch.tensor(GREYS[:3])).shape == (3, 5)
        assert same.predict(PIXELS[0]).tolist() == same.predict([TENSOR[0]]).tolist() == [10]


def test_every_method_reads_a_grey_stack_as_several_photos():
    others = GREYS[:3] + 1
    model = classifier().fit(GREYS, [5, 6, 7, 8], unlabelled=others)
    assert model.report_.unlabelled == len(model.suggest(others)) == 3
    assert model.relabel(others, 5).report_.photos == 7
    assert model.remove(others).report_.photos == 4


def test_an_array_with_two_readings_is_refused_with_the_way_to_give_each():
    grey_only = classifier("protonet").fit(GREYS, [5, 6, 7, 8])
    grey_and_colour = classifier("protonet").fit(GREYS, [5, 6, 7, 8]).partial_fit(TENSOR, [9] * 6)
    for model, array in ((grey_only, GREYS[:3, :20]), (grey_and_colour, TENSOR[0])):
        with pytest.raises(ValueError, match=r"3 grey pictures or one colour picture.*list\(X\).*\[X\]"):
            model.predict(array)
        assert (len(model.predict(list(array))), len(model.predict([array]))) == (3, 1)
    assert len(grey_only.fit(PICTURES, NAMES).predict(TENSOR[0])) == 1


def test_a_dataset_brings_its_labels_in_its_own_order(folder, fitted):
    shuffled = Subset(ImageFolder(folder), [5, 0, 2, 1])
    assert classifier("protonet").fit(shuffled).predict(shuffled).tolist() == ["red", "blue", "green", "blue"]
    numbered = TensorDataset(TENSOR, torch.tensor([10, 10, 2, 2, 7, 7]))
    assert classifier("protonet").fit(numbered).classes_.tolist() == [2, 7, 10]
    mixed = Subset(TensorDataset(TENSOR, torch.tensor([0, 1, 1, 1, 2, 2])), [4, 1, 0])
    assert classifier("protonet").fit(TENSOR, [0, 0, 1, 1, 2, 2]).score(mixed, sample_weight=[1, 2, 1]) == 0.5


def test_a_frame_of_several_columns_is_refused(folder, fitted):
    with pytest.raises(ValueError, match=r"one column.*'path', 'label'"):
        fitted.predict(frame(sorted(folder.glob("*/*.png"))).assign(label=NAMES))


@pytest.mark.parametrize(("labels", "stand_in"), [(("blue", "green", "red"), "none of these"), ((-1, 0, 1), -2)])
def test_a_rejection_is_none_to_python_and_a_class_to_the_metrics(labels, stand_in):
    pictures, truth = labelled(count=6)[0], np.repeat(labels, 6)
    model = classifier(reject=0.01).fit(pictures, truth)
    answers, expected = model.predict([STRANGER, pictures[0]]), [None, labels[0]]
    assert answers[0] is None and None in answers and answers[:1][0] is None
    assert list(answers) == answers.tolist() == pickle.loads(pickle.dumps(answers)).tolist() == expected
    assert (answers != None).tolist() == [False, True]  # noqa: E711
    assert answers.copy()[0] is None
    assert np.asarray(answers).tolist() == [stand_in, labels[0]]
    assert metrics.accuracy_score(truth[:2], answers) == 0.5
    assert metrics.confusion_matrix(truth[:2], answers, labels=[labels[0], stand_in]).tolist() == [[1, 1], [0, 0]]
    assert str(stand_in) in metrics.classification_report(truth[:2], answers, zero_division=0)
    pictures[0] = STRANGER
    assert cross_val_predict(model, pictures, truth, cv=2)[0] == stand_in
    assert cross_val_score(model, pictures, truth, cv=2, scoring="f1_micro", error_score="raise")[0] < 1


@pytest.mark.parametrize("classes", [["a", "b"], [0, 1], [-1, 4], [0.0, 1.0]])
def test_a_rejection_stays_none_in_copies_and_parts(classes):
    expected = [None, *classes]
    answers = PredictedLabels.of(expected, classes)
    stand_in = np.asarray(answers)[0]
    for derive in (
        PredictedLabels.copy,
        copy.copy,
        copy.deepcopy,
        np.ravel,
        lambda array: pickle.loads(pickle.dumps(array)).copy(),
        lambda array: array[:][[0, 1, 2]][[True] * 3],
        lambda array: np.flip(array[::-1]),
        lambda array: array.astype(object),
        lambda array: array.reshape(-1, 1).T.squeeze(),
        lambda array: array.take([0, 1, 2]),
    ):
        derived = derive(answers)
        assert derived[0] is None and derived.item(0) is None and list(derived) == derived.tolist() == expected
        assert "None" in str(derived) and "None" in repr(derived) and (derived == expected).all()
        assert np.asarray(derived)[0] == stand_in and stand_in in np.unique(derived)
    assert metrics.f1_score([classes[0], *classes], answers.copy(), average="micro") == pytest.approx(2 / 3)
    assert type(answers + answers) is np.ndarray and answers.max() == np.asarray(answers).max()


@pytest.mark.parametrize("classes", [["a", "b"], [0, 1]])
def test_pandas_takes_a_rejection_for_none(classes):
    pandas = pytest.importorskip("pandas")
    expected = pandas.Series(np.array([None, *classes], object), name="label")
    answers = PredictedLabels.of([None, *classes], classes)
    for column in (
        pandas.Series(answers, name="label"),
        pandas.Series(answers, name="label", copy=False),
        pandas.DataFrame({"label": answers})["label"],
        pandas.DataFrame(index=range(3)).assign(label=answers)["label"],
    ):
        pandas.testing.assert_series_equal(column, expected)
    assert pandas.Series(answers[1:]).equals(pandas.Series(classes))


def test_declared_classes_have_columns_before_they_have_photos(tmp_path):
    model = classifier().partial_fit(PICTURES[4:], NAMES[4:], classes=["red", "green", "blue"])
    assert model.predict_proba(PICTURES[0]).tolist() == [[0, 0, 1]]
    model.partial_fit(PICTURES[:2], NAMES[:2]).save(tmp_path / "model")
    model = gp.ImageClassifier.load(tmp_path / "model", verbose=False)
    assert model.classes_.tolist() == ["blue", "green", "red"]
    assert model.predict_proba([photo("blue", 9), photo("red", 9)]).round().tolist() == [[1, 0, 0], [0, 0, 1]]
    assert model.partial_fit(PICTURES[2:4], NAMES[2:4]).predict(PICTURES).tolist() == NAMES


@pytest.mark.parametrize("kind", [DataConversionWarning, DataWarning])
def test_a_column_of_labels_is_taken_with_a_warning(kind):
    with pytest.warns(kind, match="column-vector"):
        assert classifier("protonet").fit(PICTURES, np.array(NAMES)[:, None]).score(PICTURES, NAMES) == 1


class OnTables(gp.ImageClassifier):
    """Takes each row of a table for a grey picture, since scikit-learn's checks bring only tables."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags, tags.no_validation = type(tags.input_tags)(), True
        return tags

    def fit(self, X, y=None):
        return super().fit(self.pictures(X), y)

    def partial_fit(self, X, y=None, classes=None):
        return super().partial_fit(self.pictures(X), y, classes)

    def stream(self, X):
        return super().stream(self.pictures(X))

    def transform(self, X):
        return super().transform(self.pictures(X))

    def fit_transform(self, X, y=None):
        return super().fit_transform(self.pictures(X), y)

    def score(self, X, y):
        return super().score(self.pictures(X), y)

    @staticmethod
    def pictures(table):
        if issparse(table):
            return table
        rows = np.asarray(table, dtype=float)
        return [0.5 + np.tanh(np.resize(row, (8, 8)) / 3) / 2 for row in rows]


@pytest.mark.skipif(not hasattr(estimator_checks, "estimator_checks_generator"), reason="needs scikit-learn 1.6")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learns_estimator_checks():
    # One check hashes the backbone, which equal tensors upset, and another asks for more digits than float32 has.
    plain, double = nn.Sequential(nn.PixelUnshuffle(2)), nn.Conv2d(3, 8, 2, 2).double()
    estimator = OnTables(plain, "protonet", image_size=8, folds=0, verbose=False)
    checks = {check.func.__name__: check for _, check in estimator_checks.estimator_checks_generator(estimator)}
    checks.pop("check_methods_subset_invariance")(clone(estimator).set_params(backbone=double))
    # Photos have no fixed number of features. This is the last thing that this check asks for.
    with pytest.raises(AssertionError, match="number of features in transform"):
        checks.pop("check_transformer_general")(clone(estimator))
    # The first check asks for the same, and the other is skipped unless a variable is set.
    for name in checks.keys() - {"check_estimators_partial_fit_n_features", "check_array_api_input"}:
        checks[name](clone(estimator))
    assert {"check_classifiers_train", "check_classifiers_classes", "check_estimators_pickle"} <= checks.keys()
