"""Builds a network of timm's registry, with its weights, its last down-sampling and its preprocessing."""

import inspect
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.models import ResNet, VisionTransformer
from torch import nn

from gemd_plugin.backbones import dinov2, resnets
from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.backbones.names import (
    DEFAULT_BACKBONE,
    DINOV2_ARCHITECTURES,
    HUB_PREFIXES,
    check_name,
    has_weights,
    local_path,
    names_weights,
)
from gemd_plugin.backbones.weight_files import LocalWeights, load_strictly, open_weights
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DownloadError, check_choice
from gemd_plugin.files import user_path


def from_timm_name(
    name: str,
    pretrained: bool | None,
    image_size: int | None,
    downsample: str | None,
    revision: int,
    timm_options: dict[str, Any],
) -> Backbone:
    file = timm_options.pop("checkpoint_path", None) or timm_options.get("pretrained_cfg_overlay", {}).get("file")
    local: LocalWeights | None
    if file:
        local, pretrained = open_weights(user_path(file), name), True
    else:
        path = local_path(name)
        local = None if path is None else open_weights(path)
        if pretrained is None:
            pretrained = names_weights(name)
        elif pretrained and not has_weights(name):
            raise ValueError(
                f"No pretrained weights exist for {name!r}. Train it with `gemd pretrain`, or use {DEFAULT_BACKBONE}."
            )
    model_name = name
    if local is not None:
        model_name, timm_options = local.architecture, _options_of(local) | timm_options
        check_name(model_name)

    outline = _outline(model_name, timm_options)
    downsample = _checked_downsample(outline, model_name, downsample, pretrained, timm_options)
    options = {"num_classes": 0, **timm_options}
    options |= _downsample_options(outline, downsample)
    options = _with_size_options(options, outline, image_size, revision)
    network = _network(model_name, pretrained, local, options)
    if downsample == "remove" and isinstance(network, ResNet):
        resnets.remove_last_stride(network)

    settings = {} if local is None else local.settings
    if model_name in DINOV2_ARCHITECTURES:
        settings = dinov2.SETTINGS
        if revision > 1:
            network.__class__ = dinov2.Dinov2
    preprocessing = timm_preprocessing(network, settings, revision)
    preprocessing = replace(preprocessing, size=image_size or preprocessing.size)

    # A checkpoint stores the config, which must rebuild the network without a download or another file.
    if model_name.startswith(HUB_PREFIXES):
        model_name = network.pretrained_cfg["architecture"]
    kept = {key: value for key, value in timm_options.items() if not key.startswith(("pretrained", "cache_dir"))}
    config = {"name": model_name, "image_size": image_size, "downsample": downsample, **kept}
    backbone = Backbone(network, preprocessing, config, name=name, revision=revision)
    if pretrained and local is None:  # for a bare name, timm knows the tag of the weights that it took
        tag = None if names_weights(name) else network.pretrained_cfg.get("tag")
        backbone.pretrained_weights = f"{name}.{tag}" if tag else name
    return backbone


def _options_of(local: LocalWeights) -> dict[str, Any]:
    """The options that the weights need. Position embeddings must be built for the size that they were trained at."""
    usual = timm.models.get_pretrained_cfg(local.architecture) if timm.is_model(local.architecture) else None
    if usual is not None and usual.fixed_input_size and "input_size" in local.settings:
        return {"img_size": list(local.settings["input_size"][1:])} | local.options
    return local.options


def _outline(name: str, timm_options: dict[str, Any]) -> nn.Module:
    """Build the network without memory for weights. Its class tells which further options it takes."""
    architecture, options = DINOV2_ARCHITECTURES.get(name, name), {"num_classes": 0, **timm_options}
    try:
        with torch.device("meta"):
            return timm.create_model(architecture, **options)
    except TypeError as error:
        raise ValueError(f"The backbone {name} does not take these options: {error}") from error
    except Exception as error:
        if name.startswith(HUB_PREFIXES):
            raise _download_error(name, error) from error
        return timm.create_model(architecture, **options)  # some constructors read the values of their tensors


