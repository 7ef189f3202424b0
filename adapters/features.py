"""Ready features and their labels in one .npz or .safetensors file. Nothing is ever unpickled."""

import json
import re
import warnings
from pathlib import Path

import numpy as np

from gemd_plugin.abilities import Stage
from gemd_plugin.adapters.names import SPLITS, split_of
from gemd_plugin.adapters.splits import assign_classes, empty_split, find_split_file, refuse_split_file
from gemd_plugin.data.features import FeatureSet
from gemd_plugin.errors import DataError, DataWarning, a_few

MAX_NPZ_BYTES = 8 * 2**30

Arrays = dict[str, np.ndarray]

_STAGES: dict[str, Stage] = {"features": -1, "stage-2": -2, "stage-3": -3, "token": "token"}
_ROLES = {
    **dict.fromkeys(("feature", "feats", "feat", "embeddings", "embedding", "maps", "x", "stage-1"), "features"),
    **dict.fromkeys(("label", "y", "targets", "target"), "labels"),
    **dict.fromkeys(("files", "filenames", "path"), "paths"),
    **{"classes": "class_names", "splits": "split"},
}
_ROWS = (*_STAGES, "labels", "paths")
_REMEDY = "Save `features` [N, C] or [N, C, H, W] and `labels` [N], as np.savez(FILE, features=..., labels=...) does."


def open_features(path: Path, split: str, split_file: Path | None) -> FeatureSet | None:
    """One split of the file, or `None` if it is of another type."""
    if path.suffix.lower() not in (".npz", ".safetensors") or not path.is_file():
        return None
    arrays = _by_role(_read(path), path)
    stages = {stage: _maps(arrays[key], key, path) for key, stage in _STAGES.items() if key in arrays}
    for key in (*_ROWS, "split"):
        if key in arrays and arrays[key].shape[:1] != arrays["features"].shape[:1]:
            raise DataError(
                f"{path} has {len(arrays['features']):,} features, but {key} of shape {list(arrays[key].shape)}."
            )
    names, labels = _classes(arrays, path)
    paths = arrays["paths"].astype(str).tolist() if "paths" in arrays else None
    name, backbone = str(arrays.get("dataset", path.stem)), str(arrays.get("backbone", "ready features"))
    features, chosen, kept = FeatureSet(name, split, stages, backbone, paths), np.ones(len(labels), bool), names
    if "split" in arrays:
        refuse_split_file(path, split_file)
        chosen, features.splits = _rows_of(split, arrays["split"], path)
    else:
        kept = assign_classes(features, names, split_file or find_split_file(path.with_suffix("")), path)
    rows: dict[str, list[int]] = {name: [] for name in names}
    for row in np.flatnonzero(chosen).tolist():
        rows[names[labels[row]]].append(row)
    features.hold({name: rows[name] for name in kept if rows[name]})
    return features


def _read(path: Path) -> Arrays:
    try:
        return _read_npz(path) if path.suffix.lower() == ".npz" else _read_safetensors(path)
    except DataError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and safetensors each have errors of their own
        pickled = "pickle" in str(error)
        fault = "it holds Python objects, which could run code" if pickled else str(error)
        remedy = "Save names as np.array(names, dtype=str)." if pickled else "Save or copy it again."
        raise DataError(f"{path} cannot be read as arrays: {fault}. {remedy}") from error


def _read_npz(path: Path) -> Arrays:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if sum(member.file_size for member in archive.zip.infolist()) > MAX_NPZ_BYTES:  # type: ignore[misc, union-attr]
            raise DataError(f"{path} unpacks to over {MAX_NPZ_BYTES >> 30} GiB. Use .safetensors, which has no limit.")
        return {name: np.asarray(archive[name]) for name in archive.files}


def _read_safetensors(path: Path) -> Arrays:
    import torch
    from safetensors import safe_open

    with safe_open(path, "pt") as file:  # through torch, which maps the file and knows bfloat16
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        texts = file.metadata() or {}
    arrays = {name: (own.float() if own.dtype == torch.bfloat16 else own).numpy() for name, own in tensors.items()}
    # The format has no arrays of text, so names come as JSON lists in its metadata.
    return {name: np.array(json.loads(own) if own[:1] == "[" else own) for name, own in texts.items()} | arrays


