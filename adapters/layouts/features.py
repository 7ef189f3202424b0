"""Ready features and their labels, in one .npz or .safetensors file."""

from pathlib import Path

import numpy as np

from gemd_plugin.abilities import Stage
from gemd_plugin.adapters.arrays import REMEDY
from gemd_plugin.adapters.labelled_rows import select_rows
from gemd_plugin.adapters.request import Request
from gemd_plugin.data.features import FeatureSet
from gemd_plugin.errors import DataError

_STAGES: dict[str, Stage] = {"features": -1, "stage-2": -2, "stage-3": -3, "token": "token"}


def read(request: Request) -> FeatureSet | None:
    if request.arrays is None:
        return None
    path, arrays = request.path, request.arrays.arrays
    stages = {stage: _as_maps(arrays[key], key, path) for key, stage in _STAGES.items() if key in arrays}
    dataset = str(arrays.get("dataset", path.stem))
    backbone = str(arrays.get("backbone", "ready features"))
    features = FeatureSet(dataset, request.split, stages, backbone, request.arrays.image_names)
    select_rows(features, request.arrays.rows, path, request.split_file)
    return features


def _as_maps(array: np.ndarray, key: str, path: Path) -> np.ndarray:
    """Return maps [N, C, H, W], from vectors [N, C], tokens [N, T, C], or maps with their channels first or last."""
    if array.dtype.kind != "f" or not 2 <= array.ndim <= 4 or array.size == 0:
        raise DataError(f"{path} has {key} of {array.dtype} {list(array.shape)}, which are not features. {REMEDY}")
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