def _checked_downsample(
    outline: nn.Module, name: str, downsample: str | None, pretrained: bool, timm_options: dict[str, Any]
) -> str:
    """The user's choice if this network allows it, or else its default, which is the first of `choices`."""
    choices = ["keep"]
    if isinstance(outline, resnets.ResNet12) and "pools" not in timm_options:
        choices = ["keep", "remove"] if pretrained else ["remove", "keep"]
    elif isinstance(outline, ResNet):
        choices = ["dilate", "remove", "keep"] if pretrained else ["remove", "dilate", "keep"]
    downsample = downsample or choices[0]
    check_choice(f"downsample for {name}", downsample, choices)
    return downsample


def _downsample_options(outline: nn.Module, downsample: str) -> dict[str, Any]:
    if isinstance(outline, resnets.ResNet12):
        return {"last_pool": downsample == "keep"}
    return {"output_stride": 16} if downsample == "dilate" else {}


def _with_size_options(
    options: dict[str, Any], outline: nn.Module, image_size: int | None, revision: int
) -> dict[str, Any]:
    """Let the network take images of any size where it can, and otherwise build it for `image_size`."""
    if isinstance(outline, VisionTransformer) and not hasattr(outline.patch_embed, "backbone"):
        return options | {"dynamic_img_size": True, "dynamic_img_pad": True}
    if image_size is not None and getattr(outline, "pretrained_cfg", {}).get("fixed_input_size"):
        return options | {"img_size": image_size}
    if revision > 1 and "dynamic_img_size" in inspect.signature(type(outline)).parameters:
        return {"dynamic_img_size": True} | options
    return options


def _network(name: str, pretrained: bool, local: LocalWeights | None, options: dict[str, Any]) -> Any:
    architecture = DINOV2_ARCHITECTURES.get(name, name)
    if not pretrained:
        return timm.create_model(architecture, **options)
    if local is not None:
        network = timm.create_model(architecture, **options)
        _load_without_classifier(network, local)
        return network
    try:
        if name not in DINOV2_ARCHITECTURES:
            return timm.create_model(name, pretrained=True, **options)
        network = timm.create_model(architecture, weight_init="skip", **options)
        network.load_state_dict(dinov2.download_weights(name))
    except Exception as error:  # the Hub's clients raise many unrelated kinds
        raise _download_error(name, error) from error
    return network


def _load_without_classifier(network: Any, local: LocalWeights) -> None:
    classifiers = network.pretrained_cfg.get("classifier") or "classifier"
    prefixes = tuple(f"{layer}." for layer in ([classifiers] if isinstance(classifiers, str) else classifiers))
    expected = network.state_dict()
    weights = {key: value for key, value in local.weights.items() if key in expected or not key.startswith(prefixes)}
    load_strictly(network, weights, local.file)


def _download_error(name: str, error: Exception) -> DownloadError:
    reason = str(error).strip().partition("\n")[0][:200]
    return DownloadError(
        f"Could not get the weights of {name} ({type(error).__name__}: {reason}). Check the connection to "
        "huggingface.co, copy a filled Hugging Face cache to $HF_HOME, or use a local checkpoint."
    )


def timm_preprocessing(network: nn.Module, overrides: dict[str, Any], revision: int) -> Preprocessing:
    """A timm model states its preprocessing. Any other module gets Meta-Dataset's."""
    settings = getattr(network, "pretrained_cfg", None)
    if not isinstance(settings, dict):
        return Preprocessing()
    settings = settings | overrides
    resize: Any = "crop"
    if isinstance(network, resnets.MetaDatasetResNet18):
        resize = "stretch"
    elif revision > 1 and settings.get("crop_mode") not in (None, "center"):
        resize = settings["crop_mode"]
    return Preprocessing(
        size=settings["input_size"][-1],
        resize=resize,
        crop_fraction=settings.get("crop_pct") or 0.875,
        interpolation=settings.get("interpolation", "bicubic"),
        mean=settings["mean"],
        std=settings["std"],
    )
