"""Whole runs, from image files to answers, each beside the least that it could take.

    python -m benchmarks.runs cub40 --only overlap gemd_t protonet predict pretraining

All times are by the clock, so the machine must be idle. The two sides of a comparison take turns.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Sampler

import gemd_plugin as gp
from benchmarks.measure import print_table
from gemd_plugin import adapters, baselines
from gemd_plugin.backbones.names import DEFAULT_BACKBONE
from gemd_plugin.budgets import images_per_batch
from gemd_plugin.data.loading import ImageDataset
from gemd_plugin.training import pretrain
from gemd_plugin.training.engine import TrainingLoop
from gemd_plugin.training.recipe_files import load_recipe
from gemd_plugin.training.starting_model import new_backbone

CPU = torch.device("cpu")


def in_turns(works, rounds):
    """Return the median seconds of each function. Each call starts with an empty cache of maps."""
    times = [[] for _ in works]
    for _ in range(rounds):
        for work, seconds in zip(works, times, strict=True):
            with empty_cache():
                seconds.append(seconds_of(work))
    return [median(seconds) for seconds in times]


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GEMD_CACHE=cache):
        yield


def accuracy_of(images, head, backbone, **options):
    return gp.evaluate(images, head, backbone, device=CPU, progress=False, **options)["results"][0]["mean"]


class SleepingBackbone(nn.Module):
    """Stands in for a GPU: it takes `seconds` an image, and leaves the cores free. Its maps are 512x14x14."""

    seconds, passed = 0.0, 0  # of the class, since the commands copy the module
    maps = torch.rand(32, 512, 14, 14).contiguous(memory_format=torch.channels_last)

    def forward(self, images):
        SleepingBackbone.passed += len(images)
        time.sleep(self.seconds * len(images))
        return self.maps[: len(images)]


def overlap(arguments):
    """Each command with a backbone that takes no time, and with one that sleeps as long as all the rest takes."""
    images = gp.open_dataset(arguments.data, "all")
    paths, labels = zip(*((images.path(image), image.label) for image in images.ids()), strict=True)
    backbone = gp.FewShotModel(SleepingBackbone(), "protonet", image_size=224).backbone
    classifier = gp.ImageClassifier(backbone, "gemd_t:dim=64,rotation=none", folds=0, device=CPU, verbose=False)
    classifier.fit(paths[::5], labels[::5])
    fitter = gp.ImageClassifier(backbone, "rfs", folds=0, device=CPU, verbose=False)
    commands = {
        "`eval`, 100 episodes of `protonet`": lambda: accuracy_of(images, "protonet", backbone, episodes=100),
        "`fit` of `rfs`": lambda: fitter.fit(paths, labels),
        "`predict` of `gemd_t`": lambda: classifier.predict(paths),
    }
    rows = []
    for name, command in commands.items():
        SleepingBackbone.seconds, SleepingBackbone.passed = 0, 0
        in_turns([command], 1)
        passed = SleepingBackbone.passed
        (rest,) = in_turns([command], arguments.rounds)
        SleepingBackbone.seconds = rest / passed
        (both,) = in_turns([command], arguments.rounds)
        rows.append((name, passed, f"{rest:.1f}", f"{both:.1f}", f"{both / rest:.2f}x"))
    print_table(("Command", "Images", "Each half, s", "Together, s", "Ratio (2 if they took turns)"), rows)


def gemd_t(arguments):
    """`gemd eval DATA --head gemd_t` with an empty cache, beside the backbone's pass over ready tensors."""
    images, backbone = gp.open_dataset(arguments.data), gp.create_backbone(DEFAULT_BACKBONE).eval()
    backbone.place(CPU)
    pixels = backbone.prepared(torch.stack([backbone.preprocessing(images.load(image)) for image in images.ids()]))

    @torch.no_grad()
    def one_pass():
        for batch in pixels.split(images_per_batch(CPU, backbone.preprocessing.size)):
            backbone(batch)

    floor, ours = in_turns([one_pass, lambda: accuracy_of(images, "gemd_t", backbone)], arguments.rounds)
    row = len(pixels), f"{floor:.1f}", f"{ours:.1f}", f"{ours / floor:.2f}x"
    print_table(("Images", "The backbone alone, s", "600 episodes of `gemd_t`, s", "Ratio"), [row])


