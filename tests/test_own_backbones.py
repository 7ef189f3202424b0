"""A user's network in the commands: by a function, as one of learn2learn's, or from transformers."""

import csv
import json
import sys

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import gemd_plugin as gp
from gemd_plugin.backbones.transformers_models import MODEL_TYPES
from gemd_plugin.errors import DataError, ModelWarning
from tests.photo_helpers import class_folders

transformers = pytest.importorskip("transformers")

NETWORK = """
from torch import nn

def make(width=4):
    return nn.Sequential(nn.Conv2d(3, width, 3, 4), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, 2))

def grey():
    return nn.Sequential(nn.Conv2d(1, 4, 3, 4), nn.ReLU())

def fixed():
    import torch
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()

def named(slope=1.0):
    import gemd_plugin
    backbone = gemd_plugin.create_backbone("resnet12", widths=[4], image_size=16)
    backbone.network.layer1.register_forward_hook(lambda module, inputs, output: slope * output)
    return backbone

def maml():
    return nn.Sequential(make(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(4, track_running_stats=False))
"""
EPISODES = ("--ways", 2, "--shots", 1, "--queries", 1, "--episodes", 2, "--quiet")
TRAINING = ("--steps", 2, "--batch-size", 4, "--validations", 0, "--image-size", 32, "--workers", 0, "--quiet")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos", count=3)
    (tmp_path / "my_nets.py").write_text(NETWORK)
    yield
    sys.modules.pop("my_nets", None)


def succeeds(result):
    assert result[0] == 0, result[2]
    return result[1]


def labels(printed):
    return [row["label"] for row in csv.DictReader(printed.splitlines())]


@pytest.mark.exports
@pytest.mark.slow
def test_a_function_serves_training_evaluation_and_shipping(project, gemd):
    mine = ("--backbone", "my_nets:make:width=6")
    succeeds(gemd("pretrain", "photos", "--out", "run", "--generations", 1, "--head", "protonet", *mine, *TRAINING))
    short = ("--steps", 2, "--validations", 0, "--workers", 0, *EPISODES[:6], "--quiet")
    succeeds(gemd("metatrain", "photos", "--checkpoint", "run", "--out", "meta", *mine, *short))
    succeeds(gemd("eval", "photos", "--checkpoint", "meta", *mine, *EPISODES))
    succeeds(gemd("fit", "photos", "--checkpoint", "meta", *mine, "--quiet"))
    assert labels(succeeds(gemd("predict", "model.safetensors", "photos/red", *mine))) == ["red"] * 3
    succeeds(gemd("export", "model.safetensors", "--out", "model.onnx", *mine))

    del sys.modules["my_nets"]
    (recipe := gp.files.user_path("recipe.yaml")).write_text("format_version: 1\nbackbone: my_nets:make")
    for words in (
        ("eval", "photos", "--checkpoint", "meta", *EPISODES),
        ("predict", "model.safetensors", "photos"),
        ("eval", "--experiment", "results.json", "--out", "again.json"),
        ("pretrain", "photos", "--recipe", recipe, "--out", "other", *TRAINING),
    ):
        status, _, said = gemd(*words)
        assert status == 1 and "--backbone my_nets:make" in said and "my_nets" not in sys.modules


def test_a_function_takes_a_state_dict(project):
    network = gp.create_backbone("my_nets:make").network
    torch.save(network.state_dict(), "weights.pt")
    loaded = gp.create_backbone("my_nets:make", checkpoint_path="weights.pt")
    assert_close(loaded.network.state_dict(), network.state_dict())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_nets:make", "cannot be imported"),
        ("my_nets:mak", "no attribute 'mak'"),
        ("my_nets:make:depth=2", "unexpected keyword"),
        ("my_nets:nn", "not a function"),
        ("collections:Counter", "must return a torch.nn.Module"),
    ],
)
def test_a_bad_function_is_explained(project, gemd, name, cause):
    status, _, said = gemd("eval", "photos", "--backbone", name, *EPISODES)
    assert status == 1 and cause in said


STOCK = {
    "ConvBase": {"hidden": 8, "max_pool": True},
    "CNN4Backbone": {"hidden_size": 8, "layers": 3, "max_pool_factor": 1},
    "CNN4": {"output_size": 3, "hidden_size": 8},
    "OmniglotCNN": {"hidden_size": 8},
    "OmniglotFC": {"input_size": 784, "output_size": 3, "sizes": [16, 8]},
    "ResNet12Backbone": {"wider": False, "avg_pool": False},
    "ResNet12": {"output_size": 3},
    "WRN28Backbone": {},
}


