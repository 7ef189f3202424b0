"""`create_backbone`: from a name, a path or a module to a `Backbone`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from gemd_plugin.backbones import transformers_models
from gemd_plugin.backbones.backbone import REVISION, Backbone
from gemd_plugin.backbones.functions import call_function, function_spec
from gemd_plugin.backbones.joined import JoinedBackbone
from gemd_plugin.backbones.names import (
    JOINED_NAME_IN_FILES,
    check_name,
    is_function,
    is_transformers_name,
    joined_names,
    local_path,
)
from gemd_plugin.backbones.timm_building import from_timm_name, timm_preprocessing
from gemd_plugin.backbones.timm_models import fixed_size, is_timm_model
from gemd_plugin.backbones.weight_files import load_strictly, read_weights
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import check_integer
from gemd_plugin.files import PathLike, user_path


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
            backbone = from_timm_name(text, pretrained, image_size, downsample, revision, timm_options)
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
        preprocessing = timm_preprocessing(module, {}, revision)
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
