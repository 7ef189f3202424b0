"""The checkpoints of DeepBDC, DeepEMD, RFS, URL, learn2learn and timm, recognised by their content.

Their ResNet-12s share every key, so the key that wraps the weights decides the last pooling, the
preprocessing and the head.
"""

import math
import re
from pathlib import Path
from typing import Any

import torch

from gemd_plugin.backbones.create import create_backbone
from gemd_plugin.backbones.weight_files import Weights, load_strictly, read_weights
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.models.few_shot import FewShotModel


def _cropped(size: int, resized: int, mean: tuple[float, ...], std: tuple[float, ...], unit: int = 1) -> Preprocessing:
    return Preprocessing(
        size, "crop", size / resized, mean=tuple(m / unit for m in mean), std=tuple(s / unit for s in std)
    )


_DEEPBDC_PIXELS = ((0.472, 0.453, 0.410), (0.277, 0.268, 0.285))
_DEEPEMD = _cropped(84, 92, (125.3, 123.0, 113.9), (63.0, 62.1, 66.7), 255)
_RFS = _cropped(84, 84, (120.396, 115.594, 104.540), (70.682, 68.276, 72.545), 255)

# wrapping key: (source, prefix of the backbone's keys, of the pre-training classifier's, preprocessing, head)
_SOURCES: dict[str, tuple[str, str, str, Preprocessing, str]] = {
    "state": ("DeepBDC", "feature.", "classifier.", _cropped(84, 92, *_DEEPBDC_PIXELS), "protonet"),
    "params": ("DeepEMD", "encoder.", "fc.", _DEEPEMD, "deepemd:solver=exact"),
    "model": ("RFS", "", "classifier.", _RFS, "rfs"),
    "state_dict": ("URL", "", "cls_fn.", Preprocessing(), "protonet:similarity=cosine,scale=10"),
    "": ("learn2learn", "features.", "classifier.", _RFS, "protonet"),
}
_TRUNK_PARTS = {"C1": "conv1", "BN1": "bn1", "C2": "conv2", "BN2": "bn2"}
_TRUNK_PARTS |= {"shortcut": "downsample.0", "BNshortcut": "downsample.1"}


def load_foreign(path: Path) -> FewShotModel:
    """The file's backbone, strictly loaded, under its authors' preprocessing and head."""
    wrapper, stored = read_weights(path)
    source, prefix, classifier, preprocessing, head = _SOURCES[wrapper]
    weights = {
        _torchvision_name(name.removeprefix(prefix)): tensor
        for name, tensor in stored.items()
        if not name.startswith(classifier)
    }
    pooling = {name: weights.pop(name) for name in list(weights) if source == "DeepBDC" and name.startswith("dcov.")}
    options = _architecture(weights, source)
    if options is None:
        with torch.random.fork_rng(devices=[]):
            model = FewShotModel(create_backbone(f"local-dir:{path}"))
        model.metadata = {"training_data": [], "source": "timm"}
        return model.eval()
    if options["name"] == "resnet18":
        preprocessing = _cropped(224, 256, *_DEEPBDC_PIXELS)
    head_weights: Weights = {}
    pretrained_only = any(name.startswith(classifier) for name in stored)
    if pooling:
        head, head_weights = _deepbdc_head(
            pooling, pretrained_only, positions=(196 if preprocessing.size == 224 else 100)
        )
    elif source == "DeepBDC" and pretrained_only:
        head = "rfs"
    with torch.random.fork_rng(devices=[]):
        backbone = create_backbone(**options, pretrained=False, downsample="remove" if source == "DeepBDC" else "keep")
        model = FewShotModel(backbone.with_preprocessing(preprocessing), head)
    load_strictly(backbone.network, weights, path)
    load_strictly(model.head, head_weights, path)
    model.metadata = {"training_data": [], "source": source}
    return model.eval()


def is_from_known_program(path: Path) -> bool:
    """Whether DeepBDC, DeepEMD, RFS, URL or learn2learn wrote the file."""
    wrapper, stored = read_weights(path)
    source, prefix = _SOURCES[wrapper][:2]
    weights = {_torchvision_name(name.removeprefix(prefix)): tensor for name, tensor in stored.items()}
    return _architecture(weights, source) is not None


def _architecture(weights: Weights, source: str) -> dict[str, Any] | None:
    if source == "URL" and "conv1.weight" in weights and weights["conv1.weight"].shape[2:] == (5, 5):
        return {"name": "resnet18_meta_dataset"}
    if source == "DeepBDC" and "conv1.weight" in weights:
        return {"name": "resnet18"}
    firsts = [weights.get(f"layer{stage}.0.conv1.weight") for stage in range(1, 5)]
    shapes = [kernel.shape for kernel in firsts if kernel is not None and kernel.ndim == 4]
    if source == "URL" or "bn1.weight" in weights or "layer1.0.conv3.weight" not in weights or len(shapes) < 4:
        return None
    return {"name": "resnet12", "widths": [shape[0] for shape in shapes], "in_chans": shapes[0][1]}


def _deepbdc_head(pooling: Weights, pretrained_only: bool, positions: int) -> tuple[str, Weights]:
    """Only STL's files have both a softmax classifier and 128 channels. Our t is an offset from -ln(2n)."""
    weights = {name.replace("dcov.conv_dr_block", "reduction"): tensor for name, tensor in pooling.items()}
    if (temperature := weights.pop("dcov.temperature", None)) is not None:
        weights["descriptor.log_temperature_offset"] = temperature.squeeze() + math.log(2 * positions)
    dim = len(weights["reduction.0.weight"]) if "reduction.0.weight" in weights else None
    name = "deepbdc_stl" if pretrained_only and dim == 128 else "deepbdc"
    return f"{name}:dim={dim},reduction=conv_bn_relu", weights


def _torchvision_name(name: str) -> str:
    """DeepBDC's ResNet-18 is one list, `trunk`: the stem's four modules, then eight blocks."""
    if not (match := re.fullmatch(r"trunk\.(\d+)\.(?:(\w+)\.)?(\w+)", name)):
        return name
    index, part, tensor = int(match[1]), match[2], match[3]
    if index < 2 and part is None:
        return f"{('conv1', 'bn1')[index]}.{tensor}"
    return f"layer{index // 2 - 1}.{index % 2}.{_TRUNK_PARTS[part]}.{tensor}" if part in _TRUNK_PARTS else name
