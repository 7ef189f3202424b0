"""Reading ready features and their labels from one .npz or .safetensors file. Nothing is ever unpickled."""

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

# The standard names of the arrays. Those in `_PER_IMAGE` have one row for each image.
_STAGES: dict[str, Stage] = {"features": -1, "stage-2": -2, "stage-3": -3, "token": "token"}
_PER_IMAGE = (*_STAGES, "labels", "paths")
_STANDARD_NAMES = (*_PER_IMAGE, "split", "class_names")
_SYNONYMS = {
    **dict.fromkeys(("feature", "feats", "feat", "embeddings", "embedding", "maps", "x", "stage-1"), "features"),
    **dict.fromkeys(("label", "y", "targets", "target"), "labels"),
    **dict.fromkeys(("files", "filenames", "path"), "paths"),
    "classes": "class_names",
    "splits": "split",
}
_REMEDY = "Save `features` [N, C] or [N, C, H, W] and `labels` [N], as np.savez(FILE, features=..., labels=...) does."


def open_features(path: Path, split: str, split_file: Path | None) -> FeatureSet | None:
    """Open one split of a file of features. Return `None` if `path` is not a .npz or .safetensors file."""
    if path.suffix.lower() not in (".npz", ".safetensors") or not path.is_file():
        return None
    arrays = _with_standard_names(_read(path), path)
    stages = {stage: _as_maps(arrays[key], key, path) for key, stage in _STAGES.items() if key in arrays}
    _check_row_counts(arrays, path)
    class_names, class_indices = _read_classes(arrays, path)

    dataset = str(arrays.get("dataset", path.stem))
    backbone = str(arrays.get("backbone", "ready features"))
    image_names = arrays["paths"].astype(str).tolist() if "paths" in arrays else None
    features = FeatureSet(dataset, split, stages, backbone, image_names)

    # Either the file puts each row in a split, or a split file assigns whole classes.
    if "split" in arrays:
        refuse_split_file(path, split_file)
        in_split, features.splits = _rows_in_split(split, arrays["split"], path)
        kept_classes = class_names
    else:
        in_split = np.ones(len(class_indices), bool)
        split_file = split_file or find_split_file(path.with_suffix(""))
        kept_classes = assign_classes(features, class_names, split_file, path)
    rows: dict[str, list[int]] = {name: [] for name in class_names}
    for row in np.flatnonzero(in_split).tolist():
        rows[class_names[class_indices[row]]].append(row)
    features.set_classes({name: rows[name] for name in kept_classes if rows[name]})
    return features


def _read(path: Path) -> Arrays:
    try:
        return _read_npz(path) if path.suffix.lower() == ".npz" else _read_safetensors(path)
    except DataError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and safetensors all raise different types
        fault = f"{error}. Save or copy it again."
        if "pickle" in str(error):
            fault = "it holds Python objects, which could run code. Save names as np.array(names, dtype=str)."
        raise DataError(f"{path} cannot be read as arrays: {fault}") from error


def _read_npz(path: Path) -> Arrays:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if sum(member.file_size for member in archive.zip.infolist()) > MAX_NPZ_BYTES:  # type: ignore[misc, union-attr]
            raise DataError(f"{path} unpacks to over {MAX_NPZ_BYTES >> 30} GiB. Use .safetensors, which has no limit.")
        return {name: np.asarray(archive[name]) for name in archive.files}


def _read_safetensors(path: Path) -> Arrays:
    import torch
    from safetensors import safe_open

    arrays = {}
    with safe_open(path, "pt") as file:  # unlike NumPy, torch maps the file into memory and knows bfloat16
        # The format has no arrays of text, so lists of names are stored as JSON in its metadata.
        for name, text in (file.metadata() or {}).items():
            arrays[name] = np.array(json.loads(text) if text.startswith("[") else text)
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            tensor = file.get_tensor(name)
            arrays[name] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return arrays


def _with_standard_names(arrays: Arrays, path: Path) -> Arrays:
    """Rename the arrays. Those of single splits, such as `train_features` and `y_test`, are concatenated."""
    by_split = _group_by_split(arrays, path)
    named = by_split.pop(None, {})
    if by_split and "features" not in named:
        named |= _concatenate_splits(by_split, path)

    # The features and the labels may have any name, if only one array has a shape that fits.
    for key in ("features", "labels"):
        if key not in named:
            others = [name for name in named if name not in _STANDARD_NAMES]
            candidates = [name for name in others if _shape_fits(key, named[name])]
            if len(candidates) != 1:
                raise DataError(f"{path} holds no array that is clearly the {key}, among {a_few(arrays)}. {_REMEDY}")
            named[key] = named.pop(candidates[0])
    unused = [name for name, array in named.items() if name not in _STANDARD_NAMES and array.ndim > 0]
    if unused:
        warnings.warn(f"These arrays of {path} are not used: {a_few(unused)}.", DataWarning, stacklevel=2)
    return named


