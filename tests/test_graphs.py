"""CUDA graphs, tried on the CPU with a stand-in that records operations and replays them on the same memory."""

import gc
import weakref
from typing import ClassVar

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gemd_plugin as gp
from gemd_plugin.contract import Support
from gemd_plugin.kernels import graphs
from gemd_plugin.kernels.dispatch import KernelWarning

CPU = torch.device("cpu")


class RecordedGraph(TorchDispatchMode):
    """Like a real graph, it keeps the numbers and the tensors of its capture, and cannot wait for a value."""

    replays: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.__name__.startswith(("_local_scalar_dense", "nonzero", "lift_fresh")):
            raise RuntimeError(f"{operation} is not permitted while a stream is capturing")
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays.append(self)
        for operation, args, kwargs, result in self.operations:
            if not operation.is_view:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    old.copy_(new)


@pytest.fixture
def use_graphs(monkeypatch):
    def switch_on():
        monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
        monkeypatch.setattr(graphs, "_capturing", lambda graph, device: graph)
        monkeypatch.setattr(graphs.Replayed, "device_type", "cpu")
        monkeypatch.setattr(graphs.Replayed, "works", {})
        monkeypatch.setattr(RecordedGraph, "replays", [])

    return switch_on


@pytest.mark.parametrize(
    "options",
    [{"refine_steps": 30, "lr": 8}, {"refine_steps": 7, "warm_steps": None}, {"refine_steps": 7, "solver": "ipot"}],
)
@pytest.mark.parametrize("shapes", [[(9, 3)], [(9, 3), (6, 2), (5, 4)]], ids=["alone", "ragged"])
def test_deepemd_gives_the_same_prototypes_through_a_graph(use_graphs, options, shapes):
    head = gp.create_head("deepemd", 6, solver_steps=8, **options)
    episodes = [Support(torch.rand(count, 4, 6), torch.arange(count) % ways, ways) for count, ways in shapes]
    expected = head.fit_batch(episodes)
    use_graphs()
    assert_close(head.fit_batch(episodes), expected, rtol=0, atol=0)
    assert len(RecordedGraph.replays) > 2 and len(set(RecordedGraph.replays)) == 1
    assert graphs.Replayed.works == {CPU: True}


def test_the_exact_solver_is_never_captured(use_graphs):
    use_graphs()
    gp.create_head("deepemd", 6, solver="exact", refine_steps=6).fit(torch.rand(4, 4, 6), torch.arange(4) % 2, 2)
    assert not graphs.Replayed.works


@pytest.mark.parametrize("fault", ["waits for a value", "replays wrongly"])
def test_a_faulty_graph_gives_way_with_one_warning(use_graphs, monkeypatch, fault):
    use_graphs()
    total = torch.full((2,), 1000.0)

    def add(step):
        total.add_(step)
        if fault == "waits for a value":
            step.sum().item()

    monkeypatch.setattr(RecordedGraph, "replay", lambda graph: None)
    with pytest.warns(KernelWarning, match="A CUDA graph does not work") as caught:
        for replayed in (graphs.Replayed(add, [total]), graphs.Replayed(add, [total])):
            for number in range(4):
                replayed(torch.full((2,), number / 4))
    assert total.tolist() == [1003, 1003] and len(caught) == 1


def test_a_fit_of_deepemd_frees_its_tensors_without_the_garbage_collector():
    support = torch.rand(4, 4, 6)
    reference = weakref.ref(support)
    gc.disable()
    try:
        gp.create_head("deepemd", 6, refine_steps=6).fit(support, torch.arange(4) % 2, 2)
        del support
        assert reference() is None
    finally:
        gc.enable()
