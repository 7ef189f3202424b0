"""A backbone from a name, a path or a module."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.models import ResNet, VisionTransformer
from torch import nn

from gemd_plugin.backbones import dinov2, resnets
from gemd_plugin.backbones.backbone import REVISION, Backbone
from gemd_plugin.backbones.names import (
    DINOV2_ARCHITECTURES,
    HUB_PREFIXES,
    check_name,
    has_weights,
    local_path,
    names_weights,
)
from gemd_plugin.backbones.timm_models import fixed_size, is_timm_model
from gemd_plugin.backbones.weight_files import LocalWeights, load_strictly, open_weights
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DownloadError, check_choice, check_integer
from gemd_plugin.files import PathLike, user_path

DEFAULT_BACKBONE = "resnet18.a1_in1k"


def create_backbone(
    name: PathLike | nn.Module,
    pretrained: bool | None = None,
    *,
    image_size: int | None = None,
    downsample: str | None = None,
    revision: int = REVISION,
    **timm_options: Any,
) -> Backbone:
    """A module from images to their last feature maps, with the `preprocessing` that its weights expect.

    Args:
        name: a timm name, "resnet12", "resnet18_meta_dataset" or "facebook/dinov2-small"; a folder or file of timm's
            weights; or a module, which may end by pooling or flattening and is not changed.
        pretrained: load weights. By default only where the name picks them, as "resnet18.a1_in1k" and a path do.
        image_size: the side of the input, if not the network's own.
        downsample: what becomes of a ResNet's last down-sampling. "remove" is the papers' and the default for
            untrained ones; "dilate", the default for pretrained ones, gives the same map size and keeps the
            learned function; "keep", the default for other networks, leaves it.
        revision: 1 gives the maps and preprocessing that files of the first release were made with.
        timm_options: for `timm.create_model`. `checkpoint_path` is a weights file for the architecture `name`.
    """
    check_integer("revision (a higher one needs a newer gemd-plugin)", revision, 1, REVISION)
    if image_size is not None:
        Preprocessing(size=image_size)
    if isinstance(name, nn.Module):
        if pretrained or downsample or timm_options:
            raise ValueError("pretrained, downsample and timm's options apply to a backbone's name, not to a module.")
        return _from_module(name, image_size, revision)

    label = name = os.fspath(name) if isinstance(name, os.PathLike) else name
    local, file = None, timm_options.pop("checkpoint_path", None)
    file = file or timm_options.get("pretrained_cfg_overlay", {}).get("file")
    check_name(name)
    if (path := local_path(name)) or file:
        local = open_weights(user_path(file), name) if file else open_weights(path)  # type: ignore[arg-type]
        name, timm_options = local.architecture, _options_of(local) | timm_options
        pretrained = pretrained is not False or bool(file)
        check_name(name)
    elif pretrained is None:
        pretrained = names_weights(name)
    elif pretrained and not has_weights(name):
        raise ValueError(
            f"No pretrained weights exist for {name!r}. Train it with `gemd pretrain`, or use {DEFAULT_BACKBONE}."
        )

    options, downsample = _timm_options(name, pretrained, image_size, downsample, timm_options, revision)
    network = _network(name, pretrained, local, options)
    if downsample == "remove" and isinstance(network, ResNet):
        resnets.remove_last_stride(network)
    if name in DINOV2_ARCHITECTURES and revision > 1:
        network.__class__ = dinov2.Dinov2

    settings = dinov2.SETTINGS if name in DINOV2_ARCHITECTURES else local.settings if local else {}
    preprocessing = _preprocessing(network, settings, revision)
    # What is kept must rebuild the network without its source.
    name = network.pretrained_cfg["architecture"] if name.startswith(HUB_PREFIXES) else name
    kept = {key: value for key, value in timm_options.items() if not key.startswith(("pretrained", "cache_dir"))}
    config = {"name": name, "image_size": image_size, "downsample": downsample, **kept}
    preprocessing = replace(preprocessing, size=image_size or preprocessing.size)
    return Backbone(network, preprocessing, config, name=label, revision=revision)


def _from_module(module: nn.Module, image_size: int | None, revision: int) -> Backbone:
    if not isinstance(module, Backbone):
        preprocessing = _preprocessing(module, {}, revision)
        if size := is_timm_model(module) and fixed_size(module):
            preprocessing = replace(preprocessing, size=size[-1])
        module = Backbone(module, preprocessing, revision=revision, size_is_open=not is_timm_model(module))
    return module if image_size is None else module.with_preprocessing(replace(module.preprocessing, size=image_size))


def _options_of(local: LocalWeights) -> dict[str, Any]:
    """timm sizes position embeddings by the weights' own input size."""
    usual = timm.is_model(local.architecture) and timm.models.get_pretrained_cfg(local.architecture)
    if usual and usual.fixed_input_size and "input_size" in local.settings:
        return {"img_size": list(local.settings["input_size"][1:])} | local.options
    return local.options


