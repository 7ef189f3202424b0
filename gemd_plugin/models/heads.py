"""Making a head for a backbone, and passing the backbone's outputs to it."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from gemd_plugin.abilities import Abilities, Stage
from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.contract import Head, Maps
from gemd_plugin.errors import ModelWarning, check_choice
from gemd_plugin.plugins import create_head, head_abilities
from gemd_plugin.specs import Spec


class StageSource(Protocol):
    """What a head gets its maps from: a backbone, or a file of ready features."""

    @property
    def name(self) -> str: ...

    @property
    def channels(self) -> Mapping[Stage, int]: ...


def build_head(spec: Spec, source: StageSource) -> Head:
    """Make the head that `spec` names, with the widths of `source`.

    Besides its own options, every head takes the option `stages`: the outputs of `source` that it reads.
    """
    abilities, options = head_abilities(spec.name), dict(spec.options)
    stages = _stages_to_read(abilities, source, options.pop("stages", None))
    if abilities.class_token:
        stages.sort(key=lambda stage: stage == "token")  # the token goes last
        options["class_token"] = "token" in stages
    head = create_head(spec.name, [source.channels[stage] for stage in stages], **options)
    head.stages = tuple(stages)
    head.options["stages"] = stages
    if isinstance(source, Backbone):
        _check_maps(head, source)
    return head


def _stages_to_read(abilities: Abilities, source: StageSource, chosen: Stage | Sequence[Stage] | None) -> list[Stage]:
    if chosen is not None:
        stages: list[Any] = list(chosen) if isinstance(chosen, list | tuple) else [chosen]
        for stage in stages:
            check_choice(f"stage of {source.name}", stage, source.channels)
        return stages
    if abilities.pooled and "vector" in source.channels:
        return ["vector"]
    return [stage for stage in abilities.stages or (-1,) if stage in source.channels]


def _check_maps(head: Head, backbone: Backbone) -> None:
    """Refuse maps that are too large for the head before any work, and warn if it needs maps and there are none."""
    if backbone.positions > 1 and head.views is None and -1 in head.stages:
        head.check_positions(backbone.positions)
    if head.abilities.local_features and not backbone.has_maps:
        warnings.warn(
            f"{head.name} needs feature maps, but none were found in {backbone.name}, so it gets 1x1 maps and can do "
            "no better than a pooled head. Give a module that returns maps [N, C, H, W], or choose protonet or rfs.",
            ModelWarning,
            stacklevel=4,
        )


def choose_stage(head: Head, backbone: Backbone) -> None:
    """Point a ready-made head at the vector that a user's module returns, if it was sized for that."""
    if head.stages not in ((-1,), ("vector",)) or "stages" in head.options:
        return
    head.stages = (-1,)
    if backbone.config is not None:
        return
    try:
        widths = backbone.channels
    except ValueError:  # it takes other inputs than images, which is why the head came ready-made
        return
    pooled = head.abilities.pooled
    if "vector" in widths and (
        head.in_channels not in (widths[-1], (widths[-1],)) or (pooled and head.in_channels == widths["vector"])
    ):
        head.stages = ("vector",)


def run_backbone(backbone: Backbone, images: Tensor, views: nn.Module | None) -> dict[Stage, Tensor]:
    """The backbone's stages. With `views`, each crop's mean is one position of a map [N, C, V, 1]."""
    if views is None:
        return backbone.stages(images)
    crops = views(images)
    return {
        stage: maps.mean((2, 3)).unflatten(0, crops.shape[:2]).mT[..., None]
        for stage, maps in backbone.stages(crops.flatten(0, 1)).items()
    }


def maps_for(head: Head, stages: Mapping[Stage, Tensor]) -> Maps:
    """The stages that `head` reads, in the form that it takes."""
    missing = [stage for stage in head.stages if stage not in stages]
    if missing:
        raise ValueError(f"The head reads the stages {list(head.stages)}, but the backbone offers {list(stages)}.")
    maps = [stages[stage] for stage in head.stages]
    return maps if isinstance(head.in_channels, Sequence) else maps[0]
