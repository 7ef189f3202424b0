"""timm's models in every form, against timm's own features and preprocessing."""

import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.data import create_transform
from torch.testing import assert_close

import gemd_plugin as gp
from gemd_plugin.assembly import load_backbone
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DataError
from tests.released import backbones as released

SWIN = {"depths": (1, 2), "num_heads": (1, 1), "embed_dim": 8}


@pytest.mark.parametrize("name", ["test_efficientnet", "mobilenetv2_035", "ghostnet_050", "test_convnext"])
@torch.no_grad()
def test_the_last_map_is_the_networks_own(name):
    backbone, images = gp.create_backbone(name, image_size=64).eval(), torch.rand(1, 3, 64, 64)
    assert torch.equal(backbone(images), backbone.network.forward_features(images))


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("test_resnet", {"features_only": True}, (96, 2, 2)),
        ("test_resnet", {"features_only": True, "feature_cls": "dict"}, (96, 2, 2)),
        ("test_vit", {}, (64, 4, 4)),
        ("test_vit", {"features_only": True}, (64, 4, 4)),
        ("test_vit", {"img_size": 32}, (64, 4, 4)),
        ("swin_tiny_patch4_window7_224", SWIN, (16, 8, 8)),
        ("swin_tiny_patch4_window7_224", SWIN | {"features_only": True}, (16, 8, 8)),
    ],
)
@torch.no_grad()
def test_a_built_model_takes_images_of_another_size_and_stays_as_it_is(name, options, shape):
    network = timm.create_model(name, **options).eval()
    before = repr([vars(module) for module in network.modules()])
    assert gp.FewShotModel(network, "gemd_t").features(torch.rand(2, 3, 64, 64)).shape == (2, *shape)
    assert repr([vars(module) for module in network.modules()]) == before


def test_a_built_vit_resizes_its_positions_as_timm_does():
    fixed, dynamic = (timm.create_model("test_vit", dynamic_img_size=flag).eval() for flag in (False, True))
    dynamic.load_state_dict(fixed.state_dict())
    images = torch.rand(1, 3, 48, 32)
    assert_close(gp.create_backbone(fixed)(images).flatten(2).mT, dynamic.forward_features(images)[:, 1:])


@pytest.mark.skipif(not timm.is_model("test_vit_relpos"), reason="needs a newer timm")
def test_a_network_of_one_size_names_the_remedy():
    with pytest.raises(ValueError, match="image_size=32"):
        gp.create_backbone("test_vit_relpos")(torch.rand(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("hiera_tiny_224", {"embed_dim": 4, "stages": (1, 1, 1, 1)}, (32, 7, 7)),
        ("res2net50_14w_8s", {"layers": (1, 1, 1, 1), "channels": (32,) * 4}, (128, 14, 14)),
        ("resnest14d", {"channels": (32,) * 4}, (128, 14, 14)),
    ],
)
@torch.no_grad()
def test_unusual_families(name, options, shape):
    assert gp.create_backbone(name, **options).eval()(torch.rand(1, 3, 224, 224)).shape == (1, *shape)


@pytest.mark.parametrize("mode", ["squash", "border"])
@pytest.mark.parametrize("fraction", [1.0, 0.85])
@pytest.mark.parametrize("size", [(77, 40), (21, 90)])
def test_crop_modes_give_timms_own_input(mode, fraction, size):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8))
    colours = {"mean": (0.2, 0.4, 0.6), "std": (0.3, 0.2, 0.1), "interpolation": "bicubic"}
    theirs = create_transform(32, crop_mode=mode, crop_pct=fraction, **colours)(picture)
    assert_close(Preprocessing(32, mode, fraction, **colours)(picture), theirs)


def test_weights_bring_their_crop_mode():
    name, options = released.NAMED["squash"]
    assert gp.create_backbone(name, False, **options).preprocessing.resize == "squash"


@pytest.fixture
def folder(tmp_path):
    """A model that timm saved, with options and colours of its own."""
    network = timm.create_model("test_resnet", num_classes=3, layers=(1, 1, 1, 2), zero_init_last=False).eval()
    settings = {"mean": [0.1, 0.2, 0.3], "input_size": [3, 64, 64]}
    config = {"architecture": "test_resnet", "model_args": {"layers": [1, 1, 1, 2]}, "pretrained_cfg": settings}
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), tmp_path / "weights" / "model.safetensors")
    return network, tmp_path / "weights"


