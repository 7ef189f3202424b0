"""Self-describing .safetensors files: tensors, a JSON description, a kind, a version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike, atomic_path, check_format_version, digest

_ENVELOPE = ("kind", "format_version", "checksum")


def write_tensor_file(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], description: Mapping[str, Any]
) -> None:
    """Write atomically. Each entry of `description` becomes one JSON string in the file's metadata."""
    if taken := set(description) & set(_ENVELOPE):
        raise ValueError(f"A description cannot use the keys {sorted(taken)}.")
    try:
        entries = {key: json.dumps(value) for key, value in description.items()}
    except TypeError as error:
        raise ValueError(f"Cannot write {path}: its description must be plain JSON values. {error}.") from error
    # Copies, because safetensors refuses tensors that share memory or are channels-last.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    entries |= {"kind": kind, "format_version": str(version), "checksum": _checksum(copies, entries)}
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(copies, entries))


def read_tensor_file(path: PathLike, kind: str, newest: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the description. `newest` is the last version that the caller reads."""
    tensors, entries = read_safetensors(path)
    found, version, checksum = (entries.pop(key, None) for key in _ENVELOPE)
    if found != kind:
        holds = "was not written by gemd" if found is None else f"holds a {found}"
        raise DataError(f"{path} {holds}; a {kind} is needed here.")
    check_format_version(path, int(version) if version and version.isdecimal() else None, newest)
    if checksum != _checksum(tensors, entries):
        raise DataError(f"{path} is damaged: its content does not match its checksum. Copy it again.")
    try:
        return tensors, {key: json.loads(text) for key, text in entries.items()}
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged: its description is not JSON ({error}).") from error


def read_safetensors(path: PathLike) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and raw metadata of any .safetensors file."""
    with _opened(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, dict(file.metadata() or {})


def file_kind(path: PathLike) -> str | None:
    """What `write_tensor_file` called this file; "" for others' .safetensors; `None` for any other format."""
    check_is_file(path)
    with Path(path).open("rb") as file:
        if file.read(9)[8:] != b"{":  # the header's length, then JSON
            return None
    with _opened(path) as file:
        return str((file.metadata() or {}).get("kind", ""))


def check_is_file(path: PathLike) -> None:
    if not Path(path).is_file():
        raise DataError(f"{path} {'is not a file' if Path(path).exists() else 'does not exist'}.")


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """A hash of names, types, shapes and values."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:32]


def _checksum(tensors: Mapping[str, Tensor], entries: Mapping[str, str]) -> str:
    return digest(tensors_digest(tensors), dict(entries))


def _opened(path: PathLike) -> Any:
    check_is_file(path)
    try:
        return safe_open(Path(path), framework="pt")
    except SafetensorError as error:
        raise DataError(f"{path} is cut short, damaged or not a .safetensors file ({error}).") from error
