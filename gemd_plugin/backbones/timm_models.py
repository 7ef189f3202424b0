"""The last maps of a timm model, whether it is whole or was made with `features_only`."""

import copy
import inspect
from functools import cache
from typing import Any

from timm.layers import Format, PatchEmbed
from timm.models import Hiera
from timm.models.hieradet_sam2 import HieraDet
from torch import Tensor, nn

from gemd_plugin.abilities import Stage
from gemd_plugin.backbones.stages import MAX_STAGES, numbered, returned_stages, stage_blocks
from gemd_plugin.backbones.user_modules import run_user_module


def is_timm_model(network: nn.Module) -> bool:
    return hasattr(network, "forward_intermediates") or hasattr(network, "pretrained_cfg")


def run_timm_model(network: nn.Module, images: Tensor, *, final_layers: bool) -> dict[Stage, Tensor]:
    """Return the last stages' maps, and a ViT's class token.

    With `final_layers`, stage -1 is what `forward_features` gives, which may include a last convolution or norm.
    """
    size, made_for = tuple(images.shape[2:]), fixed_size(network)
    try:
        return _stages(sized_for(network, images), images, final_layers)
    except (AssertionError, RuntimeError) as error:
        is_shape_error = type(error) in (AssertionError, RuntimeError)  # and no subclass, such as OutOfMemoryError
        if made_for is None or made_for == size or not is_shape_error:
            raise
        raise ValueError(
            f"This {type(network).__name__} was made for images of {made_for[-1]} px and fails on {list(size)} "
            f"({error}). Resize the images, or make it for their size: create_backbone(name, image_size={size[-1]})."
        ) from error


def fixed_size(network: nn.Module) -> tuple[int, ...] | None:
    """The height and width that a network's position embeddings or windows were made for, if it has any."""
    for module in network.modules():
        if isinstance(module, PatchEmbed) and module.img_size is not None:
            return tuple(module.img_size)
    settings = getattr(network, "pretrained_cfg", {})
    return tuple(settings["input_size"][1:]) if settings.get("fixed_input_size") else None


def sized_for(network: nn.Module, images: Tensor) -> nn.Module:
    """The network itself; or, for a timm model of another fixed size, one on the same weights that takes any size."""
    if not is_timm_model(network) or fixed_size(network) in (None, tuple(images.shape[2:])):
        return network
    return _for_any_size(network)


def _for_any_size(module: Any) -> Any:
    """Make a shallow copy, with the flags that timm sets when it builds a model for images of any size."""
    other = copy.copy(module)
    other._modules = {name: None if part is None else _for_any_size(part) for name, part in module._modules.items()}
    if isinstance(other, PatchEmbed):
        other.strict_img_size = False
    if hasattr(other, "dynamic_mask"):
        other.dynamic_mask = True
    if hasattr(other, "dynamic_img_size") and isinstance(getattr(other, "patch_embed", None), PatchEmbed):
        other.dynamic_img_size = True
        other.patch_embed.dynamic_img_pad = True
        other.patch_embed.flatten = False
        other.patch_embed.output_fmt = Format.NHWC
    return other


def _stages(network: Any, images: Tensor, final_layers: bool) -> dict[Stage, Tensor]:
    if hasattr(network, "forward_intermediates"):
        options = {"norm": not isinstance(network, Hiera | HieraDet), "output_fmt": "NCHW"}  # Hiera has no such norm
        if _has_prefix_tokens(type(network).forward_intermediates) and hasattr(network, "blocks"):
            return _transformer_stages(network, images, intermediates_only=True, **options)
        return _pyramid_stages(network, images, final_layers, **options)
    if hasattr(network, "forward_features"):
        return run_user_module(network.forward_features, images).stages
    widths = network.feature_info.channels()  # it was made with features_only, and returns a list of maps
    return {stage: _channels_first(maps, widths[stage]) for stage, maps in returned_stages(network(images)).items()}


def _pyramid_stages(network: Any, images: Tensor, final_layers: bool, **options: Any) -> dict[Stage, Tensor]:
    """The stages of a network whose maps shrink from one stage to the next, such as a ResNet or a Swin."""
    options["indices"] = min(MAX_STAGES, len(network.feature_info))
    if not final_layers:
        return numbered(network.forward_intermediates(images, intermediates_only=True, **options))
    final, maps = network.forward_intermediates(images, **options)
    if isinstance(final, Tensor) and final.ndim == 4:
        maps[-1] = _channels_first(final, network.num_features)
    elif isinstance(final, list) and final[-1].shape == maps[-1].flatten(2).shape:  # EfficientViM flattens its maps
        maps[-1] = final[-1].view_as(maps[-1])
    return numbered(maps)


def _transformer_stages(network: Any, images: Tensor, **options: Any) -> dict[Stage, Tensor]:
    block_of = stage_blocks(len(network.blocks))
    blocks = sorted(set(block_of.values()))
    token: dict[Stage, Tensor] = {}
    if getattr(network, "cls_token", None) is None:
        maps = network.forward_intermediates(images, blocks, **options)
    else:
        outputs = network.forward_intermediates(images, blocks, return_prefix_tokens=True, **options)
        maps, prefix_tokens = zip(*outputs, strict=True)
        token["token"] = prefix_tokens[-1][:, 0, :, None, None]
    return {stage: maps[blocks.index(block)] for stage, block in block_of.items()} | token


@cache
def _has_prefix_tokens(forward_intermediates: Any) -> bool:
    return "return_prefix_tokens" in inspect.signature(forward_intermediates).parameters


def _channels_first(maps: Tensor, width: int) -> Tensor:
    is_channels_last = maps.shape[1] != width and maps.shape[3] == width
    return maps.permute(0, 3, 1, 2) if is_channels_last else maps
