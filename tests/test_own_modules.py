"""A user's module gives the head its last maps, however it ends."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gemd_plugin as gp
from gemd_plugin.errors import DataError


class Network(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2))
        self.ending = ending

    def forward(self, images):
        return self.ending(self.trunk(images))


ENDINGS = {
    "flatten": nn.Flatten(),
    "pool": nn.AdaptiveAvgPool2d(1),
    "coarse pool": nn.Sequential(nn.AdaptiveMaxPool2d(2), nn.Flatten()),
    "window for other images": nn.Sequential(nn.AvgPool2d(42), nn.Flatten(), nn.Dropout()),
    "projection": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 5, 1), nn.Flatten(), nn.Linear(5, 4)),
    "classifier for other images": nn.Sequential(nn.Flatten(), nn.Linear(6 * 42 * 42, 2)),
    "view": lambda x: x.view(x.size(0), -1),
    "view for other images": lambda x: x.view(-1, 6 * 42 * 42),
    "mean": lambda x: x.mean([2, 3]),
    "two means": lambda x: x.mean(-1).mean(-1),
    "mean of tokens": lambda x: x.flatten(2).transpose(1, 2).mean(1),
    "channels last": lambda x: x.permute(0, 2, 3, 1).contiguous().amax((1, 2)),
    "squeeze": lambda x: F.avg_pool2d(x, kernel_size=x.shape[2:]).squeeze(),
    "generalised mean": lambda x: F.normalize(F.adaptive_avg_pool2d(x.pow(3), 1).flatten(1).pow(1 / 3)),
    "attention": lambda x: torch.einsum("nchw,nahw->nc", x, x.sum(1, keepdim=True).sigmoid()),
    "both pools": lambda x: torch.cat([x.mean((2, 3)), x.amax((2, 3))], 1),
    "vector and logits": lambda x: (x.mean((2, 3)), x.mean((2, 3))[:, :2]),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.filterwarnings("error")
def test_the_maps_are_found_at_any_size(ending):
    network = Network(ENDINGS[ending])
    model = gp.FewShotModel(network, "gemd_t")
    assert network.training and network.trunk[1].num_batches_tracked == 0
    for images in (torch.rand(3, 3, 12, 12), torch.rand(1, 3, 8, 14)):
        assert torch.equal(model.eval().features(images), network.trunk(images))


def test_a_gate_inside_the_network_is_not_its_end():
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.Sigmoid())
    network, images = Network(lambda x: (x * gate(x)).mean((2, 3))).eval(), torch.rand(2, 3, 8, 8)
    maps = network.trunk(images)
    assert torch.equal(gp.create_backbone(network)(images), maps * gate(maps))


def test_a_transformers_patch_tokens_are_its_maps():
    from torchvision.models import VisionTransformer

    network, images = VisionTransformer(32, 8, 1, 2, 8, 8).eval(), torch.rand(2, 3, 32, 32)
    tokens = []
    network.encoder.register_forward_hook(lambda *call: tokens.append(call[2]))
    maps = gp.FewShotModel(network, "gemd_t").features(images)
    assert maps.shape == (2, 8, 4, 4) and torch.equal(maps.flatten(2).mT, tokens[-1][:, 1:])


def test_a_pooled_head_keeps_the_modules_own_vector():
    network = Network(nn.Flatten()).eval()
    for head in ("protonet", gp.create_head("protonet", 6 * 4 * 4)):
        model = gp.FewShotModel(network, head)
        for images in (torch.rand(3, 3, 8, 8), torch.rand(3, 3, 12, 12)):
            vectors = network(images)
            assert_close(model.fit_(images[:2], [0, 1])(images[2:]), -(torch.cdist(vectors[2:], vectors[:2]) ** 2))
    assert gp.FewShotModel(network, "protonet:stages=-1").features(images).shape == (3, 6, 6, 6)
    assert gp.FewShotModel(network, gp.create_head("gemd_t", 6)).features(images).shape == (3, 6, 6, 6)


def test_maps_of_one_position_never_pass_in_silence():
    with pytest.warns(UserWarning, match=r"none were found in Sequential.*returns maps"):
        model = gp.FewShotModel(nn.Sequential(nn.Flatten(), nn.Linear(100, 4)), "gemd_t:steps=2")
    with pytest.warns(UserWarning, match="one position"):
        model.fit_(torch.rand(2, 1, 10, 10), [0, 1])
    strided = gp.FewShotModel(nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 5, 3, 2, 1), nn.Flatten()), "gemd_t")
    with pytest.warns(UserWarning, match="larger images"):
        strided.describe(torch.rand(2, 3, 8, 8))


def test_a_failure_before_the_last_maps_is_not_hidden():
    with pytest.raises(ValueError, match=r"fails on an image.*channels"):
        gp.FewShotModel(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(5, 4, 3), nn.Flatten()), "gemd_t")


@pytest.mark.parametrize("head", ["gemd_t:steps=5", "protonet"])
def test_copies_and_checkpoints_give_the_same_features(head, tmp_path):
    model, images = gp.FewShotModel(Network(nn.Flatten()), head).eval(), torch.rand(2, 3, 12, 12)
    gp.save_checkpoint(model, tmp_path / "m")
    with pytest.raises(DataError, match="backbone="):
        gp.load_checkpoint(tmp_path / "m")
    twin = copy.deepcopy(model)
    for other in (twin, gp.load_checkpoint(tmp_path / "m", backbone=Network(nn.Flatten()))):
        assert torch.equal(other.describe(images), model.describe(images))
    twin.backbone.network.trunk[0].weight.data.neg_()
    assert not torch.equal(twin.features(images), model.features(images))


def test_weights_after_the_maps_get_a_zero_gradient():
    model = gp.FewShotModel(Network(copy.deepcopy(ENDINGS["projection"])), "gemd_t")
    gradients = torch.autograd.grad(model.features(torch.rand(2, 3, 8, 8)).square().sum(), list(model.parameters()))
    assert gradients[0].any() and not gradients[-1].any()


def test_a_backbone_without_weights_follows_the_model():
    model = gp.FewShotModel(nn.AvgPool2d(4), "protonet").to("meta", torch.float64)
    prepared = model.backbone.prepared(torch.rand(1, 3, 8, 8))
    assert (prepared.device.type, prepared.dtype) == ("meta", torch.float64)


LEARN2LEARN = {
    "CNN4Backbone": (lambda m: m.CNN4Backbone(8), {84: (8, 5, 5), 32: (8, 2, 2), 28: (8, 3, 3)}),
    "CNN4": (lambda m: m.CNN4(5, 8), {84: (8, 5, 5), 32: (8, 2, 2)}),
    "ConvBase": (lambda m: m.ConvBase(8, 3, max_pool=True), {32: (8, 2, 2), 28: (8, 3, 3)}),
    "OmniglotCNN": (lambda m: m.OmniglotCNN(5, 8), {28: (8, 2, 2)}),
    "OmniglotCNN.features": (lambda m: m.OmniglotCNN(5, 8).features, {28: (8, 2, 2)}),
    "ResNet12Backbone": (
        lambda m: m.ResNet12Backbone(dropblock_size=2),
        {84: (640, 5, 5), 32: (640, 2, 2), 112: (640, 7, 7)},
    ),
    "ResNet12": (lambda m: m.ResNet12(5, dropblock_size=2), {32: (640, 2, 2)}),
    "WRN28": (lambda m: m.WRN28(5), {84: (640, 21, 21), 32: (640, 8, 8)}),
}


@pytest.mark.parametrize("name", LEARN2LEARN)
@pytest.mark.learn2learn
def test_learn2learns_backbones(name):
    make, shapes = LEARN2LEARN[name]
    models = pytest.importorskip("learn2learn.vision.models")
    with torch.device("meta" if "Net12" in name or "WRN" in name else "cpu"):  # those are large
        model = gp.FewShotModel(make(models), "gemd_t").eval()
        for size, shape in shapes.items():
            assert model.features(torch.rand(2, 1, size, size)).shape == (2, *shape)


@pytest.mark.learn2learn
def test_a_fully_connected_network_needs_no_image_size():
    features = pytest.importorskip("learn2learn.vision.models").OmniglotFC(784, 5).features
    images = torch.rand(4, 1, 28, 28)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = gp.FewShotModel(features, "protonet")
        assert torch.equal(model.describe(images), features(images))
    assert model.preprocessing.size == 28
