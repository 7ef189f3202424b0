"""The two promises: programs written against a release keep working, and what it stored opens whole."""

import csv
import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gemd_plugin as gp
from gemd_plugin import errors
from gemd_plugin.plugins import head_options
from tests.released import EVALUATION, FOLDER, TRAINING, flags, lookup, parameters, queries

SURFACE, ANSWERS = (json.loads((FOLDER / f"{name}.json").read_bytes()) for name in ("surface", "answers"))
same_training = pytest.mark.skipif(torch.__version__ < "2.7", reason="the release itself trains otherwise on torch 2.6")
_WIDER_COUNTS = {None: (None, "?", "+", "*"), "+": ("+", "*"), "?": ("?", "*")}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Works in a copy of the stored files."""
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "released"))
    return tmp_path / "released"


@pytest.mark.parametrize("name", SURFACE["names"])
def test_every_released_call_still_binds(name):
    found, before = lookup(name), SURFACE["names"][name]
    if before is None:
        return
    now = parameters(found)
    for place, (argument, kind, default) in enumerate(before):
        if kind.startswith("VAR_"):
            assert kind in [each[1] for each in now]
            continue
        _, new_kind, new_default = now[place] if kind != "KEYWORD_ONLY" else {each[0]: each for each in now}[argument]
        assert kind == "KEYWORD_ONLY" or now[place][:2] == [argument, kind]
        assert new_kind in (kind, "POSITIONAL_OR_KEYWORD") and default in ("required", new_default), argument
    required = [
        [each[0] for each in listed if each[2] == "required" and "VAR" not in each[1]] for listed in (now, before)
    ]
    assert set(required[0]) <= set(required[1])


@pytest.mark.parametrize("head", SURFACE["heads"])
def test_every_head_keeps_its_options_and_defaults(head):
    assert SURFACE["heads"][head].items() <= {key: repr(value) for key, value in head_options(head).items()}.items()


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_every_flag_remains(command):
    now = flags(command)
    for flag, before in SURFACE["commands"][command].items():
        assert now[flag]["nargs"] in _WIDER_COUNTS.get(before["nargs"], [before["nargs"]]), flag
        assert now[flag]["choices"] is None or set(before["choices"]) <= set(now[flag]["choices"]), flag


def test_every_shipped_recipe_remains(gemd):
    assert [name for name in SURFACE["recipes"] if gemd("pretrain", "--recipe", name, "--print-recipe")[0]] == []


def test_the_errors_keep_their_kinds():
    for kind in (errors.DataError, errors.NotFittedError, errors.PluginError):
        assert issubclass(kind, errors.GemdError) and issubclass(kind, ValueError)
    assert issubclass(errors.DownloadError, errors.GemdError) and issubclass(errors.DownloadError, OSError)


@pytest.mark.skipif(not find_spec("learn2learn"), reason="needs learn2learn")
def test_the_lightning_module_remains():
    module = lookup("gemd_plugin.adapters.learn2learn:LightningPrototypicalNetworks")
    assert module(torch.nn.Conv2d(3, 4, 3), head="gemd_t").classifier.name == "gemd_t"


@pytest.mark.parametrize("head", SURFACE["heads"])
def test_a_stored_classifier_keeps_its_answers(head, stored):
    labels, probabilities = ANSWERS[head]
    classifier = gp.ImageClassifier.load(f"classifiers/{head}.safetensors", verbose=False)
    classifier.save("again.safetensors")
    for each in (classifier, gp.ImageClassifier.load("again.safetensors")):
        assert each.predict(queries()).tolist() == labels
        np.testing.assert_allclose(each.predict_proba(queries()), probabilities, atol=1e-3)
    classifier.partial_fit(sorted(stored.glob("tiles/tiles3/*"))[:2], ["new", "new"])
    assert classifier.classes_.tolist() == ["new", "tiles0", "tiles1", "tiles2"]


def test_a_stored_checkpoint_keeps_its_function():
    model = gp.load_checkpoint(FOLDER / "checkpoint.safetensors")
    images = torch.arange(6 * 3 * 16 * 16).square().remainder(17).view(6, 3, 16, 16) / 17
    logits = model.fit_(images[:4], [0, 0, 1, 2])(images[4:])
    torch.testing.assert_close(logits, torch.tensor(ANSWERS["checkpoint"]), atol=2e-3, rtol=0)


@same_training
def test_a_stopped_run_resumes_to_the_same_weights(stored, gemd):
    status, _, said = gemd("pretrain", *TRAINING, "--out", "stopped")
    assert status == 0 and "at step 2 of 4" in said
    torch.testing.assert_close(
        load_file("stopped/model.safetensors"), load_file("checkpoint.safetensors"), atol=1e-4, rtol=1e-3
    )


@same_training
def test_a_stored_recipe_trains_the_same_weights(stored, gemd):
    assert gemd("pretrain", *TRAINING, "--out", "fresh")[0] == 0
    before, now = load_file("checkpoint.safetensors"), load_file("fresh/last.safetensors")
    torch.testing.assert_close({name: now[name] for name in before}, before, atol=1e-4, rtol=1e-3)


def test_stored_results_report_alike_and_come_out_again(stored, gemd):
    assert gemd("report", "results.json", "--out", "now.csv")[0] == 0
    before, now = (list(csv.DictReader((stored / name).read_text().splitlines())) for name in ("report.csv", "now.csv"))
    assert len(now) == len(before) and all(old.items() <= new.items() for old, new in zip(before, now, strict=True))

    assert gemd("eval", *EVALUATION, "--out", "now.json")[0] == 0
    before, now = (json.loads((stored / name).read_bytes())["results"] for name in ("results.json", "now.json"))
    for old, new in zip(before, now, strict=True):
        assert old.keys() <= new.keys()
        assert (new["head"], new["accuracies"]) == (old["head"], old["accuracies"])
    assert gemd("report", "results.json", "now.json")[0] == 0
