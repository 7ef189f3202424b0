"""Making a head for a backbone, and passing the backbone's outputs to it."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol

from torch import Tensor, nn

from gemd_plugin.abilities import Abilities, Stage, backbone_number, offered_stages
from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.backbones.joined import JoinedBackbone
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
        stages.sort(key=_is_token)  # the token goes last
    if abilities.several_backbones:
        stages.sort(key=backbone_number)
    _check_backbones(spec.name, source, stages)
    first = [stage for stage in stages if backbone_number(stage) == 1]
    further = [list(group) for number, group in groupby(stages, backbone_number) if number > 1]
    if abilities.class_token:
        options["class_token"] = any(map(_is_token, first if abilities.several_backbones else stages))
    if abilities.several_backbones:
        options["further_backbones"] = [[len(group), _is_token(group[-1])] for group in further] or None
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
    backbones = range(1, _backbone_count(source) + 1) if abilities.several_backbones else [1]
    declared = abilities.stages or (-1,)
    return [stage for number in backbones for stage in offered_stages(declared, source.channels, number)]


def _backbone_count(source: StageSource) -> int:
    return max(map(backbone_number, source.channels))


def _is_token(stage: Stage) -> bool:
    return str(stage).endswith("token")


def _check_backbones(head: str, source: StageSource, stages: Sequence[Stage]) -> None:
    """Refuse a model that would run a backbone, and report its name, although the head does not read it."""
    count, read = _backbone_count(source), set(map(backbone_number, stages))
    if count > 1 and len(read) < count:
        raise ValueError(
            f"{head} would not read all the backbones of {source.name}. Give it one backbone, or choose a head that "
            "reads several, such as gemd_multi without the option stages."
        )


def _check_maps(head: Head, backbone: Backbone) -> None:
    """Before any work, refuse maps that are too large for the head, and warn if they are not what it needs."""
    if backbone.positions > 1 and head.views is None and -1 in head.stages:
        head.check_positions(backbone.positions)
    if head.abilities.local_features and not backbone.has_maps:
        warnings.warn(
            f"{head.name} needs feature maps, but none were found in {backbone.name}, so it gets 1x1 maps and can do "
            "no better than a pooled head. Give a module that returns maps [N, C, H, W], or choose protonet or rfs.",
            ModelWarning,
            stacklevel=4,
        )
    if -1 in head.stages:  # "vector" is checked when images come, because they may have another size
        backbone.check_stages([-1])


def attach_head(head: Head, backbone: Backbone) -> Head:
    """Prepare a head that the user has made herself: decide whether it reads the last maps or the module's vector."""
    if isinstance(backbone, JoinedBackbone):
        _check_backbones(head.name or "This head", backbone, head.stages)
    if head.stages not in ((-1,), ("vector",)) or "stages" in head.options:
        return head
    head.stages = (-1,)
    if backbone.is_built_from_name:  # only a user's module has a vector
        return head
    try:
        widths = backbone.channels
    except ValueError:  # the module takes other inputs than images, which is why the user has made the head
        return head
    fits_maps = head.in_channels in (widths[-1], (widths[-1],))
    prefers_vector = head.abilities.pooled and head.in_channels == widths.get("vector")
    if "vector" in widths and (prefers_vector or not fits_maps):
        head.stages = ("vector",)
    else:
        backbone.check_stages([-1])
    return head


def run_backbone(
    backbone: Backbone, images: Tensor, views: nn.Module | None, needed: Sequence[Stage] = ()
) -> dict[Stage, Tensor]:
    """Call `Backbone.stages`. With a head's `views`, the mean of each of V crops is a position of maps [N, C, V, 1]."""
    if views is None:
        return backbone.stages(images, needed)
    crops = views(images)
    stages = backbone.stages(crops.flatten(0, 1), needed)
    return {stage: maps.mean((2, 3)).unflatten(0, crops.shape[:2]).mT[..., None] for stage, maps in stages.items()}


def maps_for(head: Head, stages: Mapping[Stage, Tensor]) -> Maps:
    """Pick the stages that `head` reads: one tensor, or a list if its `in_channels` is a sequence."""
    if any(stage not in stages for stage in head.stages):
        raise ValueError(f"The head reads the stages {list(head.stages)}, but the backbone offers {list(stages)}.")
    maps = [stages[stage] for stage in head.stages]
    return maps if isinstance(head.in_channels, Sequence) else maps[0]
