"""`gemd export` and examples/predict_onnx.py, against `gemd predict`."""

import csv
import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from PIL import Image

import gemd_plugin as gp
from gemd_plugin.classifier import onnx_int8
from gemd_plugin.classifier.estimator import fitted_state
from gemd_plugin.classifier.export import EXPORT, export_classifier
from gemd_plugin.data.images import load_image
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import GemdError
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.heads.prototypes import PrototypeClassifier, VectorMetric
from gemd_plugin.plugins import head_abilities
from tests.photo_helpers import class_folders, labelled, tiny_backbone
from tests.released import FOLDER, fbe2b3e, queries

SCRIPT = Path(__file__).parents[1] / "examples" / "predict_onnx.py"
EXAMPLE = runpy.run_path(str(SCRIPT))


def noise(*shape, kind=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(kind).max, shape, kind)


def rows(text):
    return list(csv.reader(text.splitlines()))


@pytest.mark.exports
@pytest.mark.slow
def test_the_script_gives_the_commands_table_without_torch(tmp_path, monkeypatch, gemd):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos", count=4)
    next(Path("photos").iterdir()).rename("photos/=鳥, 1")
    Image.fromarray(noise(40, 90, 3)).save("odd.png")
    assert gemd("fit", "photos", "--backbone", "resnet18.a1_in1k", "--image-size", 64)[0] == 0
    assert gemd("export", "model.safetensors", "--out", "model.onnx", "--reject", 0.1)[0] == 0
    assert str(Path(gp.__file__).parent).encode() not in Path("model.onnx").read_bytes()

    barred = "import runpy, sys; sys.modules.update(torch=None, gemd_plugin=None, onnx=None); del sys.argv[0]; "
    words = ["photos", "odd.png", "absent.jpg", "--top", "2"]
    done = subprocess.run(
        [
            sys.executable,
            "-Xutf8",
            "-c",
            barred + "runpy.run_path(sys.argv[0], None, '__main__')",
            SCRIPT,
            "model.onnx",
            *words,
        ],
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 1 and "absent.jpg" in done.stderr and "Traceback" not in done.stderr
    found, expected = rows(done.stdout), rows(gemd("predict", "model.safetensors", *words, "--reject", 0.1)[1])
    assert found[0] == expected[0] and found[-1][:3] == ["odd.png", "none of these", ""]
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert [ours[place] for place in (0, 1, 3)] == [theirs[place] for place in (0, 1, 3)]
        assert [float(ours[place] or 0) for place in (2, 5)] == pytest.approx(
            [float(theirs[place] or 0) for place in (2, 5)], abs=1e-3
        )


RELEASED_HEADS = json.loads((fbe2b3e.FOLDER / "answers.json").read_bytes())
EXPORTABLE = [head for head in gp.list_heads() if head in RELEASED_HEADS and head_abilities(head).exportable]
QUICK = {"gemd_t", "gemd_multi"}  # each export takes some seconds
STORED = [
    pytest.param(release, head, marks=[] if head in QUICK else pytest.mark.slow)
    for release, heads in [(fbe2b3e.FOLDER, EXPORTABLE), (FOLDER, ["gemd_t", "gemd_m"])]
    for head in heads
]


@pytest.mark.exports
@pytest.mark.filterwarnings("ignore:These weights of feat are untrained")
@pytest.mark.slow
def test_a_head_with_weights_of_its_own_exports(tmp_path):
    classifier = gp.ImageClassifier(tiny_backbone(), head="feat").fit(*labelled(count=2))
    export_classifier(fitted_state(classifier), tmp_path / "feat.onnx")
    photos = sorted(FOLDER.glob("tiles/*/*.png"))
    probabilities, _ = EXAMPLE["Classifier"](str(tmp_path / "feat.onnx"))([EXAMPLE["load"](file) for file in photos])
    np.testing.assert_allclose(probabilities, classifier.predict_proba(photos), atol=1e-3)


@pytest.mark.parametrize(("release", "head"), STORED, ids=lambda value: getattr(value, "name", value))
@pytest.mark.exports
def test_a_released_classifier_exports_for_any_batch(release, head, tmp_path, gemd):
    model = shutil.copy(release / "classifiers" / f"{head}.safetensors", tmp_path)
    assert gemd("export", model)[0] == 0
    assert EXPORT.holds(tmp_path / f"{head}.onnx") and not EXPORT.holds(Path(model))
    served, classifier = EXAMPLE["Classifier"](str(tmp_path / f"{head}.onnx")), gp.ImageClassifier.load(model)
    assert served.classes == classifier.classes_.tolist() and served.reject["applied"]
    photos = sorted(FOLDER.glob("tiles/*/*.png"))
    for batch in (photos[:1], photos):
        probabilities, unknown = served([EXAMPLE["load"](photo) for photo in batch])
        np.testing.assert_allclose(probabilities, classifier.predict_proba(batch), atol=1e-3)
        assert unknown.tolist() == [label is None for label in classifier.predict(batch)]

    labels, expected = json.loads((release / "answers.json").read_bytes())[head]
    probabilities, unknown = served([EXAMPLE["load"](photo) for photo in queries()])
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)
    assert unknown.tolist() == [label is None for label in labels]


