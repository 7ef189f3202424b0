"""Loading the batches that a feed has planned, in worker processes where that helps."""

import math
import multiprocessing
import pickle
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gemd_plugin.budgets import core_count
from gemd_plugin.errors import GemdError
from gemd_plugin.training.batches import Feed, TrainingBatch
from gemd_plugin.training.stopping import outlive_signals

_MAX_WORKERS = 16
_STEPS_PER_WORKER = 3  # two that wait, and one in use
_SHARED_MEMORY = Path("/dev/shm")


def default_workers(device: torch.device) -> int:
    """Each GPU gets its share of the cores. On a CPU, workers would only take cores from the network."""
    if device.type != "cuda":
        return 0
    return min(_MAX_WORKERS, core_count() // torch.cuda.device_count())


def check_script_has_guard() -> None:
    """A worker that is spawned imports the user's script. Without a guard, it would start the training again."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):  # Python's own mark, during that import
        raise GemdError(
            "A worker that loads images has imported your script, and so began to train as well. "
            'Put the call under `if __name__ == "__main__":`, or give workers=0.'
        )


def loader(
    feed: Feed, plans: Iterable[Any], device: torch.device, workers: int
) -> Iterable[list[TrainingBatch] | Exception]:
    """Yield the batches of each plan, or the error in loading them.

    The error is not raised, because a DataLoader would bury its message in the worker's traceback.
    """
    workers = workers if feed.on_cpu else 0
    return DataLoader(
        _PlanLoader(feed, _shared_bytes_per_step(workers)),
        batch_size=None,
        sampler=plans,
        num_workers=workers,
        pin_memory=device.type == "cuda" and feed.on_cpu,
        worker_init_fn=outlive_signals,
    )


def _shared_bytes_per_step(workers: int) -> float:
    """Workers send batches through shared memory, of which Docker allows only 64 MB by default."""
    if not workers or not _SHARED_MEMORY.is_dir():
        return math.inf
    steps_in_memory = workers * _STEPS_PER_WORKER * max(1, torch.cuda.device_count())
    return shutil.disk_usage(_SHARED_MEMORY).free / steps_in_memory


class _PlanLoader(Dataset[Any]):
    """A Dataset whose indices are plans. A step that is larger than `shared_bytes` is sent through a pipe."""

    def __init__(self, feed: Feed, shared_bytes: float) -> None:
        self.feed, self.shared_bytes = feed, shared_bytes

    def __getitem__(self, plan: Any) -> Any:
        try:
            batches = self.feed.load(plan)
        except (GemdError, ValueError, OSError) as error:
            return error
        size = sum(images.nbytes for images, _, _ in batches if isinstance(images, torch.Tensor))
        return batches if size <= self.shared_bytes else _Piped(batches)


class _Piped:
    """Unpickles as `batches`. The plain pickler copies their bytes, where torch's would use shared memory."""

    def __init__(self, batches: list[TrainingBatch]) -> None:
        self.batches = batches

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.batches),)
