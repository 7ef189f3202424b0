import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import gemd_plugin as gp
from gemd_plugin.assembly import LoadedBackbone, assemble, assemble_head, load_backbone
from gemd_plugin.devices import choose_device
from gemd_plugin.errors import DownloadError
from gemd_plugin.specs import parse_spec


def tiny():
    return gp.create_backbone("resnet12", widths=(4, 8, 12, 16), image_size=24)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("resnet12", {}, (640, 10, 10)),
        ("resnet12", {"downsample": "keep"}, (640, 5, 5)),
        ("resnet12", {"widths": (2, 2, 2, 4), "pools": 2, "image_size": 32}, (4, 8, 8)),
        ("resnet18_meta_dataset", {}, (512, 11, 11)),
        ("resnet18_meta_dataset", {"downsample": "keep"}, (512, 6, 6)),
        ("resnet18", {}, (512, 14, 14)),
        ("resnet10t", {"image_size": 80}, (512, 5, 5)),
        ("test_convnext", {"image_size": 64}, (64, 2, 2)),
        ("test_efficientnet", {"image_size": 64}, (256, 2, 2)),
        ("test_vit", {"image_size": 48}, (64, 3, 3)),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1), "embed_dim": 24}, (192, 7, 7)),
    ],
)
def test_map_shapes(name, options, shape):
    backbone = gp.create_backbone(name, **options).eval()
    size = backbone.preprocessing.size
    with torch.no_grad():
        assert backbone(torch.rand(1, 3, size, size)).shape == (1, *shape)
    assert backbone.out_channels == shape[0]


def test_the_resnets_are_timm_models():
    gp.create_backbone  # noqa: B018 (its import registers them)
    network = timm.create_model("resnet18_meta_dataset", num_classes=0)
    assert sum(parameter.numel() for parameter in network.parameters()) == 11_171_904
    stages = timm.create_model("resnet12", features_only=True, widths=(4, 8, 12, 16))(torch.rand(1, 3, 32, 32))
    assert [maps.shape[1] for maps in stages] == [4, 8, 12, 16]


def test_dilation_keeps_the_networks_function():
    dilated, kept = (gp.create_backbone("resnet18", downsample=how).eval() for how in ("dilate", "keep"))
    for parameter in kept.parameters():
        nn.init.normal_(parameter, 0.5 * (parameter.ndim == 1), 0.03)
    dilated.load_state_dict(kept.state_dict())
    images = torch.rand(1, 3, 64, 64)
    assert_close(dilated(images)[:, :, ::2, ::2], kept(images), rtol=1e-4, atol=1e-5)


def test_a_vits_tokens_are_normalised_and_kept_apart():
    backbone = gp.create_backbone("test_vit", image_size=32, reg_tokens=2).eval()
    images = torch.rand(2, 3, 32, 32)
    tokens, stages = backbone.network.forward_features(images), backbone.stages(images)
    assert_close(stages["token"].flatten(1), tokens[:, 0])
    assert_close(stages[-1].flatten(2).mT, tokens[:, 3:])
    assert gp.FewShotModel(backbone, "gemd_multi").head.stages == ("middle", -2, -1, "token")
    assert gp.FewShotModel(backbone, "rfs:stages=token").features(images).shape == (2, 64, 1, 1)


def test_pretrained_weights_come_with_their_preprocessing():
    backbone = gp.create_backbone("resnet18.a1_in1k")
    settings = backbone.preprocessing
    assert (settings.size, settings.crop_fraction, settings.mean) == (224, 0.95, (0.485, 0.456, 0.406))
    assert_close(backbone.network.conv1.weight, timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "facebook/dinov2-small"])
