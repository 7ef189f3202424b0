"""Timing, peak memory and real feature maps, for the benchmarks."""

import contextlib
import ctypes
import gc
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

import torch

import gemd_plugin as gp
from gemd_plugin.backbones.names import DEFAULT_BACKBONE
from gemd_plugin.data.episodes import EpisodeSampler, default_protocol
from gemd_plugin.data.source import photo_of
from gemd_plugin.describing.batches import keys_of
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.embedder import Embedder
from gemd_plugin.evaluation.results import mean_and_interval
from gemd_plugin.plugins import head_abilities
from gemd_plugin.specs import parse_spec


@dataclass
class Measured:
    value: object
    seconds: float
    megabytes: float  # the peak, above what was in use before


def resident_megabytes(field):
    """VmRSS or VmHWM of this process. NaN off Linux."""
    try:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    except OSError:
        return float("nan")


def _reset_peak(device):
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device) / 2**20
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return resident_megabytes("VmRSS")


def _clock(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    # One thread's own time is disturbed less by other work on the machine.
    return time.process_time() if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def measure(work, device, budget=4):
    """The best time of as many calls of `work` as `budget` seconds allow, from 1 to 200."""
    before, times = _reset_peak(device), []
    while not times or (sum(times) < budget and len(times) < 200):
        started = _clock(device)
        value = work()
        times.append(_clock(device) - started)
        if len(times) == 1:
            on_gpu = device.type == "cuda"
            peak = torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else resident_megabytes("VmHWM")
    return Measured(value, min(times), max(peak - before, 0))


def measure_sampled(work, query, sample, device):
    """`work(query)`, timed on one query and on `sample` of them, and extended in proportion to all."""
    if sample is None:
        return measure(lambda: work(query), device)
    one, some = (measure(lambda count=count: work(query[:count]), device, 0.5) for count in (1, sample))
    each = max(some.seconds - one.seconds, 0) / (sample - 1)
    return Measured(some.value, one.seconds + each * (len(query) - 1), some.megabytes)


def all_maps(embedder, photos, stages):
    """The maps [N, C, H, W] of each stage, for all the photos at once."""
    batches = []
    for readings, maps in embedder.map(dict, photos, stages):
        keys_of(readings)  # raises if a photo is unreadable
        batches.append(maps)
    return {stage: torch.cat([maps[stage] for maps in batches]) for stage in stages}


@cache
def _default_embedder(size, device):
    backbone = gp.create_backbone(DEFAULT_BACKBONE, image_size=size).eval().requires_grad_(False)
    backbone.place(device)
    return Embedder(backbone, cache=MapCache())


def real_episode(folder, device, ways=20, shots=10, queries=10, size=168, stages=(-1,), index=0):
    """(support, targets, query, targets) of the default backbone; 168 px gives 11x11. Queries are shuffled."""
    images = gp.open_dataset(folder, "all")
    episode = EpisodeSampler(images, default_protocol(images, ways, shots, queries))[index]
    embedder = _default_embedder(size, device)
    order = torch.randperm(len(episode.query), generator=torch.Generator().manual_seed(0)).tolist()
    parts = episode.support, [episode.query[i] for i in order]
    support, query = (all_maps(embedder, [photo_of(images, image) for image in part], stages) for part in parts)
    targets = (torch.tensor(values, device=device) for values in (episode.support_targets, episode.query_targets))
    return support, next(targets), query, next(targets)[order]


def make_head(spec, channels, device, **options):
    """A head in evaluation mode. One that reads several stages gets two, each of `channels` unless that lists them."""
    name, given = parse_spec(spec)
    widths = [channels] * 2 if head_abilities(name).stages and isinstance(channels, int) else channels
    return gp.create_head(name, widths, **given | options).to(device).eval()


def _print(line):
    print(line, flush=True)


def gain(after: Sequence[float], before: Sequence[float], digits: int = 1) -> str:
    """The mean difference over the same episodes, and its 95% interval."""
    mean, interval = mean_and_interval([new - old for new, old in zip(after, before, strict=True)])
    return f"{mean:+.{digits}f} ± {interval:.{digits}f}"


def print_table(columns, rows, say=_print):
    for row in chain([columns, ["---"] * len(columns)], rows):
        say(f"| {' | '.join(map(str, row))} |")
    say("")
