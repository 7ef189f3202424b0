"""Backbones: any timm model or module, as a function from images to feature maps."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import timm
import torch
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn

from gemd_plugin.backbones import dinov2, resnets
from gemd_plugin.contract import Stage, evaluating
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DownloadError, check_choice

DEFAULT_BACKBONE = "resnet18.a1_in1k"
_DEPTH = 3  # how many of a network's last stages heads may read


class Backbone(nn.Module):
    """Images [N, 3, H, W] to the last feature maps [N, C, h, w].

    A user's `network` returns maps, flat vectors (taken as 1x1 maps), or a list of maps from first to last.

    Attributes:
        preprocessing: how a picture becomes this network's input.
        config: the arguments that make `create_backbone` rebuild it; None for a user's module.
        channels: the width of each stage that it offers.
    """

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, config: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.network, self.preprocessing, self.config = network, preprocessing, config
        self._channels: dict[Stage, int] | None = None

    @property
    def name(self) -> str:
        return self.config["name"] if self.config else type(self.network).__name__

    @property
    def channels(self) -> dict[Stage, int]:
        if self._channels is None:
            self._channels = self._probe()
        return self._channels

    @property
    def out_channels(self) -> int:
        return self.channels[-1]

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images)[-1]

    def stages(self, images: Tensor) -> dict[Stage, Tensor]:
        """The maps of the last stages (-1 is the last), and a ViT's class "token" as a 1x1 map."""
        if not isinstance(images, Tensor) or (self.config and (images.ndim != 4 or not images.is_floating_point())):
            found = f"{images.dtype} {list(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
            raise ValueError(f"images must be a floating-point tensor [N, 3, H, W], not {found}.")
        if self.config and images.shape[1] != (expected := self._input_channels()):
            if images.shape[1] != 1:
                raise ValueError(f"images must have shape [N, {expected}, H, W], not {list(images.shape)}.")
            images = images.expand(-1, expected, -1, -1)  # grey, as learn2learn's Omniglot comes
        maps, token = self._run(images)
        found_stages: dict[Stage, Tensor] = dict(enumerate(maps[-_DEPTH:], -len(maps[-_DEPTH:])))
        return found_stages if token is None else found_stages | {"token": token[:, :, None, None]}

    def _run(self, images: Tensor) -> tuple[list[Tensor], Tensor | None]:
        network: Any = self.network
        if not hasattr(network, "forward_intermediates"):
            output = network.forward_features(images) if hasattr(network, "pretrained_cfg") else network(images)
            return [_as_maps(maps) for maps in (output if isinstance(output, list | tuple) else [output])], None
        options = {"norm": True, "output_fmt": "NCHW", "intermediates_only": True}
        if not _has_tokens(network):
            return network.forward_intermediates(images, min(_DEPTH, len(network.feature_info)), **options), None
        depth = len(network.blocks)
        blocks = sorted({max(depth * third // _DEPTH - 1, 0) for third in range(1, _DEPTH + 1)})
        if getattr(network, "cls_token", None) is None:
            return network.forward_intermediates(images, blocks, **options), None
        outputs = network.forward_intermediates(images, blocks, return_prefix_tokens=True, **options)
        return [maps for maps, _ in outputs], outputs[-1][1][:, 0]

    def place(self, device: torch.device) -> None:
        """Move to `device`, in the layout that convolutions are fastest in. A user's module keeps its layout."""
        self.to(device)
        if self.config:
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepared(self, images: Tensor) -> Tensor:
        """Images [N, 3, H, W] with the device, dtype and layout of the weights."""
        images = images.to(next(self.parameters(), images))
        if self._input_channels() == 1:
            images = images.mean(1, keepdim=True)
        return images.contiguous(memory_format=torch.channels_last if self.config else torch.contiguous_format)

    def blank_image(self) -> Tensor:
        size = self.preprocessing.size
        return self.prepared(torch.zeros(1, self._input_channels(), size, size, device="cpu"))

    def _input_channels(self) -> int:
        if self.config:
            return self.config.get("in_chans", 3)
        first = next((module for module in self.modules() if isinstance(module, nn.Conv2d)), None)
        return 1 if first is not None and first.in_channels == 1 else 3

    def _probe(self) -> dict[Stage, int]:
        """The stages' widths, from one blank image that leaves no trace in BatchNorm's statistics."""
        blank = self.blank_image()
        try:
            with evaluating(self):
                return {stage: maps.shape[1] for stage, maps in self.stages(blank).items()}
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"The backbone {self.name} fails on an image of shape {list(blank.shape[1:])}: {error}. Set an "
                "image_size that it takes, or make the head with create_head(name, in_channels=...)."
            ) from error


def _has_tokens(network: nn.Module) -> bool:
    """Whether it is a plain ViT: one resolution throughout, so its stages are thirds of its depth."""
    parameters = inspect.signature(network.forward_intermediates).parameters  # type: ignore[arg-type]
    return "return_prefix_tokens" in parameters and hasattr(network, "blocks")


def _as_maps(output: object) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"A backbone must return maps [N, C, H, W] or vectors [N, C], not {found}.")
    return output if output.ndim == 4 else output[:, :, None, None]


def create_backbone(
    name: str | nn.Module,
    pretrained: bool | None = None,
    *,
    image_size: int | None = None,
    downsample: str | None = None,
    **timm_options: Any,
) -> Backbone:
    """A backbone from a timm name, "resnet12", "resnet18_meta_dataset", "facebook/dinov2-small" or a module.

    Args:
        pretrained: download weights. By default only where the name picks them, as "resnet18.a1_in1k" does.
        image_size: the side of the input, if not the network's own.
        downsample: what becomes of a ResNet's last down-sampling. "remove" is the papers' and the default for
            untrained ones; "dilate", the default for pretrained ones, gives the same map size and keeps the
            learned function; "keep", the default for other networks, leaves it.
    """
    if isinstance(name, nn.Module):
        if pretrained or downsample or timm_options:
            raise ValueError("pretrained, downsample and timm's options apply to a backbone's name, not to a module.")
        backbone = name if isinstance(name, Backbone) else Backbone(name, _preprocessing(name))
        if image_size is not None:
            backbone.preprocessing = replace(backbone.preprocessing, size=image_size)
        return backbone
    _check_name(name)
    if image_size is not None:
        Preprocessing(size=image_size)
    pretrained = ("." in name or "/" in name) if pretrained is None else pretrained
    if pretrained and not has_weights(name):
        raise ValueError(
            f"No pretrained weights exist for {name!r}. Train it with `gemd pretrain`, or use {DEFAULT_BACKBONE}."
        )
    network, downsample = _build(name, pretrained, image_size, downsample, timm_options)
    preprocessing = _preprocessing(network, dinov2.SETTINGS if name in dinov2.ARCHITECTURES else None)
    if image_size is not None:
        preprocessing = replace(preprocessing, size=image_size)
    config = {"name": name, "image_size": image_size, "downsample": downsample, **timm_options}
    return Backbone(network, preprocessing, config)


def frozen_backbone(name: str | nn.Module, *, image_size: int | None = None, **options: Any) -> Backbone:
    """A backbone to use as it is: with its weights wherever some exist, otherwise seeded and with a warning."""
    if isinstance(name, nn.Module):
        return create_backbone(name, image_size=image_size, **options)
    _check_name(name)
    pretrained = options.pop("pretrained", None)
    if pretrained is None and not (pretrained := has_weights(name)):
        warnings.warn(f"{name} has no pretrained weights, so its features are random. Give a checkpoint.", stacklevel=2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return create_backbone(name, pretrained, image_size=image_size, **options)


def has_weights(name: str) -> bool:
    if "/" in name:
        return True
    settings = timm.models.get_pretrained_cfg(name)
    return settings is not None and bool(settings.has_weights)


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise ValueError(f"backbone must be a name or a torch.nn.Module, not {type(name).__name__}.")
    if name in dinov2.ARCHITECTURES or name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return
    if not timm.is_model(name) or ("." in name and name not in timm.list_models(name, include_tags=True)):
        near = get_close_matches(name, [*timm.list_models(), *timm.list_pretrained(), *dinov2.ARCHITECTURES])
        hint = f" Did you mean {' or '.join(near)}?" if near else ""
        raise ValueError(f"Unknown backbone {name!r}.{hint} timm.list_models() gives the names.")


def _build(
    name: str, pretrained: bool, image_size: int | None, downsample: str | None, options: dict[str, Any]
) -> tuple[nn.Module, str]:
    architecture = dinov2.ARCHITECTURES.get(name, name)
    options = {"num_classes": 0, **options}
    try:
        with torch.device("meta"):  # a weightless copy tells which options this architecture takes
            outline = timm.create_model(architecture, **options)
    except TypeError as error:
        raise ValueError(f"The backbone {name} does not take these options: {error}") from error
    except Exception as error:
        if ":" in name:
            raise _download_error(name, error) from error
        outline = timm.create_model(architecture, **options)  # some constructors read their tensors

    if isinstance(outline, resnets.ResNet12):
        choices: Sequence[str] = ("remove", "keep")
    elif isinstance(outline, ResNet):
        choices = ("dilate", "remove", "keep") if pretrained else ("remove", "dilate", "keep")
    else:
        choices = ("keep",)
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

    try:
        network = timm.create_model(architecture, pretrained and name == architecture, **options)
        if pretrained and name != architecture:
            network.load_state_dict(dinov2.download_weights(name))
    except Exception as error:  # the hub's clients raise many unrelated kinds
        if not pretrained:
            raise
        raise _download_error(name, error) from error
    if downsample == "remove" and isinstance(network, ResNet):
        for module in network.get_submodule("layer4.0").modules():
            if isinstance(module, nn.AvgPool2d):
                module.kernel_size = module.stride = 1
            elif hasattr(module, "stride"):
                module.stride = (1, 1) if isinstance(module, nn.Conv2d) else 1  # type: ignore[assignment]
    return network, downsample


def _download_error(name: str, error: Exception) -> DownloadError:
    reason = str(error).strip().partition("\n")[0][:200]
    return DownloadError(
        f"Could not get the weights of {name} ({type(error).__name__}: {reason}). Check the connection to "
        "huggingface.co, copy a filled Hugging Face cache to $HF_HOME, or use a local checkpoint."
    )


def _preprocessing(network: nn.Module, overrides: dict[str, Any] | None = None) -> Preprocessing:
    """A timm model's own; Meta-Dataset's for any other module."""
    settings = getattr(network, "pretrained_cfg", None)
    if not isinstance(settings, dict):
        return Preprocessing()
    settings = settings | (overrides or {})
    return Preprocessing(
        size=settings["input_size"][-1],
        resize="stretch" if isinstance(network, resnets.MetaDatasetResNet18) else "crop",
        crop_fraction=settings.get("crop_pct") or 0.875,
        interpolation=settings.get("interpolation", "bicubic"),
        mean=settings["mean"],
        std=settings["std"],
    )
