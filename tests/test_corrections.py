"""Corrections, and the choice of what to label next."""

import copy
import csv
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gemd_plugin as gp
from gemd_plugin.classifier.estimator import fitted_state
from gemd_plugin.classifier.suggestion import most_useful
from gemd_plugin.data.given import file_photo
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
        (("--relabel", "photos/red/0.png", ""), None, "the new one is empty"),
        ((), "path,label\nphotos/red/0.png,Sky\nphotos/red/1.png,sky", "'sky' would be a new class beside 'Sky'"),
        (("--rename", "red", " "), None, "the new one is empty"),
        (("--merge", "red", "blue", ""), None, "the new one is empty"),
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


def page_row(name, action, label="", photo_set="fitted"):
    return f"{name},{action},{label},{photo_set},{file_photo(name).key()}\n"


PAGE_HEADER = "path,action,label,set,key\n"


@pytest.fixture
def twins(model):
    """One photo is filed as red, and by mistake as blue too."""
    shutil.copy("photos/red/0.png", "photos/blue/copy.png")
    with pytest.warns(UserWarning, match="under two labels"):
        classifier().fit("photos").save("model.safetensors")
    Path("page.csv").write_text(PAGE_HEADER + page_row("photos/blue/copy.png", "remove"))
    Path("hand.csv").write_text("path,action\nphotos/blue/copy.png,remove\n")
    Path("label.csv").write_text("path,label\nphotos/blue/copy.png,red\n")


WAYS_TO_REMOVE = [("page.csv",), ("hand.csv",), ("label.csv",), ("--remove", "photos/blue/copy.png")]


@pytest.mark.parametrize("first", WAYS_TO_REMOVE)
def test_removing_a_copy_again_spares_the_other_copy(first, twins, gemd):
    printed = gemd("correct", "model.safetensors", *first)[1]
    assert "1 removed, 0 relabelled, 0 added." in printed
    assert "  photos/blue/copy.png: removed from 'blue' (a copy of it stays)\nFitted" in printed
    for again in WAYS_TO_REMOVE:
        status, printed, _ = gemd("correct", "model.safetensors", *again)
        assert status == 0 and "0 removed, 0 relabelled, 0 added" in printed and held() == HELD
    Path("photos/blue/copy.png").unlink()
    assert "passed over" in gemd("correct", "model.safetensors", "hand.csv")[2]
    classifier().fit("photos").save("model.safetensors")  # a new classifier has no history
    assert "passed over" in gemd("correct", "model.safetensors", "page.csv")[2] and held() == HELD


def test_a_removed_copy_is_known_after_a_move_and_can_come_back(twins, gemd):
    gemd("correct", "model.safetensors", "hand.csv")
    shutil.move("photos", "moved")
    assert "passed over" in gemd("correct", "model.safetensors", "--remove", "moved/blue/copy.png")[2]
    Path("back.csv").write_text("path,label\nmoved/blue/copy.png,blue\n")
    for _ in range(2):
        assert gemd("correct", "model.safetensors", "back.csv")[0] == 0
        assert held() == HELD | {"moved/blue/copy.png": "blue"}
    assert "photos/red/0.png: removed" in gemd("correct", "model.safetensors", "--remove", "moved/red/0.png")[1]


def test_a_row_does_not_bring_back_a_renamed_class(model):
    Path("fix.csv").write_text(PAGE_HEADER + page_row("photos/blue/0.png", "relabel", "new"))
    model.correct("fix.csv").relabel("photos/blue/0.png", "blue").correct("fix.csv").rename({"new": "newer"})
    with pytest.warns(UserWarning, match="passed over"):
        assert held(model.correct("fix.csv")) == HELD | {"photos/blue/0.png": "newer"}


