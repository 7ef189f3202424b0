"""What a backbone's name means: a model of timm, a repository on the Hugging Face Hub, a path, or a user's function.

timm is imported only where it is needed, so that `gemd pretrain --help` does not wait for torch.
"""

import json
import os
import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from gemd_plugin.files import user_path

DEFAULT_BACKBONE = "resnet18.a1_in1k"
HUB_PREFIXES = ("hf-hub:", "hf_hub:")
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".tar", ".ckpt")
DINOV2_ARCHITECTURES = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
DINOV2_WIDTHS = (384, 768, 1024)
JOINED_NAME_IN_FILES = "joined"
"""What a stored file calls several backbones as one."""

_PATH_PREFIX = "local-dir:"


def joined_names(name: object) -> list[tuple[str, int | None]]:
    """Read "first+second@128" as [("first", None), ("second", 128)]. The name of one backbone gives an empty list."""
    if not isinstance(name, str) or "+" not in name or is_function(name):
        return []
    if os.path.exists(user_path(name.removeprefix(_PATH_PREFIX))):  # noqa: PTH110 (as in `local_path`)
        return []
    members: list[tuple[str, int | None]] = []
    for member in name.split("+"):
        own_name, at, size = member.strip().rpartition("@")
        members.append((own_name, int(size)) if at and size.isdecimal() else (member.strip(), None))
    return members if all(own_name for own_name, _ in members) else []  # a name such as "baseline++" joins nothing


def is_function(name: object) -> bool:
    """Whether the name is "package.module:function", which options may follow after a second colon."""
    if not isinstance(name, str) or name.startswith(HUB_PREFIXES):
        return False
    matches = re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*(:.*)?", name, re.DOTALL)
    return matches is not None and not os.path.exists(name)  # noqa: PTH110


def is_transformers_name(name: str) -> bool:
    """Whether the name is "owner/model" on the hub, or a folder that transformers wrote. timm runs DINOv2 itself."""
    path = local_path(name)
    if path is None:
        is_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
        return is_repository and not _is_model(name) and not Path(name).parent.is_dir()
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        config = json.loads((path / "config.json").read_bytes())
        return config["model_type"] != "dinov2" or config["hidden_size"] not in DINOV2_WIDTHS
    return False


def names_weights(name: str) -> bool:
    """Whether the name stands for trained weights, and not only for an architecture such as "resnet18".

    It does if it has a tag ("resnet18.a1_in1k"), names a repository ("facebook/dinov2-small"), or is a path. Nothing
    is known of the weights that a user's function gives.
    """
    if is_function(name):
        return False
    return any(mark in name for mark in "./\\:") or local_path(name) is not None


def has_weights(name: str) -> bool:
    """Whether trained weights exist: those that the name stands for, or timm's default ones for the architecture.

    It is true for every path and function, since nothing is known of them, and for joined names if it is for any.
    """
    import timm

    if members := joined_names(name):
        return any(has_weights(member) for member, _ in members)
    check_name(name)
    if local_path(name) or "/" in name or is_function(name):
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
    if _is_model(name) or local_path(name) or is_function(name) or is_transformers_name(name):
        return
    own_name, _, size = name.rpartition("@")
    if own_name and size.isdecimal():
        raise ValueError(f"Only joined backbones take a size after @. Give {own_name} with the image size {size}.")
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