@pytest.mark.exports
def test_numpy_scalars_are_exported_as_numbers(tmp_path):
    network = torch.nn.Conv2d(3, 4, 3)
    classifier = gp.ImageClassifier(network, "protonet", image_size=np.int64(8)).fit(*labelled(count=2))
    export_classifier(fitted_state(classifier), tmp_path / "out.onnx", np.float32(0.25))
    served = EXAMPLE["Classifier"](str(tmp_path / "out.onnx"))
    assert (served.preprocessing["size"], served.reject["rate"]) == (8, 0.25)


@pytest.fixture
def wide(tmp_path, monkeypatch):
    """A classifier whose weights outweigh its graph."""
    monkeypatch.chdir(tmp_path)
    backbone = gp.create_backbone("resnet12", widths=(16, 48, 96, 192), image_size=16)
    classifier = gp.ImageClassifier(backbone, "protonet", verbose=False).fit(class_folders(Path("photos"), count=3))
    classifier.save("model.safetensors")
    return classifier


@pytest.mark.exports
def test_a_threshold_is_in_the_file_and_the_script_applies_it(wide, gemd, capsys, monkeypatch):
    class_folders(Path("new"), ["blue", "red", "yellow"], 5)
    ordered = np.sort(wide.predict_proba(["new/blue", "new/red"]).max(1))
    widest = np.diff(ordered).argmax()
    flags = ("--threshold", ordered[widest : widest + 2].mean(), "--reject", 0.01)
    expected = [row[1] for row in rows(gemd("predict", "model.safetensors", "new", *flags)[1])]
    assert {"unsure", "none of these", "red"} <= set(expected)
    assert gemd("export", "model.safetensors", *flags)[0] == 0
    monkeypatch.setattr(sys, "argv", ["predict_onnx.py", "model.onnx", "new"])
    assert EXAMPLE["main"]() == 0
    assert [row[1] for row in rows(capsys.readouterr().out)] == expected

    served = EXAMPLE["Classifier"]("model.onnx")
    [unsure] = served.outputs([EXAMPLE["load"](file) for file in EXAMPLE["photos"]("new")], ["unsure"])
    assert unsure.tolist() == [label == "unsure" for label in expected[1:]]
    assert served.session.get_modelmeta().custom_metadata_map["format_version"] == "2"
    assert [array.shape for array in served([])] == [(0, 3), (0,)]


