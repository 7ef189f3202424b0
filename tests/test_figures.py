import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from torch import nn

import gemd_plugin as gp
from gemd_plugin.errors import DownloadError
from gemd_plugin.figures.drawing import SHEET, Panel, save_sheet
from gemd_plugin.figures.heat import class_activations, heat_map
from gemd_plugin.figures.matches import match_patches
from gemd_plugin.figures.positions import UndefinedFigureError
from gemd_plugin.heads.descriptors import MeanPool
from tests.photo_helpers import class_folders, classifier, labelled, photo, tiny_backbone

SIDE, CELL = 6, 8


def patchwise(head, **options):
    """A model whose features each see one cell alone, so the right answer is known exactly."""
    network = nn.Sequential(nn.Conv2d(3, 48, CELL, CELL), nn.ReLU())
    return gp.FewShotModel(network, head, image_size=SIDE * CELL, **options)


def noise(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (SIDE * CELL, SIDE * CELL, 3), dtype=np.uint8)


def fitted(model, colours=("blue", "green", "red"), labels=(7, 3, 5)):
    images = torch.stack([model.preprocessing(photo(colour, size=(48, 48))) for colour in colours])
    return model.eval().fit_(images, labels)


def red_top_right():
    picture = photo("blue", 1, (48, 48))
    picture.paste(photo("red", 1, (24, 24)), (24, 0))
    return picture


@pytest.mark.parametrize(
    "head", ["gemd_m", "deepemd", "deepemd:solver=ipot", "deepemd:solver=exact", "deepemd:variant=pyramid"]
)
def test_a_shifted_copy_matches_the_shifted_patches(head):
    pixels, model = noise(), patchwise(head)
    shifted = np.roll(pixels, (CELL, 2 * CELL), (0, 1))
    matches = match_patches(model, Image.fromarray(pixels), Image.fromarray(shifted))
    corners = (matches.boxes[:, :2] * SIDE).round().long()
    cells = slice(SIDE**2)
    assert corners[matches.best[cells]].tolist() == ((corners[cells] + torch.tensor([2, 1])) % SIDE).tolist()
    assert float(matches.flow.sum()) == pytest.approx(1, abs=1e-3)


def test_squares_of_one_colour_frame_the_same_content():
    pixels = noise()
    shifted = np.roll(pixels, (CELL, 2 * CELL), (0, 1))
    matches = match_patches(patchwise("gemd_m"), Image.fromarray(pixels), Image.fromarray(shifted))
    first, second = (np.asarray(picture) for picture in matches.draw(3))
    for colour in ((255, 45, 45), (255, 225, 25), (0, 229, 255)):
        here, there = (np.argwhere((drawn == colour).all(2)).mean(0) / len(drawn) for drawn in (first, second))
        assert (there - here) % 1 == pytest.approx([1 / SIDE, 2 / SIDE], abs=0.02)


@given(st.integers(0, 1000), st.sampled_from([(40, 6), (12, 30)]))
def test_gemd_m_sees_through_a_stretch_and_an_offset(seed, shape):
    # x -> Ax + b is the optimal transport whenever A is positive definite, singular covariances or not.
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(shape, generator=generator, dtype=torch.float64)
    basis = torch.linalg.qr(torch.randn(shape[1], shape[1], generator=generator, dtype=torch.float64)).Q
    order = torch.randperm(len(features), generator=generator)
    moved = (features @ (basis * torch.logspace(-0.5, 0.5, shape[1]) @ basis.T) + 20)[order]
    flow = gp.create_head("gemd_m", shape[1]).flow(features, moved)
    assert flow.argmax(1).tolist() == order.argsort().tolist()
    assert torch.cdist(features, moved).argmin(1).tolist() != order.argsort().tolist()


def test_the_drawn_patches_follow_a_shift_of_a_real_photo():
    try:
        backbone = gp.create_backbone("resnet18.a1_in1k")
    except DownloadError:
        pytest.skip("the weights of resnet18.a1_in1k cannot be had")
    backbone.preprocessing = replace(backbone.preprocessing, crop_fraction=1.0)
    scene = Image.fromarray(load_sample_image("china.jpg")).resize((160, 160))
    views = [ImageOps.expand(scene, (x, y, 64 - x, 64 - y), "grey") for x, y in ((8, 16), (56, 48))]
    for head in ("gemd_m", "deepemd"):
        matches = match_patches(gp.FewShotModel(backbone, head), *views)
        nodes = matches.typical(5)
        moves = (matches.boxes[matches.best[nodes]] - matches.boxes[nodes])[:, :2] * 224
        assert ((moves - torch.tensor([48, 32])).abs().amax(1) < 17).sum() >= 4, head


