"""Reading and writing Meta-Dataset's records without TensorFlow, and drawing episodes from them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemd_plugin.adapters.meta_dataset.tasks import EpisodeBatch, Episodes, task_dataset

__all__ = ["EpisodeBatch", "Episodes", "task_dataset"]


def __getattr__(name: str) -> Any:
    # Import on first use, so that `gemd convert` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.tasks"), name)
