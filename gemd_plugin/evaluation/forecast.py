"""Saying at its start that a run will be long, from the time that each head takes for its first episodes."""

import math
import threading
import time
import warnings
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import torch

from gemd_plugin.data.episodes import Episode
from gemd_plugin.errors import SpeedWarning
from gemd_plugin.evaluation.jobs import Job
from gemd_plugin.evaluation.runner import Runner

LONG_SECONDS = 180
_PATIENCE_SECONDS = 10  # a first episode that takes longer says so while it still runs
_RETIMING_SECONDS = 2


class Load(NamedTuple):
    """A job's episodes, and how many jobs like it will run: tuning has one for each trial."""

    episodes: int
    times: int = 1


class _Pace(NamedTuple):
    """Seconds to describe one image, and to fit and score one image for one class."""

    per_image: float
    per_pair: float


def forecast(runner: Runner, loads: Mapping[Job, Load]) -> None:
    """Warn if the jobs will take long. The episodes that are timed for it count towards the results."""
    pending = {job: indices for job, load in loads.items() if (indices := runner.pending(job, load.episodes))}
    kinds: dict[object, list[Job]] = {}
    for job in pending:
        kinds.setdefault((job.entrant.label, job.sampler.protocol.shots), []).append(job)
    firsts = {jobs[0]: sum(len(pending[job]) * loads[job].times for job in jobs) for jobs in kinds.values()}
    counted = {job: pace for job, total in firsts.items() if (pace := _counted(runner, job, pending[job], total))}
    paces = counted or {job: _timed(runner, job, pending[job], total) for job, total in firsts.items()}
    fitting: dict[Job, float] = {}
    describing: dict[object, float] = {}
    for job, pace in ((job, paces[jobs[0]]) for jobs in kinds.values() if jobs[0] in paces for job in jobs):
        sample, count = [job.sampler[index] for index in pending[job][:8]], len(pending[job])
        fitting[job] = loads[job].times * count * pace.per_pair * fmean(map(_pairs, sample))
        drawn, held = count * fmean(len(own.support + own.query) for own in sample), sum(job.sampler.images.class_sizes)
        distinct = drawn if job.adapts else held * -math.expm1(-drawn / held)
        describing.setdefault((job.dataset, job.entrant.label), distinct * pace.per_image)
    if (total := sum(fitting.values()) + sum(describing.values())) > LONG_SECONDS:
        slowest = max(fitting, key=fitting.__getitem__) if sum(fitting.values()) > total / 2 else None
        cause = "describing images" if slowest is None else slowest.entrant.label
        _warn(f"This run will take about {_duration(total)}, much of it in {cause}.", runner, slowest)


def _pairs(episode: Episode) -> int:
    return len(episode.classes) * len(episode.support + episode.query)


def _counted(runner: Runner, job: Job, pending: list[int], total: int) -> _Pace | None:
    """The pace by the head's own count of its work, where that says that one episode is too slow to wait for."""
    if runner.machine.device.type != "cpu" or job.adapts:
        return None
    episode = job.sampler[pending[0]]
    seconds = runner.loop(job).expected_seconds(episode)
    slow = seconds * torch.get_num_threads() > _PATIENCE_SECONDS and seconds * total > LONG_SECONDS
    return _Pace(0, seconds / _pairs(episode)) if slow else None


def _timed(runner: Runner, job: Job, pending: list[int], total: int) -> _Pace:
    """The pace of a first batch, which on a CPU is one episode."""
    started, loop, on_cpu = time.perf_counter(), runner.loop(job), runner.machine.device.type == "cpu"
    indices = pending[: 1 if on_cpu else loop.batches.size]
    episodes, least = [job.sampler[index] for index in indices], total * _PATIENCE_SECONDS
    slow = f"One episode takes over {_PATIENCE_SECONDS} s, so {job.entrant.label} may take {_duration(least)} or more."
    timer = threading.Timer(_PATIENCE_SECONDS, _warn, [slow, runner, job])
    if on_cpu and least > LONG_SECONDS:
        loop.prepare(episodes)
        timer.start()
    try:
        seconds = fmean(outcome.seconds for outcome in runner.advance(job, indices))
    finally:
        timer.cancel()
    images = len({image for own in episodes for image in own.support + own.query})
    per_image = (time.perf_counter() - started - seconds * len(indices)) / images
    if on_cpu and LONG_SECONDS / 4 < seconds * total < least:
        # A first call also loads libraries, and an episode alone costs more than one in a batch.
        copies = max(1, min(loop.batches.size, int(_RETIMING_SECONDS / seconds)))
        seconds = fmean(outcome.seconds for outcome in loop.outcomes(indices * copies))
    return _Pace(per_image, seconds / fmean(map(_pairs, episodes)))


def _warn(estimate: str, runner: Runner, slowest: Job | None = None) -> None:
    remedies = ["lower --episodes, --image-size or --images-per-class"]
    if slowest is not None:
        remedies += [f"give --head {slowest.head.name}:{options}" for options in slowest.head.abilities.shortcuts]
        remedies += (
            [f"give --finetune {slowest.finetune.strategy}:steps=10"] if slowest.adapts and slowest.finetune else []
        )
    remedies.append("or use --device cuda" if runner.machine.device.type == "cpu" else "or use more --devices")
    resumes = " If you stop it, the same command resumes it." if runner.journal else ""
    warnings.warn(f"{estimate} To shorten it, {'; '.join(remedies)}.{resumes}", SpeedWarning, stacklevel=2)


def _duration(seconds: float) -> str:
    if seconds < 5400:
        return f"{max(1, round(seconds / 60))} minute{'s' * (seconds >= 90)}"
    return f"{seconds / 3600:.1f} hours" if seconds < 48 * 3600 else f"{seconds / 86400:.0f} days"
