"""`gemd eval --experiment`. The keys of its file are the flags of `gemd eval`, and one parser reads both."""

import argparse
from typing import Any, NoReturn

from gemd_plugin.cli import evaluate as command
from gemd_plugin.errors import unknown
from gemd_plugin.evaluation.results import read_results
from gemd_plugin.evaluation.sets import listed
from gemd_plugin.experiments.files import read_experiment
from gemd_plugin.experiments.running import comparison, run_experiment
from gemd_plugin.printing import say
from gemd_plugin.reporting.formats import render
from gemd_plugin.reporting.table import Report, format_rows

_NOT_IN_FILES = (
    "help",
    "experiment",
    "only",
    "out",
    "predictions",
    "quiet",
    "devices",
    "nodes",
    *command.MACHINE_FLAGS,
)


class _FlagParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(allow_abbrev=False)
        command.add_arguments(self)
        self.flags = {action.dest: action for action in self._actions}

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. Several values are written as [1, 5].")


def run(arguments: argparse.Namespace, machine: dict[str, Any], is_first_process: bool) -> None:
    if arguments.predictions:
        raise ValueError("--predictions cannot be written for an experiment. Run that row by itself.")
    flags = {word.partition("=")[0] for word in arguments.words}
    typed = {name for name, action in _FlagParser().flags.items() if flags.intersection(action.option_strings)}
    experiment = read_experiment(arguments.experiment, _read_flags)
    if arguments.only:
        experiment = experiment.only(arguments.only)
    experiment = experiment.with_data(arguments.data or [])
    experiment = experiment.with_typed(command.evaluation_arguments(arguments, typed))
    if experiment.earlier and "out" not in typed:
        arguments.out = str(experiment.file.with_name(f"{experiment.file.stem}-again.json"))

    run_experiment(experiment, arguments.out, **machine)
    if is_first_process:
        rows = read_results(arguments.out)
        if experiment.published:
            _, tables, notes = Report(published=experiment.published).build(rows)
            say(render([table for table in tables if not table.baseline], notes, "markdown"))
        else:
            say(format_rows(rows))
        if experiment.earlier:
            say(comparison(experiment.earlier, rows))


def _read_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Turn a mapping such as {"shots": [1, 5], "tune": True} into the arguments of `evaluate`."""
    parser = _FlagParser()
    allowed = [name for name in parser.flags if name not in _NOT_IN_FILES]
    words = []
    for name, value in flags.items():
        if "=" in name:
            raise ValueError(f"{name} is read as a key, because it follows a comma. Put the whole value in quotes.")
        if name in _NOT_IN_FILES:
            raise ValueError(f"{name} belongs on the command line, and not in the file.")
        if name in ("runs", "published", "format_version"):
            raise ValueError(f"{name} belongs at the top of the file, and not in a run.")
        if name not in allowed:
            raise unknown("key", name, [*allowed, "name", "train", "runs", "published"])
        is_switched_off = name.startswith("tune") and flags.get("tune") is False
        if value is None or value is False or value == [] or is_switched_off or name == "data":
            continue
        action, flag = parser.flags[name], parser.flags[name].option_strings[0]
        if action.nargs == 0 and value is not True:
            raise ValueError(f"{name} must be true or false, without quotes. Each other flag is a key of its own.")
        if any(isinstance(item, dict | list) for item in listed(value)):
            raise ValueError(f"{name} must be written as on the command line, such as gemd_t:dim=128, without a space.")
        if action.nargs is None and isinstance(value, list):
            raise ValueError(f"{name} takes one value. For several, write a run for each.")
        words += [flag] if value is True else [flag, *map(str, listed(value))]
    parsed = parser.parse_args(words)
    if parsed.data:
        raise ValueError(f"{parsed.data[0]!r} is not a value that its key takes.")
    datasets = [str(path) for path in listed(flags.get("data") or [])]
    return command.evaluation_arguments(parsed) | {"datasets": datasets}
