"""Making a head that fits a backbone, and carrying images to it."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gemd_plugin.backbones.create import Backbone
from gemd_plugin.contract import Head, Maps, Stage
from gemd_plugin.errors import check_choice
from gemd_plugin.plugins import create_head, head_abilities, head_options

_WORDS = {"none": None, "null": None, "true": True, "false": False}


def parse_spec(text: str) -> tuple[str, dict[str, Any]]:
    """Split "name:option=value,..." into the name and its options. Values are Python literals or bare words."""
    name, _, listed = text.partition(":")
    options = {}
    for item in filter(str.strip, re.split(r",(?![^\[(]*[\])])", listed)):
        option, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not option or option in options:
            raise ValueError(
                f"Cannot read {item!r} in {text!r}. Write name:option=value,option=value, each option once."
            )
        options[option] = _parse_value(value)
    return name.strip(), options


def _parse_value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text[:1] in ("[", "(") and text[-1:] in ("]", ")"):
        return [_parse_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def build_head(spec: str, backbone: Backbone, trained: Head | None = None, **options: Any) -> Head:
    """The head that `spec` names, sized for `backbone`. Any head takes the option `stages`: the outputs it reads.

    A `trained` head of the same name passes on its options and weights. One of another name passes on its
    learned reduction, if the new head takes one. Setting `dim` to another width opts out of that reduction.
    """
    name, typed = parse_spec(spec)
    options = typed | options
    declared = head_abilities(name).stages
    several = declared is not None
    same = trained is not None and trained.name == name
    learned = trained is not None and any(True for _ in trained.reduction.parameters())
    shares = learned and {"dim", "reduction"} <= head_options(name).keys() and "stages" not in options
    inherited: dict[str, Any] = {}
    if trained is not None:
        reduction: dict[str, Any] = {
            key: trained.options[key] for key in ("dim", "reduction") if key in trained.options
        }
        shares = shares and all(options.get(key, value) == value for key, value in reduction.items())
        if same:
            inherited = {key: value for key, value in trained.options.items() if not (learned and key in reduction)}
        inherited |= reduction if shares else {}
    options = inherited | options

    chosen = options.pop("stages", None)
    if chosen is None:
        stages = [stage for stage in declared or (-1,) if stage in backbone.channels]
    else:
        stages = list(chosen) if isinstance(chosen, list | tuple) else [chosen]
        for stage in stages:
            check_choice(f"stage of {backbone.name}", stage, backbone.channels)
    if several and "class_token" in head_options(name):
        stages.sort(key=lambda stage: stage == "token")
        options["class_token"] = "token" in stages
    head = create_head(name, [backbone.channels[stage] for stage in stages], **options)
    head.stages = tuple(stages)
    head.options["stages"] = stages

    if trained is not None and shares:
        head.reduction.load_state_dict(trained.reduction.state_dict())
    if trained is not None and same:
        own = head.state_dict()
        head.load_state_dict(
            {
                key: value
                for key, value in trained.state_dict().items()
                if key in own
                and own[key].shape == value.shape
                and (shares or not learned or not key.startswith("reduction."))
            },
            strict=False,
        )
    return head


def run_backbone(backbone: Backbone, images: Tensor, views: nn.Module | None) -> dict[Stage, Tensor]:
    """The backbone's stages. With `views`, each crop's mean is one position of a map [N, C, V, 1]."""
    if views is None:
        return backbone.stages(images)
    crops = views(images)
    return {
        stage: maps.mean((2, 3)).unflatten(0, crops.shape[:2]).mT[..., None]
        for stage, maps in backbone.stages(crops.flatten(0, 1)).items()
    }


def maps_for(head: Head, stages: dict[Stage, Tensor]) -> Maps:
    """The stages that `head` reads, in the form that it takes."""
    missing = [stage for stage in head.stages if stage not in stages]
    if missing:
        raise ValueError(f"The head reads the stages {list(head.stages)}, but the backbone offers {list(stages)}.")
    maps = [stages[stage] for stage in head.stages]
    return maps if isinstance(head.in_channels, Sequence) else maps[0]