def test_a_row_for_a_deleted_test_photo_spares_its_copy_in_another_class(model):
    names = ["test/red/day/0.png", "test/blue/day/0.png", "test/blue/day/1.png"]
    for name, picture in zip(names, [photo("red", 20), photo("red", 20), photo("blue", 20)], strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(name)
    Path("fix.csv").write_text(PAGE_HEADER + page_row(names.pop(1), "remove", "", "test"))
    with pytest.warns(UserWarning, match="passed over|no test photos"):
        assert len(model.score_report(names, ["red", "blue"], "fix.csv").outcomes) == 2


@pytest.mark.filterwarnings("ignore:.*also fitted")
def test_rounds_of_test_corrections_add_up(twins, model, gemd):
    Path("1.csv").write_text(
        PAGE_HEADER
        + page_row("photos/blue/copy.png", "remove", "", "test")
        + page_row("photos/blue/0.png", "relabel", "red", "test")
    )
    Path("2.csv").write_text(PAGE_HEADER + page_row("photos/blue/0.png", "relabel", "green", "test"))
    printed = gemd("score", "model.safetensors", "photos", "--corrections", "1.csv", "--corrections", "2.csv")[1]
    assert "Applied 1.csv, 2.csv: 1 test photo(s) removed, 1 relabelled." in printed
    shutil.move("photos", "moved")
    report = model.score_report("moved", corrections=["1.csv", "1.csv", "2.csv"])
    labels = {scored.photo.name.replace("moved", "photos"): scored.label for scored in report.outcomes}
    assert labels == HELD | {"photos/blue/0.png": "green"}


def test_the_command_names_what_it_changed(model, gemd):
    class_folders(Path("more"), ["yellow"], 11)
    model.partial_fit(sorted(Path("more/yellow").iterdir()), ["yellow"] * 11).save("model.safetensors")
    words = ("--drop", "yellow", "--relabel", "photos/red/0.png", "blue")
    lines = gemd("correct", "model.safetensors", *words)[1].splitlines()
    assert lines[0].startswith("Labelled photos: 11 removed, 1 relabelled, 0 added.")
    assert sorted(lines[1:3]) == [
        "  all 11 photos: removed from 'yellow'",
        "  photos/red/0.png: relabelled from 'red' to 'blue'",
    ]


def test_the_table_of_predict_goes_back_in(model, gemd):
    photo("red", 9).save("new.png")
    photo("yellow").save("odd.png")
    gemd("predict", "model.safetensors", "new.png", "odd.png", "--reject", "0.01", "--out", "answers.csv")
    assert "1 row(s) of answers.csv say 'none of these'" in gemd("correct", "model.safetensors", "answers.csv")[2]
    gemd("predict", "model.safetensors", "odd.png", "--threshold", "1", "--out", "answers.csv")
    assert "asks for nothing" in gemd("correct", "model.safetensors", "answers.csv")[2]
    assert held() == HELD | {"new.png": "red"}
    Path("mine.csv").write_text("path,label\nodd.png,unsure\n")
    assert "New classes: 'unsure'" in gemd("correct", "model.safetensors", "mine.csv")[1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid some of these names")
@pytest.mark.parametrize("to_file", [True, False])
def test_suggestions_with_odd_names_go_back_in(to_file, model, gemd):
    names = [" a.png", "'=b.png", "-c.png", 'd,;"\n.png', "e\x1b\r.png", "f\\g.png", os.fsdecode(b"\xff/\xe9.png")]
    for seed, name in enumerate(names, 20):
        Path(name).parent.mkdir(exist_ok=True)
        photo("red", seed).save(name)
    words = ("suggest", "model.safetensors", *["--out", "next.csv"] * to_file, "--", *names)
    printed = gemd(*words)[1]
    table = Path("next.csv").read_bytes().decode() if to_file else printed
    Path("next.csv").write_bytes(table.replace(",,", ",'+1,").encode())
    for _ in range(2):
        status, _, errors = gemd("correct", "model.safetensors", "next.csv")
        assert status == 0, errors
        assert held() == HELD | dict.fromkeys(names, "+1")


CLASSES = ("blue", "green", "red", "new")
FILES = {f"{name}/{seed}.png": (name, seed) for name in CLASSES[:3] for seed in range(3)}
FILES |= {"blue/copy.png": ("red", 0), "green/copy.png": ("red", 0), "red/copy.png": ("blue", 1)}
ANCHORS = {"blue/2.png", "green/2.png"}  # these stay, so that two classes are left
ROWS = st.dictionaries(st.sampled_from(sorted(FILES.keys() - ANCHORS)), st.sampled_from([None, *CLASSES]), max_size=4)
ROUNDS = st.lists(st.tuples(ROWS, st.sampled_from(["page", "hand", "method"]), st.booleans()), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def with_copies(tmp_path_factory):
    root = tmp_path_factory.mktemp("copies")
    for name, content in FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        photo(*content).save(root / name)
    with pytest.warns(UserWarning, match="under two labels"):
        return root, classifier(folds=2).fit(root)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(ROUNDS)
def test_any_sequence_of_corrections_equals_a_fresh_fit(with_copies, rounds):
    """The oracle is a dict from a file to its class. As on the page, a round names only photos that are held."""
    root, model = with_copies[0], copy.copy(with_copies[1])
    expected = {str(root / name): name.split("/")[0] for name in FILES}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gp.errors.DataWarning)
        for rows, way, twice in rounds:
            rows = {str(root / name): label for name, label in rows.items() if str(root / name) in expected}
            for _ in range(1 + twice):
                apply_rows(model, rows, way, root / ".fix.csv")
            wanted = {name: label for name, label in (expected | rows).items() if label is not None}
            expected = held(model)
            assert expected.items() <= wanted.items()  # of two copies that meet in one class, either may stay
            assert contents(expected) == contents(wanted) and len(expected) == len(contents(wanted))
        afresh = classifier(folds=2).fit(list(expected), list(expected.values()))
    assert model.classes_.tolist() == afresh.classes_.tolist()
    np.testing.assert_allclose(model.predict_proba(NEW), afresh.predict_proba(NEW), atol=1e-4)


def contents(labels):
    return {(Path(name).read_bytes(), label) for name, label in labels.items()}


def apply_rows(model, rows, way, file):
    if not rows:
        return
    if way == "method":
        removed = [name for name, label in rows.items() if label is None]
        relabelled = {name: label for name, label in rows.items() if label is not None}
        if removed:
            model.remove(removed)
        if relabelled:
            model.relabel(list(relabelled), list(relabelled.values()))
    elif way == "page":
        lines = [page_row(name, "relabel" if label else "remove", label or "") for name, label in rows.items()]
        file.write_text(PAGE_HEADER + "".join(lines))
        model.correct(file)
    else:
        lines = [f"{name},{'' if label else 'remove'},{label or ''}\n" for name, label in rows.items()]
        file.write_text("path,action,label\n" + "".join(lines))
        model.correct(file)


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes and SIGKILL")
def test_a_correction_keeps_the_files_mode_and_cleans_up_after_a_kill(model, gemd):
    Path("model.safetensors").chmod(0o600)
    script = (
        "import os; from gemd_plugin.files import atomic_path\n"
        "with atomic_path('model.safetensors') as scratch: os.mkdir(f'{scratch}x'); os.kill(os.getpid(), 9)"
    )
    source = str(Path(gp.__file__).parents[1])
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": source}).returncode == -9
    assert len(list(Path().glob(".*.tmp*"))) == 2
    assert gemd("correct", "model.safetensors", "--drop", "red")[0] == 0
    assert Path("model.safetensors").stat().st_mode & 0o777 == 0o600 and not list(Path().glob(".*.tmp*"))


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