def _timm_options(
    name: str, pretrained: bool, image_size: int | None, downsample: str | None, given: dict[str, Any], revision: int
) -> tuple[dict[str, Any], str]:
    """The arguments of `timm.create_model`, and the `downsample` that they stand for."""
    architecture, options = DINOV2_ARCHITECTURES.get(name, name), {"num_classes": 0, **given}
    try:
        with torch.device("meta"):  # a weightless copy tells which options this architecture takes
            outline = timm.create_model(architecture, **options)
    except TypeError as error:
        raise ValueError(f"The backbone {name} does not take these options: {error}") from error
    except Exception as error:
        if name.startswith(HUB_PREFIXES):
            raise _download_error(name, error) from error
        outline = timm.create_model(architecture, **options)  # some constructors read their tensors

    choices: Sequence[str] = ("keep",)
    if isinstance(outline, resnets.ResNet12):
        choices = ("keep",) if "pools" in given else ("keep", "remove") if pretrained else ("remove", "keep")
    elif isinstance(outline, ResNet):
        choices = ("dilate", "remove", "keep") if pretrained else ("remove", "dilate", "keep")
    downsample = downsample or choices[0]
    check_choice(f"downsample for {name}", downsample, choices)
    if isinstance(outline, resnets.ResNet12):
        options["last_pool"] = downsample == "keep"
    elif downsample == "dilate":
        options["output_stride"] = 16
    if isinstance(outline, VisionTransformer) and not hasattr(outline.patch_embed, "backbone"):
        options |= {"dynamic_img_size": True, "dynamic_img_pad": True}
    elif image_size is not None and getattr(outline, "pretrained_cfg", {}).get("fixed_input_size"):
        options["img_size"] = image_size
    elif revision > 1 and "dynamic_img_size" in inspect.signature(type(outline)).parameters:
        options.setdefault("dynamic_img_size", True)
    return options, downsample


def _network(name: str, pretrained: bool, local: LocalWeights | None, options: dict[str, Any]) -> Any:
    architecture = DINOV2_ARCHITECTURES.get(name, name)
    if local or not pretrained:
        network: Any = timm.create_model(architecture, **options)
        if local and pretrained:
            classifier = network.pretrained_cfg.get("classifier") or "classifier"
            layers = tuple(f"{layer}." for layer in ([classifier] if isinstance(classifier, str) else classifier))
            own = network.state_dict()
            weights = {key: value for key, value in local.weights.items() if key in own or not key.startswith(layers)}
            load_strictly(network, weights, local.file)
        return network
    try:
        if name == architecture:
            return timm.create_model(name, pretrained=True, **options)
        network = timm.create_model(architecture, weight_init="skip", **options)
        network.load_state_dict(dinov2.download_weights(name))
    except Exception as error:  # the hub's clients raise many unrelated kinds
        raise _download_error(name, error) from error
    return network


def _download_error(name: str, error: Exception) -> DownloadError:
    reason = str(error).strip().partition("\n")[0][:200]
    return DownloadError(
        f"Could not get the weights of {name} ({type(error).__name__}: {reason}). Check the connection to "
        "huggingface.co, copy a filled Hugging Face cache to $HF_HOME, or use a local checkpoint."
    )


def _preprocessing(network: nn.Module, overrides: dict[str, Any], revision: int) -> Preprocessing:
    """A timm model's own; Meta-Dataset's for any other module."""
    settings = getattr(network, "pretrained_cfg", None)
    if not isinstance(settings, dict):
        return Preprocessing()
    settings = settings | overrides
    resize: Any = settings.get("crop_mode") if revision > 1 else None
    if isinstance(network, resnets.MetaDatasetResNet18):
        resize = "stretch"
    return Preprocessing(
        size=settings["input_size"][-1],
        resize="crop" if resize in (None, "center") else resize,
        crop_fraction=settings.get("crop_pct") or 0.875,
        interpolation=settings.get("interpolation", "bicubic"),
        mean=settings["mean"],
        std=settings["std"],
    )
