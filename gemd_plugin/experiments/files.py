"""Reading an experiment from YAML, or from the results of an earlier run."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gemd_plugin.data.text import read_text
from gemd_plugin.errors import DataError, check_choice
from gemd_plugin.evaluation.invocation import RECORDED_ARGUMENTS
from gemd_plugin.evaluation.records import Result
from gemd_plugin.evaluation.results import RESULTS, read_results
from gemd_plugin.evaluation.sets import listed
from gemd_plugin.experiments.plan import Experiment, PlannedRun, method_of
from gemd_plugin.files import check_format_version, user_path
from gemd_plugin.plugins import stored_spec
from gemd_plugin.reporting.published import published_tables
from gemd_plugin.specs import Spec
from gemd_plugin.yaml_text import read_yaml

FORMAT_VERSION = 1
_MAX_BYTES = 2**20
_SYNONYMS = {"datasets": "data", "dataset": "data", "heads": "head", "checkpoints": "checkpoint"}

FlagReader = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns flags of `gemd eval`, as a mapping, into the arguments of `evaluate`. Raises a ValueError for a bad one."""


def shipped_experiments() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def read_experiment(name: str, read_flags: FlagReader) -> Experiment:
    """Read a YAML file, a results file, or the shipped experiment of that name."""
    path = user_path(name)
    if not path.exists():
        if name not in shipped_experiments():
            raise DataError(
                f"{name} does not exist. These experiments are built in: {', '.join(shipped_experiments())}."
            )
        path = shipped_experiments()[name]
    if path.is_file() and RESULTS.holds(path):
        return _of_results(path)
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is neither a results file, nor YAML of at most {_MAX_BYTES >> 20} MiB.")
    text = read_text(path)
    try:
        return _of_yaml(path, read_yaml(text), read_flags)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"{path} is not a valid experiment: {error}") from error


def _of_yaml(path: Path, content: object, read_flags: FlagReader) -> Experiment:
    shared = _flags(content, "it")
    check_format_version(path, shared.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    published = listed(shared.pop("published", None) or [])
    for table in published:
        check_choice("published table", table, published_tables())
    runs = []
    for number, entry in enumerate(listed(shared.pop("runs", None) or [{}]), 1):
        flags = shared | _flags(entry, f"run {number}")
        name, train = flags.pop("name", None), flags.pop("train", None)
        if not all(isinstance(text, str | None) for text in (name, train)):
            raise ValueError(f"in run {number}, name and train must be text. Put them in quotes.")
        checkpoints = listed(flags.pop("checkpoint", None)) or [None]
        for checkpoint in checkpoints:
            try:
                arguments = read_flags(flags | {"checkpoint": checkpoint})
            except ValueError as error:
                raise ValueError(f"in run {number}, {error}") from error
            if name and len(arguments.get("heads") or [0]) * len(arguments.get("finetune") or [0]) > 1:
                raise ValueError(f"run {number} has one name, {name}, for several heads. Give each a run of its own.")
            runs.append(PlannedRun(arguments, name, train))
    _check_names(runs)
    return Experiment(path, runs, published)


def _flags(content: object, subject: str) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise ValueError(f"{subject} must hold lines such as `head: gemd_t`, whose keys are the flags of gemd eval.")
    flags = {}
    for key, value in content.items():
        name = str(key).strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")
        name = _SYNONYMS.get(name, name)
        if name in flags:
            raise ValueError(f"{subject} sets {name} twice.")
        flags[name] = value
    return flags


def _check_names(runs: list[PlannedRun]) -> None:
    """Runs of one name become one row, so they must be one method."""
    methods: dict[str, object] = {}
    for run in runs:
        method = method_of(run.arguments)
        if run.name and methods.setdefault(run.name, method) != method:
            raise ValueError(f"the runs named {run.name} differ in head, finetune or views. Give them different names.")


def _of_results(path: Path) -> Experiment:
    rows = read_results(path)
    runs: list[PlannedRun] = []
    for row in rows:
        if row.arguments is None:
            run = PlannedRun(_arguments_of_older_row(row), row.name or row.head)
        elif unknown := sorted(row.arguments.keys() - set(RECORDED_ARGUMENTS)):
            raise DataError(f"{path} records the argument {unknown[0]}, which this release lacks. Upgrade gemd-plugin.")
        elif row.unrecorded:
            raise DataError(
                f"{path} was made in Python, with objects that a file cannot hold: {', '.join(row.unrecorded)}. Run "
                "that program again."
            )
        else:
            run = PlannedRun(row.arguments, row.name)
        if run not in runs:
            runs.append(run)
    if not runs:
        raise DataError(f"{path} holds no results to run again.")
    return Experiment(path, runs, rows[0].published, rows)


def _arguments_of_older_row(row: Result) -> dict[str, Any]:
    """Earlier releases recorded settings and names, but no paths. Tuned options are used as they were chosen."""
    head = row.head.partition("+")[0].partition(":")[0]
    arguments: dict[str, Any] = {
        "datasets": [row.dataset],
        "heads": [str(stored_spec(head, row.options or {}))],
        "split": row.split,
        "protocol": [row.protocol and {**asdict(row.protocol), "sampler": "official"}],
        "episodes": len(row.accuracies),
        "seed": row.seed or 0,
        "images_per_class": row.images_per_class,
        "views": row.views,
    }
    if row.finetune and "strategy" in row.finetune:
        settings = {key: value for key, value in row.finetune.items() if key != "strategy" and value is not None}
        arguments["finetune"] = str(Spec(row.finetune["strategy"], settings))
    if row.preprocessing is not None:  # otherwise the data holds ready features
        arguments["image_size"] = row.preprocessing.get("size")
        arguments["decoding"] = "official" if row.preprocessing.get("resize") == "stretch" else "backbone"
        if row.checkpoint is not None:
            arguments["checkpoint"] = row.backbone
        else:
            arguments |= {"backbone": row.backbone, "downsample": (row.backbone_config or {}).get("downsample")}
    return arguments
