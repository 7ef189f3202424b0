"""Choosing a head's options on validation classes, with the same budget for every head."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

from gemd_plugin.data.episodes import EpisodeSampler
from gemd_plugin.data.source import EmptySplitError, ImageSet
from gemd_plugin.errors import DataError, GemdError, NonFiniteError, ResultWarning, a_few
from gemd_plugin.evaluation.datasets import Dataset
from gemd_plugin.evaluation.jobs import Entrant, Job
from gemd_plugin.evaluation.runner import Runner
from gemd_plugin.evaluation.settings import Tuning
from gemd_plugin.files import PathLike
from gemd_plugin.opening import as_image_set
from gemd_plugin.printing import plain_text
from gemd_plugin.progress import progress_bar
from gemd_plugin.specs import parse_spec

Options = dict[str, Any]

_REMEDY = "Give it a split file with valid classes, or name other data to choose on with --tune-on (tune={'on': ...})."


def validation_set(data: Any, split_file: PathLike | None, tested: Sequence[ImageSet], *, named: bool) -> ImageSet:
    """The validation classes of `data`. Data that was `named` for tuning and has no split serves whole."""
    if not isinstance(data, str | os.PathLike) and not named:
        raise DataError(f"Tuning needs validation classes, and a {type(data).__name__} is one split alone. {_REMEDY}")
    try:
        images = as_image_set(data, "valid", split_file)
    except EmptySplitError as error:
        if not (named and (images := as_image_set(data, "all", split_file)).unsplit):
            raise DataError(f"{os.fspath(data)} has no validation classes to tune on. {_REMEDY}") from error
    for other in tested:
        shared = sorted(set(other.class_names) & set(images.class_names))
        # Unrelated sets may number their classes alike.
        if shared and (not named or images.name == other.name or not all(name.isdigit() for name in shared)):
            message = f"The classes {a_few(shared)} of {images.name} would serve both for tuning and for testing"
            if not named or images.name == other.name or len(shared) == len(other.class_names):
                raise DataError(f"{message}, so it has no validation classes of its own. {_REMEDY}")
            warnings.warn(f"{message} {other.name}, if equal names mean equal classes.", ResultWarning, stacklevel=2)
    return images


class Search:
    """One entrant's trials under one protocol, on one or more datasets' validation classes."""

    def __init__(self, entrant: Entrant, tasks: Sequence[tuple[Dataset, EpisodeSampler]], tuning: Tuning) -> None:
        if not isinstance(entrant.head, str):
            raise ValueError(f"{entrant.label} is a module, whose options are fixed. To tune it, give its name.")
        self.entrant, self._tasks, self._tuning = entrant, tasks, tuning
        self.episodes, self.first = tuning.episodes, self._jobs({})
        head, typed = self.first[0].head, parse_spec(entrant.head)[1]
        self._defaults = {name: head.options.get(name) for name in head.abilities.tunable if name not in typed}
        self._values = {name: _with(self._defaults[name], head.abilities.tunable[name]) for name in self._defaults}
        self._record: dict[str, Any] | None = None

    @property
    def trials(self) -> int:
        """The most that it will run."""
        return min(self._tuning.trials, math.prod(map(len, self._values.values()))) if self._values else 0

    def record(self, runner: Runner) -> dict[str, Any]:
        """The chosen options, the budget and every trial. The search runs on the first call."""
        if self._record is None:
            trials = self._run(runner) if self._values else []
            chosen = max(trials, key=lambda trial: trial[1])[0] if trials else {}
            names = ", ".join(dataset.images.name for dataset, _ in self._tasks)
            where = "each dataset's validation classes" if self._tuning.on is None else f"classes of {names}"
            self._record = {
                "chosen": chosen,
                "summary": f"up to {self._tuning.trials} trials of {self._tuning.episodes} episodes on {where}",
                "budget": {"trials": self._tuning.trials, "episodes": self._tuning.episodes},
                "on": [
                    {"dataset": d.images.name, "split": d.images.split, "protocol": sampler.protocol.recorded()}
                    for d, sampler in self._tasks
                ],
                "trials": [{"options": options, "mean": mean} for options, mean in trials],
            }
            if trials:
                best = max(mean for _, mean in trials)
                spec, protocol = self.entrant.given(chosen).head, self._tasks[0][1].protocol.title
                runner.say(
                    f"Tuned {spec} on {names} ({protocol}) in {len(trials)} trials: {best:.2f} on validation "
                    f"classes, against {trials[0][1]:.2f} untuned."
                )
        return self._record

    def _jobs(self, options: Options) -> list[Job]:
        jobs = [self.entrant.given(options).job(*task) for task in self._tasks]
        for job in jobs:
            job.check(self._tuning.episodes)
        return jobs

    def _run(self, runner: Runner) -> list[tuple[Options, float]]:
        episodes, budget = self._tuning.episodes, self.trials
        with progress_bar(budget, plain_text(f"tuning {self.entrant.label}"), "trial", show=runner.machine.bars) as bar:

            def accuracy(options: Options) -> float | None:
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # of options that the user never typed
                        jobs = self._jobs(options) if options else self.first
                except (ValueError, GemdError):  # such as a width beyond the backbone's
                    return None
                try:
                    runs = [runner.finish(job, episodes, bar=False) for job in jobs]
                except NonFiniteError:  # such as a learning rate that diverges
                    if not options:
                        raise
                    return None
                bar.update()
                return fmean(outcome.accuracy for outcomes in runs for outcome in outcomes)

            return climb(self._values, self._defaults, budget, accuracy)


def _with(default: Any, values: Sequence[Any]) -> list[Any]:
    """The values to try, with the default in its place among them."""
    if default in values:
        return list(values)
    every = [default, *values]
    return sorted(every) if all(isinstance(value, Real) for value in every) else every


def climb(
    values: Mapping[str, Sequence[Any]], start: Options, budget: int, score: Callable[[Options], float | None]
) -> list[tuple[Options, float]]:
    """Up to `budget` settings with their scores. The first is `start`, and each next the nearest to the best so far.

    A setting lists what differs from `start`. Distance counts the steps along each option's values, so a budget
    as large as the grid tries all of it. Among equally near settings, one with a value that was never tried goes
    first. A setting that `score` answers with `None` costs nothing.
    """
    origin = tuple(own.index(start[name]) for name, own in values.items())
    untried, reached = {origin}, {origin}
    scores: dict[tuple[int, ...], float] = {}

    def setting(point: tuple[int, ...]) -> Options:
        return {name: values[name][at] for name, at, usual in zip(values, point, origin, strict=True) if at != usual}

    def neighbours(point: tuple[int, ...]) -> set[tuple[int, ...]]:
        sizes = enumerate(map(len, values.values()))
        moves = [(i, at) for i, size in sizes for at in (point[i] - 1, point[i] + 1) if 0 <= at < size]
        return {(*point[:i], at, *point[i + 1 :]) for i, at in moves}

    def priority(point: tuple[int, ...]) -> tuple[object, ...]:
        steps = sum(abs(at - top) for at, top in zip(point, best, strict=True))
        return steps, seen.issuperset(enumerate(point)), point

    while untried and len(scores) < budget:
        best = max(scores, key=scores.__getitem__, default=origin)
        seen = {value for point in scores for value in enumerate(point)}
        point = min(untried, key=priority)
        untried = (untried | (near := neighbours(point) - reached)) - {point}
        reached |= near
        if (found := score(setting(point))) is not None:
            scores[point] = found
    return [(setting(point), found) for point, found in scores.items()]
