"""A tiny backbone that counts its images, and small datasets for it."""

import numpy as np
import torch
from PIL import Image
from torch import nn

import gemd_plugin as gp

COUNTS = {"ways": 3, "shots": 2, "queries": 2}


class Counting(nn.Module):
    """Two stages, and a count of the real images seen: blank images and the probing pattern are left out."""

    seen = 0

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.first, self.second = nn.Conv2d(3, 6, 3, 2), nn.Conv2d(6, 8, 3, 2)

    def forward(self, images):
        if images.abs().sum() and images.flatten()[1] != torch.tensor(1.0).sin():
            Counting.seen += len(images)
        early = self.first(images).relu()
        return [early, self.second(early).relu()]


def tinted_folders(root, names=("=cmd", "b", "c", "é"), count=5, seed=0, suffix=".png"):
    """Noise with a faint tint for each class, so that a head is right only some of the time."""
    rng = np.random.default_rng(seed)
    for name in names:
        (root / name).mkdir(parents=True)
        colour = rng.integers(0, 12, 3)
        for number in range(count):
            pixels = colour + rng.integers(0, 240, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}{suffix}")
    return root


def evaluated(data, heads="protonet", backbone=None, **options):
    """The rows of the results."""
    Counting.seen = 0
    options = {"protocol": COUNTS, "episodes": 20, "image_size": 16, "progress": False, "device": "cpu"} | options
    return gp.evaluate(data, heads, backbone or Counting(), **options)["results"]


def run(*arguments, **options):
    """The accuracies of each row, and the number of images that passed the backbone."""
    return [row["accuracies"] for row in evaluated(*arguments, **options)], Counting.seen


def clusters(classes=6, each=8, shape=(12,), seed=0):
    """Features about a centre for each class, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), each)
    return (rng.normal(size=(classes, *shape))[labels] + 1.5 * rng.normal(size=(len(labels), *shape))).astype(
        "f"
    ), labels
