"""On a real card, a kernel or graph that gives way to the torch code is a failure. An emulated one can run neither."""

import pytest
import torch

from benchmarks.kernel_sizes import KERNELS
from gemd_plugin.kernels.graphs import Replayed


def is_present():
    return torch.cuda.is_available() and torch.cuda.get_device_name() != "emulated"


def fail_on_fall_back():
    """The warning is not enough, because a test or a command may catch it."""
    records = {name: checks.kernel.works for name, checks in KERNELS.items()} | {"the CUDA graph": Replayed.works}
    fallen = [name for name, works in records.items() if not all(works.values())]
    for name in fallen:
        records[name].clear()
    if fallen:
        pytest.fail(f"The torch code ran in place of: {', '.join(fallen)}. The test's warnings give the cause.")
