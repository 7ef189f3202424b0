"""Batched work in pieces, to bound its memory."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

# Elements in the largest intermediate. A CPU is fastest inside its cache, a GPU with few launches.
CPU_BUDGET = 2**20
GPU_BUDGET = 2**26
_MAX_WORKERS = 4  # more would queue for the interpreter lock


def chunk_size(device: torch.device, cost: int) -> int:
    """How many items of `cost` elements each to take at once."""
    return max(1, (CPU_BUDGET if device.type == "cpu" else GPU_BUDGET) // max(cost, 1))


def in_chunks(work: Callable[..., Tensor], *rows: Tensor, cost: int) -> Tensor:
    """`work(*rows)`, for work that treats rows independently and needs `cost` elements for each.

    Without gradients, each CPU thread takes its own chunks: small products and LAPACK use one core best.
    """
    size = chunk_size(rows[0].device, cost)
    if size >= len(rows[0]):
        return work(*rows)
    chunks = list(zip(*(tensor.split(size) for tensor in rows), strict=True))
    first = work(*chunks[0])
    if first.requires_grad:
        return torch.cat([first, *(work(*chunk) for chunk in chunks[1:])])

    # Written in place: small results kept between large temporaries would fragment the heap.
    result = first.new_empty(len(rows[0]), *first.shape[1:])
    result[:size] = first

    def fill(index: int) -> None:
        with torch.inference_mode(result.is_inference()), torch.no_grad():
            result[index * size : (index + 1) * size] = work(*chunks[index])

    threads = torch.get_num_threads()
    workers = min(threads, _MAX_WORKERS, len(chunks) - 1)
    if result.is_cpu and workers > 1:
        try:
            with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,)) as pool:
                list(pool.map(fill, range(1, len(chunks))))
        finally:
            torch.set_num_threads(threads)
    else:
        for index in range(1, len(chunks)):
            fill(index)
    return result


def all_pairs(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column [rows * columns] of each cell of a table, row by row."""
    cells = torch.arange(rows * columns, device=device)
    return cells // columns, cells % columns
