"""Arranging results in a grid of tasks and methods. Only comparable results share a task, a method or a cell."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev

from gemd_plugin.evaluation.results import Result, mean_and_interval
from gemd_plugin.reporting.pooling import prepared
from gemd_plugin.reporting.training_data import IMAGENET, training_data

META_DATASET = (
    *("ilsvrc_2012", "omniglot", "aircraft", "cu_birds", "dtd", "quickdraw", "fungi", "vgg_flower"),
    *("traffic_sign", "mscoco", "mnist", "cifar10", "cifar100"),
)
_KNOWN_NAMES = {
    **{name.replace("_", ""): name for name in META_DATASET},
    **{"imagenet": "ilsvrc_2012", "miniimagenet": "mini-imagenet", "tieredimagenet": "tiered-imagenet"},
    **dict.fromkeys(("cub", "cub200", "cub2002011", "cubirds200"), "cub"),
    **dict.fromkeys(("fgvcaircraft", "fgvcaircraft2013b"), "aircraft"),
    **dict.fromkeys(("cars", "cars196", "stanfordcars"), "cars"),
}

# The traits in which two results for one dataset, or for one head, may differ. Each function gives a text for labels.
_Traits = Mapping[str, Callable[[Result], str]]
TASK_TRAITS: _Traits = {
    "split": lambda run: run.split,
    "protocol": lambda run: run.protocol.title if run.protocol else "unrecorded protocol",
    "data": lambda run: f"data {(run.data_fingerprint or 'unrecorded')[:10]}",
}
_METHOD_TRAITS: _Traits = {
    "backbone": lambda run: run.backbone or "unrecorded backbone",
    "weights": lambda run: f"weights {(run.weights or 'unrecorded')[:10]}",
    "tuning": lambda run: "tuned" if run.tuning else "untuned",
    "form": lambda run: "present form" if run.newer_options else "earlier form",
}


@dataclass(frozen=True)
class Estimate:
    """The number in one cell: an accuracy in percent, a difference or a rank.

    Attributes:
        ci95: The half-width of its 95% confidence interval, if it has one.
        digits: The number of decimals to print.
        runs: For a measured accuracy, the results that it comes from, one for each seed.
        seed_means: If several training seeds are pooled, the value for each of them.
    """

    mean: float
    ci95: float | None = None
    digits: int = 2
    episodes: int | None = None
    runs: tuple[Result, ...] = ()
    seed_means: Mapping[str, float] = field(default_factory=dict)

    @property
    def spread(self) -> float | None:
        """The standard deviation between the training seeds."""
        return stdev(self.seed_means.values()) if len(self.seed_means) > 1 else None

    @classmethod
    def of(cls, *runs: Result) -> "Estimate":
        """Pool the episodes of the runs."""
        accuracies = [accuracy for run in runs for accuracy in run.accuracies]
        seed_means = mean_by_seed([run.seed_means for run in runs])
        return cls(*mean_and_interval(accuracies), episodes=len(accuracies), runs=runs, seed_means=seed_means)


def mean_by_seed(values: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each training seed's values, if every one of `values` is from the same seeds."""
    if any(each.keys() != values[0].keys() for each in values):
        return {}
    return {seed: fmean(each[seed] for each in values) for seed in values[0]}


@dataclass(frozen=True)
class Task:
    """One split of one dataset under one protocol.

    Attributes:
        label: The dataset's name, with whatever is needed to make it unique: "cub (5-way 1-shot)".
        name: The label without the protocol: "cub".
        protocol: The protocol's title: "5-way 1-shot".
        family, shots: The two parts of that title: "5-way" and "1-shot". The official protocol has no `shots`.
    """

    label: str
    name: str
    dataset: str
    split: str
    protocol: str
    family: str
    shots: str
    is_unofficial: bool = False


