"""`gemd fit --compare`, with tiny models in place of the presets."""

import shlex
from pathlib import Path

import pytest

import gemd_plugin as gp
from gemd_plugin.classifier import presets
from gemd_plugin.classifier.intervals import binomial_interval
from gemd_plugin.classifier.report import FitReport
from gemd_plugin.cli import build_parser
from tests.photo_helpers import class_folders, tiny_backbone

SHIPPED = dict(presets.PRESETS)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos")
    gp.save_checkpoint(gp.FewShotModel(tiny_backbone(), "protonet"), "tiny file.safetensors")
    monkeypatch.setattr("gemd_plugin.classifier.model.PHOTO_BACKBONES", tiny_backbone())
    monkeypatch.setattr(presets, "PRESETS", {"default": {}, "with views": {"views": ["mirror", "zoom"]}})


def test_each_row_is_what_its_flags_give(gemd):
    own = ["--checkpoint", "tiny file.safetensors", "--crop"]
    status, printed, _ = gemd("fit", "photos", "--compare", *own)
    assert status == 0 and not Path("model.safetensors").exists()
    for name in ("your flags", "default", "with views"):
        [row] = [line for line in printed.splitlines() if line.startswith(name)]
        [flags] = [line.partition(": ")[2] for line in printed.splitlines() if line.startswith(f"  {name}: ")]
        assert gemd("fit", "photos", *shlex.split(flags.replace("(none)", "")))[0] == 0
        report = gp.ImageClassifier.load("model.safetensors").report_
        assert f"{report.accuracy:.1%}" in row and " ms " in row
        assert row.endswith(f" {Path('model.safetensors').stat().st_size / 1e6:.0f} MB")
    assert shlex.join(own) in printed and "--views mirror zoom" in printed


def test_with_out_the_model_of_the_flags_is_written(gemd):
    status, printed, said = gemd("fit", "photos", "--compare", "--views", "mirror", "zoom", "--out", "m.safetensors")
    assert status == 0 and "holds the model of your flags" in said and "your flags" not in printed
    assert gp.ImageClassifier.load("m.safetensors").views == ("mirror", "zoom")


@pytest.mark.parametrize("name", SHIPPED)
def test_the_printed_flags_choose_the_shipped_preset(name):
    words = ["fit", "photos", *shlex.split(presets._flags(SHIPPED[name]))]
    assert SHIPPED[name].items() <= vars(build_parser(words).parse_args(words)).items()


@pytest.mark.parametrize(("right", "advice"), [(44, "No model is clearly"), (49, '"other" is clearly')])
def test_a_model_is_advised_only_beyond_chance(right, advice):
    def trial(name, settings, count):
        report = FitReport(50, 5, 50, count / 50, binomial_interval(count / 50, 50), ())
        return presets.Trial(name, settings, report, 0.1, 10**8)

    assert advice in presets.comparison_text([trial("default", {}, 40), trial("other", {"crop": True}, right)])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["single"], "only one photo"),
        (["photos", "--folds", "0"], "--folds 0"),
        (["photos", "--add-to", "model.safetensors"], "--add-to"),
        (["photos", "--unlabelled", "single"], "--unlabelled"),
        (["photos", "--views", "flip"], "mirror"),
    ],
)
def test_what_cannot_be_compared_is_refused(words, message, gemd):
    class_folders(Path("single"), count=1)
    status, printed, said = gemd("fit", *words, "--compare")
    assert (status, printed) == (1, "") and message in said
