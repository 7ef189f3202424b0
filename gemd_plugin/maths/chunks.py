"""Working through a batch in chunks of rows, so that its memory stays bounded in the backward pass too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gemd_plugin import budgets
from gemd_plugin.budgets import chunk_size, graph_rows, halving
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.maths.threads import on_threads

RowWork = Callable[..., Tensor]
"""A function of tensors [rows, ...] that returns [rows, ...], and treats each row independently."""


def in_chunks(work: RowWork, *rows: Tensor, cost: int) -> Tensor:
    """Return `work(*rows)`, computed on a few rows at a time.

    Autograd keeps the intermediates of the first chunks only. The backward pass computes the others again.

    Args:
        work: It may be called again, in the backward pass or after memory ran out, so it must change nothing. It must
            close over tensors and not read a module's parameters, because MAML replaces those in between.
        rows: Tensors of equal length.
        cost: The number of elements that `work` needs for one row.
    """
    if torch.compiler.is_compiling():
        return work(*rows)
    recorded_rows = graph_rows(cost)
    size = min(chunk_size(rows[0].device, cost), max(1, len(rows[0])))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in rows):
        size = min(size, recorded_rows)

    def attempt(smaller_size: int) -> Tensor:
        return _chunked(work, rows, smaller_size, recorded_rows * smaller_size // size)

    result, _ = halving(attempt, size)
    return result


def _chunked(work: RowWork, rows: Sequence[Tensor], size: int, recorded_rows: int) -> Tensor:
    if size >= len(rows[0]):
        return work(*rows)
    chunks = list(zip(*(tensor.split(size) for tensor in rows), strict=True))
    first_result = work(*chunks[0])
    if not first_result.requires_grad:
        return _without_graph(work, chunks, first_result, len(rows[0]))
    recorded_chunks = max(1, recorded_rows // size) if _may_recompute() else len(chunks)
    recorded = [work(*chunk) for chunk in chunks[1:recorded_chunks]]
    recomputed = [_checkpointed(work, chunk) for chunk in chunks[recorded_chunks:]]
    return torch.cat([first_result, *recorded, *recomputed])


def _without_graph(work: RowWork, chunks: Sequence[Sequence[Tensor]], first_result: Tensor, count: int) -> Tensor:
    # Results are written in place. Small tensors that stay alive between large temporaries fragment the heap.
    size = len(first_result)
    result = first_result.new_empty(count, *first_result.shape[1:])
    result[:size] = first_result

    def fill(index: int) -> None:
        with torch.inference_mode(result.is_inference()), torch.no_grad():  # a new thread inherits neither mode
            result[index * size : (index + 1) * size] = work(*chunks[index])

    on_threads(fill, range(1, len(chunks)), result.device)
    return result


def _may_recompute() -> bool:
    """Checkpointing needs hooks on saved tensors, which torch.func forbids."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def _checkpointed(work: RowWork, chunk: Sequence[Tensor]) -> Tensor:
    def in_full_precision(*rows: Tensor) -> Tensor:
        with full_precision(rows[0].device):  # the backward pass runs outside the head's `full_precision`
            return work(*rows)

    return checkpoint(in_full_precision, *chunk, use_reentrant=False, preserve_rng_state=False)


def against_shared(work: RowWork, shared: Sequence[Tensor], *rows: Tensor, cost: int) -> Tensor:
    """Like `in_chunks`, for `work(*shared, *rows)`. Every chunk gets the whole of the `shared` tensors.

    `work` must take every tensor that needs a gradient as an argument. The forward pass then builds no graph at all.
    Checkpointing leaves small graph nodes between the large temporaries, which for DeepEMD fragments a CPU's heap by
    150 kB for each pair of a query and a class.
    """
    small = torch.compiler.is_compiling() or len(rows[0]) * cost <= budgets.GRAPH_ELEMENTS
    if small or not torch.is_grad_enabled() or not _may_recompute():
        return in_chunks(partial(work, *shared), *rows, cost=cost)
    return _RecomputedInBackward.apply(work, cost, len(shared), *shared, *rows)


class _RecomputedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: RowWork, cost: int, shared_count: int, *tensors: Tensor) -> Tensor:
        ctx.work, ctx.cost, ctx.shared_count = work, cost, shared_count
        ctx.save_for_backward(*tensors)
        rows = [tensor.detach() for tensor in tensors[shared_count:]]
        return in_chunks(partial(work, *tensors[:shared_count]), *rows, cost=cost)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        second_order = torch.is_grad_enabled()
        totals = [torch.zeros_like(tensor) for tensor in tensors]
        size = min(chunk_size(gradient.device, ctx.cost), graph_rows(ctx.cost))
        for first in range(0, len(gradient), size):
            chunk = slice(first, first + size)
            parts = [slice(None) if index < ctx.shared_count else chunk for index in range(len(tensors))]
            with torch.enable_grad(), full_precision(gradient.device):
                inputs = [tensor[part].requires_grad_() for tensor, part in zip(tensors, parts, strict=True)]
                input_gradients = torch.autograd.grad(
                    ctx.work(*inputs), inputs, gradient[chunk], create_graph=second_order, materialize_grads=True
                )
            for total, part, input_gradient in zip(totals, parts, input_gradients, strict=True):
                total[part] += input_gradient
        return None, None, None, *totals
