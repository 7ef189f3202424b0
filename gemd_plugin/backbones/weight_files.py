"""Other programs' weights on disk: a state dict in a file, or a folder in the form of the Hugging Face Hub."""

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor

from gemd_plugin.backbones import dinov2, ready_features, transformers_models
from gemd_plugin.backbones.names import DINOV2_ARCHITECTURES, JOINED_NAME_IN_FILES, WEIGHTS_SUFFIXES
from gemd_plugin.errors import DataError, ModelWarning, check_choice

Weights = dict[str, Tensor]

_MAX_CLASSIFIER_TENSORS = 4
_WRAPPERS = ("state", "params", "model", "state_dict", "")  # the keys under which programs save their weights
_OPTIONS_THAT_READ_FILES = ("pretrained", "checkpoint", "cache_dir")
_SETTINGS = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
_COMMON_BY_FIRST_TENSOR = {
    "conv1.weight": [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)],
    "conv_stem.weight": ["efficientnet_b0", "mobilenetv2_100", "mobilenetv3_large_100"],
    "stem.0.weight": [f"convnext_{size}" for size in ("atto", "tiny", "small", "base")],
    "cls_token": [f"vit_{size}_patch16_224" for size in ("tiny", "small", "base")],
}


@dataclass(frozen=True)
class LocalWeights:
    """Weights from a file.

    Attributes:
        architecture, options: The name and the timm options of the network that they fit.
        settings: Their preprocessing under timm's names, as far as it is known.
    """

    file: Path
    weights: Weights
    architecture: str
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def open_weights(path: Path, architecture: str | None = None) -> LocalWeights:
    """Read the weights in a file or folder. If `architecture` is not given, a config.json beside them names it."""
    file = weights_file(path)
    if file is None:
        found = f"holds no weights ({', '.join(WEIGHTS_SUFFIXES)})" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {found}. Give a folder with timm's config.json and its weights, or a weights file.")
    _, weights = read_weights(file)
    config_file = file.with_name("config.json")
    if any(name.startswith("backbone.network.") for name in weights):
        raise DataError(f"{file} was written by gemd. Give it as the checkpoint, not as the backbone.")
    if architecture is not None or not config_file.is_file():
        return LocalWeights(file, weights, architecture or _recognised(file, weights))
    try:
        config = json.loads(config_file.read_bytes())
        if config.get("model_type") == "dinov2":
            return LocalWeights(file, dinov2.renamed(weights), dinov2.NAMES_BY_WIDTH[config["hidden_size"]])
        settings, options = config.get("pretrained_cfg", config), dict(config.get("model_args") or {})
        check_self_contained(config["architecture"], options)
        options.pop("num_classes", None)
        settings = {key: settings[key] for key in _SETTINGS if key in settings}
        return LocalWeights(file, weights, config["architecture"], options, settings)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{config_file} does not describe a timm model ({error!r}). Name the architecture: --backbone NAME "
            f"--checkpoint {file}, or create_backbone(NAME, checkpoint_path=...)."
        ) from error


def weights_file(path: Path) -> Path | None:
    """The file that `path` means: the path itself, or the one weights file in that folder."""
    if not path.is_dir():
        return path if path.is_file() else None
    for usual_name in ("model.safetensors", "pytorch_model.bin"):
        if (path / usual_name).is_file():
            return path / usual_name
    found = sorted(file for file in path.iterdir() if file.suffix in WEIGHTS_SUFFIXES)
    if len(found) > 1:
        raise DataError(f"{path} holds several weights files, such as {found[0].name} and {found[1].name}. Give one.")
    return found[0] if found else None


def check_self_contained(name: str, options: Mapping[str, Any]) -> None:
    """Refuse a description, read from a file, that would send timm to other files or to the network."""
    if name == ready_features.NAME_IN_FILES:
        return
    if name == JOINED_NAME_IN_FILES:
        for member in options["members"]:
            check_self_contained(member["config"]["name"], member["config"])
        return
    if name == transformers_models.NAME_IN_FILES:
        check_choice("model type", options["model_config"]["model_type"], transformers_models.MODEL_TYPES)
        return
    is_timm_name = not any(mark in name for mark in ":/\\") and timm.is_model(name)
    if not is_timm_name and name not in DINOV2_ARCHITECTURES:
        raise ValueError(f"the backbone {name!r} is unknown to timm, or would be fetched from elsewhere")
    if risky := [option for option in options if option.startswith(_OPTIONS_THAT_READ_FILES)]:
        raise ValueError(f"the backbone's option {risky[0]} could read other files")