@pytest.mark.parametrize("variant", ["grid", "sampling"])
def test_crops_are_matched_and_heated_where_they_lie(variant):
    model = fitted(patchwise(f"deepemd:variant={variant},solver=exact"))
    picture = Image.fromarray(noise())
    matches = match_patches(model, picture, picture)
    assert matches.best.tolist() == list(range(13 if variant == "grid" else 9))
    assert (matches.boxes[:, :2] < matches.boxes[:, 2:]).all()
    values = heat_map(model, red_top_right(), 5).values
    assert values[:24, 24:].mean() > values[24:, :24].mean()


@pytest.mark.parametrize("head", ["gemd_m", "deepemd"])
def test_blank_pictures_give_finite_flows(head):
    blank = Image.new("RGB", (48, 48), "white")
    matches = match_patches(patchwise(head), blank, blank)
    assert matches.flow.isfinite().all()
    assert float(matches.flow.sum()) == pytest.approx(1, abs=1e-3)


def test_on_a_pooled_linear_head_it_is_the_classic_cam():
    maps, query = torch.rand(3, 5, 2, 4), torch.rand(1, 5, 2, 4)
    head = gp.create_head("protonet", 5, similarity="inner").fit_(maps, [0, 1, 2])
    weights = maps.mean((2, 3))
    expected = torch.einsum("c,chw->hw", weights[1] - (weights[0] + weights[2]) / 2, query[0]) / 8
    torch.testing.assert_close(class_activations(head, query, 1)[0][0], expected)


def test_gemd_ts_heat_adds_up_to_its_lead():
    model, picture = fitted(patchwise("gemd_t", steps=50)), red_top_right()
    logits = model(model.preprocessing(picture)[None])[0].detach()
    heat = heat_map(model, picture)
    assert heat.label == model.classes_[logits.argmax()]
    lead = logits.max() - (logits.sum() - logits.max()) / 2
    assert float(heat.values.mean()) == pytest.approx(float(lead), rel=1e-3)


@pytest.mark.parametrize("head", gp.list_heads())
def test_every_head_heats_the_part_that_shows_the_class(head):
    stripes = np.random.default_rng(0).normal(0, 6, (3, 48, 48, 3))
    signs = np.kron(np.random.default_rng(1).choice([-1, 1], (2, SIDE, SIDE)), np.ones((CELL, CELL)))
    waves = np.tile([-90, -90, 90, 90], 12)
    across, down = (signs[0] * waves)[..., None], (signs[1] * waves[:, None])[..., None]
    mixed = np.zeros((48, 48, 1))
    mixed[:24, 24:], mixed[24:, :24] = across[:24, 24:], down[24:, :24]
    pictures = [
        Image.fromarray((128 + a + b).astype(np.uint8)) for a, b in zip((across, down, mixed), stripes, strict=True)
    ]
    model = patchwise(head).eval()
    model.fit_(torch.stack([model.preprocessing(picture) for picture in pictures[:2]]), [4, 9])
    if head == "dn4":  # its cosines do not change with a position's strength, so x . d/dx is zero
        with pytest.raises(ValueError, match="dn4 has no heat map"):
            heat_map(model, pictures[2])
        return
    first, second = (heat_map(model, pictures[2], label).values for label in (4, 9))
    assert first[:24, 24:].mean() > max(0, first[24:, :24].mean())
    assert second[24:, :24].mean() > max(0, second[:24, 24:].mean())


class Nearest(gp.Classifier):
    """A stranger's classifier, with or without a gradient."""

    def __init__(self, hard):
        super().__init__()
        self.hard = hard

    def fit(self, support, targets, ways):
        return {"support": support[targets.argsort()]}

    def score(self, state, query):
        distances = torch.cdist(query, state["support"], p=1)
        return F.one_hot(distances.argmin(1), distances.shape[1]).float() if self.hard else -distances


def test_a_strangers_head_gets_a_heat_map_even_in_inference_mode():
    model = patchwise(gp.Head(48, MeanPool(), Nearest(hard=False)))
    with torch.inference_mode():
        heat = heat_map(fitted(model), red_top_right(), 5)
    drawn = np.asarray(heat.draw()).astype(int)
    warmth = drawn[..., 0] - drawn[..., 2]
    assert warmth[:150, -150:].mean() > 50 > warmth[-150:, :150].mean()


def test_undefined_figures_are_refused():
    picture = red_top_right()
    with pytest.raises(UndefinedFigureError, match="no gradient"):
        heat_map(fitted(patchwise(gp.Head(48, MeanPool(), Nearest(hard=True)))), picture)
    with pytest.raises(UndefinedFigureError, match="gemd_m or deepemd"):
        match_patches(patchwise("rfs"), picture, picture)
    flat = fitted(gp.FewShotModel(nn.Conv2d(3, 8, 48), "gemd_m", image_size=48))
    with pytest.raises(UndefinedFigureError, match="single position"):
        heat_map(flat, picture)
    with pytest.raises(UndefinedFigureError, match="single position"):
        match_patches(flat, picture, picture)
    with pytest.raises(ValueError, match="Unknown label 4"):
        heat_map(fitted(patchwise("rfs")), picture, 4)
    with pytest.raises(ValueError, match="not fitted"):
        heat_map(patchwise("rfs"), picture)