@dataclass(eq=False)
class Method:
    """One head on one backbone, with its accuracy on each task.

    Attributes:
        label: The head's name, with whatever is needed to make it unique: "rfs (resnet12, tuned)".
        name: The label without the backbone: "rfs (tuned)".
        training_data: What the backbone was trained on, in words.
        in_domain: The `known_name` of each dataset that it was trained on, or `None` if they are not recorded.
        kind: "inductive", "transductive" or "published".
    """

    label: str
    name: str
    backbone: str
    training_data: str
    in_domain: frozenset[str] | None
    kind: str = "inductive"
    cells: dict[Task, Estimate] = field(default_factory=dict)

    @property
    def published(self) -> bool:
        return self.kind == "published"

    @property
    def runs(self) -> list[Result]:
        return [run for cell in self.cells.values() for run in cell.runs]


@dataclass
class Grid:
    tasks: list[Task]
    methods: list[Method]

    def cells(self, tasks: Iterable[Task] | None = None) -> list[Estimate]:
        """Return the measured accuracies on `tasks`, or on all tasks."""
        cells = (method.cells.get(task) for task in tasks or self.tasks for method in self.methods)
        return [cell for cell in cells if cell and cell.runs]

    def runs(self, tasks: Iterable[Task] | None = None) -> list[Result]:
        """Return the results behind `cells(tasks)`."""
        return [run for cell in self.cells(tasks) for run in cell.runs]


def known_name(dataset: str) -> str:
    """Return our spelling of a benchmark's name, such as "cub" for "CUB_200_2011". Other names stay as they are."""
    return _KNOWN_NAMES.get(re.sub(r"[-_ ]", "", dataset.lower()), dataset)


def arrange(runs: Sequence[Result], *, pool_seeds: bool = False) -> Grid:
    """Sort results into a grid. With `pool_seeds`, results that differ only in their seed share a cell.

    Results share a task if their dataset and `TASK_TRAITS` agree, and a method if their head and `_METHOD_TRAITS` do.
    """
    if not runs:
        raise ValueError("There are no results to report: the files hold no finished evaluation.")
    runs = prepared(_with_current_fingerprints(runs))
    changed_by_tuning = {run.head for run in runs if run.tuning_record and run.tuning_record.chosen}
    task_traits = _distinguishing_traits(runs, [run.dataset for run in runs], TASK_TRAITS)
    method_traits = _distinguishing_traits(runs, [(run.head, run.transductive) for run in runs], _METHOD_TRAITS)

    shot_ranges: dict[Task, tuple[int, int] | None] = {}
    methods_by_label: dict[str, list[Method]] = {}
    for run, traits_of_task, traits in zip(runs, task_traits, method_traits, strict=True):
        if run.unofficial_split:
            traits_of_task["unofficial"] = "unofficial split"
        task = _new_task(run, traits_of_task)
        shot_ranges[task] = run.protocol.shot_range if run.protocol else None
        # These marks are shown even if no other result has to be told apart from this one.
        if run.tuning and run.head in changed_by_tuning:
            traits["tuning"] = "tuned"
        if run.transductive:
            traits["kind"] = "transductive"
        if run.untrained_weights:
            traits["untrained"] = "untrained weights"
        namesakes = methods_by_label.setdefault(_label(run.head, traits), [])
        if not any(_try_to_add(method, task, run, pool_seeds) for method in namesakes):
            namesakes.append(_new_method(run, task, traits, number=len(namesakes) + 1))

    dataset_order = [*META_DATASET, *(known_name(task.dataset) for task in shot_ranges)]
    tasks = sorted(
        shot_ranges, key=lambda task: (dataset_order.index(known_name(task.dataset)), shot_ranges[task] or ())
    )
    methods = [method for namesakes in methods_by_label.values() for method in namesakes]
    for method in methods:
        if seen := list(dict.fromkeys(name for run in method.runs for name in training_data(run))):
            method.training_data = ", ".join(seen)
            # ImageNet-21k holds the classes of ImageNet-1k, and ImageNet-12k most of them.
            names = ["ilsvrc_2012" if name == IMAGENET or name.startswith("ImageNet-") else name for name in seen]
            method.in_domain = frozenset(map(known_name, names))
    return Grid(tasks, sorted(methods, key=lambda method: method.kind))


def varying(runs: Sequence[Result], fields: Iterable[str]) -> list[str]:
    """Return those of the `fields` in which the runs differ."""
    differing = []
    for name in fields:
        values = [getattr(run, name) for run in runs]
        if values and all(isinstance(value, Mapping) for value in values):
            # Compare the keys that all runs have, if there are any, because later releases record more options.
            keys = set(values[0]).intersection(*values) or set().union(*values)
            values = [{key: value.get(key) for key in keys} for value in values]
        if len({json.dumps(value, sort_keys=True, default=str) for value in values}) > 1:
            differing.append(name)
    return differing


