"""Turning a feed's plans into batches, in worker processes where those help."""

import os
import pickle
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gemd_plugin.errors import GemdError
from gemd_plugin.training.batches import Batch, Feed
from gemd_plugin.training.stopping import outlive_signals

_MAX_WORKERS = 16
_BATCHES_PER_WORKER = 3  # two that wait, and one in use
_SHARED_MEMORY = Path("/dev/shm")


def default_workers(device: torch.device) -> int:
    """A GPU's share of the cores. On a CPU, workers would only take cores from the network."""
    if device.type != "cuda":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(_MAX_WORKERS, cores // torch.cuda.device_count())


def loader(feed: Feed, plans: Iterable[Any], device: torch.device, workers: int) -> Iterable[list[Batch] | Exception]:
    """Each plan's batches, or the error that it met: a DataLoader would bury the message in a worker's traceback."""
    workers = workers if feed.on_host else 0
    room = shutil.disk_usage(_SHARED_MEMORY).free if workers and _SHARED_MEMORY.is_dir() else float("inf")
    in_flight = max(1, workers * _BATCHES_PER_WORKER * max(1, torch.cuda.device_count()))
    return DataLoader(
        _Loading(feed, room / in_flight),
        batch_size=None,
        sampler=plans,
        num_workers=workers,
        pin_memory=device.type == "cuda" and feed.on_host,
        worker_init_fn=outlive_signals,
    )


class _Loading(Dataset[Any]):
    """A step of more than `shared_bytes` leaves its worker by a pipe: Docker allows 64 MB of shared memory."""

    def __init__(self, feed: Feed, shared_bytes: float) -> None:
        self.feed, self.shared_bytes = feed, shared_bytes

    def __getitem__(self, plan: Any) -> Any:
        try:
            batches = self.feed.load(plan)
        except (GemdError, ValueError, OSError) as error:
            return error
        return batches if sum(batch.images.nbytes for batch in batches) <= self.shared_bytes else _Piped(batches)


class _Piped:
    """Arrives in another process as `batches`, copied where torch's own pickler would share them."""

    def __init__(self, batches: list[Batch]) -> None:
        self.batches = batches

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.batches),)
