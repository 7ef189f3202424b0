"""Chunked work keeps little for the backward pass, and gives the same gradients."""

import pytest
import torch
from torch.testing import assert_close

from gemd_plugin.maths import chunks


@pytest.fixture
def recomputing(monkeypatch):
    """From its call on, work goes row by row and only the first row's graph is kept."""
    return lambda: [monkeypatch.setattr(chunks, name, 1) for name in ("CPU_BUDGET", "GPU_BUDGET", "GRAPH_BUDGET")]


def test_recomputing_keeps_two_derivatives_and_torch_func(recomputing):
    recomputing()
    rows, shared = (torch.rand(size, 3).double().requires_grad_() for size in (4, 3))

    def work(rows, shared):
        return chunks.in_chunks(lambda chunk: (chunk @ shared).sin(), rows, cost=1)

    assert torch.autograd.gradgradcheck(work, (rows, shared))
    assert_close(torch.func.grad(lambda rows: work(rows, shared).sum())(rows), (rows @ shared).cos() @ shared.T)


def test_chunks_shrink_until_they_fit():
    def double(chunk, most):
        if len(chunk) > most:
            raise torch.OutOfMemoryError
        return 2 * chunk

    assert chunks.in_chunks(lambda chunk: double(chunk, 3), torch.arange(20), cost=1).tolist() == [*range(0, 40, 2)]
    with pytest.raises(torch.OutOfMemoryError):
        chunks.in_chunks(lambda chunk: double(chunk, 0), torch.arange(20), cost=1)
