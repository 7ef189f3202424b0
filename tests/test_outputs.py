"""Across every command: no output destroys another file, and no terminal costs a result."""

import io
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from safetensors.numpy import save_file

from gemd_plugin.cli import _COMMANDS, main
from tests.released import FOLDER, flags

MODEL = "classifiers/protonet.safetensors"
CHECKPOINT = ["--checkpoint", "checkpoint.safetensors", "--head", "protonet"]
EVAL = ["eval", "tiles", "--split", "valid", *CHECKPOINT, "--ways", "2", "--shots", "1", "--queries", "1"]
EVAL += ["--episodes", "2"]
PHOTO = "tiles/tiles0/00.png"
# What each writes, and the command up to that file's name.
WRITERS = {
    "sheet.png": ["data", "tiles", "--out"],
    "made.json": [*EVAL, "--out"],
    "episodes.csv": [*EVAL, "--out", "beside.json", "--predictions"],
    "table.md": ["report", "results.json", "--out"],
    "plot.png": ["report", "results.json", "--plot"],
    "fitted.safetensors": ["fit", "tiles", *CHECKPOINT, "--out"],
    "corrected.safetensors": ["correct", MODEL, "--drop", "tiles0", "--out"],
    "predicted.csv": ["predict", MODEL, "tiles", "--out"],
    "page.html": ["score", MODEL, "tiles", "--html"],
    "suggested.csv": ["suggest", MODEL, "tiles", "--out"],
    "why.png": ["explain", MODEL, PHOTO, "--out"],
}
EXPORT = ["export", MODEL, "--out"]
CLASSIFIERS = {"fitted.safetensors", "corrected.safetensors", MODEL}
ALIKE = [CLASSIFIERS, {"made.json", "results.json"}, {"table.md", "report.csv"}]
OWN = ["notes.md", "labels.csv", "settings.json", "index.html", "holiday.png", "holiday.jpg", "weights.safetensors"]
STORED = [MODEL, PHOTO, "checkpoint.safetensors", "results.json", "recipe.yaml", "stopped/last.safetensors"]
UNMARKED = Path(__file__).parent / "released" / "figures"  # drawn by release 8a6d41d, which put no mark in them


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    """A folder with one file of each kind that gemd writes, and some of a user's own."""
    root = shutil.copytree(FOLDER, tmp_path_factory.mktemp("outputs") / "work")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("GEMD_CACHE", str(root.parent / "cache"))
        for name, words in WRITERS.items():
            assert main([*words, name]) == 0, name
    texts = ["# Notes\n", "path,label\na.png,cat\n", '{"results": 3}', "<!doctype html><title>Mine</title>"]
    for name, text in zip(OWN, texts, strict=False):
        (root / name).write_text(text)
    for name in ("holiday.png", "holiday.jpg"):
        Image.new("RGB", (30, 20), "teal").save(root / name)
    save_file({"weight": np.ones(3)}, root / "weights.safetensors")
    return root


