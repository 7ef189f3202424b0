"""Chunked work keeps little for the backward pass, and gives the same gradients."""

import pytest
import torch
from torch.testing import assert_close

import gemd_plugin as gp
from gemd_plugin import budgets
from gemd_plugin.maths import chunks

PAIRWISE = {
    "gemd_m": {"refine_steps": 1},
    "deepemd": {"refine_steps": 1, "solver_steps": 5},
    "gjsd": {},
    "adm": {"image_to_class": True},
}


@pytest.fixture
def recomputing(monkeypatch):
    """From its call on, work goes row by row and only the first row's graph is kept."""

    def shrink():
        monkeypatch.setattr(budgets, "CHUNK_ELEMENTS", budgets.Budget(1, 1))
        monkeypatch.setattr(budgets, "GRAPH_ELEMENTS", 1)

    return shrink


@pytest.mark.parametrize("closure", [True, False])
def test_recomputing_keeps_two_derivatives_and_torch_func(closure, recomputing):
    recomputing()
    rows, shared = (torch.rand(size, 3).double().requires_grad_() for size in (4, 3))

    def work(rows, shared):
        if closure:
            return chunks.in_chunks(lambda chunk: (chunk @ shared).sin(), rows, cost=1)
        return chunks.against_shared(lambda shared, chunk: (chunk @ shared).sin(), [shared], rows, cost=1)

    assert torch.autograd.gradcheck(work, (rows, shared.detach()))
    assert torch.autograd.gradgradcheck(work, (rows, shared))
    assert torch.autograd.gradcheck(lambda rows: work(rows, rows[:3].cos()), rows)
    assert_close(torch.func.grad(lambda rows: work(rows, shared).sum())(rows), (rows @ shared).cos() @ shared.T)


def test_chunks_shrink_until_they_fit():
    def double(chunk, most):
        if len(chunk) > most:
            raise torch.OutOfMemoryError
        return 2 * chunk

    assert chunks.in_chunks(lambda chunk: double(chunk, 3), torch.arange(20), cost=1).tolist() == [*range(0, 40, 2)]
    with pytest.raises(torch.OutOfMemoryError):
        chunks.in_chunks(lambda chunk: double(chunk, 0), torch.arange(20), cost=1)


@pytest.mark.parametrize("name", PAIRWISE)
def test_training_keeps_nothing_for_each_pair(name, recomputing):
    def kept_bytes(ways, queries):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        head = gp.create_head(name, 16, **PAIRWISE[name])
        head.fit_(torch.rand(ways, 16, 4, 4, requires_grad=True), range(ways))
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            head(torch.rand(queries, 16, 4, 4, requires_grad=True))
        return sum(storage.nbytes() for storage in storages.values())

    def for_each_pair():
        return (kept_bytes(6, 6) - kept_bytes(6, 2) - kept_bytes(2, 6) + kept_bytes(2, 2)) / 16

    matrix = 16 * 16 * 4
    assert for_each_pair() > matrix
    recomputing()
    assert for_each_pair() < matrix


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", [*PAIRWISE, "frn", "deepbdc"])
def test_recomputing_changes_no_gradient_under_autocast_or_when_weights_are_rebound(name, device, recomputing):
    """MAML replaces a module's parameters between a forward pass and its backward pass."""
    maps = torch.rand(7, 6, 3, 3, device=device, requires_grad=True)

    def gradients():
        head = gp.create_head(name, 6, **PAIRWISE.get(name, {})).to(device)
        weights = dict(head.named_parameters())
        with torch.autocast(device, torch.bfloat16):
            loss = head.fit_(maps[:4], [0, 1, 2, 0])(maps[4:]).diagonal().sum()
        for path, weight in weights.items():
            owner, _, field = path.rpartition(".")
            head.get_submodule(owner)._parameters[field] = weight + 1
        return torch.autograd.grad(loss, [maps, *weights.values()])

    expected = gradients()
    recomputing()
    assert_close(gradients(), expected, rtol=1e-3, atol=1e-4)
