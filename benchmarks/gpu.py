"""Check and time this package on a GPU, and write one report. It needs no download or dataset.

    python -m benchmarks.gpu

Without a GPU it runs small, on an emulated one if the module `emulated_cuda` is at hand and otherwise on the CPU,
and leaves the GPU's figures empty. The exit status is 1 if a check fails.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import gemd_plugin as gp
from benchmarks import memory, plain, pretraining_step
from benchmarks.kernel_sizes import KERNELS
from benchmarks.measure import make_head, measure, measure_sampled, print_table
from gemd_plugin.contract import Support
from gemd_plugin.kernels.graphs import Replayed
from gemd_plugin.outputs import Kind, Output, check_outputs, starts_like
from gemd_plugin.plugins import head_options
from gemd_plugin.specs import parse_spec

TITLE = "# gemd-plugin on "
REPORT = Kind("GPU report", starts_like(TITLE.encode()))
SECONDS = 420  # no row starts later than this
CPU = torch.device("cpu")

WORKS = {name: checks.kernel.works for name, checks in KERNELS.items()} | {"DeepEMD's graph": Replayed.works}
VARIANTS = ("gemd_t:rotation=classwise,bias=true", "gemd_m:normalise=true", "gemd_multi:transductive=true")
AT_EVERY_SIZE = ("gemd_m", "gemd_m:normalise=true", "deepemd")  # their kernels' tiles follow the map's size
TOLERANCES = 0.01, 0.05  # for logits and gradients, as shares of the CPU's largest

# head: (milliseconds that the GEMD paper publishes for an RTX 3090, the plain code, queries that it is timed on)
TABLE_3E = {
    "gemd_t": (64, plain.gemd_t, None),
    "gemd_m": (328, partial(plain.gemd_m, epochs=5), None),
    "gemd_m:refine_steps=0": ("", plain.gemd_m, None),
    "gemd_m:normalise=true": ("", None, None),
    "deepemd:refine_steps=0": (420, plain.deepemd, 10),
    "deepemd:refine_steps=0,solver=ipot": (540, None, None),
    "rfs": (60, plain.rfs, None),
    "protonet": (45, plain.protonet, None),
    "deepemd": ("", None, None),
}


def synthetic_episode(ways, count, channels, side):
    """Support maps, their targets and as many queries, about as large and as separable as a ResNet's last maps."""
    generator, targets = torch.Generator().manual_seed(count), torch.arange(count) % ways
    centres = torch.randn(ways, channels, 1, 1, generator=generator)[targets] / 4
    maps = torch.randn(2, count, channels, side, side, generator=generator).add_(centres).relu_()
    return *(part * 28 / channels**0.5 for part in maps), targets


def gap(found, expected):
    """The largest difference between pairs of tensors, as a share of the expected one's largest entry. NaN stays."""
    pairs = zip(found, expected, strict=True)
    return torch.stack([(a.cpu() - b).abs().max() / b.abs().max().clamp_min(1e-12) for a, b in pairs]).max().item()


