"""Pre-training, distillation and meta-training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemd_plugin.training.stages import distill, metatrain, pretrain

__all__ = ["distill", "metatrain", "pretrain"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `gemd pretrain --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.stages"), name)