def _with_current_fingerprints(runs: Sequence[Result]) -> list[Result]:
    """The first release hashed data differently. A newer result records both hashes, so it can translate old ones."""
    by_old_hash = {run.former_episodes_fingerprint: run for run in runs if run.former_episodes_fingerprint}
    updated = []
    for run in runs:
        is_from_first_release = not run.episode_keys
        if is_from_first_release and run.episodes_fingerprint in by_old_hash:
            newer = by_old_hash[run.episodes_fingerprint]
            run = replace(run, data_fingerprint=newer.data_fingerprint, episodes_fingerprint=newer.episodes_fingerprint)
        updated.append(run)
    return updated


def _distinguishing_traits(runs: Sequence[Result], names: Sequence[object], traits: _Traits) -> list[dict[str, str]]:
    """For each run, find the traits that its label needs, to tell it from other runs of the same name.

    The traits are tried in order. One is added if it varies among the runs whose labels are still the same.
    """
    needed: list[dict[str, str]] = [{} for _ in runs]
    for trait, text_of in traits.items():
        same_label: dict[object, list[int]] = {}
        for index, name in enumerate(names):
            same_label.setdefault((name, *needed[index].values()), []).append(index)
        for indices in same_label.values():
            if len({text_of(runs[index]) for index in indices}) > 1:
                for index in indices:
                    needed[index][trait] = text_of(runs[index])
    return needed


def _label(name: str, traits: Mapping[str, str], without: str = "") -> str:
    shown = [text for trait, text in traits.items() if trait != without]
    return f"{name} ({', '.join(shown)})" if shown else name


def _new_task(run: Result, traits: dict[str, str]) -> Task:
    protocol = TASK_TRAITS["protocol"](run)
    shots = re.search(r"(?<=-way) (\d+( to \d+)?-shot)", protocol)
    return Task(
        label=_label(run.dataset, traits),
        name=_label(run.dataset, traits, without="protocol"),
        dataset=run.dataset,
        split=run.split,
        protocol=protocol,
        family=protocol.replace(shots[0], "") if shots else protocol,
        shots=shots[1] if shots else "",
        is_unofficial=run.unofficial_split,
    )


def _new_method(run: Result, task: Task, traits: dict[str, str], number: int) -> Method:
    """Start a method with one run. `number` counts the methods that would otherwise have the same label."""
    backbone = _METHOD_TRAITS["backbone"](run)
    suffix = f" (run {number})" if number > 1 else ""
    return Method(
        label=_label(run.head, traits) + suffix,
        name=_label(run.head, traits, without="backbone") + suffix,
        backbone=backbone,
        training_data="unrecorded data",
        in_domain=None,
        kind="transductive" if run.transductive else "inductive",
        cells={task: Estimate.of(run)},
    )


def _try_to_add(method: Method, task: Task, run: Result, pool_seeds: bool) -> bool:
    """Add a run to the method's cell for `task`. Return `False` if the cell holds a run that it cannot join."""
    if task not in method.cells:
        method.cells[task] = Estimate.of(run)
        return True
    runs = list(method.cells[task].runs)
    for index, earlier in enumerate(runs):
        shared = min(len(earlier.accuracies), len(run.accuracies))
        if earlier.seed == run.seed and earlier.accuracies[:shared] == run.accuracies[:shared]:
            runs[index] = run if len(run.accuracies) > shared else earlier  # two copies of one run: keep the longer
            method.cells[task] = Estimate.of(*runs)
            return True
    is_new_seed = all(earlier.seed != run.seed for earlier in runs)
    settings = ("preprocessing", "finetune", "tuning" if run.tuning else "options")  # tuned options vary with the seed
    is_same_model = all(earlier.training_run == run.training_run for earlier in runs)
    if pool_seeds and is_new_seed and is_same_model and not varying([run, *runs], settings):
        method.cells[task] = Estimate.of(*runs, run)
        return True
    return False
