"""Leaks are judged by content, for images and for ready features."""

import shutil

import numpy as np
import pytest
from PIL import Image

import gemd_plugin as gp
from gemd_plugin.errors import DataError, ResultWarning
from gemd_plugin.training import pretrain
from tests.data_helpers import noise
from tests.photo_helpers import tiny_backbone
from tests.training_helpers import TINY

pytestmark = pytest.mark.filterwarnings("error::gemd_plugin.errors.ResultWarning")


def photos(root, seed, names="01", count=10):
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for number in range(count):
            noise([seed, label, number]).save(root / name / f"{number}.png")
    return root


def evaluate(data, **options):
    backbone = None if str(data).endswith(".npz") else tiny_backbone()
    counts = {"ways": 2, "shots": 1, "queries": 1}
    return gp.evaluate(data, "protonet", backbone, protocol=counts, episodes=1, progress=False, **options)


def tuned(data, on):
    return evaluate(data, tune={"on": on, "trials": 2, "episodes": 1})


def test_tuning_on_test_images_is_refused_whatever_they_are_called(tmp_path):
    data = photos(tmp_path / "data" / "test", 0).parent
    photos(data / "train", 1, "23")
    for path in (data / "test").glob("*/*"):
        (folder := tmp_path / "renamed" / f"kind{path.parent.name}").mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / f"copy{path.stem}.bmp")
    for on in (data / "test", tmp_path / "renamed"):
        with pytest.raises(DataError, match=r"20 of 20 images of data \(test split\) have the same content"):
            tuned(data, on)
    other = photos(tmp_path / "other", 2)  # the same class names are no leak
    assert tuned(data, other)["results"][0]["tuning"]["on"][0]["dataset"] == "other"
    shutil.copy(data / "test/0/3.png", other / "1/copy.png")
    with pytest.warns(ResultWarning, match=r"1 of 20 images.*test/0/3\.png"):
        tuned(data, other)


def test_the_same_holds_for_ready_features(tmp_path):
    rows, labels = np.random.default_rng(0).random((2, 8, 4)), np.arange(8) % 2
    np.savez(tmp_path / "a.npz", X=rows[0], y=labels)
    np.savez(tmp_path / "b.npz", X=rows[0][::-1], y=labels + 5)
    with pytest.raises(DataError, match="same content"):
        tuned(tmp_path / "a.npz", tmp_path / "b.npz")
    np.savez(
        tmp_path / "c.npz", X_train=rows[0], y_train=labels, X_test=[*rows[1][:6], *rows[0][:2]], y_test=labels + 2
    )
    with pytest.warns(ResultWarning, match=r"2 of 8 images of c \(test split\).*c \(train split\)"):
        evaluate(tmp_path / "c.npz")


def test_splits_of_features_follow_the_rules_for_images(tmp_path):
    rows, labels = np.random.default_rng(0).random((2, 8, 4)), np.arange(8) % 4
    arrays = {"train_features": rows[0], "test_features": rows[1], "train_labels": labels}
    np.savez(tmp_path / "f.npz", **arrays, test_labels=labels + 3)
    with pytest.raises(DataError, match="'3' in both train and test"):
        gp.open_dataset(tmp_path / "f.npz")
    np.savez(tmp_path / "f.npz", **arrays, test_labels=labels)
    assert gp.open_dataset(tmp_path / "f.npz").image_splits == ("train", "test")
    np.savez(tmp_path / "f.npz", **arrays, test_labels=labels, train_classes=list("abcd"), test_classes=list("hgfe"))
    assert gp.open_dataset(tmp_path / "f.npz").class_names == list("hgfe")
    assert gp.open_dataset(tmp_path / "f.npz", "all").class_sizes == [2] * 8


@pytest.mark.parametrize("split", ["valid", "test"])
def test_training_says_when_it_learns_from_held_out_images(tmp_path, split):
    for seed, (name, classes) in enumerate({"train": "ab", "valid": "cd", "test": "ef"}.items()):
        photos(tmp_path / "data" / name, seed, classes)
    shutil.copy(next((tmp_path / "data" / split).glob("*/0.png")), tmp_path / "data/train/a/copy.png")
    with pytest.raises(ResultWarning, match=rf"1 of 20 images of data \({split} split\)"):
        pretrain(tmp_path / "data", None, tmp_path / "run", **TINY, steps=1)


def test_scoring_fitted_photos_is_said(tmp_path):
    classifier = gp.ImageClassifier(tiny_backbone(), "protonet", folds=0, verbose=False).fit(photos(tmp_path / "a", 0))
    other = photos(tmp_path / "b", 1)
    classifier.score(other)
    shutil.copy(tmp_path / "a/0/0.png", other / "0/copy.png")
    for score in (classifier.score, classifier.score_report):
        with pytest.warns(ResultWarning) as caught:
            score(other)
        assert "1 of the 21 test photos were also fitted" in str(caught[0].message)