@pytest.mark.learn2learn
@pytest.mark.parametrize("name", STOCK)
@pytest.mark.slow
def test_learn2learns_networks_load_without_being_named(tmp_path, name):
    from learn2learn.vision import models

    model = gp.FewShotModel(getattr(models, name)(**STOCK[name]), "gemd_t").eval()
    gp.save_checkpoint(model, tmp_path / "m.safetensors")
    loaded, blank = gp.load_checkpoint(tmp_path / "m.safetensors"), model.backbone.blank_image()
    images = torch.rand(2, *blank.shape[1:])
    assert_close(loaded.features(images), model.features(images))


@pytest.mark.learn2learn
@pytest.mark.exports
@pytest.mark.slow
def test_a_model_from_a_learn2learn_script_is_evaluated_and_shipped(project, gemd):
    from learn2learn.vision.models import CNN4Backbone

    gp.save_checkpoint(gp.FewShotModel(network := CNN4Backbone(8), "protonet"), "m.safetensors")
    succeeds(gemd("eval", "photos", "--checkpoint", "m.safetensors", *EPISODES))
    succeeds(gemd("fit", "photos", "--checkpoint", "m.safetensors", "--quiet"))
    succeeds(gemd("export", "model.safetensors", "--out", "model.onnx"))
    stock = "learn2learn.vision.models:CNN4Backbone:hidden_size=8"
    succeeds(gemd("pretrain", "photos", "--backbone", stock, "--out", "run", *TRAINING))
    network[0].relu = torch.nn.GELU()
    gp.save_checkpoint(gp.FewShotModel(network, "protonet"), "m.safetensors")
    with pytest.raises(DataError, match="module of your own"):
        gp.load_checkpoint("m.safetensors")


def tiny_config(model_type):
    if model_type in ("resnet", "regnet", "convnext", "convnextv2"):
        return transformers.AutoConfig.for_model(
            model_type, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, groups_width=4
        )
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    registers = {"num_register_tokens": 2} if model_type in ("dinov2_with_registers", "dinov3_vit") else {}
    return transformers.AutoConfig.for_model(model_type, image_size=32, patch_size=8, **sizes, **registers)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_stages_are_transformers_own_outputs(tmp_path, model_type):
    model, images = transformers.AutoModel.from_config(tiny_config(model_type)).eval(), torch.randn(2, 3, 32, 32)
    expected = model(images)
    stages = gp.create_backbone(model).stages(images)
    last = expected.last_hidden_state
    assert_close(stages[-1], last if last.ndim == 4 else last[:, -16:].mT.reshape(2, 16, 4, 4))
    assert {-3, -2, -1} <= stages.keys() and ("token" in stages) == (last.ndim == 3 and last.shape[1] > 16)
    if "token" in stages:
        assert_close(stages["token"].flatten(1), expected.pooler_output if "clip" in model_type else last[:, 0])

    model.save_pretrained(tmp_path / "folder")
    (tmp_path / "folder/preprocessor_config.json").write_text(json.dumps({"size": {"height": 32, "width": 32}}))
    gp.save_checkpoint(gp.FewShotModel(tmp_path / "folder", "gemd_multi"), tmp_path / "m.safetensors")
    loaded = gp.load_checkpoint(tmp_path / "m.safetensors")
    assert_close(loaded.backbone.stages(images), stages)
    assert loaded.backbone(torch.randn(1, 3, 64, 64)).shape[2] == 2 * stages[-1].shape[2]


@pytest.mark.exports
@pytest.mark.slow
def test_a_whole_clip_model_is_fitted_trained_and_exported(project, gemd):
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=tiny_config("clip_vision_model"))
    )
    model.save_pretrained("clip")
    gp.files.write_text("clip/preprocessor_config.json", '{"size": 32, "crop_size": 32, "do_center_crop": true}')
    images = torch.randn(1, 3, 32, 32)
    assert_close(gp.create_backbone("clip").eval()(images), gp.create_backbone(model).eval()(images))
    succeeds(gemd("eval", "photos", "--backbone", "clip", "--finetune", "second_conv:steps=1", *EPISODES))
    succeeds(gemd("pretrain", "photos", "--backbone", "clip", "--out", "run", *TRAINING))
    succeeds(gemd("fit", "photos", "--checkpoint", "run", "--quiet"))
    succeeds(gemd("export", "model.safetensors", "--out", "model.onnx"))


