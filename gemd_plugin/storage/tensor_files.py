"""Self-describing .safetensors files: tensors, a JSON description, a kind, a version and a checksum."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gemd_plugin.backbones.weight_files import is_safetensors
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike, atomic_path, check_format_version, digest, user_path
from gemd_plugin.outputs import Kind
from gemd_plugin.schemas import without_numpy

_ENVELOPE = ("kind", "format_version", "checksum")


def write_tensor_file(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], description: Mapping[str, Any]
) -> None:
    """Write atomically. Each entry of `description` becomes one JSON string in the file's metadata."""
    if taken := set(description) & set(_ENVELOPE):
        raise ValueError(f"A description cannot use the keys {sorted(taken)}.")
    try:
        entries = {key: json.dumps(without_numpy(value)) for key, value in description.items()}
    except TypeError as error:
        raise ValueError(f"Cannot write {path}: its description must be plain JSON values. {error}.") from error
    plain = _storable(tensors)
    entries |= {"kind": kind, "format_version": str(version), "checksum": _checksum(plain, entries)}
    # safetensors writes through a hidden file of its own. In this folder, that is found again if the process is killed.
    with atomic_path(path) as scratch, TemporaryDirectory(prefix=scratch.name, dir=scratch.parent) as folder:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would make the file readable by its owner alone
        written = Path(folder, "tensors")
        try:
            save_file(plain, written, entries)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        written.replace(scratch).chmod(mode)


def read_tensor_file(path: PathLike, kind: str, newest: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors, on the CPU, and the description. `newest` is the newest version that the caller knows."""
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
    """The `kind` that we wrote the file as. It is "" for another program's .safetensors, `None` for other formats."""
    check_is_file(path)
    if not is_safetensors(user_path(path)):
        return None
    with _opened(path) as file:
        return str((file.metadata() or {}).get("kind", ""))


def tensor_file_kind(kind: str) -> Kind:
    """For `check_outputs`: the files that `write_tensor_file` wrote as `kind`."""

    def holds(path: Path) -> bool:
        try:
            return file_kind(path) == kind
        except DataError:
            return False

    return Kind(f"a {kind} of gemd", holds)


def check_is_file(path: PathLike) -> None:
    if not user_path(path).is_file():
        raise DataError(f"{path} {'is not a file' if user_path(path).exists() else 'does not exist'}.")


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """A hash of names, types, shapes and values."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:32]


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory or are channels-last. Only those are copied, to save memory."""
    on_cpu = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    sharers = Counter(tensor.untyped_storage().data_ptr() for tensor in on_cpu.values())
    storable = {}
    for name, tensor in on_cpu.items():
        is_shared = sharers[tensor.untyped_storage().data_ptr()] > 1
        storable[name] = (tensor.clone() if is_shared else tensor).contiguous()
    return storable


def _checksum(tensors: Mapping[str, Tensor], entries: Mapping[str, str]) -> str:
    return digest(tensors_digest(tensors), dict(entries))


def _opened(path: PathLike) -> Any:
    check_is_file(path)
    try:
        return safe_open(user_path(path), framework="pt")
    except SafetensorError as error:
        raise DataError(f"{path} is cut short, damaged or not a .safetensors file ({error}).") from error
