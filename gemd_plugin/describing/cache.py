"""The cache of feature maps, which keeps them on disk if possible and otherwise in memory."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from gemd_plugin.budgets import core_count
from gemd_plugin.describing.disk_cache import DEFAULT_DISK_GB, DEFAULT_MEMORY_GB, DiskCache
from gemd_plugin.describing.fingerprints import raw_bytes
from gemd_plugin.errors import SpeedWarning
from gemd_plugin.maths.threads import thread_pool

_OVERHEAD_BYTES = 512  # a small tensor costs far more than its elements
_TOLERATED_REPEATS = 64
_WRITERS = 6  # one thread is unlikely to write maps as fast as a GPU computes them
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

    def is_done(self, key: object) -> bool:
        return hash(key) in self._done

    def count(self, key: object, size: int, flag: str) -> None:
        """Count one piece of work. Its result takes `size` bytes, and `flag` is the option that enlarges its cache."""
        if not self.is_done(key):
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


class NewMaps(NamedTuple):
    """Maps [H, W, C] on the CPU, for the cache. They are `needed` if this run will ask for them."""

    key: str
    maps: Tensor
    needed: bool


class MapCache:
    """Keeps the maps [H, W, C] of one image and one stage under each key. With `disk_gb=0`, it uses only memory."""

    def __init__(self, disk_gb: float = DEFAULT_DISK_GB, memory_gb: float = DEFAULT_MEMORY_GB) -> None:
        self._disk = DiskCache(disk_gb) if disk_gb > 0 else None
        self._memory = TensorCache(memory_gb)
        self._lock = threading.Lock()  # several threads use the memory, and even a look-up changes an LRU cache
        self._unwritten: dict[str, Tensor] = {}
        self._writes: list[Future[None]] = []
        self._writers: ThreadPoolExecutor | None = None

    @property
    def on_disk(self) -> bool:
        return self._disk is not None and self._disk.writable

    def get(self, key: str) -> Tensor | None:
        if (unwritten := self._unwritten.get(key)) is not None:
            return unwritten
        with self._lock:
            pair = self._memory.get(key)
        if pair is not None:
            return pair[0]
        content = None if self._disk is None else self._disk.get(key)
        if content is None:
            return None
        *shape, element_size = np.frombuffer(content[:_HEADER_BYTES], dtype="<i8").tolist()
        return torch.from_numpy(np.frombuffer(content[_HEADER_BYTES:], dtype=f"<f{element_size}").reshape(shape))

    def put(self, batch: Sequence[NewMaps], *, to_disk: bool) -> None:
        """Keep a batch of maps. Other threads write them while the next batch is computed, so call `flush` at the end.

        Args:
            to_disk: Whether they may be written to disk. The keys must then be valid in later runs too. Maps that
                do not go to disk go to memory, if they are needed.
        """
        if not (to_disk and self.on_disk):
            for new in batch:
                self._keep_in_memory(new)
            return
        self._wait_for_writes()  # so that a slow disk cannot fill the memory
        self._writers = self._writers or thread_pool(min(_WRITERS, core_count()), cores=1)
        self._unwritten = {new.key: new.maps for new in batch}
        self._writes = [self._writers.submit(self._write, new) for new in batch]

    def flush(self) -> None:
        """Wait until all maps are written, and end the threads that write them."""
        if self._writers is not None:
            self._writers.shutdown()
            self._writers = None
        self._wait_for_writes()

    def _wait_for_writes(self) -> None:
        while self._writes:
            self._writes.pop().result()
        self._unwritten = {}

    def _write(self, new: NewMaps) -> None:
        assert self._disk is not None
        header = np.array([*new.maps.shape, new.maps.element_size()], "<i8").tobytes()
        self._disk.put(new.key, header + raw_bytes(new.maps))
        if not self.on_disk:  # a write has found the disk unusable
            self._keep_in_memory(new)

    def _keep_in_memory(self, new: NewMaps) -> None:
        if new.needed:
            with self._lock:
                self._memory.put(new.key, new.maps)
