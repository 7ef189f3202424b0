"""Earlier names, until their callers have moved to models.heads and specs."""

from typing import Any

from gemd_plugin.contract import Head
from gemd_plugin.models.heads import inherit_head, maps_for, run_backbone
from gemd_plugin.specs import parse_spec

__all__ = ["build_head", "maps_for", "parse_spec", "run_backbone"]


def build_head(spec: str, backbone: Any, trained: Head | None = None, **options: Any) -> Head:
    return inherit_head(spec, backbone, trained, **options)