@torch.no_grad()
def test_local_weights_load_in_every_form_and_need_no_folder_once_saved(folder, tmp_path, monkeypatch):
    (network, path), images = folder, torch.rand(1, 3, 64, 64)
    monkeypatch.setenv("HOME", str(tmp_path))
    file = path / "model.safetensors"
    backbones = [gp.create_backbone(name) for name in (path, f"local-dir:{path}", "~/weights", str(file))]
    backbones += [load_backbone(checkpoint=path).backbone, load_backbone(str(path), training=True).backbone]
    gp.save_checkpoint(gp.FewShotModel(backbones[1]), "~/saved.safetensors")
    path.rename(tmp_path / "gone")
    for backbone in [*backbones, gp.load_checkpoint(tmp_path / "saved.safetensors").backbone]:
        assert_close(backbone.eval()(images)[:, :, ::2, ::2], network.forward_features(images))
        assert (backbone.preprocessing.size, backbone.preprocessing.mean) == (64, (0.1, 0.2, 0.3))


def test_a_bare_weights_file_needs_its_architecture(tmp_path):
    network = timm.create_model("test_resnet")
    torch.save({"state_dict": network.state_dict()}, tmp_path / "last.pth")
    torch.save(network.state_dict(), tmp_path / "test_resnet_epoch9.pth")
    with pytest.warns(UserWarning, match="fit test_resnet"):
        recognised = gp.load_checkpoint(tmp_path / "test_resnet_epoch9.pth").backbone
    for backbone in (recognised, load_backbone("test_resnet", tmp_path / "last.pth").backbone):
        assert torch.equal(backbone.network.conv1[0].weight, network.conv1[0].weight)
    with pytest.raises(DataError, match=r"last.pth do not fit"):
        load_backbone("resnet10t", tmp_path / "last.pth")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "config.json does not describe"),
        ('{"architecture": "hf-hub:some/where"}', "elsewhere"),
        ('{"architecture": "test_resnet", "model_args": {"checkpoint_path": "x"}}', "other files"),
        ('{"architecture": "test_resnet"}', "layer4.1.* is not expected"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(folder, config, message):
    (folder[1] / "config.json").write_text(config)
    with pytest.raises(DataError, match=message):
        gp.create_backbone(folder[1])


@torch.no_grad()
def test_dinov2_gives_its_makers_values():
    """The oracle is the published architecture, written out on the published tensors."""
    from huggingface_hub import hf_hub_download

    backbone, images = gp.create_backbone("facebook/dinov2-small").eval(), torch.randn(1, 3, 56, 70)
    weights = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))

    def layer(function, x, name, *settings):
        return function(x, *settings, weights[f"{name}.weight"], weights[f"{name}.bias"], *[1e-6] * len(settings))

    positions, stem = weights["embeddings.position_embeddings"], "embeddings.patch_embeddings.projection"
    grid = F.interpolate(positions[:, 1:].mT.unflatten(2, (37, 37)), (4, 5), mode="bicubic")
    patches = F.conv2d(images, weights[f"{stem}.weight"], weights[f"{stem}.bias"], 14) + grid
    x = torch.cat([weights["embeddings.cls_token"] + positions[:, :1], patches.flatten(2).mT], 1)[0]
    for block in (f"encoder.layer.{index}." for index in range(12)):
        y = layer(F.layer_norm, x, block + "norm1", [384])
        query, key, value = (
            layer(F.linear, y, f"{block}attention.attention.{part}").view(-1, 6, 64).transpose(0, 1)
            for part in ("query", "key", "value")
        )
        y = ((query @ key.mT / 8).softmax(2) @ value).transpose(0, 1).flatten(1)
        x = x + weights[block + "layer_scale1.lambda1"] * layer(F.linear, y, block + "attention.output.dense")
        y = F.gelu(layer(F.linear, layer(F.layer_norm, x, block + "norm2", [384]), block + "mlp.fc1"))
        x = x + weights[block + "layer_scale2.lambda1"] * layer(F.linear, y, block + "mlp.fc2")
    stages = backbone.stages(images)
    tokens = torch.cat([stages["token"].flatten(2), stages[-1].flatten(2)], 2)[0].T
    assert_close(tokens, layer(F.layer_norm, x, "layernorm", [384]), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", released.KINDS)
@pytest.mark.filterwarnings("ignore:.*(1x1 maps|one position)")
def test_files_of_the_first_release_keep_their_function(kind, tmp_path):
    features, probabilities = json.loads((released.FOLDER / "answers.json").read_bytes())[kind]
    model = gp.load_checkpoint(released.FOLDER / f"{kind}.safetensors", backbone=released.own_module(kind))
    gp.save_checkpoint(model, tmp_path / "again")
    for each in (model, gp.load_checkpoint(tmp_path / "again", backbone=released.own_module(kind))):
        assert_close(released.features(each), torch.tensor(features), rtol=1e-3, atol=1e-4)

    file = released.FOLDER / f"{kind}-classifier.safetensors"
    classifier = gp.ImageClassifier.load(file, backbone=released.own_module(kind), verbose=False)
    np.testing.assert_allclose(classifier.predict_proba(released.pictures(7)[4:]), probabilities, atol=2e-3)
