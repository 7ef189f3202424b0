"""The peak memory of one training step through each head, from feature maps to their gradients. Linux only.

python -m benchmarks.memory
python -m benchmarks.memory --ways 50 --images 500
"""

import argparse
import multiprocessing
import time

import torch
import torch.nn.functional as F

import gemd_plugin as gp
from benchmarks.measure import print_table, resident_megabytes
from gemd_plugin.plugins import head_abilities, head_options
from gemd_plugin.specs import parse_spec


def training_step(spec, ways, images, channels, device):
    """Seconds, and gigabytes at the peak: of the whole process on a CPU, and of torch's tensors on a GPU."""
    name, options = parse_spec(spec)
    stages = 2 if head_abilities(name).stages else 1
    head = gp.create_head(name, [channels] * stages, **options).to(device)
    targets, centres = torch.arange(images, device=device) % ways, torch.rand(ways, channels, 1, 1, device=device)

    def maps():
        noise = torch.randn(stages, images, channels, 11, 11, device=device)
        return [stage.requires_grad_() for stage in noise.add_(centres[targets]).relu_()]

    support, query, started = maps(), maps(), time.perf_counter()
    F.cross_entropy(head.fit_(support, targets)(query), targets).backward()
    if not query[-1].grad.isfinite().all():
        raise ArithmeticError(f"{spec} gave gradients that are not finite.")
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident_megabytes("VmHWM") * 2**20
    return f"{time.perf_counter() - started:.1f}", f"{peak / 1e9:.1f}"


def as_trained(name):
    """The recipes train without a structured layer, which keeps no graph."""
    return f"{name}:refine_steps=0" if "refine_steps" in head_options(name) else name


def in_new_process(*arguments):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(training_step, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", nargs="+", default=[as_trained(name) for name in gp.list_heads()])
    parser.add_argument("--ways", type=int, default=20)
    parser.add_argument("--images", type=int, default=200, help="in the support, and as many queries")
    parser.add_argument("--channels", type=int, default=128)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    given = parser.parse_args()
    multiprocessing.set_forkserver_preload(["benchmarks.measure", "torch._dynamo"])
    sizes = given.ways, given.images, given.channels, given.device
    print_table(("Head", "Seconds", "Peak GB"), ((f"`{spec}`", *in_new_process(spec, *sizes)) for spec in given.head))
