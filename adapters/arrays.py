"""Reading labelled arrays from one .npz or .safetensors file. Nothing is ever unpickled."""

import json
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemd_plugin.adapters.labelled_rows import LabelledRows
from gemd_plugin.adapters.names import split_of
from gemd_plugin.data.read_options import ReadOptions
from gemd_plugin.errors import DataError, DataWarning, a_few

MAX_NPZ_BYTES = 8 * 2**30
REMEDY = "Save `features` [N, C] or [N, C, H, W] and `labels` [N], as np.savez(FILE, features=..., labels=...) does."

Arrays = dict[str, np.ndarray]

# The standard names of the arrays. "features" stands for the main array, even if it holds pixels.
_PER_IMAGE = ("features", "stage-2", "stage-3", "token", "labels", "paths", "split")
_OF_WHOLE_FILE = ("class_names", "dataset", "backbone")
_STANDARD_NAMES = (*_PER_IMAGE, *_OF_WHOLE_FILE)
FEATURE_NAMES = ("features", "feature", "feats", "feat", "embeddings", "embedding", "maps", "stage-1")
PIXEL_NAMES = ("images", "image", "imgs", "img", "pixels")
_SYNONYMS = {
    **dict.fromkeys((*FEATURE_NAMES, "x"), "features"),
    **dict.fromkeys(("label", "y", "targets", "target"), "labels"),
    **dict.fromkeys(("files", "filenames", "path"), "paths"),
    "classes": "class_names",
    "splits": "split",
}


class ArrayFile(NamedTuple):
    """The arrays of a file under their standard names, with those of the splits joined.

    Attributes:
        main_name: What the file calls the array "features", without the word for a split.
    """

    arrays: Arrays
    main_name: str
    rows: LabelledRows

    @property
    def image_names(self) -> list[str] | None:
        return self.arrays["paths"].astype(str).tolist() if "paths" in self.arrays else None


def read_array_file(path: Path, options: ReadOptions) -> ArrayFile:
    groups, common = _splits_and_rest(_read(path), path, options)
    main_names = {_standardise(group, split, path) for split, group in groups.items()}
    count = sum(len(group["features"]) for group in groups.values())

    arrays = {key: array for key, array in common.items() if key not in _PER_IMAGE or len(array) == count}
    for key in _STANDARD_NAMES:
        if all(key in group for group in groups.values()):
            parts = [group[key] for group in groups.values()]
            arrays[key] = _joined(parts, key, path) if key in _PER_IMAGE else parts[0]
    used = {*arrays, "class_names"} & set(_STANDARD_NAMES)
    if unused := sorted({key for group in (common, *groups.values()) for key in group} - used):
        warnings.warn(f"These arrays of {path} are not used: {a_few(unused)}.", DataWarning, stacklevel=2)

    if None not in groups:
        arrays["split"] = np.repeat(list(groups), [len(group["features"]) for group in groups.values()])
    splits = _read_splits(arrays["split"], path) if "split" in arrays else None
    names, labels = _classes_of_file(list(groups.values()), common.get("class_names"), arrays["labels"], path)
    return ArrayFile(arrays, min(main_names), LabelledRows(names, labels, splits))


def _splits_and_rest(stored: Arrays, path: Path, options: ReadOptions) -> tuple[dict[str | None, Arrays], Arrays]:
    """Return the arrays of each split, or of `None` in a file without splits, and those that concern the whole file."""
    groups = _group_by_split(stored, path)
    plain = groups.pop(None, {})
    rest: Arrays = {}
    for split in [split for split, group in groups.items() if not _holds_rows(group)]:  # such as base_mean
        for key, array in groups.pop(split).items():
            if array.ndim == 1 and array.dtype.kind in "biu" and key != "classes" and options.split_column is None:
                raise DataError(
                    f"{path} has an array for {split}, which may say how its rows are split. Save an array `split` "
                    'with "train", "valid" or "test" for each row, or give --split-column none to read all rows.'
                )
            rest[f"{split}_{key}"] = array
    if not groups:
        return {None: plain}, rest
    if _holds_rows(plain):  # X and y beside X_test and y_test
        if "train" in groups:
            raise DataError(f"{path} holds rows both for train and for no split: {a_few(stored)}. Remove one kind.")
        training = {key: plain.pop(key) for key in list(plain) if _SYNONYMS.get(key, key) not in _OF_WHOLE_FILE}
        groups = {"train": training, **groups}
    return groups, rest | {_SYNONYMS.get(key, key): array for key, array in plain.items()}