@pytest.fixture
def work(every_kind, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(every_kind, tmp_path / "work"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"}


def test_every_flag_that_names_an_output_file_is_tried_here():
    tried = {(words[0], words[-1]) for words in [*WRITERS.values(), EXPORT]}
    offered = {
        (command, flag)
        for command, (module, _) in _COMMANDS.items()
        for flag in flags(command)
        if flag in ("--out", "--plot", "--html", "--predictions") and module != "train"
    }
    assert tried == offered


@pytest.mark.parametrize("made", [*WRITERS, "model.onnx"])
def test_no_file_of_another_kind_is_replaced_whatever_its_name(made, work, gemd):
    alike = next((kind for kind in ALIKE if made in kind), {made})
    for victim in sorted({*WRITERS, *OWN, *STORED} - alike):
        disguised = shutil.copy(victim, f"disguised{Path(made).suffix}")
        status, _, said = gemd(*WRITERS.get(made, EXPORT), disguised)
        assert status == 1 and f"{disguised} exists and is not" in said, (victim, said)
        assert Path(disguised).read_bytes() == Path(victim).read_bytes()


@pytest.mark.parametrize("made", WRITERS)
def test_replacing_a_file_of_its_own_kind_is_said(made, work, gemd):
    status, _, said = gemd(*WRITERS[made], made)
    assert status == 0 and f"Replacing {made}" in said


@pytest.mark.parametrize("name", ["plot.png", "plot.pdf", "plot.svg", "why.png", "why.jpg", "why.pdf", "why.svg"])
def test_a_figure_of_the_first_release_is_drawn_again_with_a_warning(name, work, gemd):
    shutil.copy(UNMARKED / name, name)
    command = WRITERS[f"{Path(name).stem}.png"]
    status, _, said = gemd(*command, name)
    assert status == 0 and f"warning: Replacing {name}" in said and "first release" in said
    assert f"note: Replacing {name}" in gemd(*command, name)[2]


@pytest.mark.parametrize("suffix", [".png", ".pdf", ".svg"])
@pytest.mark.parametrize(("made", "other"), [("plot.png", "why"), ("why.png", "plot")])
def test_other_figures_of_matplotlib_are_kept(made, other, suffix, work, gemd):
    figure = Figure()
    axes = figure.subplots()
    axes.plot([1, 3, 2])
    axes.set_xlabel("Accuracy in percent")
    figure.savefig(f"mine{suffix}", dpi=150)
    for victim in (f"mine{suffix}", shutil.copy(UNMARKED / f"{other}{suffix}", f"old{suffix}")):
        before = Path(victim).read_bytes()
        status, _, said = gemd(*WRITERS[made], victim)
        assert status == 1 and "is not replaced" in said and Path(victim).read_bytes() == before


def test_a_photo_of_a_sheets_size_is_kept(work, gemd):
    for name in ("photo.jpg", "photo.png"):
        Image.new("RGB", (352, 390)).save(name)
        assert "is not replaced" in gemd(*WRITERS["why.png"], name)[2]


def test_a_table_of_the_first_release_is_replaced(work, gemd):
    status, _, said = gemd("report", "results.json", "--out", "report.csv")
    assert status == 0 and "note: Replacing report.csv" in said


def test_an_input_or_another_output_is_known_under_any_name(work, gemd):
    os.link("results.json", "hard.md")
    Path("soft.png").symlink_to("new.png")
    before = contents()
    for words, cause in [
        (["report", "results.json", "--out", "hard.md"], "one of the inputs"),
        (["report", "results.json", "--out", "new.png", "--plot", "soft.png"], "named twice"),
        ([*EVAL, "--out", "new.json", "--predictions", "tiles/../new.json"], "named twice"),
        (["explain", MODEL, "why.png", "--out", "./why.png"], "one of the inputs"),
    ]:
        status, _, said = gemd(*words)
        assert status == 1 and cause in said, words
    assert contents() == before


@pytest.mark.parametrize("command", ["pretrain", "distill", "metatrain", "convert"])
def test_a_folder_of_other_work_is_not_written_over(command, work, gemd):
    Path("mine").mkdir()
    shutil.copy(MODEL, "mine/model.safetensors")
    shutil.copy("settings.json", "mine/dataset_spec.json")
    training = ["--checkpoint", "checkpoint.safetensors", "--steps", "1", "--validations", "0", "--out"]
    before = contents()
    for out in ("mine", MODEL):
        status, _, said = gemd(command, "tiles", *training * (command != "convert"), out)
        assert status == 1 and Path(out).name in said
    assert contents() == before


@pytest.mark.parametrize("made", WRITERS)
def test_neither_a_narrow_alphabet_nor_a_closed_pipe_loses_the_output(made, work, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("tiles/tiles2").rename("tiles/鳥")
    splits = Path("tiles/splits.json")
    splits.write_text(splits.read_text().replace("tiles2", "\\u9ce5"))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", encoding="utf-8") as closed:  # noqa: PTH123
        for name, stream in (("鳥", io.TextIOWrapper(io.BytesIO(), "ascii")), ("piped", closed)):
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stdout", stream)
                patch.setattr(sys, "stderr", stream)
                assert main([*WRITERS[made], f"~/{name}-{made}"]) == 0
            assert (tmp_path / f"{name}-{made}").stat().st_size and not Path("~").exists()
