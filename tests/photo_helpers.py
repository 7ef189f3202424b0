"""Small photos of coloured noise, and a model small enough to classify them in milliseconds."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from gemd_plugin import ImageClassifier, create_backbone

COLOURS = {"blue": (40, 40, 210), "green": (40, 210, 40), "red": (210, 40, 40), "yellow": (220, 220, 30)}


def photo(colour, seed=0, size=(40, 40)):
    noise = np.random.default_rng([seed, *COLOURS[colour]]).normal(0, 25, (size[1], size[0], 3))
    return Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype(np.uint8))


def labelled(colours=("blue", "green", "red"), count=4, first=0):
    pairs = [(photo(colour, seed), colour) for colour in colours for seed in range(first, first + count)]
    return [picture for picture, _ in pairs], [colour for _, colour in pairs]


def class_folders(root, colours=("blue", "green", "red"), count=4):
    for colour in colours:
        (root / colour).mkdir(parents=True)
        for seed in range(count):
            photo(colour, seed).save(root / colour / f"{seed}.png")
    return root


def tiny_backbone():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)


def classifier(head=None, **settings):
    return ImageClassifier(tiny_backbone(), head, **{"verbose": False, **settings})


def count_embedded(model):
    counts = []
    first = next(module for module in model.model_.backbone.modules() if isinstance(module, nn.Conv2d))
    first.register_forward_hook(lambda _, inputs, __: counts.append(len(inputs[0])))
    return counts
