"""The one batch rule: as large as free memory allows, and half as large after running out."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch

from gemd_plugin.errors import GemdError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_CPU_PIXELS = 2**18  # larger batches leave the CPU's caches and run slower
_CUDA_PIXELS = 2**23
_BYTES_PER_PIXEL = 1024  # the peak of ResNet-12, whose first block works at full resolution


def spare_bytes(device: torch.device) -> int:
    """What one batch may take on a GPU: a quarter of what is free, or that torch holds unused."""
    held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + held) // 4


def images_per_batch(device: torch.device, side: int) -> int:
    pixels = min(_CUDA_PIXELS, spare_bytes(device) // _BYTES_PER_PIXEL) if device.type == "cuda" else _CPU_PIXELS
    return max(1, pixels // side**2)


class Batches:
    """Work in batches of `size`, which halves for good whenever memory runs out.

    Args:
        unit, remedy: for the error, should even one item not fit.
    """

    def __init__(self, size: int, unit: str = "image", remedy: str = "Use a smaller image size.") -> None:
        self.size, self.unit, self.remedy = size, unit, remedy

    def map(self, work: Callable[[list[_Item]], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """The result of `work` on each batch, in order. Items are drawn only as they are needed."""
        remaining = iter(items)
        waiting: list[_Item] = []
        while waiting := waiting + list(islice(remaining, max(0, self.size - len(waiting)))):
            batch = waiting[: self.size]
            try:
                result = work(batch)
            except (torch.OutOfMemoryError, MemoryError) as error:
                if len(batch) == 1:
                    raise GemdError(f"One {self.unit} does not fit in the free memory. {self.remedy}") from error
                self.size = len(batch) // 2
                continue
            waiting = waiting[len(batch) :]
            yield result
