"""How much work is done at once, and what happens when memory runs out all the same.

A CPU is fastest when its work fits in the cache, and a GPU when it launches few kernels. So each budget has a small
value for the CPU and a large one for the GPU.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import torch

from gemd_plugin.errors import GemdError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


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

MAX_EPISODES_PER_BATCH = 64
_CPU_EPISODE_BYTES = 2**28
_CPU_PIXELS, _CUDA_PIXELS = 2**18, 2**23
_BYTES_PER_PIXEL = 1024  # the peak of ResNet-12, whose first block works at full resolution


def chunk_size(device: torch.device, cost: int) -> int:
    """How many items to take at once, if each needs `cost` elements."""
    return max(1, CHUNK_ELEMENTS.on(device) // max(cost, 1))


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
    cost: Callable[[_Item], int] = lambda _: 0,
    budget: int = 0,
) -> list[_Result]:
    """Call `work` on groups of episodes, and return one result for each, in the order of `items`.

    Args:
        work: Takes a group, and gives one result for each of its items.
        key: Only items with equal keys share a group.
        cost: The elements that an item needs. A group is padded to its largest item, so similar costs go together.
        budget: The elements that a padded group may hold. Without `cost`, a group has no limit.
    """
    alike: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        alike.setdefault(key(item), []).append(index)
    results: dict[int, _Result] = {}
    for waiting in alike.values():
        waiting.sort(key=lambda index: cost(items[index]), reverse=True)
        while waiting:
            largest = cost(items[waiting[0]])
            size = max(1, budget // largest) if largest else len(waiting)
            group, waiting = waiting[:size], waiting[size:]
            results.update(zip(group, work([items[index] for index in group]), strict=True))
    return [results[index] for index in range(len(items))]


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
