"""Vision models of Hugging Face's transformers, which is optional: their stages, preprocessing and loading."""

import inspect
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor, nn

from gemd_plugin.abilities import Stage
from gemd_plugin.backbones.stages import numbered, stage_blocks
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DataError, DownloadError, ModelWarning, a_few

NAME_IN_FILES = "transformers"
"""What a stored file calls such a backbone. Its option `model_config` then holds the model's whole configuration."""

_HALF, _IMAGENET = ((0.5,) * 3, (0.5,) * 3), (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
# The model types that are supported, each with the mean and the standard deviation that its makers usually use.
MODEL_TYPES = {
    **dict.fromkeys(("vit", "beit", "siglip_vision_model", "ijepa"), _HALF),
    **dict.fromkeys(("deit", "dinov2", "dinov2_with_registers", "dinov3_vit"), _IMAGENET),
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2"), _IMAGENET),
    "clip_vision_model": (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD),
}
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_FINAL_NORMS = ("layernorm", "post_layernorm", "norm")


def vision_part(module: nn.Module) -> nn.Module | None:
    """Return the image encoder of a transformers model, without its classifier or its text encoder. Else `None`."""
    # Classes such as Dinov2Backbone return other outputs than the models do.
    if not type(module).__module__.startswith("transformers.") or type(module).__name__.endswith("Backbone"):
        return None
    has_task_head = "For" in type(module).__name__  # as in ViTForImageClassification
    part: Any = getattr(module, "vision_model", None) or (module.base_model if has_task_head else module)
    return part if getattr(getattr(part, "config", None), "model_type", None) in MODEL_TYPES else None


def run_transformers_model(network: Any, images: Tensor) -> dict[Stage, Tensor]:
    """Stage -1 is the model's `last_hidden_state` as maps, and "token" is its class token if it has one.

    A transformer's earlier stages end with the blocks of `stage_blocks`, and pass its final norm too.
    """
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    options = {"interpolate_pos_encoding": True} if can_interpolate else {}
    output = network(images, output_hidden_states=True, **options)
    last = output.last_hidden_state
    if last.ndim == 4:
        return numbered([*output.hidden_states[:-1], last])

    is_clip = network.config.model_type == "clip_vision_model"  # its final norm applies to the class token alone
    norm = next(
        (getattr(network, name) for name in _FINAL_NORMS if hasattr(network, name) and not is_clip), nn.Identity()
    )
    after_blocks = output.hidden_states[1:]
    blocks = stage_blocks(len(after_blocks))
    tokens = {stage: last if stage == -1 else norm(after_blocks[block]) for stage, block in blocks.items()}
    height, width = (side // network.config.patch_size for side in images.shape[2:])
    stages = {stage: each[:, -height * width :].mT.unflatten(2, (height, width)) for stage, each in tokens.items()}
    if last.shape[1] > height * width:
        stages["token"] = (output.pooler_output if is_clip else last[:, 0])[:, :, None, None]
    return stages


def load_model(name: str, pretrained: bool) -> nn.Module:
    """Load the image encoder of a repository on the hub, or of a folder. No code of the repository is run."""
    transformers = _import_transformers(name)
    with _fetching(name), _quiet(transformers):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
        if config.model_type not in MODEL_TYPES:
            raise DataError(
                f"{name} is a model of the type {config.model_type}. These types are read: {', '.join(MODEL_TYPES)}. "
                "For another, use timm's version. Or write a module that returns its maps [N, C, H, W], and give "
                "--backbone package.module:function."
            )
    if not pretrained:
        return build_model(stored_config(config))
    with _fetching(name), _quiet(transformers):
        model_class, options = _model_class(transformers, config)
        model, report = model_class.from_pretrained(name, config=config, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise DataError(f"The weights of {name} lack {a_few(missing)}, so the model would be partly random.")
    return vision_part(model.float()) or model


def build_model(model_config: Mapping[str, Any]) -> nn.Module:
    """Make an untrained model from what `stored_config` returned. Nothing is downloaded."""
    transformers = _import_transformers(f"a {model_config['model_type']} model")
    config = transformers.AutoConfig.for_model(**_without_code(model_config))
    model_class, options = _model_class(transformers, config)
    model = model_class(config, **options)
    return vision_part(model) or model


def stored_config(config: Any) -> dict[str, Any]:
    return _without_code(json.loads(config.to_json_string(use_diff=False)))


def preprocessing_of(network: Any, name: str) -> Preprocessing:
    """Read the preprocessing that is published with the model `name`. Without one, use the usual one of its type."""
    mean, std = MODEL_TYPES[network.config.model_type]
    usual = Preprocessing(getattr(network.config, "image_size", 224), "squash", 1.0, "bicubic", mean, std)
    if not name:  # it was made from a configuration, and is untrained
        return usual
    try:
        settings = _processor_settings(name)
        preprocessing = _published_preprocessing(settings, usual, network.config.model_type)
    except (OSError, ValueError, LookupError, TypeError):
        warnings.warn(
            f"{name} has no preprocessor_config.json that can be read, so pictures are resized to {usual.size} px, "
            f"with the mean {usual.mean} and the deviation {usual.std}. If that is wrong, set the backbone's "
            "preprocessing.",
            ModelWarning,
            stacklevel=2,
        )
        return usual
    sizes = [size for size in (settings.get("size"), settings.get("crop_size")) if isinstance(size, dict)]
    if not settings.get("do_resize", True) or any(size.get("height") != size.get("width") for size in sizes):
        message = (
            f"Unlike the image processor of {name}, gemd resizes pictures to a square, of {preprocessing.size} px."
        )
        warnings.warn(message, ModelWarning, stacklevel=2)
    return preprocessing


def _processor_settings(name: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    try:
        return json.loads(Path(str(cached_file(name, "preprocessor_config.json"))).read_bytes())
    except OSError:  # a processor of both images and text keeps them in one file
        return json.loads(Path(str(cached_file(name, "processor_config.json"))).read_bytes())["image_processor"]


def _published_preprocessing(settings: dict[str, Any], usual: Preprocessing, model_type: str) -> Preprocessing:
    def side(size: Any) -> int:
        return size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size

    size = resized = side(settings.get("size", usual.size))
    # In older files, a plain number means the shorter side for some types, and both sides for the others.
    if isinstance(settings.get("size"), dict):
        keeps_shape = "shortest_edge" in settings["size"]
    else:
        keeps_shape = model_type == "clip_vision_model" or "crop_pct" in settings
    if settings.get("do_center_crop") and settings.get("crop_size"):
        size = side(settings["crop_size"])
    elif settings.get("crop_pct") and size < 384:  # ConvNeXt's rule, which ResNet shares
        resized = size / settings["crop_pct"]
    elif settings.get("crop_pct"):
        keeps_shape = False
    if not settings.get("do_resize", True):
        resized = size

    mean, std = np.zeros(3), np.ones(3)
    if settings.get("do_normalize", True):
        mean, std = np.array(settings.get("image_mean", usual.mean)), np.array(settings.get("image_std", usual.std))
    # Those apply to pixels from 0 to `white`, and ours are from 0 to 1.
    white = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    return Preprocessing(
        size=size,
        resize="crop" if keeps_shape else "squash",
        crop_fraction=size / resized,
        interpolation=_FILTERS[settings.get("resample", 2 if model_type == "vit" else 3)],
        mean=(mean / white).tolist(),
        std=(std / white).tolist(),
    )


def _model_class(transformers: Any, config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the class of the bare encoder, and the options that leave out a pooling layer that no head reads."""
    if config.model_type == "siglip_vision_model":
        config.vision_use_head = False
    model_class = transformers.MODEL_MAPPING[type(config)]
    has_pooler = "add_pooling_layer" in inspect.signature(model_class).parameters
    return model_class, {"add_pooling_layer": False} if has_pooler else {}


def _without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the entries that could make transformers fetch code, and the names of classes that no head reads."""
    dropped = ("_", "auto_map", "custom_", "quantization", "id2label", "label2id", "dtype", "torch_dtype")
    return {key: value for key, value in config.items() if not key.startswith(dropped) and "implementation" not in key}


def _import_transformers(name: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            f'Loading {name} from Hugging Face needs transformers: pip install "gemd-plugin[transformers]". If you '
            "meant a folder, there is no such folder."
        ) from error
    return transformers


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except DataError:
        raise
    except Exception as error:  # the hub's clients and the readers of weights raise many unrelated kinds
        reason = str(error).strip().partition("\n")[0][:200]
        if Path(name).is_dir():
            raise DataError(f"{name} does not hold a whole model of transformers ({reason}).") from error
        raise DownloadError(
            f"Could not get {name} from huggingface.co, and there is no such folder ({reason}). Check the name and the "
            "connection. A model of timm is named hf-hub:OWNER/NAME."
        ) from error


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """transformers would list every weight of the classifier or the text encoder that is left out on purpose."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
