"""The Triton kernels, and the choice between a kernel and its torch code."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gemd_plugin as gp
from benchmarks.kernel_sizes import KERNELS
from gemd_plugin.errors import SpeedWarning
from gemd_plugin.kernels import dispatch
from gemd_plugin.kernels.graphs import Replayed
from tests import real_gpu

ONES = torch.ones(3, 1)


def double(values):
    return (2 * values,)


@pytest.fixture
def with_launcher(monkeypatch):
    """A kernel for `double` on the CPU, and the sizes that its launcher has been called with."""

    def make(launcher, installed=True):
        calls = []
        module = SimpleNamespace(double=lambda values: calls.append(tuple(values.shape)) or launcher(values))
        monkeypatch.setitem(sys.modules, "stand_in", module)
        monkeypatch.setattr(dispatch, "find_spec", lambda name: module if installed else None)
        kernel = dispatch.Kernel(
            double,
            "stand_in",
            sizes_of=lambda values: values.shape[1:],
            test_case=lambda device, width: (torch.full((2, width), 1e-7),),
            suits=lambda values: len(values) < 9,
        )
        kernel.device_type = "cpu"
        return kernel, calls

    return make


def test_a_kernel_is_checked_once_for_each_size_and_then_takes_what_suits_it(with_launcher):
    kernel, calls = with_launcher(double)
    for values in (ONES, ONES, ONES.double(), ONES.clone().requires_grad_(), torch.ones(9, 1), torch.ones(4, 5)):
        assert torch.equal(kernel(values)[0], 2 * values)
    assert calls == [(2, 1), (3, 1), (3, 1), (2, 5), (4, 5)]


@pytest.mark.parametrize(
    "launcher",
    [
        lambda values: 1 / 0,
        lambda values: (3 * values,),
        lambda values: (values / 0 * 0,),
        lambda values: (2 * values.view(2, -1),),
        lambda values: (2 * values[:, :1].expand_as(values) * torch.arange(1, values.shape[1] + 1),),
    ],
    ids=["does not build", "wrong, on small values", "NaN", "fails later", "wrong at the second size"],
)
def test_a_faulty_kernel_gives_way_with_one_warning(with_launcher, launcher):
    kernel, _ = with_launcher(launcher)
    with pytest.warns(RuntimeWarning, match="stand_in does not work") as caught:
        for values in (ONES, torch.ones(3, 4), ONES):
            assert torch.equal(kernel(values)[0], 2 * values)
    assert len(caught) == 1
    assert issubclass(caught[0].category, SpeedWarning)


def test_without_triton_the_torch_code_runs_in_silence(with_launcher):
    kernel, calls = with_launcher(double, installed=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(kernel(ONES)[0], 2 * ONES)
    assert not calls


def test_tensors_of_torch_func_take_the_torch_code_and_leave_the_kernel_on(with_launcher):
    kernel, calls = with_launcher(lambda values: double(torch.from_numpy(values.numpy())))  # needs their memory
    gradient = torch.func.grad(lambda values: (values * kernel(values.detach())[0]).sum())(ONES)
    assert torch.equal(gradient, 2 * ONES) and not calls
    kernel(ONES)
    assert kernel.works == {ONES.device: True}


@pytest.mark.cuda
@pytest.mark.skipif(not real_gpu.is_present(), reason="needs a real GPU")
@pytest.mark.parametrize(("name", "sizes"), [(name, each) for name in KERNELS for each in KERNELS[name].sizes])
def test_every_binary_is_right_on_this_card(name, sizes):
    KERNELS[name].kernel.check(torch.device("cuda"), sizes)


@pytest.mark.cuda
@pytest.mark.skipif(not real_gpu.is_present(), reason="needs a real GPU")
def test_deepemd_replays_a_graph_on_this_card():
    support, targets, query = torch.rand(10, 16, 5, 5), torch.arange(10) % 3, torch.rand(4, 16, 5, 5)
    head = gp.create_head("deepemd", 16, refine_steps=6, lr=3, warm_steps=None)
    expected = head.fit_(support, targets)(query)
    found = head.cuda().fit_(support.cuda(), targets.cuda())(query.cuda())
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-3)
    assert Replayed.works[found.device]


def test_a_fall_back_fails_a_test_on_a_real_card(monkeypatch):
    card = torch.device("cuda", 0)
    monkeypatch.setattr(KERNELS["Sinkhorn"].kernel, "works", {card: False})
    monkeypatch.setattr(Replayed, "works", {card: False})
    with pytest.raises(pytest.fail.Exception, match=r"Sinkhorn.*CUDA graph"):
        real_gpu.fail_on_fall_back()
    assert not Replayed.works  # so that the next test tries again, and only the tests that are affected fail


@pytest.mark.slow
def test_the_kernels_equal_the_torch_code_under_tritons_interpreter():
    pytest.importorskip("triton")
    command, root = [sys.executable, "-m", "tests.triton_checks"], Path(__file__).parents[1]
    run = subprocess.run(command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", ["descent, 32 ways", "Sinkhorn, 121 nodes", "GEMD-M's layer, advance"])
def test_the_kernels_compile_and_fit_any_card(name, architecture):
    pytest.importorskip("triton", "3.4")
    from benchmarks.kernels import resources

    _, spilled, shared = resources(name, architecture)
    assert spilled <= 256 and shared <= 48 * 1024
