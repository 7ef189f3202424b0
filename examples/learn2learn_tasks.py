"""Omniglot as learn2learn task sets, prepared as in its benchmark: 28 px, inverted, from 0 to 1.

The examples beside this file take the folder that holds images_background and images_evaluation.
"""

import argparse
import random
from functools import cache
from pathlib import Path

import learn2learn as l2l
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor


@cache
def load_drawing(file):
    with Image.open(file) as picture:
        return 1 - to_tensor(picture.convert("L").resize((28, 28), Image.Resampling.LANCZOS))


class Characters(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.items = []
        for label, character in enumerate(sorted(folder.glob("*/*/"))):
            self.items += [(file, label) for file in sorted(character.glob("*.png"))]
        if not self.items:
            raise SystemExit(f"{folder} holds no <alphabet>/<character>/*.png. Give Omniglot's folder.")
        self.indices_to_labels = {index: label for index, (_, label) in enumerate(self.items)}

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        file, label = self.items[index]
        return load_drawing(file), label


def tasksets(args):
    """Yield the training tasks, from the background alphabets, and then the test tasks, from the other alphabets."""
    for part in ("images_background", "images_evaluation"):
        characters = Characters(args.omniglot / part)
        dataset = l2l.data.MetaDataset(characters, indices_to_labels=characters.indices_to_labels)
        transforms = [
            l2l.data.transforms.FusedNWaysKShots(dataset, args.ways, args.shots + args.queries),
            l2l.data.transforms.LoadData(dataset),
            l2l.data.transforms.RemapLabels(dataset),
        ]
        yield l2l.data.Taskset(dataset, transforms)


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("omniglot", type=Path, help="the folder that holds images_background and images_evaluation")
    parser.add_argument("--head", default="gemd_t", help="a head's name, with options if you like: gemd_t:steps=150")
    parser.add_argument("--ways", type=int, default=5, help="classes per task")
    parser.add_argument("--shots", type=int, default=1, help="support images per class")
    parser.add_argument("--queries", type=int, default=3, help="query images per class")
    parser.add_argument("--iterations", type=int, default=100, help="training steps")
    parser.add_argument("--test-tasks", type=int, default=100, help="tasks to test on")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def seed(value):
    random.seed(value)
    torch.manual_seed(value)