def _shape_fits(key: str, array: np.ndarray) -> bool:
    return array.ndim > 1 if key == "features" else array.ndim == 1


def _group_by_split(arrays: Arrays, path: Path) -> dict[str | None, Arrays]:
    """File `y_test` under ["test"]["labels"], for example. A name without a split goes under `None`."""
    by_split: dict[str | None, Arrays] = {}
    for name, array in arrays.items():
        if array.ndim == 0 and name not in ("dataset", "backbone"):  # a remark, or a setting
            continue
        words = re.split(r"[_./ ]", name.lower())
        split = next((split_of(word) for word in words if split_of(word)), None)
        key = "_".join(word for word in words if not split_of(word))
        key = _SYNONYMS.get(key, key)
        group = by_split.setdefault(split, {})
        if key in group:
            raise DataError(f"{path} holds {name} and another array that means the same. Remove one.")
        group[key] = array
    return by_split


def _concatenate_splits(by_split: dict[str | None, Arrays], path: Path) -> Arrays:
    """Join the arrays that every split has, and add the array `split`, which names each row's split."""
    groups, joined = by_split.values(), {}
    for key in _PER_IMAGE:
        if all(key in group for group in groups):
            try:
                joined[key] = np.concatenate([group[key] for group in groups])
            except ValueError as error:
                raise DataError(f"The splits of {path} have {key} of different shapes. {_REMEDY}") from error
    row_counts = [group["labels"].size if "labels" in group else 0 for group in groups]
    joined["split"] = np.repeat(list(by_split), row_counts)
    return joined


def _check_row_counts(arrays: Arrays, path: Path) -> None:
    count = len(arrays["features"])
    for key in (*_PER_IMAGE, "split"):
        if key in arrays and arrays[key].shape[:1] != (count,):
            raise DataError(
                f"{path} has {count:,} features, but {key} of shape {list(arrays[key].shape)}. "
                "Each array needs one row for each image."
            )


def _as_maps(array: np.ndarray, key: str, path: Path) -> np.ndarray:
    """Return maps [N, C, H, W], from vectors [N, C], tokens [N, T, C], or maps with their channels first or last."""
    if array.dtype.kind != "f" or not 2 <= array.ndim <= 4 or array.size == 0:
        raise DataError(f"{path} has {key} of {array.dtype} {list(array.shape)}, which are not features. {_REMEDY}")
    if array.dtype not in (np.float16, np.float32):
        array = array.astype(np.float32)
    for start in range(0, len(array), 256):  # in pieces, since the array may be larger than the memory
        finite = np.isfinite(array[start : start + 256])
        if not finite.all():
            row = start + np.argwhere(~finite)[0, 0]
            raise DataError(f"Row {row} of {key} in {path} holds NaN or infinite values. Compute it again, or drop it.")
    if array.ndim == 2:
        return array[:, :, None, None]
    if array.ndim == 3:
        return array.transpose(0, 2, 1)[..., None]
    channels_last = array.shape[1] == array.shape[2] != array.shape[3]
    return array.transpose(0, 3, 1, 2) if channels_last else array


def _read_classes(arrays: Arrays, path: Path) -> tuple[list[str], list[int]]:
    """Return the class names, in the order of their labels, and each row's index into them."""
    labels = arrays["labels"]
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    if labels.ndim != 1 or labels.dtype.kind not in "iubUS":  # integers, booleans or text
        raise DataError(f"{path} has labels of {labels.dtype} {list(labels.shape)}. Save one integer or name per row.")
    classes, class_indices = np.unique(labels, return_inverse=True)
    if "class_names" in arrays and labels.dtype.kind in "iu":
        listed = arrays["class_names"].ravel()
        if classes[0] < 0 or classes[-1] >= len(listed) or len(set(listed[classes])) < len(classes):
            raise DataError(f"{path} needs a different class name for each label from {classes[0]} to {classes[-1]}.")
        classes = listed[classes]
    names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in classes.tolist()]
    return names, class_indices.tolist()


def _rows_in_split(split: str, row_splits: np.ndarray, path: Path) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a mask of the rows that are in `split`, and the splits that have any rows."""
    row_splits = row_splits.astype(str)
    meanings = {word: split_of(word) for word in np.unique(row_splits).tolist()}
    unknown = [word for word, meaning in meanings.items() if meaning is None]
    if unknown:
        raise DataError(f"{path} puts rows in the splits {a_few(unknown)}. A split is train, valid or test.")
    present = tuple(name for name in SPLITS if name in meanings.values())
    if split not in (*present, "all"):
        raise empty_split(path, split, present)
    wanted = [word for word, meaning in meanings.items() if split in (meaning, "all")]
    return np.isin(row_splits, wanted), present
