"""The two promises: programs written against a release keep working, and what it stored opens whole."""

import csv
import inspect
import json
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gemd_plugin as gp
from gemd_plugin import errors
from gemd_plugin.plugins import head_options
from tests import released
from tests.released import EVALUATION, TRAINING, fbe2b3e, flags, lookup, parameters, queries

FOLDERS = {"8a6d41d": released.FOLDER, "fbe2b3e": fbe2b3e.FOLDER}
SURFACES = {release: json.loads((folder / "surface.json").read_bytes()) for release, folder in FOLDERS.items()}
ANSWERS = {release: json.loads((folder / "answers.json").read_bytes()) for release, folder in FOLDERS.items()}
every_release = pytest.mark.parametrize("release", FOLDERS)
same_training = pytest.mark.skipif(torch.__version__ < "2.7", reason="the release itself trains otherwise on torch 2.6")
same_repr = pytest.mark.skipif(
    "bias" not in repr(torch.nn.BatchNorm2d(1)), reason="the stored hash of the weights holds a newer torch's repr"
)
_WIDER_COUNTS = {None: (None, "?", "+", "*"), "+": ("+", "*"), "?": ("?", "*")}


def every(part):
    return [(release, name) for release, surface in SURFACES.items() for name in surface[part]]


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """Works in a copy of the release's files. All releases share the photos and the recipe."""
    folder = shutil.copytree(FOLDERS[release], tmp_path / "released")
    shutil.copytree(released.FOLDER / "tiles", folder / "tiles", dirs_exist_ok=True)
    shutil.copy(released.FOLDER / "recipe.yaml", folder)
    monkeypatch.chdir(folder)
    return folder


def assert_calls_still_bind(function, before):
    now = parameters(function)
    for place, (argument, kind, default) in enumerate(before):
        if kind.startswith("VAR_"):
            assert kind in [each[1] for each in now]
            continue
        _, new_kind, new_default = now[place] if kind != "KEYWORD_ONLY" else {each[0]: each for each in now}[argument]
        assert kind == "KEYWORD_ONLY" or now[place][:2] == [argument, kind]
        assert new_kind in (kind, "POSITIONAL_OR_KEYWORD"), argument
        if argument == "revision":  # its default is the newest; 3 corrects only the models of transformers
            assert (default, new_default) == ("2", "3")
        else:
            assert default in ("required", new_default), argument
    required = [
        [each[0] for each in listed if each[2] == "required" and "VAR" not in each[1]] for listed in (now, before)
    ]
    assert set(required[0]) <= set(required[1])


@pytest.mark.parametrize(("release", "name"), every("names"))
def test_every_released_call_still_binds(release, name):
    found, before = lookup(name), SURFACES[release]["names"][name]
    if before is not None:
        assert_calls_still_bind(found, before)


@pytest.mark.parametrize("name", SURFACES["fbe2b3e"]["fields"])
def test_what_the_classifier_returns_keeps_its_fields(name):
    assert set(SURFACES["fbe2b3e"]["fields"][name]) <= set(inspect.get_annotations(lookup(name)))


@pytest.mark.parametrize(("release", "head"), every("heads"))
def test_every_head_keeps_its_options_and_defaults(release, head):
    now = {key: repr(value) for key, value in head_options(head).items()}
    if head == "gemd_t":  # the blocks of U now follow each episode; a number means what it did
        assert now["landing_steps"] == "'auto'"
        now["landing_steps"] = "8"
    assert SURFACES[release]["heads"][head].items() <= now.items()


@pytest.mark.parametrize(("release", "command"), every("commands"))
def test_every_flag_remains(release, command):
    now = flags(command)
    for flag, before in SURFACES[release]["commands"][command].items():
        assert now[flag]["nargs"] in _WIDER_COUNTS.get(before["nargs"], [before["nargs"]]), flag
        assert now[flag]["choices"] is None or set(before["choices"]) <= set(now[flag]["choices"]), flag


def test_every_shipped_recipe_remains(gemd):
    names = {name for _, name in every("recipes")}
    assert [name for name in names if gemd("pretrain", "--recipe", name, "--print-recipe")[0]] == []


def test_the_errors_keep_their_kinds():
    for kind in (errors.DataError, errors.NotFittedError, errors.PluginError):
        assert issubclass(kind, errors.GemdError) and issubclass(kind, ValueError)
    assert issubclass(errors.DownloadError, errors.GemdError) and issubclass(errors.DownloadError, OSError)


@pytest.mark.learn2learn
@pytest.mark.skipif(not find_spec("learn2learn"), reason="needs learn2learn")
def test_the_lightning_modules_remain():
    for name, before in SURFACES["fbe2b3e"]["lightning"].items():
        assert_calls_still_bind(lookup(f"gemd_plugin.adapters.learn2learn:{name}"), before)
    module = lookup("gemd_plugin.adapters.learn2learn:LightningPrototypicalNetworks")
    assert module(torch.nn.Conv2d(3, 4, 3), head="gemd_t").classifier.name == "gemd_t"


