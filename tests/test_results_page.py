"""The figures in docs/results.md are those of the results files in the repository."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest

from benchmarks import rankings
from gemd_plugin import list_heads
from gemd_plugin.cli.experiment import _read_flags
from gemd_plugin.evaluation.results import read_results
from gemd_plugin.experiments.files import read_experiment

ROOT = Path(__file__).parent.parent
ALL_HEADS = {run.name: run.arguments for run in read_experiment("all-heads", _read_flags).runs}
DINOV2_HEADS = {run.name: run.arguments for run in read_experiment("dinov2-heads", _read_flags).runs}
DRAWINGS, PHOTOS = ("omniglot", "mnist", "quickdraw"), ("cifar10", "cifar100", "cub40", "dtd10")
INDUCTIVE_FORMS = {
    "transductive gemd_multi": "gemd_multi",
    "alpha_tim": "nearest mean of unit features",
    "laplacianshot": "nearest mean of unit features",
}
FLAGS = {5: {}, 10: {"ways": 10, "queries": 5}}  # by the number of ways: what the command adds to the experiment
DATASETS = ("omniglot", "quickdraw", "cifar_fs")
ROUNDING = 0.0501
METHODS = [name for family in rankings.FAMILIES.values() for name in family.values()]
GAINS = {  # the run with a step, and the run without it
    "Distillation, for RFS": ("RFS", "RFS without distillation"),
    "Distillation, for STL DeepBDC": ("STL DeepBDC", "STL DeepBDC without distillation"),
    "Distillation, for GEMD-T": ("GEMD-T", "GEMD-T without distillation"),
    "Meta-training, for ProtoNet": ("ProtoNet", "ProtoNet without meta-training"),
    "Meta-training, for Meta DeepBDC": ("Meta DeepBDC", "Meta DeepBDC without meta-training"),
    "Meta-training, for DeepEMD": (
        "DeepEMD without its structured layer",
        "DeepEMD without that layer or meta-training",
    ),
    "Meta-training, for GEMD-M": ("GEMD-M without its structured layer", "GEMD-M without that layer or meta-training"),
    "DeepEMD's structured layer": ("DeepEMD", "DeepEMD without its structured layer"),
    "GEMD-M's structured layer": ("GEMD-M", "GEMD-M without its structured layer"),
}


def printed(title, heading="The papers' methods, trained alike"):
    """The numbers in the row of this title, under this heading."""
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (line,) = [line for line in section.replace("`", "").splitlines() if line.startswith(f"| {title} |")]
    cells = line.replace("\N{MINUS SIGN}", "-").strip("| ").split("|")[1:]
    return [float(number) for cell in cells for number in cell.split("/")]


@cache
def study():
    seeds = defaultdict(list)
    for file in rankings.RESULTS.glob("*-seed*.json"):
        for row in read_results(file):
            seeds[row.name, row.dataset, row.protocol.shots].append(row.mean)
    return dict(seeds)


def measured(name):
    """The means of three seeds, for each dataset at one shot and at five."""
    cells = [study()[name, dataset, shots] for dataset in DATASETS for shots in (1, 5)]
    assert {len(seeds) for seeds in cells} == {3}
    return [fmean(seeds) for seeds in cells]


@pytest.mark.parametrize("method", METHODS)
def test_a_trained_methods_row(method):
    cells = measured(method)
    assert printed(method) == pytest.approx([*cells, fmean(cells[::2]), fmean(cells[1::2])], abs=ROUNDING)


@pytest.mark.parametrize("title", GAINS)
def test_what_a_step_adds(title):
    with_step, without_step = map(measured, GAINS[title])
    gains = [more - less for more, less in zip(with_step, without_step, strict=True)]
    assert printed(title) == pytest.approx(gains, abs=ROUNDING)


@cache
def frozen_rows(name, ways, experiment="all-heads"):
    folder = ROOT / "benchmarks" / "heads_results" / f"{experiment}-{ways}-way"
    return read_results(folder / f"{name.replace(' ', '-')}.json")


def frozen_means(name, ways=5):
    return [fmean(row.mean for row in frozen_rows(name, ways) if row.protocol.shots == shots) for shots in (1, 5)]


def test_the_experiment_has_every_head_that_needs_no_training():
    assert {run["heads"][0].partition(":")[0] for run in ALL_HEADS.values()} == set(list_heads()) - {"feat"}


@pytest.mark.parametrize(
    ("experiment", "name", "ways"),
    [("all-heads", name, ways) for name in ALL_HEADS for ways in FLAGS]
    + [("dinov2-heads", name, 5) for name in DINOV2_HEADS],
)
def test_a_frozen_heads_results_are_those_of_the_shipped_experiment(experiment, name, ways):
    rows = frozen_rows(name, ways, experiment)
    planned = {"all-heads": ALL_HEADS, "dinov2-heads": DINOV2_HEADS}[experiment][name]
    assert sorted(row.dataset for row in rows) == sorted(2 * planned["datasets"])
    for row in rows:
        assert len(row.accuracies) == planned["episodes"]
        for key in ("heads", "backbone", "image_size", "images_per_class", "tune"):
            assert row.arguments[key] == planned[key]
        for recorded, protocol in zip(row.arguments["protocol"], planned["protocol"], strict=True):
            assert (protocol | FLAGS[ways]).items() <= recorded.items()


@pytest.mark.parametrize("ways", FLAGS)
def test_the_frozen_heads_ran_the_same_episodes(ways):
    rows = [row for name in ALL_HEADS for row in frozen_rows(name, ways) if len(row.accuracies) == 200]
    assert len({row.episodes_fingerprint for row in rows}) == 7 * 2  # datasets and numbers of shots


def test_the_readmes_lead_on_a_frozen_backbone():
    rivals = [frozen_means(name) for name in ALL_HEADS if "gemd_multi" not in name and name not in INDUCTIVE_FORMS]
    one, five = (ours - max(theirs) for ours, *theirs in zip(frozen_means("gemd_multi"), *rivals, strict=True))
    assert f"{one:.1f} points at one shot and {five:.1f} at five" in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ALL_HEADS)
def test_a_frozen_heads_row(name):
    cells = []
    for ways in FLAGS:
        means = frozen_means(name, ways)
        cells += means
        if name in INDUCTIVE_FORMS:
            inductive = frozen_means(INDUCTIVE_FORMS[name], ways)
            cells += [more - less for more, less in zip(means, inductive, strict=True)]
    assert printed(name, "All heads on a frozen backbone") == pytest.approx(cells, abs=ROUNDING)


@pytest.mark.parametrize("name", DINOV2_HEADS)
def test_a_heads_row_on_dinov2(name):
    rows = frozen_rows(name, 5, "dinov2-heads")
    cells = [
        fmean(row.mean for row in rows if row.dataset in datasets and row.protocol.shots == shots)
        for datasets in (DRAWINGS, PHOTOS, DRAWINGS + PHOTOS)
        for shots in (1, 5)
    ]
    assert printed(name, "The leading heads on DINOv2") == pytest.approx(cells, abs=ROUNDING)
