"""The last maps of a timm model, whole or `features_only`."""

import copy
import inspect
from functools import cache
from typing import Any

from timm.layers import Format, PatchEmbed
from timm.models import Hiera
from timm.models.hieradet_sam2 import HieraDet
from torch import Tensor, nn

from gemd_plugin.abilities import Stage
from gemd_plugin.backbones.own_modules import DEPTH, numbered, own_stages, returned_stages


def is_timm_model(network: nn.Module) -> bool:
    return hasattr(network, "forward_intermediates") or hasattr(network, "pretrained_cfg")


def timm_stages(network: Any, images: Tensor, *, final_layers: bool) -> dict[Stage, Tensor]:
    """The last stages' maps and a ViT's class token. With `final_layers`, -1 is what `forward_features` gives."""
    size = tuple(images.shape[2:])
    made_for = fixed_size(network) or size
    try:
        return _stages(network if size == made_for else _for_any_size(network), images, final_layers)
    except (AssertionError, RuntimeError) as error:
        if size == made_for or type(error) not in (AssertionError, RuntimeError):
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


def _stages(network: Any, images: Tensor, final_layers: bool) -> dict[Stage, Tensor]:
    if not hasattr(network, "forward_intermediates"):
        if hasattr(network, "forward_features"):
            return own_stages(network.forward_features, images)
        stages = returned_stages(network(images))
        widths = network.feature_info.channels()
        return {stage: _channels_first(maps, widths[stage]) for stage, maps in stages.items()}
    options = {"norm": not isinstance(network, Hiera | HieraDet), "output_fmt": "NCHW"}  # they have no such norm
    if _has_tokens(type(network).forward_intermediates) and hasattr(network, "blocks"):
        return _token_stages(network, images, intermediates_only=True, **options)
    options["indices"] = min(DEPTH, len(network.feature_info))
    if not final_layers:
        return numbered(network.forward_intermediates(images, intermediates_only=True, **options))
    last, maps = network.forward_intermediates(images, **options)
    if isinstance(last, Tensor) and last.ndim == 4:
        maps[-1] = _channels_first(last, network.num_features)
    elif isinstance(last, list) and last[-1].shape == maps[-1].flatten(2).shape:  # EfficientViM's
        maps[-1] = last[-1].view_as(maps[-1])
    return numbered(maps)


@cache
def _has_tokens(forward_intermediates: Any) -> bool:
    return "return_prefix_tokens" in inspect.signature(forward_intermediates).parameters


def _token_stages(network: Any, images: Tensor, **options: Any) -> dict[Stage, Tensor]:
    """A plain ViT has one resolution throughout, so its stages are thirds of its depth."""
    depth = len(network.blocks)
    blocks = sorted({max(depth * third // DEPTH - 1, 0) for third in range(1, DEPTH + 1)})
    if getattr(network, "cls_token", None) is None:
        return numbered(network.forward_intermediates(images, blocks, **options))
    outputs = network.forward_intermediates(images, blocks, return_prefix_tokens=True, **options)
    return numbered([maps for maps, _ in outputs]) | {"token": outputs[-1][1][:, 0, :, None, None]}


def _channels_first(maps: Tensor, width: int) -> Tensor:
    return maps.permute(0, 3, 1, 2) if maps.shape[1] != width == maps.shape[3] else maps


def _for_any_size(module: Any) -> Any:
    """A network on the same weights, as if it had been built with timm's options for images of any size."""
    other = copy.copy(module)
    other._modules = {name: None if part is None else _for_any_size(part) for name, part in module._modules.items()}
    if isinstance(other, PatchEmbed):
        other.strict_img_size = False
    if hasattr(other, "dynamic_mask"):
        other.dynamic_mask = True
    if hasattr(other, "dynamic_img_size") and isinstance(getattr(other, "patch_embed", None), PatchEmbed):
        other.dynamic_img_size = other.patch_embed.dynamic_img_pad = True
        other.patch_embed.flatten, other.patch_embed.output_fmt = False, Format.NHWC
    return other