def _holds_rows(group: Arrays) -> bool:
    return any(_SYNONYMS.get(key, key) in ("features", "labels", *PIXEL_NAMES) for key in group)


def _classes_of_file(
    groups: list[Arrays], common_names: np.ndarray | None, labels: np.ndarray, path: Path
) -> tuple[list[str], np.ndarray]:
    """A split with class names of its own may number its classes from 0."""
    if not any("class_names" in group for group in groups):
        return _read_classes(labels, common_names, path)
    names: list[str] = []
    indices = []
    for group in groups:
        split_names, split_indices = _read_classes(group["labels"], group.get("class_names", common_names), path)
        indices.append(len(names) + split_indices)
        names += split_names
    return names, np.concatenate(indices)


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


def _group_by_split(arrays: Arrays, path: Path) -> dict[str | None, Arrays]:
    """File `y_test` under ["test"]["y"], for example. A name without a split goes under `None`."""
    groups: dict[str | None, Arrays] = {}
    for name, array in arrays.items():
        if array.ndim == 0 and name not in ("dataset", "backbone"):  # a remark, or a setting
            continue
        words = re.split(r"[_./ ]", name.lower())
        split = next((split_of(word) for word in words if split_of(word)), None)
        key = "_".join(word for word in words if not split_of(word))
        group = groups.setdefault(split, {})
        if any(_SYNONYMS.get(other, other) == _SYNONYMS.get(key, key) for other in group):
            raise DataError(f"{path} holds {name} and another array that means the same. Remove one.")
        group[key] = array
    return groups


def _standardise(group: Arrays, split: str | None, path: Path) -> str:
    """Give the arrays of one split their standard names, check their lengths, and return the main array's old name."""
    old_names = {_SYNONYMS.get(name, name): name for name in group}
    # The features and the labels may have any name, if only one array has a shape that fits.
    for key in ("features", "labels"):
        if key not in old_names:
            others = [name for name in old_names if name not in _STANDARD_NAMES]
            fitting = [name for name in others if (group[name].ndim > 1) == (key == "features")]
            if len(fitting) != 1:
                wanted = f"{key} of {split}" if split else key
                raise DataError(f"{path} holds no array that is clearly the {wanted}, among {a_few(group)}. {REMEDY}")
            old_names[key] = old_names.pop(fitting[0])
    renamed = {key: group.pop(name) for key, name in old_names.items()}
    group.update(renamed)
    count = len(group["features"])
    for key in _PER_IMAGE:
        if key in group and len(group[key]) != count:
            raise DataError(
                f"{path} has {count:,} features, but {key} of shape {list(group[key].shape)}. "
                "In each split, each array needs one row for each image."
            )
    return old_names["features"]


def _joined(arrays: list[np.ndarray], key: str, path: Path) -> np.ndarray:
    try:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)  # one array may be larger than the memory
    except ValueError as error:
        raise DataError(f"The splits of {path} have {key} of different shapes. {REMEDY}") from error


def _read_classes(labels: np.ndarray, class_names: np.ndarray | None, path: Path) -> tuple[list[str], np.ndarray]:
    """Return the class names, in the order of their labels, and each row's index into them."""
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    if labels.ndim != 1 or labels.dtype.kind not in "iubUS":  # integers, booleans or text
        raise DataError(f"{path} has labels of {labels.dtype} {list(labels.shape)}. Save one integer or name per row.")
    classes, class_indices = np.unique(labels, return_inverse=True)
    if class_names is not None and labels.dtype.kind in "iu" and len(classes):
        listed = class_names.ravel()
        if len(listed) == len(classes):  # a name for each label that occurs, wherever the numbers start
            classes = np.arange(len(classes))
        if classes[0] < 0 or classes[-1] >= len(listed) or len(set(listed[classes])) < len(classes):
            raise DataError(f"{path} needs a different class name for each label from {classes[0]} to {classes[-1]}.")
        classes = listed[classes]
    names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in classes.tolist()]
    return names, class_indices


def _read_splits(row_splits: np.ndarray, path: Path) -> np.ndarray:
    words, indices = np.unique(row_splits.astype(str), return_inverse=True)
    if unknown := [word for word in words.tolist() if split_of(word) is None]:
        raise DataError(f"{path} puts rows in the splits {a_few(unknown)}. A split is train, valid or test.")
    return np.array([split_of(word) for word in words.tolist()])[indices.ravel()]