def test_a_file_of_revision_2_keeps_its_function():
    model, images = transformers.AutoModel.from_config(tiny_config("resnet")).eval(), torch.randn(2, 3, 64, 64)
    assert gp.create_backbone(model, revision=2).stages(images).keys() == {-1, "vector"}
    assert gp.create_backbone("resnet12").revision == 2


def test_other_kinds_of_model_are_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(DataError, match="type bert"):
        gp.create_backbone(tmp_path)


def test_without_transformers_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"gemd-plugin\[transformers\]"):
        gp.create_backbone("google/siglip-base-patch16-224")


def test_a_file_runs_the_function_that_is_given_and_says_if_it_is_another(project):
    model = gp.FewShotModel("my_nets:named:slope=2", "protonet").eval()
    gp.save_checkpoint(model, "m.safetensors")
    images = torch.rand(2, 3, 16, 16)
    assert_close(
        gp.load_checkpoint("m.safetensors", backbone="my_nets:named:slope=2").features(images), model.features(images)
    )
    with pytest.warns(ModelWarning, match="give --backbone my_nets:named:slope=2"):
        other = gp.load_checkpoint("m.safetensors", backbone="my_nets:named")
    assert other.backbone.function == "my_nets:named"
    with pytest.raises(DataError, match="my_nets:named:slope=2"):
        gp.load_checkpoint("m.safetensors")


def test_batch_statistics_are_told(project, gemd):
    status, _, said = gemd("eval", "photos", "--backbone", "my_nets:maml", "--head", "rfs", "protonet", *EPISODES)
    assert status == 0 and "depend on the other images" in said
    status, _, said = gemd("fit", "photos", "--backbone", "my_nets:maml")
    assert status == 1 and "cannot classify a single photo" in said


def test_training_says_when_a_function_overrules_random_weights(project, gemd):
    words = ("pretrain", "photos", "--head", "protonet", "--generations", 1, *TRAINING)
    said = gemd(*words, "--backbone", "my_nets:fixed", "--pretrained", "false", "--out", "fixed")[2]
    assert "does not make the weights random" in said and "not afresh" in said
    assert "not afresh" not in gemd(*words, "--backbone", "my_nets:make", "--out", "random")[2]


@pytest.mark.exports
@pytest.mark.slow
def test_a_grey_network_is_exported(project, gemd):
    succeeds(gemd("fit", "photos", "--backbone", "my_nets:grey", "--head", "protonet", "--quiet"))
    succeeds(gemd("export", "model.safetensors", "--backbone", "my_nets:grey"))


def test_a_stated_preprocessing_keeps_the_size_of_training(project):
    model = gp.FewShotModel("my_nets:make", "protonet")
    model.features(torch.rand(2, 3, 28, 28)).sum().backward()
    gp.save_checkpoint(model, "m.safetensors", preprocessing={"mean": 1, "std": -1})
    assert gp.load_checkpoint("m.safetensors", backbone="my_nets:make").preprocessing.size == 28


@pytest.mark.parametrize("settings", [{"rescale_factor": 1 / 127.5}, {"do_rescale": False}, {"do_normalize": False}])
@pytest.mark.parametrize("file", ["preprocessor_config.json", "processor_config.json"])
def test_an_image_processors_scaling_is_followed(tmp_path, settings, file):
    transformers.AutoModel.from_config(tiny_config("vit")).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **settings)
    content = json.loads(processor.to_json_string())
    (tmp_path / file).write_text(json.dumps(content if file.startswith("pre") else {"image_processor": content}))
    picture = Image.new("RGB", (32, 32), (255, 100, 7))
    expected = processor(picture, return_tensors="pt")["pixel_values"][0].float()
    assert_close(gp.create_backbone(tmp_path).preprocessing(picture), expected)


def test_a_grey_model_of_transformers_gets_grey_images(tmp_path):
    config = tiny_config("vit")
    config.num_channels = 1
    assert gp.create_backbone(transformers.AutoModel.from_config(config)).blank_image().shape[1] == 1
