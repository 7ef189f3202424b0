"""A backbone's outputs, by stage: -1 is the last feature maps, -2 the maps before, and so on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gemd_plugin.abilities import Stage

MAX_STAGES = 3
"""How many of a network's last stages a head may read."""


@dataclass(frozen=True)
class Outputs:
    """The result of one pass through a network.

    Attributes:
        stages: Maps [N, C, h, w] for each stage. Vectors are given as 1x1 maps.
        caveats: For a stage that is not quite what the network itself computes, a sentence that says how it differs.
        vector_error: If the layers after the last maps failed on these images, the reason. There is no "vector" then.
    """

    stages: dict[Stage, Tensor]
    caveats: dict[Stage, str] = field(default_factory=dict)
    vector_error: str | None = None


def numbered(maps: Sequence[Tensor]) -> dict[Stage, Tensor]:
    """Give the last of the maps, which are listed from first to last, their negative stage numbers."""
    last = maps[-MAX_STAGES:]
    return dict(enumerate(last, start=-len(last)))


def stage_blocks(depth: int) -> dict[Stage, int]:
    """The index of the block with which each stage of a plain ViT ends.

    It keeps one resolution, so its stages end after one third, two thirds and all of its blocks.
    """
    ends = sorted({max(depth * part // MAX_STAGES - 1, 0) for part in range(1, MAX_STAGES + 1)})
    blocks: dict[Stage, int] = dict(enumerate(ends, start=-len(ends)))
    if len(ends) == MAX_STAGES:
        blocks["middle"] = depth // 2 - 1
    return blocks


def returned_stages(output: object) -> dict[Stage, Tensor]:
    """Read what a module returned: maps, vectors, or a list or dictionary of those from first to last."""
    if isinstance(output, Mapping):
        output = list(output.values())
    maps = []
    for tensor in output if isinstance(output, list | tuple) else [output]:
        if not isinstance(tensor, Tensor) or tensor.ndim not in (2, 4):
            found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"A backbone must return maps [N, C, H, W] or vectors [N, C], not {found}.")
        maps.append(tensor if tensor.ndim == 4 else tensor[:, :, None, None])
    return numbered(maps)