def protonet(arguments):
    """600 episodes from image files to accuracy. easyfsl also embeds each image once, as its guide shows."""
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate, predict_embeddings

    images, backbone = gp.open_dataset(arguments.data), gp.create_backbone(DEFAULT_BACKBONE).eval()
    pooled = nn.Sequential(gp.create_backbone(DEFAULT_BACKBONE), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    accuracies = {}

    def theirs():
        loader = DataLoader(ImageDataset(images, backbone.preprocessing), batch_size=arguments.easyfsl_batch)
        features = FeaturesDataset.from_dataframe(predict_embeddings(loader, pooled))
        with mock.patch.object(Sampler, "__init__", lambda *_, **__: None):  # it gives an argument that torch dropped
            sampler = TaskSampler(features, n_way=5, n_shot=5, n_query=15, n_tasks=600)
        tasks = DataLoader(features, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
        accuracies["easyfsl"] = 100 * evaluate(PrototypicalNetworks(), tasks, "cpu", use_tqdm=False)

    def ours(name):
        return lambda: accuracies.update({name: accuracy_of(images, "protonet", backbone)})

    times = in_turns([theirs, ours("`protonet`")], arguments.rounds)
    with empty_cache():
        ours("`protonet`")()
        times.append(median(seconds_of(ours("`protonet`, a later run")) for _ in range(arguments.rounds)))
    rows = [
        (name, f"{seconds:.1f}", f"{accuracies[name]:.1f}") for name, seconds in zip(accuracies, times, strict=True)
    ]
    print_table(("600 episodes", "Seconds", "Accuracy"), rows)


def predict(arguments):
    """`gemd predict` of one photo, as a new process. The tiny model shows the cost of starting alone."""
    images = gp.open_dataset(arguments.data, "all")
    few = [image for image in images.ids() if image.label < 3 and image.position < 3]
    paths, labels = [images.path(image) for image in few], [image.label for image in few]
    backbones = {"a tiny model": gp.create_backbone("resnet12", widths=(8, 16), image_size=32), "the default": None}

    # pip compiles what it installs, such as timm. In a clone, our files may not be compiled yet.
    for package in (gp, adapters, baselines):
        compileall.compile_dir(package.__path__[0], quiet=1)

    def process(*words):
        return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as folder:
        works = [process("-c", "import timm")]
        for name, backbone in backbones.items():
            gp.ImageClassifier(backbone, device=CPU, verbose=False).fit(paths, labels).save(Path(folder, name))
            works.append(process("-m", "gemd_plugin", "predict", Path(folder, name), paths[0], "--device", "cpu"))
        times = in_turns(works, 2 * arguments.rounds + 1)
    names = ["`import timm`", *(f"`gemd predict`, {name}" for name in backbones)]
    rows = [(name, f"{seconds:.2f}", f"{seconds / times[0]:.2f}x") for name, seconds in zip(names, times, strict=True)]
    print_table(("Process", "Seconds", "Ratio"), rows)


def pretraining(arguments):
    """The steps of `gemd pretrain`, with their loading, beside a bare loop through the same network."""
    rows = []
    for name, steps in (("narrow-rfs", 60), ("meta-dataset-sdl-gemd-t", 2)):
        recipe = load_recipe(name, head="rfs").pretrain
        rates = [(_bare_rate(recipe, steps), _our_rate(arguments.data, name, steps)) for _ in range(arguments.rounds)]
        bare, ours = map(median, zip(*rates, strict=True))
        rows.append((f"{recipe.backbone}, {recipe.image_size} px", f"{bare:.1f}", f"{ours:.1f}", f"{ours / bare:.2f}x"))
    print_table(("Images a second", "A bare loop on ready tensors", "`gemd pretrain`", "Ratio"), rows)


def _bare_rate(recipe, steps):
    backbone = new_backbone(recipe).backbone
    network = nn.Sequential(backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(backbone.channels[-1], 20))
    network.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    images = torch.randn(recipe.batch_size, 3, recipe.image_size, recipe.image_size)
    images, targets = images.contiguous(memory_format=torch.channels_last), torch.randint(20, (len(images),))
    ends = []
    for _ in range(steps + 1):
        optimizer.zero_grad()
        F.cross_entropy(network(images), targets).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return steps * len(images) / (ends[-1] - ends[0])


def _our_rate(data, recipe, steps):
    """Time a run's second half, with its loading and logging. Small data is decoded only once, in the first."""
    ends, step = [], TrainingLoop.step

    def timed_step(loop, batches):
        result = step(loop, batches)
        ends.append((time.perf_counter(), len(batches[0].targets)))
        return result

    settings = {"steps": 2 * steps, "generations": 0, "validations": 0, "device": "cpu", "progress": False}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(TrainingLoop, "step", timed_step):
        pretrain(data, recipe, Path(folder, "run"), head="rfs", **settings)
    return sum(count for _, count in ends[steps:]) / (ends[-1][0] - ends[steps - 1][0])


PARTS = {part.__name__: part for part in (overlap, gemd_t, protonet, predict, pretraining)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="class folders with a split, and 20 images or more in each class")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many is shown")
    parser.add_argument("--easyfsl-batch", type=int, default=8, help="the images in one pass of easyfsl's backbone")
    arguments = parser.parse_args()
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}\n")
    for name in arguments.only:
        PARTS[name](arguments)
