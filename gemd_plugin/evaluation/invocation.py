"""What a results file records so that its run can be repeated: the arguments, the command and the versions."""

import os
import platform
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from gemd_plugin.data.episodes import Protocol
from gemd_plugin.data.read_options import OPTION_NAMES
from gemd_plugin.finetuning.settings import FineTuning
from gemd_plugin.plugins import plugin_versions
from gemd_plugin.schemas import without_numpy
from gemd_plugin.specs import Spec

RECORDED_ARGUMENTS = (
    *("datasets", "heads", "backbone", "checkpoint", "trained", "image_size", "downsample", "decoding"),
    *("split", "split_file", *OPTION_NAMES, "images_per_class", "protocol", "episodes", "seed"),
    *("finetune", "views", "tune"),
)
"""The arguments of `evaluate` on which its results depend."""

command_words: ContextVar[list[str] | None] = ContextVar("command_words", default=None)
"""The words of the `gemd` command that is running. They are not recorded for a program, which may hold secrets."""

_PACKAGES = ("torchvision", "timm", "numpy", "pillow")


class _UnrecordableError(Exception):
    """An argument is an object, such as a module or a Dataset."""


def invocation(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries for a file's settings. "unrecorded" lists the arguments that JSON cannot hold."""
    recorded, unrecorded = {}, []
    for name in RECORDED_ARGUMENTS:
        value = arguments[name]
        is_one_of_a_list = name in ("datasets", "heads") and isinstance(value, str | os.PathLike)
        try:
            if name == "heads" and isinstance(value, Mapping):  # their labels would be lost
                raise _UnrecordableError
            recorded[name] = _plain([value] if is_one_of_a_list else without_numpy(value))
        except _UnrecordableError:
            unrecorded.append(name)
    return {"arguments": recorded, "unrecorded": unrecorded, **environment()}


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), **plugin_versions()}
    for package in (*_PACKAGES, *({"transformers", "learn2learn"} & sys.modules.keys())):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    words = command_words.get()
    return {"command": None if words is None else shlex.join(words), "versions": versions}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Protocol):
        return _plain(asdict(value) | {"sampler": "official"})  # that sampler fills in nothing
    if isinstance(value, FineTuning):
        settings = {key: item for key, item in asdict(value).items() if key != "strategy" and item is not None}
        return str(Spec(value.strategy, settings))
    raise _UnrecordableError
