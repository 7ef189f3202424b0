"""What a backbone's name means: a model of timm, a repository on the Hugging Face Hub, or a path.

timm is imported only where it is needed, so that `gemd pretrain --help` does not wait for torch.
"""

import os
from difflib import get_close_matches
from pathlib import Path

from gemd_plugin.files import user_path

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".tar", ".ckpt")
DINOV2_ARCHITECTURES = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
_PATH_PREFIX = "local-dir:"


def names_weights(name: str) -> bool:
    """Whether the name stands for trained weights, and not only for an architecture such as "resnet18".

    It does if it has a tag ("resnet18.a1_in1k"), names a repository ("facebook/dinov2-small"), or is a path.
    """
    return any(mark in name for mark in "./\\:") or local_path(name) is not None


def has_weights(name: str) -> bool:
    """Whether trained weights exist: those that the name stands for, or timm's default ones for the architecture."""
    import timm

    check_name(name)
    if local_path(name) or "/" in name:
        return True
    settings = timm.models.get_pretrained_cfg(name)
    return settings is not None and bool(settings.has_weights)


def local_path(name: str) -> Path | None:
    """The folder or file that the name stands for. A model's name wins over a folder that has the same name."""
    path = user_path(name.removeprefix(_PATH_PREFIX))
    exists = name != "" and os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long)
    may_be_path = exists or name.startswith(_PATH_PREFIX) or name.endswith(WEIGHTS_SUFFIXES)
    return path if may_be_path and not _is_model(name) else None


def check_name(name: object) -> None:
    """Refuse what is neither a model's name nor a path, and suggest the nearest names."""
    import timm

    if not isinstance(name, str):
        raise ValueError(f"backbone must be a name, a path or a torch.nn.Module, not {type(name).__name__}.")
    if _is_model(name) or local_path(name):
        return
    nearest = get_close_matches(name, [*timm.list_models(), *timm.list_pretrained(), *DINOV2_ARCHITECTURES])
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    raise ValueError(f"Unknown backbone {name!r}, and no such folder.{hint} timm.list_models() gives the names.")


def _is_model(name: str) -> bool:
    import timm

    import gemd_plugin.backbones.resnets  # noqa: F401 (it registers our ResNets with timm)

    if name in DINOV2_ARCHITECTURES or name.startswith(HUB_PREFIXES):
        return True
    has_tag = "." in name
    return timm.is_model(name) and (not has_tag or name in timm.list_models(name, include_tags=True))
