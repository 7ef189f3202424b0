"""Results arranged as datasets by heads, with a note wherever neighbours are not comparable."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from gemd_plugin.data.episodes import Protocol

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

Run = Mapping[str, Any]
"""One entry of a results file, over that file's settings."""


@dataclass(frozen=True)
class Figure:
    """A number in percent, with its 95% interval if it has one, and the run behind it if it is ours."""

    mean: float
    ci95: float | None = None
    digits: int = 2
    run: Run | None = None


@dataclass(frozen=True)
class Row:
    label: str
    dataset: str
    split: str
    protocol: str


@dataclass
class Column:
    """One head on one backbone. `in_domain` holds the datasets that it was trained on, if they are known."""

    label: str
    backbone: str
    training_data: str
    in_domain: frozenset[str] | None
    published: bool = False
    cells: dict[Row, Figure] = field(default_factory=dict)


@dataclass
class Grid:
    rows: list[Row]
    columns: list[Column]
    notes: list[str]


def known_name(dataset: str) -> str:
    """One spelling for each benchmark, whatever its folder was called."""
    return _KNOWN_NAMES.get(re.sub(r"[-_ ]", "", dataset.lower()), dataset)


def describe_protocol(protocol: object) -> str:
    """Such as "official" or "5-way 1-shot", followed by every setting that is not the usual one."""
    if not isinstance(protocol, Mapping) or not protocol:
        return "unrecorded protocol"
    name, usual = "official", asdict(Protocol())
    if (ways := protocol.get("ways")) and (shots := protocol.get("shots")):
        name = f"{ways}-way {shots}-shot"
        usual.update(protocol, queries=15, min_class_size=0)  # the official rule's constants play no part
    changes = [f"{key}={value}" for key, value in protocol.items() if value != usual.get(key)]
    return ", ".join([name, *changes])


def arrange(results: Sequence[Mapping[str, Any]]) -> Grid:
    """Runs share a row only if data, split and protocol agree, and a column only if head and weights do."""
    runs = [
        {**(content.get("settings") or {}), **entry, "file": number}
        for number, content in enumerate(results)
        for entry in content["results"]
    ]
    if not runs:
        raise ValueError("There are no results to report: the files hold no finished evaluation.")
    order = {name: place for place, name in enumerate(META_DATASET)}
    row_labels = _labels(runs, "dataset", _ROW_TRAITS)
    column_labels = _labels(runs, "head", _COLUMN_TRAITS)
    rows: dict[Row, list[Run]] = {}
    repeats: dict[str, list[Column]] = {label: [] for label in column_labels}
    for run, row_label, column_label in zip(runs, row_labels, column_labels, strict=True):
        protocol = describe_protocol(run.get("protocol"))
        row = Row(row_label, str(run["dataset"]), str(run.get("split", "test")), protocol)
        rows.setdefault(row, []).append(run)
        _place(run, row, column_label, repeats[column_label])
    columns = [column for own in repeats.values() for column in own]
    ordered = sorted(rows, key=lambda row: order.get(known_name(row.dataset), len(order)))
    return Grid(ordered, columns, _notes(runs, rows, columns))


# What tells two rows of one dataset, or two columns of one head, apart: its name, and how to show it.
_Traits = Mapping[str, Callable[[Run], str]]
_ROW_TRAITS: _Traits = {
    "split": lambda run: str(run.get("split", "test")),
    "protocol": lambda run: describe_protocol(run.get("protocol")),
    "data": lambda run: f"data {str(run.get('data_fingerprint') or 'unrecorded')[:10]}",
}
_COLUMN_TRAITS: _Traits = {
    "backbone": lambda run: str(run.get("backbone") or "unrecorded backbone"),
    "weights": lambda run: f"weights {str(run.get('weights') or 'unrecorded')[:10]}",
}


def _labels(runs: Sequence[Run], key: str, traits: _Traits) -> list[str]:
    """Each run's name, with the traits that set it apart from those that it would otherwise be taken for."""
    labels = [str(run[key]) for run in runs]
    extras: list[list[str]] = [[] for _ in runs]
    for show in traits.values():
        seen: dict[tuple[str, ...], set[str]] = {}
        keys = [(label, *extra) for label, extra in zip(labels, extras, strict=True)]
        for alike, run in zip(keys, runs, strict=True):
            seen.setdefault(alike, set()).add(show(run))
        for alike, extra, run in zip(keys, extras, runs, strict=True):
            if len(seen[alike]) > 1:
                extra.append(show(run))
    return [f"{name} ({', '.join(own)})" if own else name for name, own in zip(labels, extras, strict=True)]


