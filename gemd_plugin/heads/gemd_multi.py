"""GEMD-multi, which is this project's method and not the GEMD paper's.

1. An image is described by several parts of length 1: covariance roots of the stages under Gaussian windows, and one
   global part. Each further backbone adds its own parts. That is in stage_parts.py.
2. Each part gives a linear kernel. The kernels get weights that depend on the support set, in part_weights.py.
3. The logits come from ridge regression on the weighted sum of the kernels, in weighted_ridge.py.
4. Unlabelled images, or the queries themselves, can improve that regression by self-training.
"""

from collections.abc import Sequence
from typing import Annotated

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head
from gemd_plugin.errors import check_choice
from gemd_plugin.heads.part_weights import BackboneParts, Weighting
from gemd_plugin.heads.stage_parts import JoinedParts, StageParts
from gemd_plugin.heads.weighted_ridge import TransductiveRidge, WeightedRidge
from gemd_plugin.schemas import validated, whole


@declares(
    stages=("middle", -2, -1, "token"),
    class_token=True,
    several_backbones=True,
    local_features=True,
    unlabelled=True,
    batches=True,
    sharpness=20.0,
    tunable={"penalty": (0.002, 0.01, 0.05, 0.25, 1.0), "weighting_steps": (0, 3, 10)},
    former_defaults={"details": False, "leave_one_out": False},
)
def gemd_multi(
    in_channels: int | Sequence[int],
    *,
    dim: int | None = 256,
    iterations: int | None = 7,
    details: bool = True,
    penalty: float = 0.05,
    weighting_steps: int = 3,
    leave_one_out: bool = True,
    scale: float = 10.0,
    class_token: bool = False,
    further_backbones: Sequence[tuple[int, bool]] | None = None,
    transductive: bool = False,
) -> Head:
    """GEMD-multi (ours): covariance roots of three stages, weighted per episode, under ridge regression.

    This is our extension of GEMD-T, and has no paper. It joins covariance roots of the backbone's stages and one
    global vector, and weights these parts for each support set. It can read several backbones, and it can learn from
    unlabelled images.

    To get the answers of earlier releases, write gemd_multi:stages=[-2,-1],details=false,leave_one_out=false. On a ViT,
    add token to the stages.

    Args:
        dim: The number of channels of the last stage after a fixed projection. The stage before it keeps three quarters
            as many, and the details half. A further backbone keeps half of each. None keeps all channels.
        iterations: The Newton-Schulz iterations for the roots, from 1 to 20. None gives the exact roots.
        details: Whether to add parts that see the centre of each stage, and a part for the earliest stage.
        penalty: The ridge penalty, as a share of the mean of the kernel's diagonal.
        weighting_steps: How many steps move the parts' weights towards those that explain the support's labels best.
            With 0, the weights do not depend on the labels.
        leave_one_out: Whether to take `weighting_steps` further steps, towards the parts that best predict held-out
            support images.
        scale: A factor on the logits.
        class_token: Whether the last of the stages is a ViT's class token. A model sets this option for you.
        further_backbones: For each backbone after the first, its number of stages and its `class_token`. Their stages
            follow those of the first. A model sets this option for you.
        transductive: Whether to learn from the queries that are scored together. They should cover most classes.

    Examples:
        >>> stages = [torch.rand(4, 8, 10, 10), torch.rand(4, 16, 5, 5)]
        >>> head = gp.create_head("gemd_multi", (8, 16)).fit_(stages, [0, 1, 2, 3])
        >>> head(stages).argmax(1), head.state_["part_weights"].shape
        (tensor([0, 1, 2, 3]), torch.Size([5]))
    """
    for name, value in {"details": details, "leave_one_out": leave_one_out, "transductive": transductive}.items():
        check_choice(name, value, (False, True))
    widths = list(in_channels) if isinstance(in_channels, Sequence) else [in_channels]
    further = validated(list[tuple[Annotated[int, whole(1)], bool]], further_backbones or [], "further_backbones")
    start = len(widths) - sum(count for count, _ in further)
    if start < 1:
        raise ValueError(f"further_backbones={further} leaves none of the {len(widths)} stages to the first backbone.")
    backbones = [StageParts(widths[:start], dim, iterations, class_token, details)]
    further_dim = None if dim is None else max(dim // 2, 2)
    for count, has_token in further:
        backbones.append(StageParts(widths[start : start + count], further_dim, iterations, has_token, details))
        start += count

    descriptor = JoinedParts(backbones) if further else backbones[0]
    layout = [BackboneParts(len(parts.sizes), parts.main_parts, parts.class_token) for parts in backbones]
    ridge_class = TransductiveRidge if transductive else WeightedRidge
    return Head(
        in_channels,
        descriptor,
        ridge_class(descriptor.sizes, Weighting(layout, weighting_steps, leave_one_out), penalty, scale),
        transductive=bool(transductive),
        linear=not transductive,
        exportable=iterations is not None and not transductive,
    )
