"""Memory in Meta-Dataset's largest episode, and growth at ten times the usual job. Linux only.

python -m benchmarks.scale
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import gemd_plugin as gp
from benchmarks.measure import print_table, resident_megabytes
from gemd_plugin.assembly import assemble_head

# Memory does not depend on the number of epochs, and a hundred would take half an hour.
SHORTENED = {"deepemd": "deepemd:refine_steps=1"}


def largest_episode(spec):
    """50 ways, 500 support images, 500 queries, random 11x11 maps of ResNet-18's widths."""
    backbone = gp.create_backbone("resnet18")
    head, centres = assemble_head(spec, backbone).eval(), torch.rand(50, 512, 1, 1).repeat(10, 1, 1, 1)

    def maps():
        widths = [backbone.channels[stage] for stage in head.stages]
        return [torch.randn(500, width, 11, 11).add_(centres[:, :width]).relu_() for width in widths]

    support, query, started = maps(), maps(), time.perf_counter()
    with torch.no_grad():
        head.fit_(support, torch.arange(500) % 50)(query)
    return time.perf_counter() - started


def evaluation(classes, per_class, episodes):
    """Generated images under a tiny backbone, so that the library's own costs show."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GEMD_CACHE"], folder, rng = (f"{scratch}/cache", Path(scratch, "data"), np.random.default_rng(0))
        for label in range(classes):
            (folder / str(label)).mkdir(parents=True)
            for number in range(per_class):
                Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)).save(
                    folder / f"{label}/{number}.png"
                )
        backbone = gp.create_backbone("resnet12", widths=(4, 8, 16, 32), image_size=16)
        evaluate, started = gp.evaluate, time.perf_counter()
        evaluate(folder, "protonet", backbone, episodes=episodes, out=f"{scratch}/out.json", progress=False)
        return time.perf_counter() - started


def _with_peak(work, arguments):
    seconds = work(*arguments)
    return f"{seconds:.1f}", f"{resident_megabytes('VmHWM'):.0f}"


def in_new_process(work, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_with_peak, (work, arguments))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", nargs="*", default=[SHORTENED.get(name, name) for name in gp.list_heads()])
    specs = parser.parse_args().head
    print_table(
        ("Head", "Seconds", "Peak MB of the process"),
        ((f"`{spec}`", *in_new_process(largest_episode, spec)) for spec in specs),
    )
    print_table(
        ("Classes", "Images a class", "Episodes", "Seconds", "Peak MB of the process"),
        (
            (*job, *in_new_process(evaluation, *job))
            for job in ((20, 50, 600), (20, 50, 6000), (20, 500, 600), (200, 50, 600))
        ),
    )
