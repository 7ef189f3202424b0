"""How much work is done at once, and what happens when memory runs out all the same.

A CPU is fastest when its work fits in the cache, and a GPU when it launches few kernels. So each budget has a small
value for the CPU and a large one for the GPU.
"""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import torch

from gemd_plugin.errors import GemdError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def core_count() -> int:
    """The cores that this process may use. A job on a cluster gets only some of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Budget(NamedTuple):
    cpu: int
    gpu: int

    def on(self, device: torch.device) -> int:
        return self.cpu if device.type == "cpu" else self.gpu


CHUNK_ELEMENTS = Budget(cpu=2**20, gpu=2**26)
"""The elements of the largest intermediate tensor, when a head works on many rows or pairs at once."""

GRAPH_ELEMENTS = 2**24
"""The same, for work whose intermediates autograd keeps. All of them are about ten times as many: under 1 GB."""

DESCENT_ELEMENTS = Budget(cpu=2**22, gpu=2**29)
"""The elements that a group of episodes holds during the gradient descent of a linear classifier."""

RECORD_ELEMENTS = 2**28
"""Steps x ways x support images of one episode whose descent is recorded. One such array takes a gigabyte."""

LAYER_ELEMENTS = Budget(cpu=2**20, gpu=2**28)
"""The elements that a group of episodes holds during one step of a structured layer."""

MATCHED_ELEMENTS = 2**28
"""Support images x ways x nodes x channels of one episode whose matches DeepEMD keeps. They take a gigabyte."""

BATCHES_AHEAD = 2
"""The batches of images that are decoded or pass the backbone, while the head works on an earlier one."""

BATCHES_AHEAD_OF_EPISODES = Budget(cpu=32, gpu=4)
"""The same, while an evaluation fits a whole batch of episodes. A CPU's batches of images are far smaller."""

MAX_EPISODES_PER_BATCH = 64
_CPU_EPISODE_BYTES = 2**28
_CPU_PIXELS, _CUDA_PIXELS = 2**18, 2**23
_BYTES_PER_PIXEL = 1024  # the peak of ResNet-12, whose first block works at full resolution


def chunk_size(device: torch.device, cost: int) -> int:
    """How many items to take at once, if each needs `cost` elements."""
    return max(1, CHUNK_ELEMENTS.on(device) // max(cost, 1))


def graph_rows(cost: int) -> int:
    """How many items autograd may keep the intermediates of, if each needs `cost` elements."""
    return max(1, GRAPH_ELEMENTS // max(cost, 1))


def images_per_batch(device: torch.device, side: int) -> int:
    """How many images of `side` x `side` pixels go through the backbone at once."""
    pixels = min(_CUDA_PIXELS, _spare_bytes(device) // _BYTES_PER_PIXEL) if device.type == "cuda" else _CPU_PIXELS
    return max(1, pixels // side**2)


def episodes_per_batch(device: torch.device, episode_bytes: float) -> int:
    """How many episodes an evaluation fits at once, if the descriptions of each take `episode_bytes`."""
    budget = _spare_bytes(device) if device.type == "cuda" else _CPU_EPISODE_BYTES
    return max(1, int(min(MAX_EPISODES_PER_BATCH, budget / episode_bytes)))


def _spare_bytes(device: torch.device) -> int:
    """What one batch may take on a GPU: a quarter of the memory that is free or that torch holds unused."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    return (free + unused) // 4


def in_groups(
    work: Callable[[list[_Item]], Iterable[_Result]],
    items: Sequence[_Item],
    *,
    key: Callable[[_Item], Hashable] = lambda _: None,
    cost: Callable[[_Item], int | tuple[int, ...]] = lambda _: 0,
    budget: int = 0,
) -> list[_Result]:
    """Call `work` on groups of episodes, and return one result for each, in the order of `items`.

    Args:
        work: Takes a group, and gives one result for each of its items.
        key: Only items with equal keys share a group.
        cost: The elements that an item needs. A group is padded to its largest item, so similar costs go together.
            If items are padded along several axes, give the shape instead: each axis is padded to its longest.
        budget: The elements that a padded group may hold. An item that needs more is alone in its group. Without
            `cost`, a group has no limit.
    """
    shapes_by_key: dict[Hashable, dict[int, tuple[int, ...]]] = {}
    for index, item in enumerate(items):
        shape = cost(item)
        shapes_by_key.setdefault(key(item), {})[index] = shape if isinstance(shape, tuple) else (shape,)
    results: dict[int, _Result] = {}
    for shapes in shapes_by_key.values():
        for group in _groups_within(budget, shapes):
            results.update(zip(group, work([items[index] for index in group]), strict=True))
    return [results[index] for index in range(len(items))]


def _groups_within(budget: int, shapes: dict[int, tuple[int, ...]]) -> Iterator[list[int]]:
    """Split the keys of `shapes` into groups, the largest shapes first."""
    first, *others = sorted(shapes, key=lambda index: math.prod(shapes[index]), reverse=True)
    group, padded = [first], shapes[first]
    for index in others:
        padded = tuple(map(max, padded, shapes[index]))
        if (len(group) + 1) * math.prod(padded) > budget:
            yield group
            group, padded = [], shapes[index]
        group.append(index)
    yield group


def halving(attempt: Callable[[int], _Result], size: int) -> tuple[_Result, int]:
    """Call `attempt(size)`, with half the size whenever memory runs out. Return the result and the size that worked."""
    while True:
        try:
            return attempt(size), size
        except (torch.OutOfMemoryError, MemoryError):
            if size <= 1:
                raise
            size //= 2


class Batcher:
    """Works through items in batches of `size`. After memory has run out, it goes on with the smaller size.

    Args:
        unit: What an item is called, in the error that is raised if a single one does not fit.
        remedy: What that error advises.
    """

    def __init__(self, size: int, unit: str = "image", remedy: str = "Use a smaller image size.") -> None:
        self.size, self.unit, self.remedy = size, unit, remedy

    def batches(self, items: Iterable[_Item]) -> Iterator[list[_Item]]:
        """Divide the items into batches. Each has the `size` of the moment at which it is drawn."""
        remaining = iter(items)
        while batch := list(islice(remaining, self.size)):
            yield batch

    def map(self, work: Callable[[list[_Item]], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Yield the result of `work` on each batch, in order. Items are drawn only when they are needed."""
        remaining = iter(items)
        waiting: list[_Item] = []
        while True:
            waiting.extend(islice(remaining, max(0, self.size - len(waiting))))
            if not waiting:
                return
            wanted = min(self.size, len(waiting))
            try:
                result, done = halving(lambda size: work(waiting[:size]), wanted)
            except (torch.OutOfMemoryError, MemoryError) as error:
                raise GemdError(f"One {self.unit} does not fit in the free memory. {self.remedy}") from error
            if done < wanted:
                self.size = done
            del waiting[:done]
            yield result
