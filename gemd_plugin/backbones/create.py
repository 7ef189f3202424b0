"""`create_backbone`: from a name, a path or a module to a `Backbone`."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.models import ResNet, VisionTransformer
from torch import nn

from gemd_plugin.backbones import dinov2, resnets, transformers_models
from gemd_plugin.backbones.backbone import REVISION, Backbone
from gemd_plugin.backbones.functions import call_function, function_spec
from gemd_plugin.backbones.joined import JoinedBackbone
from gemd_plugin.backbones.names import (
    DINOV2_ARCHITECTURES,
    HUB_PREFIXES,
    JOINED_NAME_IN_FILES,
    check_name,
    has_weights,
    is_function,
    is_transformers_name,
    joined_names,
    local_path,
    names_weights,
)
from gemd_plugin.backbones.timm_models import fixed_size, is_timm_model
from gemd_plugin.backbones.weight_files import LocalWeights, load_strictly, open_weights, read_weights
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DownloadError, check_choice, check_integer
from gemd_plugin.files import PathLike, user_path

DEFAULT_BACKBONE = "resnet18.a1_in1k"


def create_backbone(
    name: PathLike | nn.Module | Sequence[str] | Sequence[Backbone],
    pretrained: bool | None = None,
    *,
    image_size: int | None = None,
    downsample: str | None = None,
    layer: str | None = None,
    revision: int = REVISION,
    **timm_options: Any,
) -> Backbone:
    """Make a module that turns images into their last feature maps.

    Args:
        name: One of four things. A name: any of timm's, "resnet12", "resnet18_meta_dataset", or that of a model on the
            Hugging Face hub, such as "google/siglip-base-patch16-224". A path: a folder or file of such weights. Your
            own module, which may end by pooling, flattening or classifying, and is not changed. Or
            "package.module:function", which is imported and returns such a module.
            Names and paths can be joined into one backbone, as in "facebook/dinov2-small+resnet18.a1_in1k@128". All
            get the first one's input, and "@128" resizes it for one of them. A list of names means the same. In a
            list of backbones from this function, each keeps its own image size.
        pretrained: Whether to load trained weights. By default they are loaded if the name stands for some, as
            "resnet18.a1_in1k" and a path do, and "resnet18" does not.
        image_size: The side of the input in pixels, if it is not the network's own.
        downsample: What happens to a ResNet's last down-sampling. "remove" follows the papers, and is the default for
            untrained weights. "dilate" gives maps of the same size but keeps the learned function, and is the default
            for pretrained weights. "keep" changes nothing, and is the only choice for other networks.
        layer: The name of a sub-module, as `named_modules()` lists it, such as "layer3" or "features.3". Its output
            is taken as the maps, and the layers after it do not run.
        revision: With 1, the maps and preprocessing are those that files of the first release were made with.
            With 2, a model of transformers is taken for a module of your own. The default is the newest.
        **timm_options: Options for `timm.create_model`, or for your function. `checkpoint_path` is a weights file.

    Returns:
        A module with `preprocessing`, which turns a PIL image into the input that the weights expect, and
        `out_channels`, the number of channels of its maps.

    Raises:
        ValueError: If the name, the layer or an option is unknown.
        DataError: If a weights file is damaged or does not fit the architecture.
        DownloadError: If pretrained weights cannot be downloaded.

    Examples:
        >>> images = torch.rand(2, 3, 32, 32)
        >>> gp.create_backbone("resnet12", widths=(8, 8, 16, 32))(images).shape
        torch.Size([2, 32, 4, 4])
        >>> gp.create_backbone("resnet12", widths=(8, 8, 16, 32), layer="layer2")(images).shape
        torch.Size([2, 8, 8, 8])
    """
    check_integer("revision (a higher one needs a newer gemd-plugin)", revision, 1, REVISION)
    if image_size is not None:
        image_size = int(Preprocessing(size=image_size).size)  # checks it before a model is built for it
    if isinstance(name, list | tuple):
        name = joined_list(name)
    if members := joined_names(name):
        if downsample or timm_options:
            raise ValueError(
                f"downsample, a file of weights and timm's options cannot apply to {name}, which is several backbones. "
                "Make each with create_backbone, and give the list of them."
            )
        backbone = _from_joined_names(str(name), members, pretrained, image_size)
    elif name == JOINED_NAME_IN_FILES and "members" in timm_options:
        backbone = _from_stored_members(timm_options["members"])
    elif isinstance(name, nn.Module):
        if pretrained or downsample or timm_options:
            raise ValueError("pretrained, downsample and timm's options apply to a backbone's name, not to a module.")
        backbone = _from_module(name, image_size, revision)
    else:
        text: Any = os.fspath(name) if isinstance(name, os.PathLike) else name  # `check_name` refuses other types
        is_stored_model = text == transformers_models.NAME_IN_FILES and "model_config" in timm_options
        if not is_stored_model:
            check_name(text)
        if is_function(text):
            backbone = _from_function(text, image_size, downsample, revision, timm_options)
        elif is_stored_model or is_transformers_name(text):
            backbone = _from_transformers(text, pretrained, image_size, downsample, timm_options)
        else:
            backbone = _from_name(text, pretrained, image_size, downsample, revision, timm_options)
    return backbone if layer is None else backbone.with_layer(layer)


def joined_list(members: Sequence[object]) -> str | Backbone:
    """Turn a list of names into their joined name, and a list of backbones into one backbone."""
    if all(isinstance(member, str | os.PathLike) for member in members):
        return "+".join(map(str, members))
    backbones = [member for member in members if isinstance(member, Backbone)]
    if len(backbones) < len(members):
        raise ValueError("A list of backbones must hold only names, or only what create_backbone has made from names.")
    return JoinedBackbone(backbones, [None, *(member.preprocessing.size for member in backbones[1:])])


def _from_joined_names(
    name: str, members: list[tuple[str, int | None]], pretrained: bool | None, image_size: int | None
) -> Backbone:
    backbones: list[Backbone] = []
    for member, size in members:
        if is_function(member):
            raise ValueError(f"Only backbones that have a name or a path can be joined, and {member} is a function.")
        backbones.append(create_backbone(member, pretrained, image_size=image_size if size is None else size))
        image_size = image_size or backbones[0].preprocessing.size
    joined = JoinedBackbone(backbones, [size for _, size in members], name)
    return joined.with_preprocessing(replace(joined.preprocessing, size=image_size or joined.preprocessing.size))


def _from_stored_members(members: list[dict[str, Any]]) -> Backbone:
    """Rebuild a `JoinedBackbone` from its `config`, with random weights."""
    backbones = []
    for member in members:
        backbone = create_backbone(**member["config"], pretrained=False, revision=member["revision"])
        backbones.append(backbone.with_preprocessing(Preprocessing(**member["preprocessing"])))
    sizes = [None if member["size"] is None else Preprocessing(size=member["size"]).size for member in members]
    return JoinedBackbone(backbones, sizes)


def _from_module(module: nn.Module, image_size: int | None, revision: int) -> Backbone:
    if isinstance(module, Backbone):
        backbone = module
    elif revision > 2 and (encoder := transformers_models.vision_part(module)) is not None:
        published = getattr(module, "name_or_path", "")
        backbone = Backbone(encoder, transformers_models.preprocessing_of(encoder, published), name=published or None)
        backbone.pretrained_weights = published or None
    else:
        preprocessing = _preprocessing(module, {}, revision)
        if is_timm_model(module) and (size := fixed_size(module)):
            preprocessing = replace(preprocessing, size=size[-1])
        backbone = Backbone(module, preprocessing, revision=revision, size_is_default=not is_timm_model(module))
    if image_size is None:
        return backbone
    return backbone.with_preprocessing(replace(backbone.preprocessing, size=image_size))


def _from_function(
    name: str, image_size: int | None, downsample: str | None, revision: int, options: dict[str, Any]
) -> Backbone:
    if downsample:
        raise ValueError(f"downsample applies to timm's ResNets, and not to {name}. Leave it out.")
    file = options.pop("checkpoint_path", None)
    spec = function_spec(name, options)
    network = call_function(spec)
    if file:
        module = network.network if isinstance(network, Backbone) else network
        load_strictly(module, read_weights(user_path(file))[1], file)
    backbone = _from_module(network, image_size, revision)
    backbone.function, backbone.name = str(spec), spec.name
    return backbone


def _from_transformers(
    name: str, pretrained: bool | None, image_size: int | None, downsample: str | None, options: dict[str, Any]
) -> Backbone:
    if downsample not in (None, "keep") or options.keys() - {"model_config"}:
        raise ValueError(f"downsample, a file of weights and timm's options do not apply to {name}. Leave them out.")
    if "model_config" in options:
        network: Any = transformers_models.build_model(options["model_config"])
        location, name = "", network.config.model_type
    else:
        location = os.fspath(local_path(name) or name)
        network = transformers_models.load_model(location, pretrained is not False).train()
    preprocessing = transformers_models.preprocessing_of(network, location)
    config = {
        "name": transformers_models.NAME_IN_FILES,
        "image_size": image_size,
        "model_config": transformers_models.stored_config(network.config),
    }
    backbone = Backbone(network, replace(preprocessing, size=image_size or preprocessing.size), config, name=name)
    backbone.pretrained_weights = name if location and pretrained is not False else None
    return backbone


def _from_name(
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
    preprocessing = _preprocessing(network, settings, revision)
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


def _preprocessing(network: nn.Module, overrides: dict[str, Any], revision: int) -> Preprocessing:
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