def _recognised(file: Path, weights: Weights) -> str:
    """Find the architecture of a file that names none: one from its name or its folder's name, or a common one."""
    candidates = _architectures_in(file.name) + _architectures_in(file.resolve().parent.name)
    for first_tensor, names in _COMMON_BY_FIRST_TENSOR.items():
        if first_tensor in weights:
            candidates += names
    for name in dict.fromkeys(candidates):
        if _fits(weights, name):
            warnings.warn(
                f"{file} names no architecture. Its tensors fit {name}, so it is read as that, with timm's "
                f"preprocessing for it. For another, give both: --backbone NAME --checkpoint {file}.",
                ModelWarning,
                stacklevel=2,
            )
            return name
    raise DataError(
        f"{file} is not a checkpoint of gemd, DeepBDC, DeepEMD, RFS, URL or learn2learn's ResNet-12, and names no timm "
        f"model. Name it: --backbone NAME --checkpoint {file}, or create_backbone(NAME, checkpoint_path=...)."
    )


def _architectures_in(text: str) -> list[str]:
    """timm's names that occur in `text`, longest first."""
    names = [name for name in timm.list_pretrained() + timm.list_models() if name in text]
    return sorted(names, key=len)[::-1]


def _fits(weights: Weights, architecture: str) -> bool:
    with torch.device("meta"):
        wanted = timm.create_model(architecture, num_classes=0).state_dict()
    has_all = all(name in weights and weights[name].shape == tensor.shape for name, tensor in wanted.items())
    return has_all and len(weights) - len(wanted) <= _MAX_CLASSIFIER_TENSORS


class _Inert:
    """Stands in for the options and NumPy scores that training scripts save beside the weights."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_IGNORED_GLOBALS = [
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
]


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # the header's length, then JSON


def read_weights(path: Path) -> tuple[str, Weights]:
    """Return the key that wraps the weights ("" for none), and the weights without DataParallel's prefix."""
    content = _content(path)
    if isinstance(content, dict):
        for wrapper in _WRAPPERS:
            weights: Any = content.get(wrapper) if wrapper else content
            if _is_state_dict(weights):
                return wrapper, {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    raise DataError(f"{path} is not a checkpoint: it holds no state dict. Save a module's state_dict() alone.")


def _is_state_dict(value: object) -> bool:
    if not isinstance(value, dict) or not value:
        return False
    return all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in value.items())


def _content(path: Path) -> Any:
    """Read a .safetensors or a torch file. No code in it runs."""
    try:
        if is_safetensors(path):
            return load_file(path)
        with warnings.catch_warnings(), torch.serialization.safe_globals([(_Inert, name) for name in _IGNORED_GLOBALS]):
            warnings.simplefilter("ignore")  # about pickle protocols, which say nothing to the user
            with path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if wanted := re.search(r"GLOBAL (\S+)", str(error)):
            raise DataError(
                f"{path} asks to run {wanted[1]}, and only weights are read. Save its state_dict alone."
            ) from error
        raise DataError(f"{path} is cut short, damaged or not a checkpoint. Download it again.") from error


def load_strictly(module: torch.nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Load exactly the module's tensors, or raise an error that names the file and the first misfits."""
    expected = module.state_dict()
    if further := {name: tensor for name, tensor in weights.items() if name not in expected}:
        module.load_state_dict(further, strict=False)  # a module may save a tensor only in some states, as DeepBDC does
        expected = module.state_dict()
    # PyTorch before 0.4.1 did not count BatchNorm's batches, and evaluation never reads the count.
    weights = {name: expected[name] for name in expected if name.endswith("num_batches_tracked")} | dict(weights)
    faults = [f"{name} is missing" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected:
            faults.append(f"{name} is not expected")
        elif tensor.shape != expected[name].shape:
            faults.append(f"{name} has shape {list(tensor.shape)}, not {list(expected[name].shape)}")
        elif tensor.is_floating_point() and not tensor.isfinite().all():
            faults.append(f"{name} holds NaN or infinite values")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise DataError(f"The weights in {origin} do not fit their model: {'; '.join(faults[:3])}{more}.")
    module.load_state_dict(weights)
