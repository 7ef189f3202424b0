import json

import numpy as np
import pytest
import torch

import gemd_plugin as gp
from gemd_plugin import plugins
from gemd_plugin.abilities import declares
from gemd_plugin.errors import DataError
from gemd_plugin.evaluation.tuning import climb
from tests.evaluation_helpers import clusters

COUNTS = {"ways": 3, "shots": 1, "queries": 3}


class Weighted(gp.Classifier):
    """Nearest support image, with the second half of the channels weighted."""

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def fit(self, support, targets, ways):
        return {"support": support[targets.argsort()][:: len(targets) // ways]}

    def score(self, state, query):
        first, second = (query[:, None] - state["support"]).square().chunk(2, 2)
        return -first.sum(2) - self.weight * second.sum(2)


@declares(tunable={"weight": (-1, 0, 0.1, 1000)})
def weighted(in_channels, weight=1):
    if weight < 0:
        raise ValueError("weight must not be negative.")
    return gp.Head(in_channels, torch.nn.Flatten(), Weighted(weight))


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The second half of the channels is noise on validation classes, and all that matters on test classes."""
    monkeypatch.setitem(plugins._registry().heads, "weighted", {"a test": weighted})
    signal, labels = clusters(8, 8, (60,))
    noise = 30 * np.random.default_rng(1).normal(size=signal.shape)
    features = np.where(labels[:, None] < 4, np.hstack([signal, noise]), np.hstack([noise / 10, signal]))
    np.savez(tmp_path / "set.npz", features=features, labels=labels, split=np.where(labels < 4, "val", "test"))
    return tmp_path / "set.npz"


def rows(data, heads="weighted", **options):
    return gp.evaluate(data, heads, **{"protocol": COUNTS, "episodes": 8, "progress": False} | options)["results"]


def test_options_are_chosen_on_validation_classes_alone_and_recorded(data):
    (row,) = rows(data, tune={"episodes": 10})
    trials = {trial["options"].get("weight", 1): trial["mean"] for trial in row["tuning"]["trials"]}
    specs = [f"weighted:weight={weight}" for weight in (0, 0.1, 1, 1000)]
    plain = rows(data, specs, split="valid", episodes=10)
    assert trials == {own["options"]["weight"]: pytest.approx(own["mean"]) for own in plain}
    assert row["head"] == "weighted" and row["tuning"]["chosen"] == {"weight": 0} and row["options"]["weight"] == 0
    tested = rows(data, specs)
    assert row["accuracies"] == tested[0]["accuracies"] and row["mean"] < tested[-1]["mean"] - 10


@pytest.mark.parametrize("head", ["gemd_m", "deepemd"])
def test_a_structured_layers_rate_is_tuned_only_if_the_layer_is_on(head, tmp_path):
    labels = np.arange(6).repeat(5)
    maps = np.random.default_rng(0).random((30, 4, 2, 2), dtype=np.float32)
    np.savez(tmp_path / "maps.npz", features=maps, labels=labels, split=np.where(labels < 3, "val", "test"))
    heads = [f"{head}:refine_steps=1", f"{head}:refine_steps=0"]
    found = rows(tmp_path / "maps.npz", heads, protocol=COUNTS | {"shots": 2}, tune={"episodes": 1})
    on, off = ({trial["options"].get("lr") for trial in row["tuning"]["trials"]} for row in found)
    assert len(on) == 4 and off == {None}


def test_the_budget_holds_for_each_head_and_shot_count_and_typed_options_stay(data, tmp_path, gemd):
    flags = ["--ways", 3, "--shots", 1, 2, "--queries", 2, "--episodes", 2, "--tune-trials", 3, "--tune-episodes", 4]
    out = tmp_path / "r.json"
    status, table, said = gemd("eval", data, "--head", "weighted", "weighted:weight=7", "--tune", *flags, "--out", out)
    found = json.loads(out.read_bytes())["results"]
    assert status == 0 and "up to 3 trials of 4 episodes" in table and "Tuned weighted" in said
    assert [len(row["tuning"]["trials"]) for row in found] == [3, 3, 0, 0] and found[2]["options"]["weight"] == 7
    assert [row["tuning"]["on"][0]["protocol"]["shots"] for row in found] == [1, 2, 1, 2]
    assert not list(tmp_path.glob("*.partial"))


def test_data_without_validation_classes_is_refused_unless_other_data_is_named(data, tmp_path):
    features, labels = clusters(5, 8, (120,))
    np.savez(whole := tmp_path / "whole.npz", features=features, labels=labels)
    np.savez(shared := tmp_path / "shared.npz", x_val=features, y_val=labels, x_test=features + 1, y_test=labels)
    for refused, options in [(whole, {}), (shared, {}), (data, {"split": "valid"}), (gp.open_dataset(data), {})]:
        with pytest.raises(DataError, match="validation classes"):
            rows(refused, tune=True, **options)
    with pytest.raises(DataError, match="both for tuning and for testing"):
        rows(whole, tune={"on": whole})
    (row,) = rows(whole, tune={"on": data, "episodes": 10}, protocol=COUNTS | {"ways": 5})
    assert row["options"]["weight"] == 0 and row["tuning"]["on"][0]["protocol"]["ways"] == 4


def test_the_search_climbs_to_a_far_peak_and_covers_a_small_grid():
    values, start = {"a": range(9), "b": "xyz"}, {"a": 2, "b": "x"}

    def score(setting):
        setting = start | setting
        return -abs(setting["a"] - 6) - (setting["b"] != "y")

    trials = climb(values, start, 14, score)
    assert len(trials) == 14 and trials[0][0] == {} and max(trials, key=lambda trial: trial[1])[0] == {"a": 6, "b": "y"}
    assert len({str(setting) for setting, _ in climb(values, start, 99, score)}) == 27


def test_gemd_m_is_normalised_before_its_rate_is_chosen():
    """A large rate helps plain features a little, and ruins normalised ones. So the rate must not be chosen first."""
    head = gp.create_head("gemd_m", 8, dim=None)
    start = {name: head.options[name] for name in head.abilities.tunable}
    plain, normalised = {0.001: 65, 0.01: 66, 0.1: 67, 1.0: 68}, {0.001: 73, 0.01: 75, 0.1: 53, 1.0: 10}

    def score(setting):
        setting = start | setting
        return (normalised if setting["normalise"] else plain)[setting["lr"]]

    assert {"normalise": True, "lr": 0.01} in [setting for setting, _ in climb(head.abilities.tunable, start, 5, score)]
