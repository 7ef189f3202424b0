"""The checkpoints of DeepBDC, DeepEMD, RFS, URL, learn2learn and timm, which are recognised by their content.

Their ResNet-12s all have the same keys. What tells them apart is the key that wraps the weights in the file, and
that key then decides the last pooling, the preprocessing and the head.
"""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gemd_plugin.backbones.create import create_backbone
from gemd_plugin.backbones.weight_files import Weights, load_strictly, read_weights
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.models.few_shot import FewShotModel


class _Program(NamedTuple):
    """How one program saves and uses its models. The prefixes start the names of the tensors."""

    name: str
    backbone_prefix: str
    classifier_prefix: str
    preprocessing: Preprocessing
    head: str


def _cropped(size: int, resized: int, mean: tuple[float, ...], std: tuple[float, ...], unit: int = 1) -> Preprocessing:
    """Resize to `resized`, and keep the central `size`. `mean` and `std` are on a scale from 0 to `unit`."""
    mean, std = tuple(value / unit for value in mean), tuple(value / unit for value in std)
    return Preprocessing(size, "crop", size / resized, mean=mean, std=std)


_DEEPBDC_COLOURS = ((0.472, 0.453, 0.410), (0.277, 0.268, 0.285))
_DEEPEMD = _cropped(84, 92, (125.3, 123.0, 113.9), (63.0, 62.1, 66.7), unit=255)
_RFS = _cropped(84, 84, (120.396, 115.594, 104.540), (70.682, 68.276, 72.545), unit=255)

_PROGRAMS_BY_WRAPPER = {
    "state": _Program("DeepBDC", "feature.", "classifier.", _cropped(84, 92, *_DEEPBDC_COLOURS), "protonet"),
    "params": _Program("DeepEMD", "encoder.", "fc.", _DEEPEMD, "deepemd:solver=exact"),
    "model": _Program("RFS", "", "classifier.", _RFS, "rfs"),
    "state_dict": _Program("URL", "", "cls_fn.", Preprocessing(), "protonet:similarity=cosine,scale=10"),
    "": _Program("learn2learn", "features.", "classifier.", _RFS, "protonet"),
}
_DEEPBDC_BLOCK_PARTS = {
    "C1": "conv1",
    "BN1": "bn1",
    "C2": "conv2",
    "BN2": "bn2",
    "shortcut": "downsample.0",
    "BNshortcut": "downsample.1",
}


def load_foreign(path: Path) -> FewShotModel:
    """Load the file's backbone strictly, with its authors' preprocessing and head."""
    program, weights, has_classifier = _read(path)
    options = _architecture(weights, program)
    if options is None:
        return _load_timm_weights(path)

    preprocessing, head, downsample = program.preprocessing, program.head, "keep"
    head_weights: Weights = {}
    if program.name == "DeepBDC":
        downsample, positions = "remove", 10 * 10
        if options["name"] == "resnet18":
            preprocessing, positions = _cropped(224, 256, *_DEEPBDC_COLOURS), 14 * 14
        bdc_weights = {name: weights.pop(name) for name in list(weights) if name.startswith("dcov.")}
        if bdc_weights:
            head, head_weights = _deepbdc_head(bdc_weights, has_classifier, positions)
        elif has_classifier:
            head = "rfs"

    with torch.random.fork_rng(devices=[]):
        backbone = create_backbone(**options, pretrained=False, downsample=downsample)
        model = FewShotModel(backbone.with_preprocessing(preprocessing), head)
    load_strictly(backbone.network, weights, path)
    load_strictly(model.head, head_weights, path)
    model.metadata = {"training_data": [], "source": program.name}
    return model.eval()


def is_from_known_program(path: Path) -> bool:
    """Whether DeepBDC, DeepEMD, RFS, URL or learn2learn wrote the file."""
    program, weights, _ = _read(path)
    return _architecture(weights, program) is not None


def _read(path: Path) -> tuple[_Program, Weights, bool]:
    """Return the likely program, the weights under our names, and whether a softmax classifier was left out."""
    wrapper, stored = read_weights(path)
    program = _PROGRAMS_BY_WRAPPER[wrapper]
    weights = {
        _torchvision_name(name.removeprefix(program.backbone_prefix)): tensor
        for name, tensor in stored.items()
        if not name.startswith(program.classifier_prefix)
    }
    return program, weights, any(name.startswith(program.classifier_prefix) for name in stored)


def _load_timm_weights(path: Path) -> FewShotModel:
    with torch.random.fork_rng(devices=[]):
        model = FewShotModel(create_backbone(f"local-dir:{path}"))
    model.metadata = {"training_data": [], "source": "timm"}
    return model.eval()


def _architecture(weights: Weights, program: _Program) -> dict[str, Any] | None:
    """The arguments of `create_backbone`, or `None` if the weights are not those of the program's networks."""
    stem = weights.get("conv1.weight")
    if program.name == "URL":
        return {"name": "resnet18_meta_dataset"} if stem is not None and stem.shape[2:] == (5, 5) else None
    if program.name == "DeepBDC" and stem is not None:
        return {"name": "resnet18"}
    # A ResNet-12 has no stem, and four stages of one block with three convolutions.
    kernels = [weights.get(f"layer{stage}.0.conv1.weight") for stage in range(1, 5)]
    shapes = [kernel.shape for kernel in kernels if kernel is not None and kernel.ndim == 4]
    if "bn1.weight" in weights or "layer1.0.conv3.weight" not in weights or len(shapes) < 4:
        return None
    return {"name": "resnet12", "widths": [shape[0] for shape in shapes], "in_chans": shapes[0][1]}


def _deepbdc_head(bdc_weights: Weights, has_classifier: bool, positions: int) -> tuple[str, Weights]:
    """Return the head's spec, and its weights under our names."""
    weights = {name.replace("dcov.conv_dr_block", "reduction"): tensor for name, tensor in bdc_weights.items()}
    temperature = weights.pop("dcov.temperature", None)
    if temperature is not None:  # we store the log temperature as an offset from its start, -ln(2 * positions)
        weights["descriptor.log_temperature_offset"] = temperature.squeeze() + math.log(2 * positions)
    dim = len(weights["reduction.0.weight"]) if "reduction.0.weight" in weights else None
    is_stl = has_classifier and dim == 128  # only the files of STL DeepBDC have both
    return f"{'deepbdc_stl' if is_stl else 'deepbdc'}:dim={dim},reduction=conv_bn_relu", weights


def _torchvision_name(name: str) -> str:
    """DeepBDC's ResNet-18 is one list, `trunk`: the four modules of the stem, and then eight blocks."""
    match = re.fullmatch(r"trunk\.(\d+)\.(?:(\w+)\.)?(\w+)", name)
    if match is None:
        return name
    index, part, tensor = int(match[1]), match[2], match[3]
    if part is None and index < 2:
        return f"conv1.{tensor}" if index == 0 else f"bn1.{tensor}"
    if part not in _DEEPBDC_BLOCK_PARTS:
        return name
    stage, block = divmod(index - 4, 2)
    return f"layer{stage + 1}.{block}.{_DEEPBDC_BLOCK_PARTS[part]}.{tensor}"
