"""The figures in docs/results.md are those of the results files in the repository."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest

from benchmarks import rankings
from gemd_plugin.evaluation.results import read_results

PAGE = Path(__file__).parent.parent / "docs" / "results.md"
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


def printed(title):
    """The numbers in the page's row of this title."""
    (line,) = [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.startswith(f"| {title} |")]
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
