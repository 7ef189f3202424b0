"""The cache of feature maps, which keeps them on disk if possible and otherwise in memory."""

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
_HEADER_BYTES = 32  # an entry on disk begins with four int64: H, W, C and the bytes of one element


class TensorCache:
    """Keeps pairs of a tensor and a text by key. When `limit_gb` is reached, the least recently used are dropped."""

    def __init__(self, limit_gb: float) -> None:
        self._pairs: LRUCache[Any, tuple[Tensor, str]] = LRUCache(int(limit_gb * 2**30), lambda pair: _cost(pair[0]))

    def get(self, key: object) -> tuple[Tensor, str] | None:
        return self._pairs.get(key)

    def put(self, key: object, tensor: Tensor, text: str = "") -> None:
        if _cost(tensor) <= self._pairs.maxsize:
            self._pairs[key] = tensor.clone(), text  # a view would keep its whole batch in memory


def _cost(tensor: Tensor) -> int:
    return tensor.nbytes + _OVERHEAD_BYTES


class RepeatCounter:
    """Counts work that had to be done again, and warns once if there is so much that a cache must be too small.

    Args:
        work: What is done, as it fits into the sentence "Images ... again and again".
    """

    def __init__(self, work: str) -> None:
        self._work = work
        self._done: set[int] = set()
        self._bytes = 0
        self._repeats = 0
        self._warned = False

    def count(self, key: object, size: int, flag: str) -> None:
        """Count one piece of work. Its result takes `size` bytes, and `flag` is the option that enlarges its cache."""
        if hash(key) not in self._done:
            self._done.add(hash(key))
            self._bytes += size + _OVERHEAD_BYTES
            return
        self._repeats += 1
        if not self._warned and self._repeats > max(_TOLERATED_REPEATS, len(self._done) // 2):
            self._warned = True
            warnings.warn(
                f"Images {self._work} again and again, because the cache is too small: the {len(self._done):,} images "
                f"so far take {self._bytes / 2**30:.2g} GB. Raise {flag}, or lower --images-per-class or --image-size.",
                SpeedWarning,
                stacklevel=2,
            )


class MapCache:
    """Keeps the maps [H, W, C] of one image and one stage under each key. With `disk_gb=0`, it uses only memory."""

    def __init__(self, disk_gb: float = DEFAULT_DISK_GB, memory_gb: float = DEFAULT_MEMORY_GB) -> None:
        self._disk = DiskCache(disk_gb) if disk_gb > 0 else None
        self._memory = TensorCache(memory_gb)
        self._lock = threading.Lock()  # several threads call `get`, and even a look-up changes an LRU cache

    @property
    def on_disk(self) -> bool:
        return self._disk is not None and self._disk.writable

    def get(self, key: str) -> Tensor | None:
        with self._lock:
            pair = self._memory.get(key)
        if pair is not None:
            return pair[0]
        content = None if self._disk is None else self._disk.get(key)
        if content is None:
            return None
        *shape, element_size = np.frombuffer(content[:_HEADER_BYTES], dtype="<i8").tolist()
        return torch.from_numpy(np.frombuffer(content[_HEADER_BYTES:], dtype=f"<f{element_size}").reshape(shape))

    def put(self, key: str, maps: Tensor, *, to_disk: bool, needed: bool) -> None:
        """Keep maps that are on the CPU.

        Args:
            to_disk: Whether they may be written to disk. The key must then be valid in later runs too.
            needed: Whether this run will ask for them. If so, they go to memory when they do not go to disk.
        """
        if to_disk and self._disk is not None:
            header = np.array([*maps.shape, maps.element_size()], "<i8").tobytes()
            self._disk.put(key, header + raw_bytes(maps))
        if needed and not (to_disk and self.on_disk):  # the write above may have found the disk unusable
            self._memory.put(key, maps)
