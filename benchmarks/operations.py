"""Operations and waits for the GPU per episode, in `gemd eval` on episodes of Meta-Dataset's ways and shots.

    python -m benchmarks.operations --head gemd_t rfs

It runs on an emulated GPU too. Descriptions are left out, and Triton's launches are no torch operations. The maps
are tiny, so work that is split by memory is split less than on real maps.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gemd_plugin as gp
from benchmarks.gpu import find_device
from benchmarks.measure import print_table


class Counter(TorchDispatchMode):
    """Counts operations on the GPU other than views and allocations, and those whose result the host must have."""

    operations = waits = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result, name = function(*arguments, **options or {}), function.__name__
        given, made = (
            any(torch.is_tensor(value) and value.is_cuda for value in tree_leaves(values))
            for values in (arguments, result)
        )
        if (given or made) and not function.is_view and "empty" not in name and "unsafe" not in name:
            self.operations += 1
            self.waits += not made or any(word in name for word in ("nonzero", "unique", "eigh", "pinv", "bincount"))
        return result


def count(features, spec, episodes, device):
    counter, describe = Counter(), gp.Head.describe

    def uncounted(head, maps):
        before = counter.operations, counter.waits
        descriptions = describe(head, maps)
        counter.operations, counter.waits = before
        return descriptions

    with mock.patch.object(gp.Head, "describe", uncounted), counter:
        gp.evaluate(features, spec, protocol={"sampler": "official"}, episodes=episodes, device=device, progress=False)
    return f"`{spec}`", f"{counter.operations / episodes:.0f}", f"{counter.waits / episodes:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--head", nargs="+", default=["gemd_t", "rfs"])
    parser.add_argument("--episodes", type=int, default=24)
    given = parser.parse_args()
    device, name = find_device()
    if device.type != "cuda":
        parser.error("there is no GPU, and no emulated one")
    labels, noise = np.arange(50).repeat(40), np.random.default_rng(0).normal
    maps = (noise(size=(50, 8, 1, 1))[labels] + noise(size=(len(labels), 8, 3, 3))).clip(0).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "maps.npz"), features=maps, labels=labels)
        rows = (count(path, spec, given.episodes, device) for spec in given.head)
        print_table((f"Head, on {name}", "Operations an episode", "Waits an episode"), rows)
