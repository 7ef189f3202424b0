"""The model that runs is the one that the user asked for, or she is told how it differs. `layer=` picks the maps."""

import copy
import threading

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import gemd_plugin as gp
from gemd_plugin.errors import DataError, ModelWarning
from tests.photo_helpers import labelled

pytestmark = pytest.mark.filterwarnings("error::gemd_plugin.errors.GemdWarning")
QUICK = {"episodes": 2, "cache": False, "progress": False, "protocol": {"shots": 1, "queries": 2}}


def for_28_px():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Flatten(), nn.Linear(4 * 13 * 13, 6))


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.conv, self.ending = nn.Conv2d(3, 4, 3, 2), ending

    def forward(self, images):
        return self.ending(self.conv(images))


class TwoBranches(nn.Module):
    def __init__(self, join=lambda first, second: torch.cat([first, second], 1)):
        super().__init__()
        self.colour = nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU())
        self.shape = nn.Sequential(nn.Conv2d(3, 5, 3, 2), nn.ReLU())
        self.join = join

    def forward(self, images):
        return self.join(self.colour(images).mean((2, 3)), self.shape(images).mean((2, 3)))


def output_of(network, layer, images):
    """The oracle: a plain hook."""
    outputs = []
    with network.get_submodule(layer).register_forward_hook(lambda *call: outputs.append(call[2].clone())):
        network(images)
    return outputs[0]


@pytest.mark.parametrize("size", [None, 32])
def test_a_last_layer_for_another_size_is_an_error_that_names_the_size(size):
    message = f"fail on images of {size or 84}x{size or 84} px.*image_size"
    with pytest.raises(ValueError, match=message):
        gp.evaluate("digits", "protonet", for_28_px(), image_size=size, **QUICK)
    with pytest.raises(ValueError, match=message):
        gp.ImageClassifier(for_28_px(), "rfs", image_size=size, verbose=False).fit(*labelled())


@pytest.mark.parametrize(
    "ending", [lambda x: x.view(-1, 4 * 13 * 13), lambda x: x.reshape(-1, 4)], ids=["fails", "mixes"]
)
def test_so_is_a_view_for_another_size(ending):
    with pytest.raises(ValueError, match="20x24 px"):
        gp.FewShotModel(Ending(ending), "protonet").describe(torch.rand(2, 3, 20, 24))


def test_at_its_own_size_the_last_layer_counts():
    network, images = for_28_px(), torch.rand(3, 3, 28, 28)
    model = gp.FewShotModel(network, "protonet")
    assert_close(model.describe(images), network(images))
    assert model.head.in_channels == 4  # it is not changed behind the user's back
    before = gp.evaluate("digits", "protonet", network, image_size=28, **QUICK)["results"][0]["mean"]
    nn.init.zeros_(network[2].weight)
    after = gp.evaluate("digits", "protonet", network, image_size=28, **QUICK)["results"][0]["mean"]
    assert before > 30 and after == pytest.approx(20)


def test_a_new_checkpoint_does_not_replace_the_last_layer_either(tmp_path):
    gp.save_checkpoint(gp.FewShotModel(for_28_px(), "protonet"), tmp_path / "m")
    with pytest.raises(ValueError, match="32x32 px"):
        gp.load_checkpoint(tmp_path / "m", backbone=for_28_px()).describe(torch.rand(1, 3, 32, 32))


def test_a_replaced_pooling_window_is_told():
    network, images = Ending(nn.Sequential(nn.AvgPool2d(13), nn.Flatten())), torch.rand(2, 3, 12, 12)
    with pytest.warns(ModelWarning, match=r"12x12 px.*window \[13, 13\]"):
        assert_close(gp.FewShotModel(network, "protonet").describe(images), network.conv(images).mean((2, 3)))


def test_convolutions_that_do_not_run_are_told():
    decoder = nn.Sequential(nn.Flatten(), nn.Linear(4 * 13 * 13, 18), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 7, 1))
    with pytest.warns(ModelWarning, match="1 of its convolutions do not run"):
        gp.FewShotModel(Ending(decoder), "gemd_t")
    assert gp.FewShotModel(Ending(decoder), "gemd_t", image_size=28).backbone.out_channels == 7


@pytest.mark.parametrize("join", [lambda a, b: torch.cat([a, b], 1), torch.add, lambda a, b: b.clone().mul_(a)])
def test_a_branch_that_is_left_out_is_named(join):
    network = TwoBranches(join)
    for head in ("gemd_t", gp.create_head("gemd_t", 5)):
        with pytest.warns(ModelWarning, match=r"only one: the output of its layer 'shape'.*'colour'.*layer="):
            gp.FewShotModel(network, head)
    with pytest.warns(ModelWarning, match="'colour'"), torch.inference_mode():
        gp.evaluate("digits", "gemd_t:steps=2", network, image_size=8, **QUICK)


def test_pooling_several_depths_leaves_out_the_earlier_ones():
    last = nn.Conv2d(4, 6, 3)
    with pytest.warns(ModelWarning, match="branch that starts at earlier maps"):
        gp.FewShotModel(Ending(lambda x: torch.cat([x.mean((2, 3)), last(x).mean((2, 3))], 1)), "gemd_t")


def test_nothing_is_left_out_of_a_vector_or_a_chosen_layer():
    network, images = TwoBranches(), torch.rand(2, 3, 9, 9)
    assert_close(gp.FewShotModel(network, "protonet").describe(images), network(images))
    assert_close(gp.FewShotModel(network, "gemd_t", layer="colour").features(images), network.colour(images))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"])
def test_shortcuts_and_gates_are_no_branches(name):
    assert gp.FewShotModel(torchvision.models.get_model(name), "gemd_t").backbone.positions > 1


