"""Choosing a head's options on validation classes, with the same budget for every head."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

from gemd_plugin.data import leaks
from gemd_plugin.data.episodes import EpisodeSampler
from gemd_plugin.data.source import EmptySplitError, ImageSet
from gemd_plugin.errors import DataError, GemdError, NonFiniteError, ResultWarning, a_few
from gemd_plugin.evaluation.evaluated_sets import EvaluatedSet
from gemd_plugin.evaluation.jobs import Entrant, EvaluationJob
from gemd_plugin.evaluation.records import TuningData, TuningRecord, TuningTrial
from gemd_plugin.evaluation.runner import Runner
from gemd_plugin.evaluation.sets import is_location, listed, open_validation_split
from gemd_plugin.evaluation.settings import Sampling, Tuning
from gemd_plugin.opening import as_image_set
from gemd_plugin.printing import plain_text
from gemd_plugin.progress import progress_bar
from gemd_plugin.schemas import without_numpy
from gemd_plugin.specs import Spec

Options = dict[str, Any]
_Point = tuple[int, ...]
"""A setting in the grid: for each option, the index of its value."""

_TOLERATED_LEAK = 0.1
_REMEDY = "Give it a split file with valid classes, or name other data to choose on with --tune-on (tune={'on': ...})."


def validation_set_of(source: Any, tested: ImageSet, sampling: Sampling) -> ImageSet:
    """Open the validation classes of the dataset `source`, whose split `tested` is evaluated."""
    if not is_location(source):
        raise DataError(f"Tuning needs validation classes, but a {type(source).__name__} is only one split. {_REMEDY}")
    try:
        images = open_validation_split(source, tested, sampling.split_file, sampling.reading)
    except EmptySplitError:
        images = None
    if images is None:
        raise _no_validation_classes(source)
    _check_classes_differ(images, tested, same_dataset=True)
    _check_images_differ(images, [tested])
    return images


def named_validation_sets(
    tuning: Tuning, sources: Sequence[Any], tested: Sequence[ImageSet], sampling: Sampling
) -> list[ImageSet]:
    """Open the validation classes of `tuning.on`. If a dataset has no splits, all its classes are used.

    `sources` are the datasets that are evaluated. The split file applies only to those.
    """
    sets = []
    for source in listed(tuning.on):
        split_file = sampling.split_file if source in sources else None
        try:
            images = as_image_set(source, "valid", split_file, sampling.reading)
        except EmptySplitError as error:
            images = as_image_set(source, "all", split_file, sampling.reading)
            if not images.unsplit:
                raise _no_validation_classes(source) from error
        for other in tested:
            _check_classes_differ(images, other, same_dataset=images.name == other.name)
        _check_images_differ(images, tested)
        sets.append(images)
    return sets


def _no_validation_classes(location: Any) -> DataError:
    return DataError(f"{os.fspath(location)} has no validation classes to tune on. {_REMEDY}")


def _check_classes_differ(validation: ImageSet, tested: ImageSet, *, same_dataset: bool) -> None:
    """Refuse to tune on test classes. In two datasets, equal names may be chance, so those may only get a warning."""
    shared = sorted(set(tested.class_names) & set(validation.class_names))
    only_numbers = all(name.isdigit() for name in shared)  # unrelated datasets often number their classes alike
    if not shared or (only_numbers and not same_dataset):
        return
    message = f"The classes {a_few(shared)} of {validation.name} would serve both for tuning and for testing"
    if same_dataset or len(shared) == len(tested.class_names):
        raise DataError(f"{message}, so it has no separate validation classes. {_REMEDY}")
    warnings.warn(f"{message} {tested.name}, if equal names mean equal classes.", ResultWarning, stacklevel=2)


def _check_images_differ(validation: ImageSet, tested_sets: Sequence[ImageSet]) -> None:
    """Refuse to tune on test images, whatever they are called. Many datasets have a few copies, which get a warning."""
    validation_keys = leaks.image_keys(validation)
    for tested in tested_sets:
        tested_keys = leaks.image_keys(tested)
        leak = leaks.leak_between(validation_keys, tested_keys)
        message = leaks.describe(leak, validation, tested)
        if max(leak.share, leaks.leak_between(tested_keys, validation_keys).share) > _TOLERATED_LEAK:
            raise DataError(f"{message} They would serve both for tuning and for testing. {_REMEDY}")
        if leak:
            warnings.warn(f"{message} They serve both for tuning and for testing.", ResultWarning, stacklevel=2)


class OptionSearch:
    """Tries settings of one entrant under one protocol, on the validation classes of one or more datasets.

    Attributes:
        untuned_jobs: The jobs of the first trial, which has the default options.
    """

    def __init__(
        self, entrant: Entrant, data: Sequence[tuple[EvaluatedSet, EpisodeSampler]], tuning: Tuning, runner: Runner
    ) -> None:
        if not isinstance(entrant.head, Spec):
            raise ValueError(f"{entrant.label} is a module, whose options are fixed. To tune it, give its name.")
        self._entrant, self._data, self._tuning, self._runner = entrant, data, tuning, runner
        self._record: TuningRecord | None = None
        self.untuned_jobs = self._jobs({})
        head = self.untuned_jobs[0].head
        tunable = {name: values for name, values in head.abilities.tunable.items() if name not in entrant.head.options}
        self._defaults = {name: head.options.get(name) for name in tunable}
        self._values = {name: _with_default(values, self._defaults[name]) for name, values in tunable.items()}

    @property
    def max_trials(self) -> int:
        if not self._values:
            return 0
        return min(self._tuning.trials, math.prod(map(len, self._values.values())))

    def run(self) -> TuningRecord:
        """Return the chosen options and every trial. Several jobs may share a search, so it is done only once."""
        if self._record is None:
            self._record = self._search()
        return self._record

    def _search(self) -> TuningRecord:
        tuning = self._tuning
        names = ", ".join(dataset.images.name for dataset, _ in self._data)
        trials = self._run_trials() if self._values else []
        chosen: Options = {}
        if trials:
            best = max(trials, key=lambda trial: trial.mean)
            chosen = best.options
            spec = self._entrant.with_options(chosen).head
            protocol = self.untuned_jobs[0].sampler.protocol
            self._runner.say(
                f"Tuned {spec} on {names} ({protocol.title}) in {len(trials)} trials: {best.mean:.2f} on validation "
                f"classes, against {trials[0].mean:.2f} untuned."
            )
        where = "each dataset's validation classes" if tuning.on is None else f"classes of {names}"
        return TuningRecord(
            chosen=chosen,
            summary=f"up to {tuning.trials} trials of {tuning.episodes} episodes on {where}",
            budget={"trials": tuning.trials, "episodes": tuning.episodes},
            on=[TuningData(sampler.images.name, sampler.images.split, sampler.protocol) for _, sampler in self._data],
            trials=trials,
        )

    def _run_trials(self) -> list[TuningTrial]:
        title = plain_text(f"tuning {self._entrant.label}")
        with progress_bar(self.max_trials, title, "trial", show=self._runner.machine.bars) as bar:

            def score(options: Options) -> float | None:
                accuracy = self._accuracy(options)
                if accuracy is not None:
                    bar.update()
                return accuracy

            return [TuningTrial(*trial) for trial in climb(self._values, self._defaults, self.max_trials, score)]

    def _accuracy(self, options: Options) -> float | None:
        """The mean accuracy on the validation episodes, or `None` if the head cannot work with these options."""
        try:
            jobs = self._jobs(options) if options else self.untuned_jobs
        except (ValueError, GemdError):  # such as more channels than the backbone has
            return None
        try:
            runs = [self._runner.finish(job, self._tuning.episodes, show_bar=False) for job in jobs]
        except NonFiniteError:  # such as a learning rate that diverges
            if not options:
                raise
            return None
        return fmean(result.accuracy for results in runs for result in results)

    def _jobs(self, options: Options) -> list[EvaluationJob]:
        entrant = self._entrant.with_options(options)
        # The user gets no warnings about options that she never typed.
        jobs = [entrant.job(dataset, sampler, warn=not options) for dataset, sampler in self._data]
        for job in jobs:
            job.check(self._tuning.episodes)
        return jobs


def _with_default(values: Sequence[Any], default: Any) -> list[Any]:
    """The values to try, with the default among them. Numbers stay in order, because the search moves to neighbours."""
    values = without_numpy(list(values))
    if default in values:
        return list(values)
    extended = [default, *values]
    return sorted(extended) if all(isinstance(value, Real) for value in extended) else extended


def climb(
    values: Mapping[str, Sequence[Any]], start: Options, budget: int, score: Callable[[Options], float | None]
) -> list[tuple[Options, float]]:
    """Search a grid of options by hill climbing.

    The first setting is `start`. Each next one is the untried setting nearest to the best so far, where distance
    counts the steps along each option's values. So a budget as large as the grid tries all of it. Among equally near
    settings, one with a value that was never tried goes first. If the start has the first value of each option, the
    last option is changed first.

    Args:
        values: The values of each option.
        budget: The largest number of settings to score.
        score: Takes the options that differ from `start`. If it returns `None`, the setting does not count.

    Returns:
        The settings with their scores, in the order in which they were tried.
    """
    origin = tuple(choices.index(start[name]) for name, choices in values.items())
    sizes = [len(choices) for choices in values.values()]
    scores: dict[_Point, float] = {}
    frontier, reached = {origin}, {origin}

    def setting(point: _Point) -> Options:
        indices = zip(values, point, origin, strict=True)
        return {name: values[name][index] for name, index, default in indices if index != default}

    while frontier and len(scores) < budget:
        point = _nearest(frontier, max(scores, key=scores.__getitem__, default=origin), tried=list(scores))
        frontier.remove(point)
        new = set(_neighbours(point, sizes)) - reached
        frontier |= new
        reached |= new
        result = score(setting(point))
        if result is not None:
            scores[point] = result
    return [(setting(point), result) for point, result in scores.items()]


def _nearest(candidates: set[_Point], best: _Point, tried: Sequence[_Point]) -> _Point:
    tried_values = {(option, index) for point in tried for option, index in enumerate(point)}

    def priority(point: _Point) -> tuple[int, bool, _Point]:
        distance = sum(abs(index - best_index) for index, best_index in zip(point, best, strict=True))
        nothing_new = tried_values.issuperset(enumerate(point))
        return distance, nothing_new, point

    return min(candidates, key=priority)


def _neighbours(point: _Point, sizes: Sequence[int]) -> Iterator[_Point]:
    for option, size in enumerate(sizes):
        for index in (point[option] - 1, point[option] + 1):
            if 0 <= index < size:
                yield (*point[:option], index, *point[option + 1 :])
