"""The kernels' values under Triton's interpreter, which must be chosen before Triton is imported.

TRITON_INTERPRET=1 python -m tests.triton_checks
"""

import warnings

import torch
from torch.testing import assert_close

import gemd_plugin as gp
from benchmarks.kernel_sizes import KERNELS
from gemd_plugin.contract import Support
from gemd_plugin.kernels.dispatch import Kernel

CPU = torch.device("cpu")


def gemd_t_answers():
    """The states of a ragged batch that needs a tile of 32 classes, and one episode's gradient."""
    torch.manual_seed(0)
    head = gp.create_head("gemd_t", 4, steps=6, lr=0.1, landing_steps=2)
    episodes = [
        Support(head.describe(torch.randn(count, 4, 3, 3)), torch.arange(count) % ways, ways)
        for count, ways in ((19, 17), (1, 1), (7, 3))
    ]
    vectors, targets, ways = episodes[2]
    logits = head.score(head.fit(vectors.requires_grad_(), targets, ways), vectors.detach())
    return head.fit_batch(episodes), torch.autograd.grad(logits.sin().sum(), vectors)


def prototype_answers():
    """Ragged episodes through both structured layers, scored on maps of another size."""
    torch.manual_seed(0)
    deepemd = gp.create_head("deepemd", 5, refine_steps=2, solver_steps=2, warm_steps=1, lr=1)
    logits = []
    for head in (deepemd, gp.create_head("gemd_m", 5, refine_steps=1, iterations=2, lr=0.1)):
        sizes = ((3, 2), (2, 1))
        states = head.fit_batch([Support(torch.rand(n, 3, 5), torch.arange(n) % ways, ways) for n, ways in sizes])
        logits += head.score_batch(states, torch.rand(2, 1, 6, 5).unbind())
    return logits


if __name__ == "__main__":
    warnings.filterwarnings("error", "The Triton kernel")
    expected = gemd_t_answers(), prototype_answers()
    Kernel.device_type = "cpu"
    assert_close((gemd_t_answers(), prototype_answers()), expected)
    for kernel, all_sizes in KERNELS.values():
        assert kernel.works == {CPU: True}
        for sizes in all_sizes:
            kernel.check(CPU, sizes)
