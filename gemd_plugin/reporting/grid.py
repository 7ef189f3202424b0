"""Results arranged as tasks by methods. Results share a cell, a task or a method only where they are comparable."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gemd_plugin.data.episodes import Protocol
from gemd_plugin.evaluation.results import Result, mean_and_interval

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


@dataclass(frozen=True)
class Figure:
    """A number in percent, with its 95% interval if it has one. One that we measured has its runs, one a seed."""

    mean: float
    ci95: float | None = None
    digits: int = 2
    episodes: int | None = None
    runs: tuple[Result, ...] = ()

    @classmethod
    def of(cls, *runs: Result) -> "Figure":
        accuracies = [accuracy for run in runs for accuracy in run.accuracies]
        return cls(*mean_and_interval(accuracies), episodes=len(accuracies), runs=runs)


@dataclass(frozen=True)
class Task:
    """One split of one dataset under one protocol. `label` is unique, and `name` is that without the protocol."""

    label: str
    name: str
    dataset: str
    split: str
    protocol: str
    family: str
    shots: str


@dataclass(eq=False)
class Method:
    """One head on one backbone. `label` is unique, and `name` is that without the backbone.

    `in_domain` holds the datasets that it was trained on, if they are known.
    """

    label: str
    name: str
    backbone: str
    training_data: str
    in_domain: frozenset[str] | None
    kind: str = "inductive"
    cells: dict[Task, Figure] = field(default_factory=dict)

    @property
    def published(self) -> bool:
        return self.kind == "published"


@dataclass
class Grid:
    tasks: list[Task]
    methods: list[Method]

    def cells(self, tasks: Iterable[Task] | None = None) -> list[Figure]:
        """The measured figures of these tasks, or of all."""
        every = (method.cells.get(task) for task in tasks or self.tasks for method in self.methods)
        return [cell for cell in every if cell and cell.runs]


def known_name(dataset: str) -> str:
    """One spelling for each benchmark, whatever its folder was called."""
    return _KNOWN_NAMES.get(re.sub(r"[-_ ]", "", dataset.lower()), dataset)


# What tells two tasks of one dataset, or two methods of one head, apart: its name, and how to show it.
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
}


def arrange(runs: Sequence[Result], *, pool_seeds: bool = False) -> Grid:
    """Runs share a task only if data, split and protocol agree, and a method only if head and weights do."""
    if not runs:
        raise ValueError("There are no results to report: the files hold no finished evaluation.")
    renewed = {run.former_episodes_fingerprint: run for run in runs if run.former_episodes_fingerprint}
    runs = [_renewed(run, renewed) for run in runs]
    task_traits = _differences(runs, [run.dataset for run in runs], TASK_TRAITS)
    method_traits = _differences(runs, [(run.head, run.transductive) for run in runs], _METHOD_TRAITS)
    tasks: dict[Task, Protocol] = {}
    repeats: dict[str, list[Method]] = {}
    for run, own_task, own_method in zip(runs, task_traits, method_traits, strict=True):
        task = _task(run, own_task)
        tasks[task] = run.protocol or Protocol()
        traits = own_method | ({"kind": "transductive"} if run.transductive else {})
        _place(run, task, traits, repeats.setdefault(_label(run.head, traits), []), pool_seeds)
    order = [*META_DATASET, *(known_name(task.dataset) for task in tasks)]
    return Grid(
        sorted(tasks, key=lambda task: (order.index(known_name(task.dataset)), tasks[task].shot_range or (0, 0))),
        sorted((method for own in repeats.values() for method in own), key=lambda method: method.kind),
    )


def _renewed(run: Result, renewed: Mapping[str, Result]) -> Result:
    """A result of the first release, under the fingerprints that a newer result shows to be its own."""
    newer = None if run.episode_keys else renewed.get(run.episodes_fingerprint or "")
    if newer is None:
        return run
    return replace(run, data_fingerprint=newer.data_fingerprint, episodes_fingerprint=newer.episodes_fingerprint)


def _differences(runs: Sequence[Result], names: Sequence[object], traits: _Traits) -> list[dict[str, str]]:
    """For each run, the traits that set it apart from those that it would otherwise be taken for."""
    found: list[dict[str, str]] = [{} for _ in runs]
    for trait, show in traits.items():
        seen: dict[object, set[str]] = {}
        keys = [(name, *own.values()) for name, own in zip(names, found, strict=True)]
        for alike, run in zip(keys, runs, strict=True):
            seen.setdefault(alike, set()).add(show(run))
        for alike, own, run in zip(keys, found, runs, strict=True):
            if len(seen[alike]) > 1:
                own[trait] = show(run)
    return found


def _label(name: str, traits: Mapping[str, str], without: str = "") -> str:
    shown = [text for trait, text in traits.items() if trait != without]
    return f"{name} ({', '.join(shown)})" if shown else name


def _task(run: Result, traits: dict[str, str]) -> Task:
    protocol = TASK_TRAITS["protocol"](run)
    shots = re.search(r"(?<=-way) (\d+( to \d+)?-shot)", protocol)
    family = protocol.replace(shots[0], "") if shots else protocol
    labels = _label(run.dataset, traits), _label(run.dataset, traits, "protocol")
    return Task(*labels, run.dataset, run.split, protocol, family, shots[1] if shots else "")


def _place(run: Result, task: Task, traits: dict[str, str], repeats: list[Method], pool_seeds: bool) -> None:
    """A longer copy of a run replaces it, and another seed may join it. Any other run becomes a method of its own."""
    for method in repeats:
        held = method.cells[task].runs if task in method.cells else ()
        for place, old in enumerate(held):
            shared = min(len(old.accuracies), len(run.accuracies))
            if old.seed == run.seed and old.accuracies[:shared] == run.accuracies[:shared]:
                longer = run if len(run.accuracies) > shared else old
                method.cells[task] = Figure.of(*held[:place], longer, *held[place + 1 :])
                return
        conditions = ("preprocessing", "finetune", "tuning" if run.tuning else "options")
        alike = run.seed not in [old.seed for old in held] and not varying([run, *held], conditions)
        if not held or (pool_seeds and alike):
            method.cells[task] = Figure.of(*held, run)
            return
    backbone = _METHOD_TRAITS["backbone"](run)
    training_data = ", ".join(run.training_data) or "unrecorded data"
    in_domain = frozenset(map(known_name, run.training_data)) or None
    if not run.training_data and re.search(r"\..*in1k", backbone):  # timm's tag for ImageNet-1k
        training_data, in_domain = "all of ImageNet-1k", frozenset({"ilsvrc_2012"})
    again = f" (run {len(repeats) + 1})" if repeats else ""
    labels = _label(run.head, traits) + again, _label(run.head, traits, "backbone") + again
    kind = traits.get("kind", "inductive")
    repeats.append(Method(*labels, backbone, training_data, in_domain, kind, {task: Figure.of(run)}))


def varying(runs: Sequence[Result], fields: Iterable[str]) -> list[str]:
    """The fields in which the runs differ. An option that only a later release records is no difference."""
    found = []
    for name in fields:
        values = [getattr(run, name) for run in runs]
        if values and all(isinstance(value, Mapping) for value in values):
            shared = set(values[0]).intersection(*values) or set().union(*values)
            values = [{key: value.get(key) for key in shared} for value in values]
        if len({json.dumps(value, sort_keys=True, default=str) for value in values}) > 1:
            found.append(name)
    return found
