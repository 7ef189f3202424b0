"""Feature maps by key: on disk where possible, and otherwise in memory."""

import threading
import warnings
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from gemd_plugin.describing.disk_cache import DEFAULT_DISK_GB, DEFAULT_MEMORY_GB, DiskCache
from gemd_plugin.describing.fingerprints import raw_bytes
from gemd_plugin.errors import SpeedWarning

_OVERHEAD_BYTES = 512  # a small tensor costs far more than its elements
_TOLERATED_REPEATS = 64


class Memory:
    """Tensors by key, each with a remark, up to a limit. The least recently used go first."""

    def __init__(self, limit_gb: float) -> None:
        self._held: LRUCache[Any, tuple[Tensor, str]] = LRUCache(int(limit_gb * 2**30), lambda held: _cost(held[0]))
        self.get = self._held.get

    def put(self, key: object, tensor: Tensor, remark: str = "") -> None:
        if _cost(tensor) <= self._held.maxsize:
            self._held[key] = tensor.clone(), remark  # a view would keep its whole batch alive


def _cost(tensor: Tensor) -> int:
    return tensor.nbytes + _OVERHEAD_BYTES


class Repeats:
    """Warns once when a cache is too small: when work is done again more than half as often as it is new."""

    def __init__(self, work: str) -> None:
        self._work = work
        self._done: set[int] = set()
        self._repeats = self._bytes = 0
        self._warned = False

    def count(self, key: object, size: int, flag: str) -> None:
        """Count one piece of work, whose result of `size` bytes belongs in the cache that `flag` limits."""
        if hash(key) not in self._done:
            self._done.add(hash(key))
            self._bytes += size + _OVERHEAD_BYTES
            return
        self._repeats += 1
        if not self._warned and self._repeats > max(_TOLERATED_REPEATS, len(self._done) // 2):
            self._warned = True
            warnings.warn(
                f"Images {self._work} again and again, because the cache is too small: the {len(self._done):,} met so "
                f"far take {self._bytes / 2**30:.2g} GB. Raise {flag}, or lower --images-per-class or --image-size.",
                SpeedWarning,
                stacklevel=2,
            )


class MapCache:
    """One image's maps [H, W, C] under each key. `disk_gb=0` keeps them in memory alone."""

    def __init__(self, disk_gb: float = DEFAULT_DISK_GB, memory_gb: float = DEFAULT_MEMORY_GB) -> None:
        self._disk = DiskCache(disk_gb) if disk_gb > 0 else None
        self._memory = Memory(memory_gb)
        self._lock = threading.Lock()  # photos are opened in threads, and a look-up reorders the memory

    @property
    def on_disk(self) -> bool:
        return self._disk is not None and self._disk.writable

    def get(self, key: str) -> Tensor | None:
        with self._lock:
            if held := self._memory.get(key):
                return held[0]
        if self._disk is None or (content := self._disk.get(key)) is None:
            return None
        *shape, width = np.frombuffer(content[:32], dtype="<i8").tolist()
        return torch.from_numpy(np.frombuffer(content[32:], dtype=f"<f{width}").reshape(shape))

    def put(self, key: str, maps: Tensor, *, lasting: bool, needed: bool) -> None:
        """Keep maps that are on the CPU. Only `lasting` ones may go to disk, and only `needed` ones to memory."""
        if lasting and self._disk is not None:
            self._disk.put(key, np.array([*maps.shape, maps.element_size()], "<i8").tobytes() + raw_bytes(maps))
        if needed and not (lasting and self.on_disk):
            self._memory.put(key, maps)
