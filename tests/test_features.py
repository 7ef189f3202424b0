import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gemd_plugin as gp
from gemd_plugin.data.source import ImageId
from gemd_plugin.errors import DataError
from tests.evaluation_helpers import COUNTS, Counting, clusters, run, tinted_folders

FEATURES, LABELS = clusters(4, 3, (5, 2, 2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_backbones_saved_maps_give_the_accuracies_of_its_pictures(tmp_path, device):
    images = gp.open_dataset(folder := tinted_folders(tmp_path / "data"))
    backbone = gp.create_backbone(Counting(), image_size=16)
    with torch.no_grad():
        stages = backbone.stages(torch.stack([backbone.preprocessing(images.load(image)) for image in images.ids()]))
    arrays = {"features": stages[-1], "stage-2": stages[-2], "labels": torch.arange(20) // 5}
    texts = {"dataset": "data", "backbone": "mine", "class_names": json.dumps(images.class_names)}
    save_file({name: own.contiguous() for name, own in arrays.items()}, tmp_path / "maps.safetensors", texts)
    heads, options = ["gemd_multi", "deepbdc"], {"episodes": 6, "device": device}
    rows = gp.evaluate(tmp_path / "maps.safetensors", heads, protocol=COUNTS, progress=False, **options)["results"]
    assert [row["accuracies"] for row in rows] == run(folder, heads, **options)[0] and rows[0]["backbone"] == "mine"
    assert gp.open_dataset(tmp_path / "maps.safetensors").class_names == images.class_names


@pytest.mark.parametrize(
    "arrays",
    [
        {"features": FEATURES, "labels": LABELS, "split": "test", "train_epochs": 90},
        {"X": FEATURES.astype(">f8"), "y": LABELS[:, None].astype(float)},
        {"arr_0": FEATURES.transpose(0, 2, 3, 1), "arr_1": LABELS.astype("S")},
        {"test_feats": FEATURES, "test_labels": LABELS, "train_feats": -FEATURES[:4], "train_labels": LABELS[:4] + 9},
        {"embeddings": FEATURES, "targets": LABELS + 1, "classes": np.array(["none", *"0123"])},
    ],
)
def test_the_usual_ways_to_save_them_read_alike(tmp_path, arrays):
    np.savez(tmp_path / "f.npz", **arrays)
    found = gp.open_dataset(tmp_path / "f.npz")
    assert (found.class_names, found.class_sizes) == (list("0123"), [3] * 4) and "5x2x2" in found.summary()
    assert np.array_equal(found.read(ImageId(2, 1))[-1], FEATURES[7])


def test_vectors_tokens_bfloat16_and_a_split_file(tmp_path):
    tokens = torch.rand(12, 7, 5).bfloat16()
    arrays = {"features": tokens, "token": tokens[:, 0].half(), "labels": torch.tensor(LABELS)}
    save_file(arrays, tmp_path / "f.safetensors")
    (tmp_path / "f_splits.json").write_text('{"valid": [0, 1], "test": [2, 3]}')
    found = gp.open_dataset(tmp_path / "f.safetensors")
    first = found.read(ImageId(0, 0))
    assert found.class_names == ["2", "3"] and first["token"].shape == (5, 1, 1)
    assert np.array_equal(first[-1][:, :, 0], tokens[6].float().T)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": FEATURES, "labels": LABELS.astype(object)}, "Python objects"),
        ({"features": FEATURES, "labels": LABELS[1:]}, "12 features, but labels"),
        ({"features": FEATURES, "labels": np.eye(4)[LABELS]}, "one integer or name"),
        ({"features": FEATURES.astype(np.uint8), "labels": LABELS}, "uint8"),
        ({"features": np.where(LABELS[:, None] == 3, np.nan, 1.0), "labels": LABELS}, "Row 9"),
        ({"a": FEATURES, "b": FEATURES, "labels": LABELS}, "clearly the features"),
        ({"features": FEATURES, "labels": LABELS, "class_names": np.array(["a"])}, "class name"),
        ({"features": FEATURES, "labels": LABELS, "split": LABELS}, "train, valid or test"),
        (None, "cannot be read"),
    ],
)
def test_bad_files_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "f.npz", **arrays) if arrays else (tmp_path / "f.npz").write_text("<html>")
    with pytest.raises(DataError, match=message) as error:
        gp.open_dataset(tmp_path / "f.npz")
    assert "f.npz" in str(error.value)


@pytest.mark.parametrize(
    "options", [{"finetune": "tsa"}, {"views": "mirror"}, {"heads": "deepemd:variant=grid"}, {"backbone": "resnet12"}]
)
def test_what_needs_pictures_is_refused(tmp_path, options):
    np.savez(tmp_path / "f.npz", FEATURES, LABELS)
    with pytest.raises(ValueError, match="eady features"):
        gp.evaluate(tmp_path / "f.npz", protocol={"ways": 2, "shots": 1, "queries": 1}, progress=False, **options)


@pytest.mark.filterwarnings("ignore:.*are not used")
def test_further_arrays_are_no_splits(tmp_path):
    np.savez(tmp_path / "f.npz", features=FEATURES, labels=LABELS, base_mean=FEATURES[0])
    assert gp.open_dataset(tmp_path / "f.npz").unsplit
    np.savez(tmp_path / "f.npz", features=FEATURES, labels=LABELS, train_idx=np.arange(6))
    with pytest.raises(DataError, match="--split-column none"):
        gp.open_dataset(tmp_path / "f.npz")
    assert gp.open_dataset(tmp_path / "f.npz", split_column="none").class_sizes == [3] * 4
    rows = {"X": FEATURES, "y": LABELS, "X_test": -FEATURES, "y_test": LABELS}
    np.savez(tmp_path / "f.npz", **rows, class_names=list("abcd"), class_names_test=list("wxyz"))
    assert gp.open_dataset(tmp_path / "f.npz", "all").class_names == list("abcdwxyz")
