import argparse
import json
import math
import os
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import gemd_plugin as gp
from gemd_plugin.assembly import assemble, load_backbone
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DataError
from gemd_plugin.finetuning.settings import FineTuning
from gemd_plugin.models.provenance import Provenance
from gemd_plugin.plugins import head_options
from gemd_plugin.storage.checkpoints import model_to_parts
from gemd_plugin.storage.tensor_files import read_tensor_file, write_tensor_file

LABELS = [0, 0, 1, 1]


def small_model(head="gemd_t:dim=4,reduction=conv_bn_relu,steps=20"):
    backbone = gp.create_backbone("resnet12", widths=(4, 4, 8, 8), downsample="keep")
    backbone.preprocessing = Preprocessing(32, "crop", 0.9, mean=(0.1, 0.2, 0.3))
    model = gp.FewShotModel(backbone, head)
    model.describe(torch.randn(4, 3, 32, 32))  # moves BatchNorm's statistics
    return model.eval()


def logits(model):
    images = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return model.fit_(images[:4], LABELS)(images[4:])


@pytest.fixture
def saved(tmp_path):
    gp.save_checkpoint(small_model(), tmp_path / "model.safetensors", {"training_data": ["birds"]})
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("head", gp.list_heads())
def test_every_head_comes_back_with_the_same_logits(head, tmp_path):
    quick = [f"{option}=2" for option in ("steps", "refine_steps") if option in head_options(head)]
    model = small_model(f"{head}:{','.join(quick)}")
    for parameter in model.head.parameters():
        parameter.data += 0.1
    gp.save_checkpoint(model, tmp_path / "m.safetensors")
    loaded = gp.load_checkpoint(tmp_path / "m.safetensors")
    assert loaded.preprocessing == model.preprocessing
    assert not loaded.training
    assert torch.equal(logits(loaded), logits(model))


def test_a_file_describes_itself_and_a_run_folder_stands_for_it(saved):
    with safe_open(saved, "pt") as file:
        entries = file.metadata()
    assert entries["format_version"] == "1"
    assert json.loads(entries["backbone"])["name"] == "resnet12"
    assert json.loads(entries["head"])["options"]["dim"] == 4
    before = torch.get_rng_state()
    assert gp.load_checkpoint(saved.parent).metadata["training_data"] == ["birds"]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_adapted_by_tsa_is_saved_whole(tmp_path):
    model = small_model()
    model.finetune = FineTuning("tsa", steps=2)
    tuned = model.fit_(torch.randn(4, 3, 32, 32), LABELS).fitted
    gp.save_checkpoint(tuned, tmp_path / "m.safetensors")
    base = load_backbone(checkpoint=tmp_path / "m.safetensors")
    for head in (None, "gemd_t"):
        assert torch.equal(logits(assemble(base, head)), logits(tuned))


def test_saving_replaces_only_a_checkpoint(saved, monkeypatch):
    monkeypatch.setenv("HOME", str(saved.parent))
    gp.save_checkpoint(small_model("protonet"), "~/model.safetensors")
    assert gp.load_checkpoint("~/model.safetensors").head.name == gp.load_checkpoint(saved).head.name == "protonet"
    saved.write_text("notes")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        gp.save_checkpoint(small_model(), saved)
    assert saved.read_text() == "notes"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"birds", b"fungi"), "checksum"),
        (lambda data: data.replace(b'"format_version":"1"', b'"format_version":"2"'), "Upgrade"),
        (lambda data: b"", "not a checkpoint"),
        (lambda data: b"<html>Too many requests</html>", "not a checkpoint"),
    ],
)
def test_a_damaged_file_is_named(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(DataError, match=f"model.safetensors.*{message}"):
        gp.load_checkpoint(saved)


def test_a_file_of_another_kind_is_refused(saved):
    with pytest.raises(DataError, match="holds a checkpoint; a classifier is needed"):
        read_tensor_file(saved, "classifier", 1)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "local-dir:elsewhere"},
        {"checkpoint_path": "other.pth"},
        {"pretrained_cfg_overlay": {"file": "other.pth"}},
        {"pretrained": True},
    ],
)
def test_a_description_cannot_point_timm_at_other_files(change, tmp_path, monkeypatch):
    tensors, description = model_to_parts(small_model())
    description["backbone"] = description["backbone"] | change
    write_tensor_file(tmp_path / "m.safetensors", "checkpoint", 1, tensors, description)
    monkeypatch.setattr("timm.create_model", lambda *_, **__: pytest.fail("timm was called"))
    with pytest.raises(DataError, match=r"elsewhere|other files"):
        gp.load_checkpoint(tmp_path / "m.safetensors")