@pytest.mark.exports
def test_int8_is_a_third_of_the_size_and_counts_the_changed_labels(wide, gemd, monkeypatch):
    status, _, said = gemd("export", "model.safetensors", "--int8")
    assert status == 0 and "0 of 9 labels changed" in said
    weights = sum(parameter.nbytes for parameter in wide.model_.backbone.parameters())
    assert Path("model.onnx").stat().st_size < 0.35 * weights
    served = EXAMPLE["Classifier"]("model.onnx")
    pictures = labelled(count=2, first=20)[0]
    np.testing.assert_allclose(served(pictures)[0], wide.predict_proba(pictures), atol=0.02)
    assert served.session.get_modelmeta().custom_metadata_map["format_version"] == "1"

    rounded = onnx_int8._rounded

    def ruined(tensor):
        return rounded(numpy_helper.from_array(-numpy_helper.to_array(tensor), tensor.name))

    monkeypatch.setattr(onnx_int8, "_rounded", ruined)
    shutil.move("photos", "moved")
    said = gemd("export", "model.safetensors", "--int8", "--check-on", "moved")[2]
    files = list(EXAMPLE["photos"]("moved"))
    probabilities, _ = EXAMPLE["Classifier"]("model.onnx")([EXAMPLE["load"](file) for file in files])
    changed = (probabilities.argmax(1) != wide.predict_proba(files).argmax(1)).sum()
    assert changed and f"{changed} of 9 labels changed" in said and "export without --int8" in said
    assert "not checked on real photos" in gemd("export", "model.safetensors", "--int8")[2]
    assert "absent.png" in gemd("export", "model.safetensors", "--int8", "--check-on", "absent.png")[2]


def test_a_head_that_onnx_cannot_hold_is_refused_by_name(tmp_path, gemd):
    status, _, said = gemd("export", FOLDER / "classifiers" / "adm.safetensors", "--out", tmp_path / "out.onnx")
    assert status == 1 and "adm cannot be exported" in said and not list(tmp_path.iterdir())


class TwoFaced(PrototypeClassifier):
    def score(self, state, query):
        logits = super().score(state, query)
        return logits.flip(1) if torch.compiler.is_compiling() else logits


@pytest.mark.exports
def test_an_export_that_answers_otherwise_is_not_written(tmp_path):
    class_folders(tmp_path / "photos", count=2)
    head = gp.Head(4, MeanPool(), TwoFaced(VectorMetric()))
    classifier = gp.ImageClassifier(torch.nn.Conv2d(3, 4, 3), head, image_size=8).fit(tmp_path / "photos")
    with pytest.raises(GemdError, match="does not answer as the classifier does"):
        export_classifier(fitted_state(classifier), tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("resize", ["crop", "squash", "border", "stretch"])
@pytest.mark.parametrize("fraction", [0.875, 1.0, 1.15])
def test_the_script_resizes_as_the_library_does(resize, fraction):
    preprocessing = Preprocessing(24, resize, fraction, "bicubic", (0.2, 0.4, 0.7))
    for shape in [(31, 57), (90, 13), (24, 24), (1, 5)]:
        picture = Image.fromarray(noise(*shape, 3))
        found = EXAMPLE["resized"](picture, json.loads(json.dumps(asdict(preprocessing))))
        np.testing.assert_allclose(found / 255, preprocessing.resized(picture).permute(1, 2, 0), atol=1e-4)


def test_the_script_loads_as_the_library_does(tmp_path):
    colours, turned = Image.fromarray(noise(9, 14, 4)), Image.Exif()
    turned[0x0112] = 6
    colours.save(tmp_path / "transparent.png")
    colours.convert("RGB").save(tmp_path / "turned.jpg", exif=turned)
    for orientation in range(10):
        turned[0x0112] = orientation
        colours.save(tmp_path / f"turned{orientation}.png", exif=turned)
    colours.save(tmp_path / "broken_exif.png", exif=b"Exif\0\0not a TIFF header")
    colours.convert("CMYK").save(tmp_path / "print.jpg")
    colours.convert("RGB").convert("P").save(tmp_path / "palette.gif", transparency=0)
    colours.convert("LA").save(tmp_path / "grey.png")
    for suffix in ("png", "tif"):
        Image.fromarray(noise(9, 14, kind=np.uint16)).save(tmp_path / f"deep.{suffix}")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(EXAMPLE["load"](path), load_image(path), path.name)