def test_printing_a_model_shows_the_tensor_that_was_taken():
    assert "maps [4, 13, 13] of Sequential at 28 px: the output of its layer '0'" in repr(
        gp.FewShotModel(for_28_px(), "gemd_t", image_size=28)
    )
    assert "the vector that Sequential returns" in repr(gp.FewShotModel(for_28_px(), "protonet"))


def test_a_layers_output_is_taken_before_anything_changes_it():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(9, 2))
    images = torch.randn(2, 3, 10, 12)
    assert torch.equal(gp.create_backbone(network, layer="0")(images), network[0](images))
    assert network[2].num_batches_tracked == 0 and not network[0]._forward_hooks


def test_a_layer_of_a_named_network():
    backbone, images = gp.create_backbone("test_resnet", layer="layer2").eval(), torch.rand(2, 3, 32, 32)
    assert torch.equal(backbone(images), output_of(backbone.network, "layer2", images))
    assert gp.FewShotModel("test_resnet", "gemd_multi", layer="layer2").head.stages == (-1,)


@pytest.mark.parametrize("size", [32, 48])
def test_tokens_become_maps(size):
    network = timm.create_model("test_vit", img_size=32, reg_tokens=2).eval()
    images = torch.rand(2, 3, size, size)
    maps = gp.create_backbone(network, layer="norm")(images)
    assert maps.shape == (2, 64, size // 16, size // 16)
    assert_close(maps, gp.create_backbone(network)(images))


def test_channels_last_maps_are_turned():
    network = torchvision.models.SwinTransformer([4, 4], 6, [1, 1], [1, 1], [2, 2]).eval()
    images = torch.rand(2, 3, 16, 16)
    for layer in ("features.0.1", "features.1", "features.3"):
        maps = gp.create_backbone(network, layer=layer)(images)
        assert torch.equal(maps, output_of(network, layer, images).permute(0, 3, 1, 2))
    with pytest.raises(ValueError, match="second or last"):
        gp.create_backbone(network, layer="features.1")(torch.rand(1, 3, 24, 24))


def test_a_vector_layer_serves_a_pooled_head_and_warns_the_others():
    network, images = for_28_px(), torch.rand(2, 3, 28, 28)
    assert_close(gp.FewShotModel(network, "protonet", layer="2").describe(images), network(images))
    with pytest.warns(ModelWarning, match="needs feature maps"):
        gp.FewShotModel(network, "gemd_t", layer="2")


def unused_layer():
    network = TwoBranches()
    network.spare = nn.ReLU()
    return network


@pytest.mark.parametrize(
    ("network", "layer", "message"),
    [
        (TwoBranches, "color", "no layer 'color'. Did you mean 'colour'"),
        (for_28_px, 0, "as text"),
        (for_28_px, "", "no layer"),
        (unused_layer, "spare", "never calls"),
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 1), *[nn.ReLU()] * 2), "2", "runs 2 times"),
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.Flatten(2)), "1", "neither maps"),
    ],
)
def test_a_bad_layer_is_refused(network, layer, message):
    with pytest.raises(ValueError, match=message):
        gp.FewShotModel(network(), "protonet", layer=layer)


@pytest.mark.parametrize("named", [False, True])
def test_files_and_copies_keep_the_layer(named, tmp_path):
    backbone = gp.create_backbone(
        "test_resnet" if named else TwoBranches(), layer="layer1" if named else "colour", image_size=16
    )
    model, images = gp.FewShotModel(backbone, "gemd_t:steps=2").eval(), torch.rand(2, 3, 16, 16)
    modules = {} if named else {"backbone": TwoBranches()}
    gp.save_checkpoint(model, tmp_path / "m")
    for other in (copy.deepcopy(model), gp.load_checkpoint(tmp_path / "m", **modules)):
        assert torch.equal(other.describe(images), model.describe(images))

    photos, labels = labelled()
    classifier = gp.ImageClassifier(backbone, "gemd_t:steps=2", verbose=False).fit(photos, labels)
    classifier.save(tmp_path / "c")
    assert_close(
        gp.ImageClassifier.load(tmp_path / "c", **modules).predict_proba(photos), classifier.predict_proba(photos)
    )


def test_a_file_without_a_layer_refuses_one(tmp_path):
    gp.save_checkpoint(gp.FewShotModel(TwoBranches(), "protonet"), tmp_path / "m")
    with pytest.raises(DataError, match="without layer='colour'"):
        gp.load_checkpoint(tmp_path / "m", backbone=gp.create_backbone(TwoBranches(), layer="colour"))


def test_two_layers_of_one_network_share_no_cached_maps():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Hardtanh(5, 6))  # the second layer's output is constant
    settings = QUICK | {"cache": True, "image_size": 8}
    first, second = (
        gp.evaluate("digits", "protonet", gp.create_backbone(network, layer=layer), **settings) for layer in "01"
    )
    assert first["results"][0]["accuracies"] != second["results"][0]["accuracies"] == pytest.approx([20, 20])


def test_layers_after_the_chosen_one_get_a_zero_gradient():
    model = gp.FewShotModel(for_28_px(), "protonet", layer="0")
    gradients = torch.autograd.grad(model.features(torch.rand(2, 3, 8, 8)).sum(), list(model.parameters()))
    assert gradients[0].any() and not gradients[-1].any()


def test_another_thread_gets_the_whole_network():
    network, images, outputs = for_28_px(), torch.rand(2, 3, 28, 28), []
    backbone = gp.create_backbone(network, layer="1")

    def run_in_another_thread(*_):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=lambda: outputs.append(network(images)))
            thread.start()
            thread.join()

    network[0].register_forward_hook(run_in_another_thread)
    assert backbone(images).shape == (2, 676, 1, 1) and outputs[0].shape == (2, 6)
