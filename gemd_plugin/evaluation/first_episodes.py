"""Timing each head's first episodes, for the forecast. These episodes count towards the results."""

import math
import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from gemd_plugin.data.episodes import Episode
from gemd_plugin.evaluation.episodes import SAMPLED_EPISODES
from gemd_plugin.evaluation.forecast import Activity, Forecast, is_long
from gemd_plugin.evaluation.jobs import EvaluationJob
from gemd_plugin.evaluation.runner import Runner

_DESCRIBING = Activity("describing images")
_RELIABLE_SECONDS = 3  # a quicker first episode may have spent most of its time on loading libraries


class Workload(NamedTuple):
    """A job, its number of episodes, and how many jobs like it will run: tuning has one for each trial."""

    job: EvaluationJob
    episodes: int
    repeats: int = 1


def forecast_evaluation(runner: Runner, workloads: Sequence[Workload]) -> None:
    """Run the first episodes of each head, and warn if all the workloads together will take long."""
    alike: dict[object, list[Workload]] = {}
    for load in workloads:
        if runner.pending(load.job, load.episodes):
            alike.setdefault((load.job.entrant.label, load.job.sampler.protocol.shots), []).append(load)
    forecast = Forecast(
        ["lower --episodes, --image-size or --images-per-class"],
        on_cpu=runner.machine.device.type == "cpu",
        resumes=runner.journal is not None,
    )

    described: set[object] = set()
    doubtful: list[tuple[float, _JobGroup]] = []
    for loads in alike.values():
        group = _JobGroup(runner, forecast, loads)
        started = time.perf_counter()
        (episode,), seconds = group.run_next(1)
        seconds_per_image = (time.perf_counter() - started - seconds) / len(episode.support + episode.query)
        for job, images in group.images.items():
            if (job.dataset, job.entrant.label) not in described:  # other protocols find the descriptions cached
                described.add((job.dataset, job.entrant.label))
                forecast.add(_DESCRIBING, images * seconds_per_image)
        estimate = seconds * group.scale([episode])
        if seconds < _RELIABLE_SECONDS:
            doubtful.append((estimate, group))
        else:
            forecast.add(group.activity, estimate)

    # A first episode also warms up, and costs more alone than in a batch. Where that matters, time the next batch.
    doubtful.sort(key=lambda pair: pair[0])
    while doubtful:
        total = forecast.seconds + sum(seconds for seconds, _ in doubtful)
        estimate, group = doubtful.pop()
        if is_long(total) and estimate > total / 20 and group.pending():
            forecast.warn_if_long()  # the batch may wait long for its images
            episodes, seconds = group.run_next(runner.loop(group.job).batches.size)
            estimate = seconds * group.scale(episodes)
        forecast.add(group.activity, estimate)
    forecast.warn_if_long()


class _JobGroup:
    """The jobs of one entrant and one number of shots. The first is timed, and stands for all.

    Attributes:
        images: For each job, the number of images that it will describe.
    """

    def __init__(self, runner: Runner, forecast: Forecast, loads: Sequence[Workload]) -> None:
        self._runner, self._forecast = runner, forecast
        self.job, self._episodes, _ = loads[0]
        self.activity = Activity(self.job.entrant.label, _shortcuts(self.job))
        self.images: dict[EvaluationJob, float] = {}
        self._pairs = 0.0
        for job, episodes, repeats in loads:
            pending = runner.pending(job, episodes)
            sample = [job.sampler[index] for index in pending[:SAMPLED_EPISODES]]
            self._pairs += repeats * len(pending) * fmean(map(_pairs, sample))
            draws = len(pending) * fmean(len(episode.support + episode.query) for episode in sample)
            available = sum(job.sampler.images.class_sizes)
            distinct = available * (1 - math.exp(-draws / available))  # expected, for independent draws
            self.images[job] = draws if job.trains_backbone else distinct

    def pending(self) -> list[int]:
        return self._runner.pending(self.job, self._episodes)

    def scale(self, episodes: Sequence[Episode]) -> float:
        """How many times more work the whole group is than these episodes."""
        return self._pairs / sum(map(_pairs, episodes))

    def run_next(self, count: int) -> tuple[list[Episode], float]:
        """Run the next episodes. Return them, and the seconds that fitting and scoring them took."""
        indices = self.pending()[:count]
        episodes = [self.job.sampler[index] for index in indices]
        if not self.job.trains_backbone:
            self._runner.describe(self.job, episodes)  # now, so that only fitting and scoring are watched
        with self._forecast.watching(self.activity, self.scale(episodes)):
            results = self._runner.advance(self.job, indices)
        return episodes, sum(result.seconds for result in results)


def _pairs(episode: Episode) -> int:
    """The pairs of an image and a class. The time to fit and score grows about in proportion to them."""
    return len(episode.classes) * len(episode.support + episode.query)


def _shortcuts(job: EvaluationJob) -> tuple[str, ...]:
    flags = [f"give --head {job.head.name}:{options}" for options in job.head.abilities.shortcuts]
    if job.trains_backbone and job.finetune is not None:
        flags.append(f"give --finetune {job.finetune.strategy}:steps=10")
    return tuple(flags)