def assert_keeps_its_answers(release, name, **modules):
    """As it is loaded, and after it was saved again."""
    labels, probabilities = ANSWERS[release][name]
    classifier = gp.ImageClassifier.load(f"classifiers/{name}.safetensors", verbose=False, **modules)
    classifier.save("again.safetensors")
    for each in (classifier, gp.ImageClassifier.load("again.safetensors", **modules)):
        assert each.predict(queries()).tolist() == labels
        np.testing.assert_allclose(each.predict_proba(queries()), probabilities, atol=1e-3)
    return classifier


@pytest.mark.parametrize(("release", "head"), [pair for pair in every("heads") if pair[1] in ANSWERS[pair[0]]])
def test_a_stored_classifier_keeps_its_answers(release, head, stored):
    classifier = assert_keeps_its_answers(release, head)
    classifier.partial_fit(sorted(stored.glob("tiles/tiles3/*"))[:2], ["new", "new"])
    assert classifier.classes_.tolist() == ["new", "tiles0", "tiles1", "tiles2"]


@pytest.mark.parametrize("release", ["fbe2b3e"])
def test_a_stored_classifier_keeps_its_unlabelled_photos_and_awaited_classes(release, stored):
    classifier = assert_keeps_its_answers(release, "unlabelled")
    assert "awaited" in classifier.classes_.tolist()


@pytest.mark.parametrize("release", ["fbe2b3e"])
@pytest.mark.parametrize("name", fbe2b3e.OWN_MODULES)
def test_a_stored_classifier_on_a_users_module_keeps_its_answers(release, name, stored):
    assert_keeps_its_answers(release, name, backbone=fbe2b3e.own_module(name))


@pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs onnxruntime")
def test_the_example_script_reads_a_stored_export():
    script = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "predict_onnx.py"))
    classifier = script["Classifier"](str(fbe2b3e.FOLDER / "exported.onnx"))
    probabilities, _ = classifier([script["load"](str(path)) for path in queries()])
    np.testing.assert_allclose(probabilities, ANSWERS["fbe2b3e"]["gemd_t"][1], atol=1e-3)


@every_release
def test_a_stored_checkpoint_keeps_its_function(release):
    model, images = gp.load_checkpoint(FOLDERS[release] / "checkpoint.safetensors"), fbe2b3e.fixed_images()
    logits = model.fit_(images[:4], [0, 0, 1, 2])(images[4:])
    torch.testing.assert_close(logits, torch.tensor(ANSWERS[release]["checkpoint"]), atol=2e-3, rtol=0)


@same_training
@every_release
def test_a_stopped_run_resumes_to_the_same_weights(stored, gemd):
    status, _, said = gemd("pretrain", *TRAINING, "--out", "stopped")
    assert status == 0 and "at step 2 of 4" in said
    torch.testing.assert_close(
        load_file("stopped/model.safetensors"), load_file("checkpoint.safetensors"), atol=1e-4, rtol=1e-3
    )


@same_training
@every_release
def test_a_stored_recipe_trains_the_same_weights(stored, gemd):
    assert gemd("pretrain", *TRAINING, "--out", "fresh")[0] == 0
    before, now = load_file("checkpoint.safetensors"), load_file("fresh/last.safetensors")
    torch.testing.assert_close({name: now[name] for name in before}, before, atol=1e-4, rtol=1e-3)


def assert_same_rows(before_file, now_file):
    before, now = (json.loads(file.read_bytes())["results"] for file in (before_file, now_file))
    for old, new in zip(before, now, strict=True):
        assert old.keys() <= new.keys()
        assert (new["head"], new["accuracies"]) == (old["head"], old["accuracies"])


@every_release
def test_stored_results_report_alike_and_come_out_again(stored, gemd):
    assert gemd("report", "results.json", "--out", "now.csv")[0] == 0
    before, now = (list(csv.DictReader((stored / name).read_text().splitlines())) for name in ("report.csv", "now.csv"))
    assert len(now) == len(before) and all(old.items() <= new.items() for old, new in zip(before, now, strict=True))

    assert gemd("eval", *EVALUATION, "--out", "now.json")[0] == 0
    assert_same_rows(stored / "results.json", stored / "now.json")
    assert gemd("report", "results.json", "now.json")[0] == 0


@pytest.mark.parametrize("release", ["fbe2b3e"])
def test_stored_tuned_results_come_out_again(stored, gemd):
    first_form = "gemd_multi:stages=[-2,-1],details=false,leave_one_out=false"
    words = [first_form if word == "gemd_multi" else word for word in fbe2b3e.TUNED_EVALUATION]
    assert gemd("eval", *words, "--out", "now.json")[0] == 0
    assert gemd("eval", "--experiment", "tuned.json", "--out", "again.json")[0] == 0
    before, now, again = (
        [row["accuracies"] for row in json.loads((stored / name).read_bytes())["results"]]
        for name in ("tuned.json", "now.json", "again.json")
    )
    assert before == now == again
    assert gemd("report", "tuned.json", "now.json")[0] == 0


@same_repr
@pytest.mark.parametrize("release", ["fbe2b3e"])
def test_a_report_keeps_the_two_forms_of_gemd_multi_apart(stored, gemd):
    assert gemd("eval", *fbe2b3e.TUNED_EVALUATION, "--seed", 1, "--out", "now.json")[0] == 0
    table = gemd("report", "tuned.json", "now.json")[1]
    assert "earlier form" in table and "present form" in table and table.count("| rfs") == 1
