"""Corrections, and the choice of what to label next."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gemd_plugin as gp
from gemd_plugin.classifier.estimator import fitted_state
from gemd_plugin.classifier.suggestion import most_useful
from gemd_plugin.maths.moments import unit_norm
from tests.photo_helpers import class_folders, classifier, count_embedded, labelled, photo

NEW = labelled(count=1, first=50)[0]
HELD = {f"photos/{colour}/{seed}.png": colour for colour in ("blue", "green", "red") for seed in range(3)}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted = classifier().fit(class_folders(Path("photos"), count=3))
    fitted.save("model.safetensors")
    return fitted


def held(model=None):
    model = model or gp.ImageClassifier.load("model.safetensors")
    return {entry.name: entry.label for entry in fitted_state(model).gallery.entries}


def test_corrections_equal_a_fresh_fit_and_need_no_photo(model):
    shutil.move("photos", "moved")
    embedded = count_embedded(model)
    model.remove("photos/red/0.png").remove(Path("moved/red/1.png").read_bytes()).relabel("moved/blue/0.png", "red")
    model.relabel(["photos/blue/1.png", "photos/green/1.png"], ["a", "b"]).merge(["a", "b"], "odd")
    model.rename({"green": "blue", "blue": "green"}).drop("green")
    expected = {
        "red/2": "red",
        "blue/0": "red",
        "blue/1": "odd",
        "green/1": "odd",
        "green/0": "blue",
        "green/2": "blue",
    }
    assert (held(model), embedded) == ({f"photos/{name}.png": label for name, label in expected.items()}, [])
    afresh = classifier().fit([f"moved/{name}.png" for name in expected], list(expected.values()))
    np.testing.assert_allclose(model.predict_proba(NEW), afresh.predict_proba(NEW), atol=1e-4)


def test_renaming_changes_no_probability(model):
    before = model.partial_fit(*labelled(["green"], 2, 7)).predict_proba(NEW)
    after = model.rename({"blue": 3, "green": 1, "red": 2}).predict_proba(NEW)
    np.testing.assert_allclose(np.log(after), np.log(before[:, [1, 2, 0]]), atol=1e-3)


def test_the_command_applies_a_table_and_its_flags_in_one_fit(model, gemd):
    photo("yellow").save("new.png")
    Path("fix.csv").write_text(
        "My fixes\n\nPath;Action;Label;Set\nphotos\\red\\0.png;REMOVE\n./photos/blue/0.png;;green\nnew.png;;'=sun\n"
        "photos/red/1.png\nphotos/red/2.png;remove;;test\n",
        encoding="utf-16",
    )
    status, printed, errors = gemd("correct", "model.safetensors", "fix.csv", "--merge", "blue", "green", "cold")
    assert status == 0 and "1 row(s) of fix.csv correct test photos" in errors
    assert "1 removed, 6 relabelled, 1 added. New classes: '=sun', 'cold'. Classes gone: 'blue', 'green'." in printed
    expected = {name: "red" if "red" in name else "cold" for name in HELD if name != "photos/red/0.png"}
    assert held() == expected | {"new.png": "=sun"}
    assert gemd("correct", "model.safetensors", "--remove", "photos/red", "--out", "less.safetensors")[0] == 0
    assert (len(held()), len(held(gp.ImageClassifier.load("less.safetensors")))) == (9, 7)


@pytest.mark.parametrize(
    ("words", "table", "message"),
    [
        ((), None, "nothing to correct"),
        (("--remove", "photos/red/9.png"), None, "photos/red/9.png is not among"),
        (("--drop", "rde"), None, "Did you mean 'red'"),
        (("--drop", "red", "green"), None, "at least two classes"),
        (("--rename", "red", "green"), None, "merge them"),
        (("--rename", "red", "a", "--drop", "red"), None, "two ways"),
        (("--merge", "red", "green", "--rename", "green", "a"), None, "two ways"),
        ((), "path,label\nphotos/red/0.png,Green", "line 2: 'Green' would be a new class beside 'green'"),
        (
            (),
            "path,label\nphotos/red/0.png,green\nphotos/red/0.png,blue",
            "line 3: photos/red/0.png is corrected twice",
        ),
        ((), "path,action\nphotos/red/0.png,remvoe", "Did you mean 'remove'"),
        ((), "path,label\nabsent.png,red", "absent.png does not exist"),
        ((), "path,label\nphotos/red/0.png,", "asks for nothing"),
    ],
)
def test_a_mistaken_correction_changes_nothing(model, gemd, words, table, message):
    before = Path("model.safetensors").read_bytes()
    Path("fix.csv").write_text(table or "")
    status, _, errors = gemd("correct", "model.safetensors", *["fix.csv"] * bool(table), *words)
    assert status == 1 and message in errors
    assert Path("model.safetensors").read_bytes() == before


def test_suggestions_are_filled_in_and_applied(model, gemd):
    class_folders(Path("inbox"), ["blue", "yellow"], 5)
    words = ("suggest", "model.safetensors", "inbox", "--count", "20", "--out", "next.csv")
    assert gemd(*words)[0] == gemd(*words)[0] == 0
    rows = list(csv.reader(Path("next.csv").read_text().splitlines()))
    assert len(rows) == 1 + 2 + 5 and "yellow" in rows[1][0]  # three of the blue ones are labelled already
    rows[1][1] = "yellow"
    with Path("next.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    assert "not replaced" in gemd(*words)[2]
    assert gemd("correct", "model.safetensors", "next.csv")[0] == 0
    assert held() == HELD | {rows[1][0]: "yellow"}


def test_the_choice_takes_one_photo_of_each_doubtful_crowd_and_no_outlier():
    axes, groups = torch.eye(16), torch.tensor([0] * 9 + [1] * 6 + [2] * 4 + [3] * 7 + [4])
    candidates = unit_norm(axes[groups] + 0.05 * torch.randn(len(groups), 16))
    doubt = torch.tensor([1, 1, 1, 0.01, 1])[groups]
    assert groups[most_useful(candidates, doubt, axes[:1], 2)].tolist() == [1, 2]


def test_forgotten_unlabelled_photos_are_counted(gemd, tmp_path):
    folders = [
        class_folders(tmp_path / name, colours, 2) for name, colours in (("a", ["red", "blue"]), ("b", ["green"]))
    ]
    classifier("gemd_multi").fit(folders[0], unlabelled=folders[1]).save(tmp_path / "pool.safetensors")
    assert "Unlabelled photos: 2 fewer." in gemd("correct", tmp_path / "pool.safetensors", "--remove", folders[1])[1]