def test_figures_leave_the_model_as_it_was_and_follow_its_device():
    model = fitted(gp.FewShotModel(tiny_backbone(), "gemd_m", dim=8, reduction="conv_bn")).train()
    before = copy.deepcopy(model.state_dict())
    with torch.device("meta"):
        heat_map(model, red_top_right()).draw()
        match_patches(model, photo("red"), red_top_right()).draw()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_finetuned_model_is_explained_by_its_adapted_copy():
    model = fitted(gp.FewShotModel(tiny_backbone(), "gemd_t", finetune="second_conv:steps=2"))
    logits = model(model.preprocessing(photo("red"))[None])[0].detach()
    lead = logits.max() - (logits.sum() - logits.max()) / 2
    assert float(heat_map(model, photo("red")).values.mean()) == pytest.approx(float(lead), rel=1e-2)


def test_a_classifier_is_explained_by_class_name_and_shows_in_a_notebook():
    model = classifier("gemd_m").fit(*labelled(count=1))
    heat = heat_map(model, np.asarray(red_top_right()), label="red")
    assert (heat.label, heat_map(model, photo("green")).label) == ("red", "green")
    torch.testing.assert_close(heat.values, heat_map(model.model_, red_top_right(), 2).values)
    assert Image.open(io.BytesIO(heat._repr_png_())).tobytes() == heat.draw().tobytes()
    assert Image.open(io.BytesIO(match_patches(model, photo("red"), photo("red"))._repr_png_())).size == (672, 336)
    with pytest.raises(ValueError, match="Did you mean 'red'"):
        heat_map(model, photo("red"), "rde")


@pytest.mark.parametrize("suffix", ["png", "jpg", "pdf", "svg"])
def test_a_sheet_is_known_from_a_photo(suffix, tmp_path):
    save_sheet([[Panel(photo("red"))]], tmp_path / f"sheet.{suffix}")
    photo("red").save(tmp_path / "photo.jpg")
    assert SHEET.holds(tmp_path / f"sheet.{suffix}") and not SHEET.holds(tmp_path / "photo.jpg")


def test_captions_are_plain_text(tmp_path):
    save_sheet([[Panel(photo("red"), "$\\frac{ \udcff\nb")]], tmp_path / "sheet.svg")
    assert "$\\frac{ \\udcff" in (tmp_path / "sheet.svg").read_text()


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos", count=2)
    red_top_right().save("new.png")
    gp.save_checkpoint(gp.FewShotModel(tiny_backbone(), "gemd_m"), "tiny.safetensors")
    return tmp_path


def panels(path="explain.png"):
    with Image.open(path) as sheet:
        return sheet.height // 390, sheet.width // 344


def test_explain_takes_a_photo_a_folder_or_a_classifier(gemd, workplace):
    model = ("--checkpoint", "tiny.safetensors")
    assert gemd("explain", "photos/red/0.png", "new.png", "--head", "gemd_m", "deepemd", *model)[0] == 0
    assert panels() == (1, 4)
    assert gemd("explain", "photos", "photos/red", "--head", "gemd_m", "rfs", *model)[0] == 0
    assert panels() == (2, 3)
    assert gemd("fit", "photos", *model)[0] == 0
    words = ("model.safetensors", "photos/green/1.png", "--draw", "both", "--out", "why.svg")
    assert gemd("explain", *words)[0] == 0
    captions = (workplace / "why.svg").read_text()
    assert captions.count("gemd_m: green") == 2
    assert captions.count("green/1.png") == 3  # the nearest support photo is itself
    assert gemd("explain", *words, "--label", "red")[0] == 0
    assert "gemd_m: red 0.0" in (workplace / "why.svg").read_text()

    (workplace / "photos").rename("moved")
    status, _, errors = gemd("explain", "model.safetensors", "new.png")
    assert (status, panels()) == (0, (1, 1))
    assert "heat map is drawn instead" in errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("photos/red/0.png", "new.png", "--out", "new.png"), "would be overwritten"),
        (("photos", "new.png", "--out", "photos/red/0.png"), "is not a picture from gemd explain"),
        (("photos/red/0.png", "new.png", "--out", "a.txt"), "type of picture file"),
        (("photos/red/0.png", "new.png", "--draw", "heat"), "need classes"),
        (("photos/red/0.png", "new.png", "--head", "rfs"), "matches no patches"),
        (("photos", "new.png", "--label", "rde"), "Did you mean 'red'"),
        (("photos", "absent.png"), "absent.png does not exist"),
        (("absent", "new.png"), "absent does not exist"),
        (("photos", "new.png", "--patches", "0"), "--patches"),
    ],
)
def test_explain_refuses_clearly(gemd, workplace, words, message):
    status, _, errors = gemd("explain", *words, "--checkpoint", "tiny.safetensors")
    assert status == 1
    assert message in errors
    assert not (workplace / "explain.png").exists()
