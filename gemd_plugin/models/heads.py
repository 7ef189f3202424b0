"""Making a head that fits a backbone, and carrying images to it."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from gemd_plugin.abilities import Stage
from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.contract import Head, Maps
from gemd_plugin.errors import check_choice
from gemd_plugin.finetuning.task_adapters import has_alignment, own_reduction
from gemd_plugin.plugins import create_head, head_abilities, head_options
from gemd_plugin.specs import parse_spec

_REDUCTION_OPTIONS = ("dim", "reduction")


class Stages(Protocol):
    """What a head is sized for: a backbone, or features that were computed elsewhere."""

    @property
    def name(self) -> str: ...

    @property
    def channels(self) -> Mapping[Stage, int]: ...


def build_head(spec: str, backbone: Stages, **options: Any) -> Head:
    """The head that `spec` names, sized for `backbone`. Any head takes the option `stages`: the outputs it reads."""
    name, typed = parse_spec(spec)
    options = typed | options
    stages = _stages(name, backbone, options.pop("stages", None))
    if head_abilities(name).stages is not None and "class_token" in head_options(name):
        stages.sort(key=lambda stage: stage == "token")
        options["class_token"] = "token" in stages
    head = create_head(name, [backbone.channels[stage] for stage in stages], **options)
    head.stages, head.options["stages"] = tuple(stages), stages
    if not isinstance(backbone, Backbone):
        return head
    if backbone.positions > 1 and head.views is None and -1 in stages:
        head.check_positions(backbone.positions)
    if head.abilities.local_features and not backbone.has_maps:
        warnings.warn(
            f"{name} needs feature maps, but none were found in {backbone.name}, so it gets 1x1 maps and can do no "
            "better than a pooled head. Give a module that returns maps [N, C, H, W], or choose protonet or rfs.",
            stacklevel=3,
        )
    return head


def _stages(name: str, backbone: Stages, chosen: Stage | Sequence[Stage] | None) -> list[Stage]:
    if chosen is None:
        abilities = head_abilities(name)
        if abilities.pooled and "vector" in backbone.channels:
            return ["vector"]
        return [stage for stage in abilities.stages or (-1,) if stage in backbone.channels]
    stages: list[Any] = list(chosen) if isinstance(chosen, list | tuple) else [chosen]
    for stage in stages:
        check_choice(f"stage of {backbone.name}", stage, backbone.channels)
    return stages


def inherit_head(spec: str, backbone: Stages, trained: Head | None, **options: Any) -> Head:
    """`build_head`, taking over what fits of a head that was `trained` with this backbone.

    A head of the same name gets its options and weights. Any head gets its alignment, and see `inherits_reduction`.
    """
    if trained is None:
        return build_head(spec, backbone, **options)
    name, typed = parse_spec(spec)
    options = typed | options
    inherited = dict(trained.options) if trained.name == name else {}
    if _is_learned(own_reduction(trained)):
        inherited = {key: value for key, value in inherited.items() if key not in _REDUCTION_OPTIONS}
    if shared := inherits_reduction(spec, trained, **options):
        inherited |= _reduction_options(trained) | {"stages": list(trained.stages)}
    head = build_head(name, backbone, **inherited | options)

    if trained.name == name:
        own = head.state_dict()
        fitting = {
            key: value
            for key, value in trained.state_dict().items()
            if key in own and own[key].shape == value.shape and not key.startswith("reduction.")
        }
        head.load_state_dict(fitting, strict=False)
    if shared:
        head.reduction.load_state_dict(own_reduction(trained).state_dict())
    if has_alignment(trained) and head.stages == trained.stages:
        head.reduction = nn.Sequential(copy.deepcopy(next(trained.reduction.children())), head.reduction)
    return head


def inherits_reduction(spec: str, trained: Head | None, **options: Any) -> bool:
    """Whether the head of `spec` takes over a learned reduction. Another `dim`, `reduction` or `stages` opts out."""
    name, typed = parse_spec(spec)
    if trained is None or not _is_learned(own_reduction(trained)):
        return False
    takes_one = set(_REDUCTION_OPTIONS) <= head_options(name).keys() and (
        name == trained.name or (head_abilities(name).stages is None and trained.abilities.stages is None)
    )
    asked = typed | options
    agrees = all(asked.get(key, value) == value for key, value in _reduction_options(trained).items())
    return takes_one and agrees and "stages" not in asked


def _is_learned(reduction: nn.Module) -> bool:
    return next(reduction.parameters(), None) is not None


def _reduction_options(head: Head) -> dict[str, Any]:
    return {key: head.options[key] for key in _REDUCTION_OPTIONS if key in head.options}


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
    if isinstance(head.in_channels, Sequence):
        return maps
    if head.stages == ("vector",) and all(tensor.numel() == 1 for tensor in head.state_dict().values()):
        head.in_channels = maps[0].shape[1]  # a flattened map grows with the images, and no weight is sized for it
    return maps[0]
