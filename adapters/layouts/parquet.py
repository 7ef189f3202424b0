"""A Hugging Face dataset in Parquet files that hold the images, such as data/train-00000-of-00002.parquet."""

import warnings
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from gemd_plugin.adapters.catalogue import UNSPLIT, dataset_name
from gemd_plugin.adapters.hugging_face import schema
from gemd_plugin.adapters.hugging_face.shards import Shard, opened
from gemd_plugin.adapters.hugging_face.split_files import splits_of_files
from gemd_plugin.adapters.labelled_rows import LabelledRows, select_rows
from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.tables.split_columns import MAX_VALUES, UNKNOWN_SPLIT, check_unused_columns, read_splits
from gemd_plugin.data.bad_rows import settle_bad_rows
from gemd_plugin.data.hugging_face import class_indices, pick_columns
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.row_set import RowSet
from gemd_plugin.data.source import ImageId
from gemd_plugin.data.tables import Table
from gemd_plugin.errors import DataError, DataWarning

_LEFT_OUT = "none"


class ParquetSet(RowSet):
    """Row numbers continue from one shard to the next."""

    def __init__(self, name: str, split: str, shards: list[Shard]) -> None:
        super().__init__(name, split)
        self._shards = shards
        self._starts = list(accumulate((shard.count for shard in shards), initial=0))

    def place(self, row: int) -> tuple[Shard, int]:
        number = bisect_right(self._starts, row) - 1
        return self._shards[number], row - self._starts[number]

    def read(self, image: ImageId) -> bytes:
        shard, row = self.place(self.row(image))
        return shard.read(row)

    def photo(self, image: ImageId) -> Photo:
        """A shard's first read copies it. That can take minutes, and only the caller's thread can be interrupted."""
        shard, _ = self.place(self.row(image))
        return super().photo(image)._replace(thread_safe=shard.is_copied())

    def image_name(self, image: ImageId) -> str:
        shard, row = self.place(self.row(image))
        return f"{shard.path.absolute().parent.name}/{shard.path.name}[{row}]"


def read(request: Request) -> ParquetSet | None:
    paths, origin = _files_with_images(request), request.path
    if not paths:
        return None
    file_splits = splits_of_files(paths, origin) if origin.is_dir() else {origin: UNSPLIT}
    first = max(file_splits, key=lambda path: file_splits[path] == "train")  # a test split may lack the labels
    with opened(first) as file:
        columns, with_images = file.schema_arrow, schema.image_columns(file)
    names = schema.class_names(columns, first)
    image, label = pick_columns(origin, columns.names, with_images, list(names), request.options)
    if label not in schema.plain_columns(columns):
        raise DataError(f"The column {label} of {origin} does not hold one class per row. Pick another --label-column.")
    shards, table = _read_shards(list(file_splits), image, label, names.get(label))
    class_names, labels = class_indices(table[label].to_pylist(), names.get(label), origin)

    splits = np.repeat(list(file_splits.values()), [shard.count for shard in shards])
    splits = _splits_by_column(table.drop_columns(label), columns.names, splits, request)
    images = ParquetSet(dataset_name(origin) if origin.is_dir() else origin.stem, request.split, shards)
    images.layout = f"Parquet (column {label})"
    images.skipped_rows = settle_bad_rows(_bad_rows(images, labels, splits, request), request.options.skip_bad_rows)
    labels[np.isin(splits, (_LEFT_OUT, UNKNOWN_SPLIT))] = -1
    is_unsplit = np.isin(splits, (UNSPLIT, "train")).all()  # the datasets library calls data without a split "train"
    select_rows(images, LabelledRows(class_names, labels, None if is_unsplit else splits), origin, request.split_file)
    return images


def _files_with_images(request: Request) -> list[Path]:
    """Class folders win over Parquet files, unless the user names this layout."""
    if not request.path.is_dir():
        paths = [request.path]
    elif request.options.layout is None and request.has_class_folders:
        return []
    else:
        paths = [folder.path / name for folder in request.chain[0].walk() for name in folder.listing.others]
    with_images = []
    for path in (path for path in paths if path.suffix.lower() == ".parquet"):
        try:
            with opened(path) as file:
                if schema.image_columns(file):
                    with_images.append(path)
        except DataError:
            if with_images or not (request.path.is_dir() and request.chain[0].has_images):
                raise  # beside image files it may be a table, and then the reader of tables reports the fault
    return with_images


def _read_shards(paths: list[Path], image: str, label: str, names: list[str] | None) -> tuple[list[Shard], Any]:
    """Return each file's images, unread, and one `pyarrow.Table` with the labels and other plain columns of all."""
    import pyarrow as pa

    shards, tables = [], []
    for path in paths:
        with opened(path) as file:
            columns = file.schema_arrow
            has_other_names = label in columns.names and schema.class_names(columns, path).get(label) != names
            if image not in columns.names or has_other_names:
                raise DataError(f"{path} has other columns or class names than the files beside it. Give it alone.")
            shards.append(Shard(path, image, file.metadata.num_rows))
            tables.append(file.read(schema.plain_columns(columns)))
    try:
        return shards, pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The files in {paths[0].parent} do not fit together ({error}). Give one of them.") from error


def _splits_by_column(table: Any, header: list[str], file_splits: np.ndarray, request: Request) -> np.ndarray:
    """Follow a column of splits by the rules for tables. Among several splits, only train can be divided further."""
    chosen = request.options.split_column
    is_one_split = len(np.unique(file_splits)) == 1
    rows = np.flatnonzero((file_splits == "train") | is_one_split)
    plain = {name: table[name].take(rows) for name in table.schema.names}
    plain = {name: cells for name, cells in plain.items() if chosen is not None or len(cells.unique()) <= MAX_VALUES}
    if not plain and chosen is None:
        return file_splits

    distinct: dict[tuple[Any, ...], int] = {}  # the rules are applied to each different row only once
    columns = [plain[name].to_pylist() if name in plain else [None] * len(rows) for name in header]
    numbers = [distinct.setdefault(row, len(distinct)) for row in zip(*columns, strict=True)]
    cells = [["" if value is None else str(value) for value in row] for row in distinct]
    small = Table(request.path, header, list(enumerate(cells, 1)))
    splits = file_splits.astype("U5")
    if by_column := read_splits(small, chosen):
        splits[rows] = np.array([split or _LEFT_OUT for split in by_column.values])[numbers]
    elif is_one_split and chosen is None and request.split_file is None:
        check_unused_columns(small, used=())
    return splits


def _bad_rows(images: ParquetSet, labels: np.ndarray, splits: np.ndarray, request: Request) -> list[str]:
    """A row without a label is a bad row, unless its whole split has none, as is usual for a contest's test split."""
    is_bad = (labels < 0) & (splits != _LEFT_OUT)
    for split in {"train", "valid", "test"} & set(np.unique(splits).tolist()):
        in_split = splits == split
        has_no_labels = is_bad[in_split].all()
        is_other_split = request.split not in (split, "all") and not request.split_file and not in_split.all()
        if has_no_labels:
            warnings.warn(f"The {split} split of {request.path} has no labels.", DataWarning, stacklevel=2)
        if has_no_labels or is_other_split:
            is_bad[in_split] = False
    bad_rows = []
    for number in np.flatnonzero(is_bad | (splits == UNKNOWN_SPLIT)).tolist():
        shard, row = images.place(number)
        bad_rows.append(f"{shard.path}, row {row}, has no {'label' if is_bad[number] else 'split'}.")
    return bad_rows