def _place(run: Run, row: Row, label: str, repeats: list[Column]) -> None:
    """A longer copy of a run replaces it; another run of the same head gets a column of its own."""
    figure = Figure(run["mean"], run["ci95"], run=run)
    for column in repeats:
        if (held := column.cells.get(row)) is None:
            column.cells[row] = figure
            return
        assert held.run is not None
        old, new = held.run["accuracies"], run["accuracies"]
        if old[: len(new)] == new[: len(old)] and held.run.get("seed") == run.get("seed"):
            column.cells[row] = figure if len(new) > len(old) else held
            return
    checkpoint = run.get("checkpoint")
    listed = checkpoint.get("training_data") if isinstance(checkpoint, Mapping) else None
    trained_on = list(map(str, listed)) if isinstance(listed, list) else []
    backbone = _COLUMN_TRAITS["backbone"](run)
    training_data = ", ".join(trained_on) or "unrecorded data"
    in_domain = frozenset(map(known_name, trained_on)) or None
    if not trained_on and re.search(r"\..*in1k", backbone):  # timm's tag for ImageNet-1k
        training_data, in_domain = "all of ImageNet-1k", frozenset({"ilsvrc_2012"})
    label = f"{label} (run {len(repeats) + 1})" if repeats else label
    repeats.append(Column(label, backbone, training_data, in_domain, cells={row: figure}))


def _varying(runs: Iterable[Run], keys: Iterable[str]) -> list[str]:
    runs = list(runs)
    return [key for key in keys if len({json.dumps(run.get(key), sort_keys=True) for run in runs}) > 1]


def _notes(runs: Sequence[Run], rows: Mapping[Row, Sequence[Run]], columns: Sequence[Column]) -> list[str]:
    notes = []
    for dataset in dict.fromkeys(row.dataset for row in rows):
        own = [run for run in runs if str(run["dataset"]) == dataset]
        if differing := [name for name, show in _ROW_TRAITS.items() if len(set(map(show, own))) > 1]:
            notes.append(f"Results on {dataset} differ in {' and '.join(differing)}, so they have separate rows.")
    for row, own_runs in rows.items():
        if limit := own_runs[0].get("images_per_class"):
            notes.append(f"Episodes on {row.label} draw on at most {limit} images of each class.")
        differing = _varying(own_runs, ("preprocessing", "seed")) or _varying(own_runs, ["episodes_fingerprint"])
        if differing:
            what = " and ".join(key.removesuffix("_fingerprint") for key in differing)
            notes.append(f"Results on {row.label} differ in {what}.")
    if len({row.dataset for row in rows}) == len(rows) and len({(r.split, r.protocol) for r in rows}) > 1:
        each = "; ".join(f"{row.label}: {row.split}, {row.protocol}" for row in rows)
        notes.append(f"The datasets differ in split or protocol ({each}).")
    if _varying(runs, ("backbone", "weights")):
        notes.append("The columns differ in backbone or weights, not only in head.")
    for head in dict.fromkeys(str(run["head"]) for run in runs):
        own = [run for run in runs if str(run["head"]) == head]
        if differing := _varying(own, ("options", "finetune")):
            notes.append(f"The runs of {head} differ in {' and '.join(differing)}.")
    shown = [cell.run for column in columns for cell in column.cells.values() if cell.run]
    if len({len(run["accuracies"]) for run in shown}) > 1:
        each = "; ".join(f"{column.label}: {_episode_counts(column)}" for column in columns)
        notes.append(f"The numbers of episodes differ ({each}).")
    return notes


def _episode_counts(column: Column) -> str:
    counts = {row.label: len(cell.run["accuracies"]) for row, cell in column.cells.items() if cell.run}
    if len(distinct := set(counts.values())) == 1:
        return str(distinct.pop())
    return ", ".join(f"{count} on {label}" for label, count in counts.items())
