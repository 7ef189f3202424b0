import csv
import io
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from PIL import Image

import gemd_plugin as gp
from gemd_plugin.cli import build_parser
from gemd_plugin.errors import DownloadError, ModelWarning
from gemd_plugin.storage.tensor_files import read_tensor_file, write_tensor_file
from tests.photo_helpers import class_folders, photo, tiny_backbone

FIT = ("fit", "photos", "--checkpoint", "tiny.safetensors", "--head", "gemd_multi")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos")
    photo("green", 9).save("new.png")
    gp.save_checkpoint(gp.FewShotModel(tiny_backbone(), "protonet"), "tiny.safetensors")


def rows(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_fit_add_and_predict(gemd):
    status, printed, _ = gemd(*FIT)
    assert status == 0
    assert "73% to 100%" in printed
    shutil.rmtree("photos")
    Path("tiny.safetensors").unlink()
    class_folders(Path("more"), ["yellow"], 1)
    status, printed, _ = gemd("fit", "more", "--add-to", "model.safetensors", "--quiet")
    assert (status, printed.count("4 classes on 13 photos")) == (0, 1)

    status, printed, _ = gemd("predict", "model.safetensors", "./new.png", "./more/", "--top", "2")
    header, first, second = rows(printed)
    assert (status, header) == (0, ["path", "label", "probability", "label_2", "probability_2"])
    assert (first[:2], second[:2]) == (["./new.png", "green"], ["./more/yellow/0.png", "yellow"])
    expected = sorted(gp.ImageClassifier.load("model.safetensors").predict_proba("new.png")[0])
    assert [float(first[4]), float(first[2])] == pytest.approx(expected[-2:], abs=1e-4)


def test_a_checkpoints_head_is_the_default(gemd):
    assert gemd(*FIT[:4])[0] == 0
    assert gp.ImageClassifier.load("model.safetensors").model_.head.name == "protonet"


def test_another_head_needs_no_plugin_of_the_runs_head(gemd):
    tensors, metadata = read_tensor_file("tiny.safetensors", "checkpoint", 1)
    metadata["head"] |= {"name": "stranger", "options": {"temperature": 3}}
    Path("run").mkdir()
    write_tensor_file("run/model.safetensors", "checkpoint", 1, tensors | {"head.weight": torch.ones(3)}, metadata)
    status, _, errors = gemd("fit", "photos", "--checkpoint", "run")
    assert status == 1 and "'stranger'" in errors and "--head" in errors
    assert gemd("fit", "photos", "--checkpoint", "run", "--head", "protonet")[0] == 0
    assert gemd(*FIT[:4], "--out", "expected.safetensors")[0] == 0
    printed, expected = (
        gemd("predict", f"{name}.safetensors", "new.png", "--top", 3) for name in ("model", "expected")
    )
    assert printed[:2] == expected[:2] and rows(printed[1])[1][1] == "green"


def test_a_head_with_untrained_weights_is_warned_of():
    with pytest.warns(ModelWarning, match="untrained"):
        gp.ImageClassifier(checkpoint="tiny.safetensors", head="gemd_t:dim=8,reduction=conv_bn").fit("photos")


def test_the_chosen_columns_reach_fit_and_score(gemd):
    lines = [
        f"{path},{path.parent.name},{'warm' if 'red' in path.parts else 'cold'}" for path in Path().glob("*/*/*.png")
    ]
    Path("labels.csv").write_text("\n".join(["path,label,feel", *lines]))
    assert "2 classes on 12 photos" in gemd("fit", "labels.csv", *FIT[2:], "--label-column", "feel")[1]
    assert "12 of 12 photos right" in gemd("score", "model.safetensors", "labels.csv", "--label-column", "feel")[1]


def test_reject_names_the_likeliest_class_too(gemd):
    gemd(*FIT)
    Image.effect_mandelbrot((40, 40), (-2, -1.5, 1, 1.5), 20).save("other.png")
    _, printed, _ = gemd("predict", "model.safetensors", "other.png", "photos/red/0.png", "--reject")
    header, other, known = rows(printed)
    assert header == ["path", "label", "probability", "likeliest"]
    assert other[1:3] == ["none of these", ""] and other[3] in ("blue", "green", "red")
    assert known[1] == known[3] == "red" and float(known[2]) > 0.9
    for words in (
        ("model.safetensors", "--reject", "other.png", "photos/red/0.png"),
        ("--reject", "model.safetensors", "other.png", "photos/red/0.png"),
        ("model.safetensors", "other.png", "--reject", "photos/red/0.png"),
        ("model.safetensors", "--reject", "0.05", "other.png", "photos/red/0.png"),
    ):
        assert gemd("predict", *words)[1] == printed
    assert gemd("predict", "model.safetensors", "--reject")[0] == 2


def test_unreadable_files_are_reported_and_the_others_written(gemd, monkeypatch):
    gemd(*FIT)
    Path("photos/blue/1.png").write_bytes(b"<html>")
    Path("photos/blue/loop").symlink_to("..")
    Path("empty").mkdir()
    scandir = os.scandir

    def guarded(path):
        if str(path).endswith("green"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    status, _, errors = gemd("predict", "model.safetensors", "gone.png", "photos", "empty", "--out", "out.csv")
    assert status == 1
    for fault in ("gone.png does not exist", "1.png is damaged", "green cannot be listed", "empty holds no"):
        assert fault in errors
    assert [row[1] for row in rows(Path("out.csv").read_text())[1:]] == ["blue"] * 3 + ["red"] * 4


def test_names_survive_and_stay_text(gemd):
    names = {"blue": "=cmd|' calc'!A0", "green": ' Ünï, "猫"\nline ', "red": "007"}
    for colour, name in names.items():
        Path("photos", colour).rename(Path("photos", name))
    files = {"blue": "@a.png", "green": "b,\r.png", "red": os.fsdecode(b"caf\xe9.png")}
    for colour, file in files.items():
        photo(colour, 9).save(file)
    assert gemd(*FIT)[0] == gemd("predict", "model.safetensors", *files.values(), "--out", "out.csv")[0] == 0
    assert [row[:2] for row in rows(Path("out.csv").read_bytes().decode())[1:]] == [
        ["'@a.png", "'" + names["blue"]],
        [files["green"], names["green"]],
        ["caf\\udce9.png", "007"],
    ]
    assert gp.ImageClassifier.load("model.safetensors").predict(files.values()).tolist() == [*names.values()]


def test_loose_photos_are_pointed_out(gemd):
    shutil.copy("new.png", "photos")
    assert "left out: 'new.png'" in gemd(*FIT)[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((*FIT, "--out", "new.png"), "is not a classifier"),
        ((*FIT, "--out", "tiny.safetensors"), "one of the inputs"),
        ((*FIT, "--add-to", "model.safetensors"), "--head cannot apply"),
        (("fit", "photos/red"), "no class folders"),
        (("fit", "new.png"), "one sub-folder per class"),
        (("predict", "model.safetensors", "new.png", "--out", "model.safetensors"), "one of the inputs"),
        (("predict", "model.safetensors", "new.png", "--out", "photos/red/0.png"), "not replaced"),
        (("predict", "model.safetensors", "new.png", "--reject", "5", "--out", "out.csv"), "such as 0.05"),
        (("predict", "tiny.safetensors", "new.png"), "holds a checkpoint"),
        (("predict", "new.png", "model.safetensors"), "not a .safetensors file"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(gemd, words, message):
    gemd(*FIT)
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    status, printed, errors = gemd(*words)
    assert (status, printed) == (1, "")
    assert message in errors
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


@pytest.mark.slow
def test_the_file_answers_alike_in_a_new_process_with_no_weights_to_fetch(gemd, tmp_path):
    try:
        gp.ImageClassifier("resnet18.a1_in1k", image_size=64).fit("photos").save("model.safetensors")
    except DownloadError:
        pytest.skip("the weights of resnet18.a1_in1k cannot be had")
    words = ["predict", "model.safetensors", "new.png", "--top", "3", "--quiet", "--out"]
    gemd(*words, "here.csv")
    shutil.rmtree("photos")
    empty = str(tmp_path / "empty")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": empty, "HF_HUB_CACHE": empty}
    subprocess.run([sys.executable, "-m", "gemd_plugin", *words, "there.csv"], env=offline, check=True)
    assert Path("there.csv").read_text() == Path("here.csv").read_text()
    assert rows(Path("there.csv").read_text())[1][1] == "green"


def test_two_additions_at_once_are_both_kept(gemd):
    gemd(*FIT)
    for name, seed in (("one", 1), ("two", 2)):
        Path(name, name).mkdir(parents=True)
        photo("yellow", seed).save(Path(name, name, "0.png"))
    commands = [["fit", name, "--add-to", "model.safetensors", "--quiet"] for name in ("one", "two")]
    commands.append(["correct", "model.safetensors", "--drop", "red", "--quiet"])
    parsed = [build_parser(words).parse_args(words) for words in commands]
    threads = [threading.Thread(target=arguments.run, args=[arguments]) for arguments in parsed]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert gp.ImageClassifier.load("model.safetensors").classes_.tolist() == ["blue", "green", "one", "two"]


def test_a_name_that_the_terminal_cannot_show_loses_no_model(gemd, monkeypatch):
    Path("photos/red/0.png").rename("photos/blue/鳥.png")
    terminal = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert gemd(*FIT)[0] == 0
    assert rb"\u9ce5.png: labelled blue" in terminal.buffer.getvalue()
    assert gp.ImageClassifier.load("model.safetensors").report_.photos == 12


def test_a_photo_that_was_cropped_in_place_replaces_its_old_version(gemd, monkeypatch):
    gemd(*FIT)
    photo("red", 0).crop((5, 5, 35, 35)).save("photos/red/0.png")
    monkeypatch.chdir("photos")
    _, printed, errors = gemd("fit", ".", "--add-to", "../model.safetensors")
    assert "3 classes on 12 photos" in printed and "replace their old versions: 'photos/red/0.png'" in errors


def test_a_folder_of_unlabelled_photos_is_no_class_wherever_it_lies(gemd):
    class_folders(Path("photos/inbox"), ["yellow"], 3)
    assert "3 classes on 12 photos and 3 unlabelled" in gemd(*FIT, "--unlabelled", "photos/inbox")[1]
    assert "3 unlabelled" in gemd("correct", "model.safetensors", "--drop", "red")[1]


def test_predict_starts_without_scikit_learn_and_scipy(gemd):
    assert gemd(*FIT)[0] == 0
    script = """
import gc, sys
from gemd_plugin.cli import main
assert main(["predict", "model.safetensors", "new.png", "--reject"]) == 0
assert gc.isenabled() and not {"sklearn", "scipy", "pandas", "matplotlib"} & set(sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0 and "green" in run.stdout, run.stderr
