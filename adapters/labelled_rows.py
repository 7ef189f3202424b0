"""Choosing one split of data whose images are rows: arrays, Parquet files and the digits."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemd_plugin.adapters import splits
from gemd_plugin.adapters.names import SPLITS
from gemd_plugin.data.class_names import one_spelling
from gemd_plugin.data.row_set import RowSet, rows_by_class


class LabelledRows(NamedTuple):
    """The class and the split of each of N rows.

    Attributes:
        labels: [N] indices into `class_names`. A row with -1 is left out.
        splits: [N] names of splits, or `None` if the data has no split.
    """

    class_names: Sequence[str]
    labels: np.ndarray
    splits: np.ndarray | None = None


def select_rows(images: RowSet, rows: LabelledRows, origin: Path, split_file: Path | None) -> None:
    """Give `images` the classes of `images.split`, by the same rules as for image files, and record the split."""
    spellings = one_spelling(rows.class_names, origin)
    names = [spellings[name] for name in rows.class_names]
    is_used = rows.labels >= 0

    def classes_of(split: str) -> dict[str, np.ndarray]:
        in_split = is_used if split == "all" else is_used & (rows.splits == split)
        return rows_by_class(names, rows.labels, np.flatnonzero(in_split))

    parts = {} if rows.splits is None else {split: classes_of(split) for split in SPLITS}
    if parts and not splits.image_splits(parts):  # data that comes split by class keeps that split
        splits.refuse_split_file(origin, split_file)
    elif origin.exists():
        split_file = split_file or splits.find_split_file(origin if origin.is_dir() else origin.with_suffix(""))

    classes = classes_of("all")
    if split_file:
        listed = splits.read_split_file(split_file)
        images.split_file, images.splits = str(split_file), splits.nonempty_splits(listed)
        chosen = splits.listed_classes(list(classes), images.split, listed, split_file, origin)
        classes = {name: classes[name] for name in chosen}
    elif parts:
        splits.check_splits(parts, origin)
        images.splits, images.image_splits = splits.nonempty_splits(parts), splits.image_splits(parts)
        if images.split not in (*images.splits, "all"):
            raise splits.empty_split(origin, images.split, images.splits)
        classes = parts.get(images.split, classes)
    else:
        splits.refuse_validation(images.split, origin)
        images.unsplit = True
    images.set_classes(classes)