class Bench:
    def __init__(self, device, real, say):
        self.device, self.real, self.say = device, real, say
        self.failures, self.deadline = 0, time.monotonic() + SECONDS

    def table(self, title, columns, rows):
        """`rows` maps each label to a function that gives its cells. One that raises costs only its own row."""
        self.say(f"## {title}\n")
        print_table(columns, ((label, *self._cells(row, len(columns) - 1)) for label, row in rows.items()), self.say)

    def _cells(self, row, count):
        try:
            cells = row() if time.monotonic() < self.deadline else ["not run: out of time"]
        except torch.OutOfMemoryError:
            cells = ["too large for this card"]
        except Exception as error:
            self.failures += 1
            cells = [f"FAILED: {type(error).__name__}: {' '.join(str(error).replace('|', '/').split())[:200]}"]
        return [*cells, *[""] * (count - len(cells))]

    def verdict(self, passed):
        self.failures += not passed
        return "passed" if passed else "FAILED"

    def head(self, spec, channels, device, **limits):
        """The head with its loops cut to `limits`, and cut short altogether where nothing is timed."""
        name, given = parse_spec(spec)
        limits = limits if self.real else {"steps": 5, "refine_steps": 1}
        options = {key: value for key, value in limits.items() if key in head_options(name) and key not in given}
        return make_head(spec, channels, device, **options)

    def timed(self, work):
        """(milliseconds, peak MB) after one call that builds the kernels. They are empty without a real GPU."""
        work()
        found = measure(work, self.device, 1.5) if self.real else None
        return (f"{1000 * found.seconds:.1f}", f"{found.megabytes:.0f}") if found else ("", "")

    def kernel(self, kernel, sizes):
        if not self.real or not find_spec("triton"):
            return "", "not run: it needs a GPU and Triton"
        arguments = kernel.test_case(self.device, *sizes)
        on_cpu = [value.cpu() if isinstance(value, torch.Tensor) else value for value in arguments]
        found = gap(kernel.launch(*arguments), kernel.reference(*on_cpu))
        return f"{found:.0e}", self.verdict(found < 1e-3)

    def answers(self, spec, side, device):
        """The logits of a ragged batch, and the logits and gradients of one episode through `fit_`."""
        channels, shapes = (128, ((5, 12), (3, 3), (18, 20))) if self.real else (8, ((3, 5), (2, 2)))
        head = self.head(spec, channels, device, refine_steps=6)
        episodes = [[part.to(device) for part in synthetic_episode(*shape, channels, side)] for shape in shapes]

        def stages(maps):
            return [maps.flip(1), maps] if head.abilities.stages else maps

        with torch.no_grad():
            supports = [Support(head.describe(stages(s)), t, int(t.max()) + 1) for s, _, t in episodes]
            logits = head.score_batch(head.fit_batch(supports), [head.describe(stages(q)) for _, q, _ in episodes])
        support, query, targets = episodes[0]
        leaves = [support.requires_grad_(), query.requires_grad_()]
        alone = head.fit_(stages(support), targets)(stages(query))
        if not head.abilities.metatrainable and not head.abilities.training_caveat:
            return [*logits, alone.detach()], []
        lead = alone.gather(1, targets[:, None]).sum() - alone.mean(1).sum()
        return [*logits, alone.detach()], torch.autograd.grad(lead, leaves)

    def agreement(self, spec, side):
        pairs = zip(self.answers(spec, side, self.device), self.answers(spec, side, CPU), strict=True)
        gaps = [gap(found, expected) for found, expected in pairs if expected]
        passed = all(found < limit for found, limit in zip(gaps, TOLERANCES, strict=False))
        return self.verdict(passed), *(f"{found:.0e}" for found in gaps)

    @torch.no_grad()
    def speed(self, spec):
        published, rival, sample = TABLE_3E[spec]
        ways, count, channels, side = (20, 200, 512, 11) if self.real else (2, 4, 8, 3)
        support, query, targets = (part.to(self.device) for part in synthetic_episode(ways, count, channels, side))
        head = self.head(spec, channels, self.device)
        milliseconds, megabytes = self.timed(lambda: head.fit_(support, targets)(query))
        with ExitStack() as patches:
            for works in WORKS.values():
                patches.enter_context(mock.patch.dict(works, {self.device: False}))
            without = self.timed(lambda: head.fit_(support, targets)(query))[0]

        def plainly(maps):
            return rival(head.reduction(support), targets, head.reduction(maps))

        other = self.real and rival and f"{1000 * measure_sampled(plainly, query, sample, self.device).seconds:.1f}"
        return milliseconds, without, other or "", megabytes, published

    def tsa(self):
        """The table's row that adapts the backbone, so its time is from images to logits."""
        model = self.model("protonet", finetune="tsa" if self.real else "tsa:steps=1").eval()
        images, targets = self.images(20, 200)
        milliseconds, megabytes = self.timed(lambda: model.fit_(images, targets)(images))
        return milliseconds, "", "", megabytes, 120

    def model(self, spec, **options):
        backbone = gp.create_backbone("resnet18") if self.real else gp.create_backbone("resnet12", widths=(4, 4, 8, 8))
        return gp.FewShotModel(backbone, self.head(spec, backbone.channels[-1], CPU), **options).to(self.device)

    def images(self, ways, count):
        ways, count, size = (ways, count, 84) if self.real else (2, 4, 16)
        return torch.randn(count, 3, size, size, device=self.device), torch.arange(count, device=self.device) % ways

    def pretraining(self, name):
        batch_size = 64 if self.real else 2
        step = pretraining_step._stepper(pretraining_step.HEADS[name], batch_size, self.device)
        return self.throughput(step, batch_size)

    def metatraining(self, spec):
        model, (images, targets) = self.model(spec).train(), self.images(20, 100)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

        def step():
            optimizer.zero_grad()
            F.cross_entropy(model.fit_(images, targets)(images.flip(3)), targets).backward()
            optimizer.step()

        return self.throughput(step, 2 * len(images))

    def throughput(self, step, images):
        milliseconds, _ = self.timed(step)
        if not self.real:
            return ()
        return f"{1000 * images / float(milliseconds):.0f}", f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"

    def peak_memory(self, name):
        peaks = []
        for ways, images in ((20, 200), (50, 500)) if self.real else ():
            torch.cuda.reset_peak_memory_stats()
            peaks.append(memory.training_step(memory.as_trained(name), ways, images, 128, "cuda")[1])
        return peaks

    def run(self):
        kernels = {
            f"{name}, {' x '.join(map(str, sizes))}": partial(self.kernel, kernel, sizes)
            for name, (kernel, all_sizes) in KERNELS.items()
            for sizes in all_sizes
        }
        self.table("Kernels against the CPU's torch code", ("Kernel", "Gap", "Check"), kernels)
        sizes = (5, 11, 14) if self.real else (3,)
        cases = [
            (spec, side)
            for spec in (*gp.list_heads(), *VARIANTS)
            for side in (sizes if spec in AT_EVERY_SIZE else sizes[:1])
        ]
        self.table(
            "Heads against the CPU: the largest gap, as a share of the largest value",
            ("Head", "Check", "Logits", "Gradients"),
            {f"`{spec}`, {side}x{side}": partial(self.agreement, spec, side) for spec, side in cases},
        )
        self.table(
            "The GEMD paper's Table 3e: 20 ways, 10 shots and 200 queries of 512x11x11, from maps to logits",
            ("Head", "ms", "Without kernels", "Plain code", "Peak MB", "Published ms (RTX 3090)"),
            {f"`{spec}`": partial(self.speed, spec) for spec in TABLE_3E} | {"TSA, from 84 px images": self.tsa},
        )
        episodic = [memory.as_trained(name) for name in ("protonet", "gemd_t", "gemd_m", "deepemd")]
        self.table(
            "Training ResNet-18 at 84 px in float32, without loading images",
            ("Step", "Images a second", "Peak GB"),
            {f"pre-training, {name}": partial(self.pretraining, name) for name in pretraining_step.HEADS}
            | {f"`{spec}`, 20 ways, 200 images": partial(self.metatraining, spec) for spec in episodic},
        )
        self.table(
            "Peak GB of a training step through the head, on maps of 128x11x11",
            ("Head", "20 ways, 200 queries", "50 ways, 500 queries"),
            {f"`{name}`": partial(self.peak_memory, name) for name in gp.list_heads()},
        )
        gave_way = [name for name, works in WORKS.items() if self.real and works.get(self.device) is False]
        self.failures += len(gave_way)
        self.say(f"Kernels that gave way to the torch code: {', '.join(gave_way) or 'none'}." if self.real else "")
        self.say(f"{self.failures} checks failed." if self.failures else "Every check that ran has passed.")


def find_device():
    """The device and its name. Without a GPU, the emulator that lies beside a developer's checkout stands in."""
    sys.path.append(str(Path(__file__).resolve().parents[2] / "shared" / "tools"))
    if not torch.cuda.is_available() and find_spec("emulated_cuda"):
        import_module("emulated_cuda").install()
    if not torch.cuda.is_available():
        return CPU, "the CPU"
    return torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="gpu-report.md", help="the report (default: %(default)s)")
    out = parser.parse_args().out
    check_outputs(Output(out, REPORT, "--out"))
    device, name = find_device()
    real, triton = name not in ("the CPU", "emulated"), metadata.version("triton") if find_spec("triton") else "absent"
    with out.open("w", encoding="utf-8") as report:

        def say(line):
            print(line, file=report, flush=True)
            print(line, flush=True)

        say(f"{TITLE}{'an emulated GPU' if name == 'emulated' else name}\n")
        say(f"gemd-plugin {gp.__version__}, torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {triton}.\n")
        if not real:
            say("No real GPU was found. The sizes are far smaller than the titles say, and no figure is measured.\n")
        bench = Bench(device, real, say)
        bench.run()
    print(f"Wrote {out}.")
    return int(bench.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
