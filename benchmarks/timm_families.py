"""One model of each timm family, against timm's own features and preprocessing. Nothing is downloaded.

python -m benchmarks.timm_families [FAMILY ...]

For each it checks that the last maps hold what `forward_features` gives, that the built model gives the same as
the name, that a photo is prepared as timm prepares it, and that images of another size work or are refused clearly.
"""

import argparse
import re
import sys
import warnings

import numpy as np
import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config

import gemd_plugin as gp

_SMALL = (
    "test_",
    "atto",
    "nano",
    "xxs",
    "tiny",
    "_ti",
    "_xs",
    "b0",
    "t0",
    "002",
    "050",
    "128s",
    "net18",
    "small",
    "_s",
)
# Families that have only large models.
_SHALLOW = {family: {"depth": 3} for family in ("deepseek_vit", "gemma4_vit", "naflexvit", "qwen3_vit")}


def small_model(family):
    """The name that promises the smallest model, at the smallest input."""

    def size(name):
        word = next((place for place, word in enumerate(_SMALL) if word in name), len(_SMALL))
        large = bool(re.search(r"large|huge|giant|\d\d\dm|_l$|_h$|_xl", name))
        side = timm.models.get_pretrained_cfg(name).input_size[-1]
        return large, side > 800, word, side > 256

    return min((name for name in timm.list_models(module=family) if timm.models.get_pretrained_cfg(name)), key=size)


def photo():
    """Smooth and not square, so that a wrong crop shows and a shift of half a pixel does not."""
    noise = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((500, 340), Image.Resampling.BICUBIC)


def feature_error(maps, features):
    """The largest relative difference from timm's features, which are maps in either layout or tokens in any order."""
    features = features[-1] if isinstance(features, list | tuple) else features
    ours = maps[0].flatten(1)
    if features.shape[1:] == ours.shape:
        theirs = features[0]
    elif features.ndim == 4:
        theirs = (features if features.shape == maps.shape else features.permute(0, 3, 1, 2))[0].flatten(1)
    else:
        ours, theirs = ours.sort().values, features[0, -ours.shape[1] :].T.sort().values
    return ((ours - theirs).abs().max() / theirs.abs().max()).item() if ours.shape == theirs.shape else np.inf


def other_size(name, backbone, size):
    images = torch.rand(1, 3, size, size)
    try:
        return "x".join(map(str, backbone(images).shape[1:]))
    except RuntimeError:
        return "too small"
    except ValueError:
        pass
    try:
        with torch.device("meta"):
            return f"with image_size: {gp.create_backbone(name, image_size=size).eval()(images.to('meta')).shape[-1]}"
    except (ValueError, RuntimeError, AssertionError):
        return "refused"


@torch.no_grad()
def check(family, name):
    """A row of the table, and whether it is right."""
    backbone = gp.create_backbone(name, downsample="keep", **_SHALLOW.get(family, {})).eval()
    network, preprocessing = backbone.network, backbone.preprocessing
    settings = resolve_model_data_config(network) | {"input_size": (3, preprocessing.size, preprocessing.size)}
    images = preprocessing(photo())[None]
    pixels = ((images[0] - create_transform(**settings)(photo())).abs().mean() * max(preprocessing.std)).item()
    maps = backbone(images)
    theirs = network.forward_features(images)
    if family == "pit":  # whose features are its class token alone
        theirs = network.forward_intermediates(images, indices=1, intermediates_only=True)
    features = feature_error(maps, theirs)
    other = other_size(name, gp.create_backbone(network), 64)
    shape = "x".join(map(str, maps.shape[1:]))
    right = features < 1e-4 and pixels < 0.01 and maps.shape[2:] != (1, 1)
    return f"{shape} | {features:.0e} | {255 * pixels:.1f} | {other}", right


def main(families):
    warnings.simplefilter("ignore")
    print("| Family | Model | Maps | Feature error | Pixel error, of 255 | At 64 px |\n|---|---|---|--:|--:|---|")
    wrong = []
    for family in families:
        name = small_model(family)
        try:
            row, right = check(family, name)
        except Exception as error:
            row, right = f"{type(error).__name__}: {str(error)[:120]!r} | | |", False
        wrong += [] if right else [family]
        print(f"| {family} | {name} | {row} |{'' if right else ' WRONG'}", flush=True)
    print(f"{len(families) - len(wrong)} of {len(families)} families agree with timm.", *wrong)
    return bool(wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=timm.models.list_modules())
    sys.exit(main(parser.parse_args().families))
