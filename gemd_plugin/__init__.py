"""Few-shot image classification: heads by name, on any timm backbone.

Example:
    >>> import gemd_plugin as gp
    >>> model = gp.FewShotModel(gp.create_backbone("resnet12", widths=(8, 8, 16, 16)), head="gemd_t")
    >>> support, query = torch.rand(4, 3, 32, 32), torch.rand(5, 3, 32, 32)
    >>> model.fit_(support, labels=[0, 0, 1, 1])(query).shape
    torch.Size([5, 2])
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gemd_plugin import errors as errors
from gemd_plugin.version import __version__

# In a checkout, adapters/ and baselines/ lie beside this package, not inside it.
_checkout = Path(__file__).parent.parent
if (_checkout / "setup.cfg").is_file() and (_checkout / "baselines" / "plugin.py").is_file():
    __path__.append(str(_checkout))

if TYPE_CHECKING:
    from gemd_plugin.abilities import Abilities, declares
    from gemd_plugin.backbones.create import create_backbone
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.contract import Classifier, Head
    from gemd_plugin.data.source import ImageSet
    from gemd_plugin.evaluation.run import evaluate
    from gemd_plugin.models.few_shot import FewShotModel
    from gemd_plugin.plugins import create_head, hookimpl, list_heads, open_dataset
    from gemd_plugin.storage.checkpoints import load_checkpoint, save_checkpoint

# The module of each public name. It is imported on first use, so that `gemd --help` does not wait for torch.
_HOMES = {
    "Abilities": "abilities",
    "declares": "abilities",
    "Classifier": "contract",
    "FewShotModel": "models.few_shot",
    "Head": "contract",
    "ImageClassifier": "classifier.estimator",
    "ImageSet": "data.source",
    "create_backbone": "backbones.create",
    "create_head": "plugins",
    "evaluate": "evaluation.run",
    "hookimpl": "plugins",
    "list_heads": "plugins",
    "load_checkpoint": "storage.checkpoints",
    "open_dataset": "plugins",
    "save_checkpoint": "storage.checkpoints",
}

__all__ = [
    "Abilities",
    "Classifier",
    "FewShotModel",
    "Head",
    "ImageClassifier",
    "ImageSet",
    "__version__",
    "create_backbone",
    "create_head",
    "declares",
    "evaluate",
    "hookimpl",
    "list_heads",
    "load_checkpoint",
    "open_dataset",
    "save_checkpoint",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