def test_a_failed_download_names_the_model_and_the_remedy(name, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(DownloadError, match=f"{name}.*HF_HOME"):
        gp.create_backbone(name, pretrained=True, **({"depth": 1} if "dino" in name else {}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gp.create_backbone("resnet81"), "Did you mean.*resnet18"),
        (lambda: gp.create_backbone("resnet18.nothing"), "Unknown backbone"),
        (lambda: gp.create_backbone("resnet12", pretrained=True), "No pretrained weights"),
        (lambda: gp.create_backbone("resnet12", depht=3), "depht"),
        (lambda: gp.create_backbone("test_vit", downsample="remove"), "keep"),
        (lambda: gp.create_backbone("resnet12", image_size=10**6), "image size"),
        (lambda: tiny()(torch.rand(2, 5, 24, 24)), r"\[N, 3, H, W\]"),
        (lambda: gp.FewShotModel(nn.Flatten(2), "rfs"), "must return maps"),
        (lambda: gp.FewShotModel(tiny(), "rfs")(torch.rand(1, 3, 24, 24)), "fit_"),
        (lambda: gp.FewShotModel(tiny(), "rfs:stages=token"), "Unknown stage"),
        (lambda: gp.FewShotModel(tiny(), "gemd_t:dim"), "option=value"),
        (lambda: gp.FewShotModel("test_vit", "deepemd", image_size=2048), "at most"),
        (lambda: load_backbone(tiny(), "model.safetensors"), "checkpoint model.safetensors does not exist"),
        (lambda: tiny().preprocessing.updated({"std": [1, 0, 1]}), "three numbers"),
        (lambda: choose_device("gpu"), "auto, cpu, cuda"),
        (lambda: choose_device("cuda:99"), "GPUs"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_backbone_without_weights_is_seeded_and_announced():
    with pytest.warns(UserWarning, match="random"):
        first, second = (load_backbone("resnet12", widths=(4, 4, 4, 4)).backbone for _ in range(2))
    assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_users_module(channels, flat):
    module = nn.Sequential(nn.Conv2d(channels, 6, 3), nn.BatchNorm2d(6))
    if flat:
        module.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    model = gp.FewShotModel(module, "gemd_multi")
    assert module.training and module[1].num_batches_tracked == 0
    images = torch.rand(4, channels, 9, 9)
    assert model.eval().fit_(images, [8, 6, 4, 2])(images).argmax(1).tolist() == [3, 2, 1, 0]


def test_specs():
    assert parse_spec("a:b=1, c=None,d=1e-3,e=[-2,token],f=exact,g=TRUE") == (
        "a",
        {"b": 1, "c": None, "d": 0.001, "e": [-2, "token"], "f": "exact", "g": True},
    )


def test_a_trained_reduction_passes_to_other_heads():
    backbone = tiny()
    trained = assemble_head("gemd_t:dim=6,reduction=conv_bn,iterations=3", backbone, training=True)
    for spec in ("gemd_t", "gemd_m", "deepbdc:dim=6"):
        assert_close(assemble_head(spec, backbone, trained).reduction.state_dict(), trained.reduction.state_dict())
    assert assemble_head("gemd_t", backbone, trained).options["iterations"] == 3
    assert assemble_head("gemd_t:dim=8", backbone, trained).options["reduction"] == "orthogonal"


def test_arguments_stay_as_they_were():
    backbone, head = tiny(), gp.create_head("gemd_t", 16, dim=4, reduction="conv_bn")
    generator = torch.get_rng_state()
    assert gp.FewShotModel(backbone, "protonet", image_size=32).preprocessing.size == 32
    model = assemble(load_backbone(backbone, image_size=16), head).double()
    assert (model.preprocessing.size, backbone.preprocessing.size) == (16, 24)
    assert backbone.training and head.training and backbone.like.dtype == torch.float32
    assemble(load_backbone(backbone), "gemd_t:reduction=conv_bn")
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_model_for_training_learns_its_reduction():
    first = assemble(LoadedBackbone(tiny()), "gemd_t:dim=4", training=True, new_reduction="conv_bn_relu")
    assert first.head.options["reduction"] == "conv_bn_relu"
    later = assemble(LoadedBackbone(first.backbone, first.head), "gemd_m", training=True)
    assert_close(later.head.reduction.state_dict(), first.head.reduction.state_dict())
