"""Several backbones as one. They see the same picture, and a head reads the stages of all of them."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.abilities import Stage, stage_of_backbone
from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.backbones.names import JOINED_NAME_IN_FILES
from gemd_plugin.backbones.stages import Outputs


class JoinedBackbone(Backbone):
    """Takes the input of its first member. The stages of the others have names such as "2:-1" and "2:token".

    Args:
        members: Backbones that were built from names.
        sizes: For each member, the side in pixels to which its images are resized, or `None` to leave them as they are.
    """

    def __init__(self, members: Sequence[Backbone], sizes: Sequence[int | None], name: str | None = None) -> None:
        if len(members) < 2:
            raise ValueError("A list of backbones needs at least two. Give a single backbone without the list.")
        for member in members:
            if not member.is_built_from_name or isinstance(member, JoinedBackbone):
                raise ValueError(
                    f"Only backbones that have a name or a path can be joined, and {member.name} is not one."
                )
        stored = [
            {
                "config": member.config,
                "revision": member.revision,
                "preprocessing": asdict(member.preprocessing),
                "size": size,
            }
            for member, size in zip(members, sizes, strict=True)
        ]
        config = {"name": JOINED_NAME_IN_FILES, "members": stored}
        name = name or "+".join(
            member.name if size is None else f"{member.name}@{size}"
            for member, size in zip(members, sizes, strict=True)
        )
        super().__init__(nn.ModuleList(members), members[0].preprocessing, config, name=name)
        self._sizes = list(sizes)
        self.pretrained_weights = "+".join(filter(None, (member.pretrained_weights for member in members))) or None

    @property
    def members(self) -> list[Backbone]:
        return [member for member in self.network.children() if isinstance(member, Backbone)]

    def with_layer(self, layer: str) -> Backbone:
        raise ValueError(
            f"layer cannot apply to {self.name}, which is several backbones. Make each with create_backbone(name, "
            "layer=...), and give the list of them."
        )

    @property
    def _is_watched(self) -> bool:
        return False

    def _run(self, images: Tensor) -> Outputs:
        stages: dict[Stage, Tensor] = {}
        given = self.members[0].preprocessing
        for number, (member, size) in enumerate(zip(self.members, self._sizes, strict=True), start=1):
            own_images = images if size is None else _resized(images, size)
            if (member.preprocessing.mean, member.preprocessing.std) != (given.mean, given.std):
                own_images = member.preprocessing.normalise(given.unnormalise(own_images))
            for stage, maps in member.stages(member.with_its_channels(own_images)).items():
                stages[stage_of_backbone(number, stage)] = maps
        return Outputs(stages)


def _resized(images: Tensor, size: int) -> Tensor:
    """Resize [N, C, H, W] bilinearly with antialiasing. Two matrix products do it, because ONNX exports those."""
    height, width = images.shape[2:]
    if height == width == size:
        return images
    return _resizing_matrix(height, size).to(images) @ images @ _resizing_matrix(width, size).to(images).T


def _resizing_matrix(side: int, size: int) -> Tensor:
    """Return [size, side]. Each row is a triangle around the centre of one new pixel, and sums to 1."""
    old = torch.arange(side, device="cpu") + 0.5
    new = (torch.arange(size, device="cpu") + 0.5) * side / size
    triangles = (1 - (new[:, None] - old).abs() / max(side / size, 1)).clamp_min(0)
    return F.normalize(triangles, p=1)
