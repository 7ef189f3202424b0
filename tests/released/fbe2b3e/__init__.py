"""What release fbe2b3e offered and stored. `write.py`, run in a checkout of it, made the files; never rewrite them.

The photos and the recipe are those of the first release, in the folder above.
"""

from pathlib import Path

import torch
from torch import nn

FOLDER = Path(__file__).parent

TUNED_EVALUATION = ["tiles", "--split", "train", "--checkpoint", "checkpoint.safetensors", "--ways", "3"]
TUNED_EVALUATION += ["--shots", "1", "2", "--queries", "2", "--episodes", "4", "--device", "cpu", "--quiet"]
TUNED_EVALUATION += ["--head", "rfs", "gemd_multi", "laplacianshot", "--tune-trials", "3", "--tune-episodes", "2"]

# name: (what follows the convolution, head). Pictures reach these modules at 16 px.
OWN_MODULES = {
    "maps": (lambda: [nn.Flatten(), nn.Linear(4 * 7 * 7, 5)], "gemd_t:steps=20"),
    "vector": (lambda: [nn.Flatten(), nn.Linear(4 * 7 * 7, 5)], "protonet"),
    "linear-for-another-size": (lambda: [nn.Flatten(), nn.Linear(4 * 3 * 3, 5)], "protonet"),
    "window-for-another-size": (lambda: [nn.AvgPool2d(9), nn.Flatten()], "protonet"),
}


def own_module(name):
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), *OWN_MODULES[name][0]())


def fixed_images():
    return torch.arange(6 * 3 * 16 * 16).square().remainder(17).view(6, 3, 16, 16) / 17
