"""Batched work in pieces, to bound its memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gemd_plugin import budgets
from gemd_plugin.budgets import chunk_size, halving
from gemd_plugin.maths.precision import full_precision

_MAX_WORKERS = 4  # more would queue for the interpreter lock

Work = Callable[..., Tensor]
Result = TypeVar("Result")


def in_chunks(work: Work, *rows: Tensor, cost: int) -> Tensor:
    """`work(*rows)`, for work that treats rows independently and needs `cost` elements for each.

    It may run again, in the backward pass or after memory ran out. So it must change nothing, and must close over
    tensors rather than read a module's parameters, which MAML replaces in between.
    """
    if torch.compiler.is_compiling():
        return work(*rows)
    size, kept = chunk_size(rows[0].device, cost), max(1, budgets.GRAPH_ELEMENTS // max(cost, 1))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in rows):
        size = min(size, kept)
    size = min(size, max(1, len(rows[0])))
    return halving(lambda smaller: _chunked(work, rows, smaller, kept * smaller // size), size)[0]


def _chunked(work: Work, rows: Sequence[Tensor], size: int, kept: int) -> Tensor:
    if size >= len(rows[0]):
        return work(*rows)
    chunks = list(zip(*(tensor.split(size) for tensor in rows), strict=True))
    first = work(*chunks[0])
    if not first.requires_grad:
        return _filled(work, chunks, first, len(rows[0]))
    recorded = max(1, kept // size) if _may_recompute() else len(chunks)
    pieces = [first, *(work(*chunk) for chunk in chunks[1:recorded])]
    return torch.cat(pieces + [_recomputed(work, chunk) for chunk in chunks[recorded:]])


def _may_recompute() -> bool:
    """torch.func forbids it."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def _recomputed(work: Work, chunk: Sequence[Tensor]) -> Tensor:
    """`work(*chunk)`, whose intermediates the backward pass computes again."""

    def guarded(*rows: Tensor) -> Tensor:
        with full_precision(rows[0].device):  # the backward pass runs outside the head's own guard
            return work(*rows)

    return checkpoint(guarded, *chunk, use_reentrant=False, preserve_rng_state=False)


def against_shared(work: Work, shared: Sequence[Tensor], *rows: Tensor, cost: int) -> Tensor:
    """`in_chunks` of `work(*shared, *rows)`, for work whose gradients reach nothing but its arguments.

    The forward pass then needs no graph at all. Even an emptied graph leaves small nodes between the large
    temporaries, and for DeepEMD those fragmented a CPU's heap by 150 kB for each pair.
    """
    small = torch.compiler.is_compiling() or len(rows[0]) * cost <= budgets.GRAPH_ELEMENTS
    if small or not (torch.is_grad_enabled() and _may_recompute()):
        return in_chunks(partial(work, *shared), *rows, cost=cost)
    return _Unrecorded.apply(work, cost, len(shared), *shared, *rows)


class _Unrecorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Work, cost: int, shared: int, *tensors: Tensor) -> Tensor:
        ctx.work, ctx.cost, ctx.shared = work, cost, shared
        ctx.save_for_backward(*tensors)
        return in_chunks(partial(work, *tensors[:shared]), *map(Tensor.detach, tensors[shared:]), cost=cost)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, second_order = ctx.saved_tensors, torch.is_grad_enabled()
        totals = [torch.zeros_like(tensor) for tensor in tensors]
        size = min(chunk_size(gradient.device, ctx.cost), max(1, budgets.GRAPH_ELEMENTS // ctx.cost))
        for first in range(0, len(gradient), size):
            parts = [slice(None)] * ctx.shared + [slice(first, first + size)] * (len(tensors) - ctx.shared)
            with torch.enable_grad(), full_precision(gradient.device):
                inputs = [tensor[part].requires_grad_() for tensor, part in zip(tensors, parts, strict=True)]
                slopes = torch.autograd.grad(
                    ctx.work(*inputs), inputs, gradient[parts[-1]], create_graph=second_order, materialize_grads=True
                )
            for total, part, slope in zip(totals, parts, slopes, strict=True):
                total[part] += slope
        return None, None, None, *totals


def _filled(work: Work, chunks: Sequence[Sequence[Tensor]], first: Tensor, count: int) -> Tensor:
    """Without gradients, written in place: small results kept between large temporaries would fragment the heap."""
    result, size = first.new_empty(count, *first.shape[1:]), len(first)
    result[:size] = first

    def fill(index: int) -> None:
        with torch.inference_mode(result.is_inference()), torch.no_grad():
            result[index * size : (index + 1) * size] = work(*chunks[index])

    on_threads(fill, range(1, len(chunks)), result.device)
    return result


def on_threads(work: Callable[[int], Result], indices: range, device: torch.device) -> list[Result]:
    """`work` of each index. On a CPU each thread takes its own: small products and LAPACK use one core best."""
    threads = torch.get_num_threads()
    workers = min(threads, _MAX_WORKERS, len(indices))
    if device.type != "cpu" or workers < 2:
        return list(map(work, indices))
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,)) as pool:
            return list(pool.map(work, indices))
    finally:
        torch.set_num_threads(threads)