def test_evaluating_on_trained_classes_warns():
    images = SimpleNamespace(name="digits", split="test", class_names=list("0123456789"))
    with pytest.warns(UserWarning, match="trained on 2 of the 10 classes"):
        Provenance(training_classes={"digits": ["0", "1"]}).warn_if_trained_on(images)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Provenance(training_classes={"other": ["0", "1"]}).warn_if_trained_on(images)
        Provenance.parse({}).warn_if_trained_on(images)


# layout: (head, pixels a side before the crop, the first channel's mean)
EXPECTED = {
    "deepbdc/resnet12_mini/meta_trained": ("deepbdc", 92, 0.472),
    "deepbdc/resnet12_mini/stl_pretrain_or_distilled": ("deepbdc_stl", 92, 0.472),
    "deepbdc/resnet12_mini/good_embed_or_protonet_pretrain": ("rfs", 92, 0.472),
    "deepbdc/resnet12_tiered/meta_pretrain": ("deepbdc", 92, 0.472),
    "deepbdc/resnet18_cub/meta_trained": ("deepbdc", 256, 0.472),
    "deepemd/pretrain": ("deepemd", 92, 125.3 / 255),
    "deepemd/meta_trained": ("deepemd", 92, 125.3 / 255),
    "rfs/resnet12_mini": ("rfs", 84, 120.396 / 255),
    "url/universal": ("protonet", 84, 0.5),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_authors_layouts_load(name, shared, tmp_path):
    layouts = json.loads((shared / "reference" / "checkpoint_layouts.json").read_text())["layouts"]
    layout, (head, resized, mean) = layouts[name], EXPECTED[name]
    # Each tensor is one number, expanded, so the file is tiny and each can be told apart once loaded.
    values = {key: float(number) for number, key in enumerate(layout["tensors"], 1)}
    weights = {key: torch.tensor(values[key]).expand(shape) for key, shape in layout["tensors"].items()}
    beside = {"opt": argparse.Namespace(lr=0.1), "best_val_acc": np.float64(50), "epoch_loss": [np.zeros(2)]}
    path = tmp_path / "weights.tar"
    torch.save({layout["weights_key"]: weights, **beside}, path, _use_new_zipfile_serialization="url" in name)

    model = gp.load_checkpoint(path)
    assert model.head.name == head
    assert model.preprocessing.size / model.preprocessing.crop_fraction == pytest.approx(resized)
    assert model.preprocessing.mean[0] == pytest.approx(mean)
    # Both networks list their tensors in the order of the computation.
    wanted = [value for key, value in values.items() if not key.startswith(("classifier", "cls_fn", "dcov.temp"))]
    loaded = {key: tensor.flatten()[0].item() for key, tensor in model.state_dict().items()}
    offset = loaded.pop("head.descriptor.log_temperature_offset", None)
    assert list(loaded.values()) == wanted
    side = layout["feature_map"]["output"][-1]
    if "dcov.temperature" in values:
        assert offset - math.log(2 * side**2) == pytest.approx(values["dcov.temperature"])
    maps = model.backbone.to("meta")(torch.empty(1, *layout["feature_map"]["input"], device="meta"))
    assert list(maps.shape[1:]) == layout["feature_map"]["output"]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.learn2learn
def test_learn2learns_resnet12_computes_the_same(whole, tmp_path):
    models = pytest.importorskip("learn2learn.vision.models")
    theirs = models.ResNet12(output_size=3, hidden_size=512, avg_pool=False, wider=False, dropblock_dropout=0.0).eval()
    torch.save((theirs if whole else theirs.features).state_dict(), tmp_path / "resnet12.pth")
    images = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        ours = gp.load_checkpoint(tmp_path / "resnet12.pth").backbone(images)
        torch.testing.assert_close(ours.flatten(1), theirs.features(images))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop("layer2.0.bn1.bias"), "layer2.0.bn1.bias is missing"),
        (lambda weights: weights.update(extra=torch.zeros(1)), "extra is not expected"),
        (lambda weights: weights.update({"layer2.0.bn1.bias": torch.zeros(1)}), r"shape \[1\], not \[4\]"),
        (lambda weights: weights["layer2.0.bn1.bias"].fill_(math.nan), "NaN"),
        (lambda weights: weights.pop("layer4.0.conv1.weight"), "not a checkpoint of"),
    ],
)
def test_foreign_weights_load_strictly(edit, message, tmp_path):
    weights = small_model().backbone.network.state_dict()
    edit(weights)
    torch.save({"model": weights}, tmp_path / "rfs.pth")
    save_file(weights, tmp_path / "plain.safetensors")
    for name in ("rfs.pth", "plain.safetensors"):
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            gp.load_checkpoint(tmp_path / name)


def test_a_foreign_file_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"state": {}, "epoch": MakesAFolder()}, tmp_path / "m.tar")
    with pytest.raises(DataError, match="asks to run"):
        gp.load_checkpoint(tmp_path / "m.tar")
    assert not (tmp_path / "made").exists()
