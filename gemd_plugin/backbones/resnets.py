"""The two ResNets of the few-shot literature, registered with timm, and the removal of a ResNet's last stride."""

from collections.abc import Sequence
from typing import Any

from timm.models import build_model_with_cfg, register_model
from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn

from gemd_plugin.errors import check_integer


class Block(nn.Module):
    """Three 3x3 convolutions beside a 1x1 shortcut, then 2x2 max-pooling. Keys match the papers' checkpoints."""

    def __init__(self, in_channels: int, width: int, *, pool: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(in_channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(nn.Conv2d(in_channels, width, 1, bias=False), nn.BatchNorm2d(width))
        self.activation = nn.LeakyReLU(0.1, inplace=True)
        self.pool = nn.MaxPool2d(2) if pool else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.activation(self.bn1(self.conv1(maps)))
        branch = self.activation(self.bn2(self.conv2(branch)))
        return self.pool(self.activation(self.bn3(self.conv3(branch)) + self.downsample(maps)))


class ResNet12(nn.Module):
    """Four blocks that turn an image of 84 px into maps of 640x10x10, or of 640x5x5 with `last_pool`.

    Args:
        num_classes: If it is not 0, `forward` ends with a linear layer on the mean of the maps.
        pools: How many of the first blocks pool, or a flag for each block. Fewer keep more of a small image.
    """

    def __init__(
        self,
        widths: Sequence[int] = (64, 160, 320, 640),
        last_pool: bool = False,
        in_chans: int = 3,
        num_classes: int = 0,
        pools: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if pools is None or isinstance(pools, int):
            count = pools
            if count is None:
                count = len(widths) if last_pool else len(widths) - 1
            check_integer("pools", count, 0, len(widths))
            pools = [block < count for block in range(len(widths))]
        if len(pools) != len(widths):
            raise ValueError(f"pools must be a number, or one flag for each of the {len(widths)} blocks, not {pools}.")
        self.feature_info = []
        for number, (before, width) in enumerate(zip((in_chans, *widths), widths, strict=False), 1):
            self.add_module(f"layer{number}", nn.Sequential(Block(before, width, pool=bool(pools[number - 1]))))
            self.feature_info.append(
                {"num_chs": width, "reduction": 2 ** sum(pools[:number]), "module": f"layer{number}"}
            )
        self.num_features, self.num_classes = widths[-1], num_classes
        self.classifier = nn.Linear(widths[-1], num_classes) if num_classes else nn.Identity()
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="leaky_relu")

    def forward_intermediates(self, images: Tensor, indices: int, intermediates_only: bool = False, **_: Any) -> Any:
        """timm's interface: return the last maps, and a list of the maps of the last `indices` stages."""
        maps = [images]
        for stage in self.feature_info:
            maps.append(self.get_submodule(str(stage["module"]))(maps[-1]))
        return maps[-indices:] if intermediates_only else (maps[-1], maps[-indices:])

    def forward_features(self, images: Tensor) -> Tensor:
        return self.forward_intermediates(images, 1)[0]

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.forward_features(images).mean((2, 3)))


def _settings(mean: tuple[float, ...], std: tuple[float, ...], crop_pct: float, crop_mode: str) -> dict[str, Any]:
    shared = {"input_size": (3, 84, 84), "interpolation": "bilinear", "num_classes": 0}
    return shared | {"mean": mean, "std": std, "crop_pct": crop_pct, "crop_mode": crop_mode}


@register_model
def resnet12(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    kwargs["pretrained_cfg"] = _settings((0.472, 0.453, 0.410), (0.277, 0.268, 0.285), 84 / 92, "center")
    return build_model_with_cfg(ResNet12, "resnet12", pretrained, feature_cfg={"out_indices": (0, 1, 2, 3)}, **kwargs)


class MetaDatasetResNet18(ResNet):
    """ResNet-18 with a 5x5 stem and no max-pooling. At 84 px its maps are 512x6x6, or 11x11 without the last stride."""

    def __init__(self, stem_padding: int = 1, **kwargs: Any) -> None:
        super().__init__(BasicBlock, (2, 2, 2, 2), **kwargs)  # type: ignore[arg-type]
        stem = nn.Conv2d(kwargs.get("in_chans", 3), 64, 5, stride=2, padding=stem_padding, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        self.add_module("conv1", stem)
        self.add_module("maxpool", nn.Identity())
        for number, stage in enumerate(self.feature_info[1:], 1):
            stage["reduction"] = min(2**number, kwargs.get("output_stride", 32) // 2)


@register_model
def resnet18_meta_dataset(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    kwargs["pretrained_cfg"] = _settings((0.5, 0.5, 0.5), (0.5, 0.5, 0.5), 1.0, "squash")
    return build_model_with_cfg(MetaDatasetResNet18, "resnet18_meta_dataset", pretrained, **kwargs)


def remove_last_stride(network: ResNet) -> None:
    """Make the last stage keep its input's resolution."""
    module: Any
    for module in network.get_submodule("layer4.0").modules():
        if isinstance(module, nn.Conv2d):
            module.stride = (1, 1)
        elif isinstance(module, nn.AvgPool2d) and module.padding:  # smoothing, as in Res2Net and ResNeSt
            module.stride = 1
        elif isinstance(module, nn.AvgPool2d):  # on the shortcut
            module.kernel_size = module.stride = 1
        elif hasattr(module, "stride"):
            module.stride = 1