def _by_role(arrays: Arrays, path: Path) -> Arrays:
    """The arrays under our own names. Those named as train_features or y_test are joined, and give `split`."""
    parts: dict[str | None, Arrays] = {}
    for name, array in arrays.items():
        if not array.ndim and name not in ("dataset", "backbone"):  # a remark, or a setting
            continue
        words = re.split(r"[_./ ]", name.lower())
        split = next(filter(None, map(split_of, words)), None)
        role = "_".join(word for word in words if not split_of(word))
        if parts.setdefault(split, {}).setdefault(_ROLES.get(role, role), array) is not array:
            raise DataError(f"{path} holds {name} beside another array that means the same. Remove one.")
    found = parts.pop(None, {})
    if parts and "features" not in found:
        for key in _ROWS:
            if all(key in part for part in parts.values()):
                found[key] = _joined([part[key] for part in parts.values()], key, path)
        found["split"] = np.repeat(list(parts), [part.get("labels", np.empty(0)).size for part in parts.values()])
    known = (*_ROWS, "split", "class_names")
    for key, suits in (("features", lambda own: own.ndim > 1), ("labels", lambda own: own.ndim == 1)):
        if key not in found:  # under any other name, if only one array can be meant
            others = [name for name, own in found.items() if name not in known and suits(own)]
            if len(others) != 1:
                raise DataError(f"{path} holds no array that is clearly the {key}, among {a_few(arrays)}. {_REMEDY}")
            found[key] = found.pop(others[0])
    if unused := [name for name, own in found.items() if name not in known and own.ndim]:
        warnings.warn(f"These arrays of {path} are not used: {a_few(unused)}.", DataWarning, stacklevel=2)
    return found


def _joined(parts: list[np.ndarray], key: str, path: Path) -> np.ndarray:
    try:
        return np.concatenate(parts)
    except ValueError as error:
        raise DataError(f"The splits of {path} have {key} of different shapes. {_REMEDY}") from error


def _maps(array: np.ndarray, key: str, path: Path) -> np.ndarray:
    """As [N, C, H, W], from [N, C], from tokens [N, T, C], or from maps with their channels first or last."""
    if array.dtype.kind != "f" or not 2 <= array.ndim <= 4 or not array.size:
        raise DataError(f"{path} has {key} of {array.dtype} {list(array.shape)}, which are no features. {_REMEDY}")
    array = array if array.dtype in (np.float16, np.float32) else array.astype(np.float32)
    for first in range(0, len(array), 256):
        finite = np.isfinite(array[first : first + 256])
        if not finite.all():
            row = first + np.argwhere(~finite)[0, 0]
            raise DataError(f"Row {row} of {key} in {path} holds NaN or infinite values. Compute it again, or drop it.")
    if array.ndim < 4:
        return array[:, :, None, None] if array.ndim == 2 else array.transpose(0, 2, 1)[..., None]
    return array.transpose(0, 3, 1, 2) if array.shape[1] == array.shape[2] != array.shape[3] else array


def _classes(arrays: Arrays, path: Path) -> tuple[list[str], list[int]]:
    """The classes' names in the order of their labels, and each row's index among them."""
    labels = arrays["labels"]
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    if labels.ndim != 1 or labels.dtype.kind not in "iubUS":
        raise DataError(f"{path} has labels of {labels.dtype} {list(labels.shape)}, not one integer or name a row.")
    distinct, places = np.unique(labels, return_inverse=True)
    if "class_names" in arrays and labels.dtype.kind in "iu":
        listed = arrays["class_names"].ravel()
        if distinct[0] < 0 or distinct[-1] >= len(listed) or len(set(listed[distinct])) < len(distinct):
            raise DataError(f"{path} lacks a distinct class name for each label from {distinct[0]} to {distinct[-1]}.")
        distinct = listed[distinct]
    return [
        own.decode(errors="replace") if isinstance(own, bytes) else str(own) for own in distinct.tolist()
    ], places.tolist()


def _rows_of(split: str, words: np.ndarray, path: Path) -> tuple[np.ndarray, tuple[str, ...]]:
    """A mask of the split's rows, and the splits that have any."""
    words = words.astype(str)
    homes = {word: split_of(word) for word in np.unique(words).tolist()}
    if strange := [word for word, home in homes.items() if home is None]:
        raise DataError(f"{path} puts rows in the splits {a_few(strange)}. A split is train, valid or test.")
    present = tuple(own for own in SPLITS if own in homes.values())
    if split not in (*present, "all"):
        raise empty_split(path, split, present)
    return np.isin(words, [word for word, home in homes.items() if split in (home, "all")]), present
