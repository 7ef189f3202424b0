"""Several backbones as one, and a classifier's views: in fits, files, corrections, heat maps and exports."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch.testing import assert_close

import gemd_plugin as gp
from gemd_plugin.backbones.names import joined_names
from gemd_plugin.classifier.estimator import fitted_state
from gemd_plugin.classifier.export import export_classifier
from gemd_plugin.classifier.model import PHOTO_BACKBONE, PHOTO_BACKBONES
from gemd_plugin.data.given import listed_photos
from gemd_plugin.figures.heat import heat_map
from tests.photo_helpers import class_folders, classifier, labelled, photo, tiny_backbone

NEW, TRUTH = labelled(count=2, first=50)


def joined():
    return gp.create_backbone([gp.create_backbone("test_vit", image_size=48), tiny_backbone()])


@pytest.fixture(scope="module")
def fitted():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        settings = {"head": "gemd_multi:dim=16,iterations=3", "views": "mirror", "reject": 0.05, "verbose": False}
        return gp.ImageClassifier(joined(), **settings).fit(*labelled(), unlabelled=labelled(count=1, first=9)[0])


@pytest.mark.parametrize("size", [20, 48, 64])
def test_each_backbone_gets_the_picture_at_its_own_size_and_in_its_own_colours(size):
    first, second = gp.create_backbone("test_vit", image_size=48), gp.create_backbone("resnet18", image_size=size)
    assert first.preprocessing.mean != second.preprocessing.mean
    pixels = torch.rand(2, 3, 48, 48)
    found = gp.create_backbone([first, second]).eval().stages(first.preprocessing.normalise(pixels))
    resized = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    assert_close(found["token"], first.eval().stages(first.preprocessing.normalise(pixels))["token"])
    assert_close(found["2:-1"], second.eval()(second.preprocessing.normalise(resized)), atol=1e-4, rtol=1e-4)


def test_names_are_joined_by_a_plus_or_in_a_list():
    for name in ("resnet18+test_vit@32", ["resnet18", "test_vit@32"]):
        model = gp.FewShotModel(gp.create_backbone(name, image_size=64), "gemd_multi")
        assert model.head.stages == (-3, -2, -1, "2:middle", "2:-2", "2:-1", "2:token")
        assert [member.preprocessing.size for member in model.backbone.members] == [64, 32]


def test_a_path_with_a_plus_is_one_backbone(tmp_path):
    (tmp_path / "a+b").mkdir()
    assert joined_names(f"{tmp_path}/a+b") == joined_names(f"local-dir:{tmp_path}/a+b") == []
    assert joined_names(f"{tmp_path}/a+c@9") == [(f"{tmp_path}/a", None), ("c", 9)]


@pytest.mark.parametrize(
    ("name", "head", "message"),
    [
        ("resnet18+", "gemd_multi", "Unknown backbone 'resnet18[+]'"),
        ("resnet18+resnet18@0", "gemd_multi", "size.* 8 "),
        ("resnet18@64", "gemd_multi", "image size 64"),
        ("resnet18+resnet81", "gemd_multi", "Unknown backbone 'resnet81'"),
        ([torch.nn.Conv2d(3, 4, 3), "resnet18"], "gemd_multi", "only names"),
        ("test_vit+test_vit", "protonet", "protonet would not read all the backbones"),
        ("test_vit+test_vit", "gemd_multi:stages=[-2,-1]", "would not read all the backbones"),
    ],
)
def test_a_model_that_cannot_be_joined_is_refused(name, head, message):
    with pytest.raises(ValueError, match=message):
        gp.FewShotModel(gp.create_backbone(name), head)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_gradients_reach_both_backbones_and_a_checkpoint_keeps_them(device, tmp_path):
    model = gp.FewShotModel(joined(), "gemd_multi:dim=8").to(device)
    images, labels = torch.rand(8, 3, 48, 48, device=device), torch.tensor([0, 1] * 4, device=device)
    F.cross_entropy(model.fit_(images[:6], labels[:6])(images[6:]), labels[6:]).backward()
    for member in model.backbone.members:
        assert 0 < next(weight for weight in member.parameters() if weight.ndim == 4).grad.norm() < torch.inf
    gp.save_checkpoint(model.eval(), tmp_path / "model.safetensors")
    loaded = gp.load_checkpoint(tmp_path / "model.safetensors").to(device)
    assert_close(loaded.describe(images), model.describe(images))


@pytest.mark.parametrize(("head", "expected"), [(None, PHOTO_BACKBONES), ("gemd_t", PHOTO_BACKBONE)])
def test_the_default_has_two_backbones_if_the_head_reads_them(head, expected, monkeypatch):
    def stop(backbone, checkpoint, default, **_):
        raise LookupError(default)

    monkeypatch.setattr("gemd_plugin.classifier.model.load_backbone", stop)
    with pytest.raises(LookupError) as stopped:
        gp.ImageClassifier(head=head).fit(*labelled(count=1))
    assert stopped.value.args == (expected,)


def test_the_file_answers_alike_and_a_correction_equals_a_fresh_fit(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    loaded = gp.ImageClassifier.load(tmp_path / "model", verbose=False)
    assert (loaded.views, loaded.report_) == (("mirror",), fitted.report_)
    np.testing.assert_array_equal(loaded.predict_proba(NEW), fitted.predict_proba(NEW))
    assert [answer.distance for answer in loaded.stream(NEW)] == [answer.distance for answer in fitted.stream(NEW)]

    loaded.partial_fit([photo("yellow")], ["yellow"]).drop("yellow")
    loaded.remove(photo("red")).partial_fit([photo("red")], ["red"])
    np.testing.assert_allclose(loaded.predict_proba(NEW), fitted.predict_proba(NEW), atol=1e-4)


def test_with_the_mirror_view_a_photo_and_its_mirror_image_are_one():
    pair = [photo("red", 7, (32, 32)), ImageOps.mirror(photo("red", 7, (32, 32)))]
    gaps = []
    for views in ((), ["mirror"]):
        one, other = fitted_state(classifier(views=views).fit(*labelled(count=2))).classify(listed_photos(pair, 2))
        gaps.append((one.description - other.description).norm())
    assert gaps[1] < 1e-3 < 0.1 < gaps[0]


@pytest.mark.parametrize(
    ("head", "views", "message"), [(None, "flip", "mirror"), (None, True, "mirror"), ("dn4", "mirror", "its patches")]
)
def test_views_that_cannot_apply_are_refused(head, views, message):
    with pytest.raises(ValueError, match=message):
        classifier(head, views=views).fit(*labelled(count=1))


def test_heat_maps_and_the_page_are_drawn(fitted, tmp_path, gemd):
    fitted.save(tmp_path / "model.safetensors")
    folder = class_folders(tmp_path / "photos", count=1)
    assert gemd("explain", tmp_path / "model.safetensors", folder / "red", "--out", tmp_path / "why.png")[0] == 0
    fitted.score_report(NEW, TRUTH[::-1]).save_page(tmp_path / "page.html")
    heat = heat_map(fitted, NEW[0])
    assert heat.label == TRUTH[0] and heat.values.std() > 0


@pytest.mark.exports
@pytest.mark.slow
def test_the_export_holds_both_backbones_the_views_and_the_distance(fitted, tmp_path):
    import onnxruntime

    export_classifier(fitted_state(fitted), tmp_path / "model.onnx", 0.05)
    photos = [*NEW, photo("yellow")]
    pixels = torch.stack([fitted.model_.preprocessing.resized(picture) for picture in photos]).numpy()
    probabilities, rejected, distances = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"pixels": pixels}
    )
    answers = list(fitted.stream(photos))
    np.testing.assert_allclose(probabilities, [answer.probabilities for answer in answers], atol=1e-3)
    np.testing.assert_allclose(distances, [answer.distance for answer in answers], atol=1e-3)
    assert rejected.tolist() == [answer.label is None for answer in answers] and rejected[-1]


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_answers(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    found, more = [], labelled(["yellow"], 1)
    for device in ("cpu", "cuda"):
        model = gp.ImageClassifier.load(tmp_path / "model", device=device, verbose=False)
        loaded = [answer.distance for answer in model.stream(NEW)]
        refitted = [answer.distance for answer in model.partial_fit(*more).stream(NEW)]
        found.append([*loaded, *refitted, len(model.suggest(NEW))])
    np.testing.assert_allclose(*found, atol=2e-3)
