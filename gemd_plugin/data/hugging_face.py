"""A `datasets.Dataset` of Hugging Face as an image set. The reader of Parquet files picks columns by the same rules."""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gemd_plugin.data.bad_rows import settle_bad_rows
from gemd_plugin.data.class_names import one_spelling
from gemd_plugin.data.images import read_image_file
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.read_options import ReadOptions
from gemd_plugin.data.row_set import RowSet, rows_by_class
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.data.tables import Table, chosen_column, unclear
from gemd_plugin.errors import DataError, a_few

_USUAL_IMAGE_COLUMNS = ("image", "img")


class _HuggingFaceSet(RowSet):
    """The library keeps the images in a file that is mapped into memory, and they are read without decoding."""

    unsplit = True

    def __init__(self, dataset: Any, column: str, split: str) -> None:
        super().__init__("Dataset", split)
        self._images = _undecoded_images(dataset, column)

    def read(self, image: ImageId) -> bytes:
        return _image_bytes(self._images, self.row(image))

    def pairs(self) -> list[tuple[ImageId, int | str]]:
        return sorted(super().pairs(), key=lambda pair: self.row(pair[0]))


def is_hugging_face(data: Any) -> bool:
    """Whether `data` comes from the datasets library, which is then imported already."""
    library = sys.modules.get("datasets")
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return isinstance(data, tuple(getattr(library, kind) for kind in kinds if hasattr(library, kind)))


def image_columns(dataset: Any) -> list[str]:
    """Return the columns of encoded images. With `set_transform`, the images are whatever that function returns."""
    import datasets

    if isinstance(dataset, dict):
        raise ValueError(f"A DatasetDict has several splits: {a_few(dataset)}. Give one, such as data['test'].")
    if not isinstance(dataset, datasets.Dataset):
        raise ValueError("A streamed dataset cannot be read by index. Load it without streaming=True.")
    if dataset.format["type"] == "custom":
        return []
    return [name for name, kind in dataset.features.items() if isinstance(kind, datasets.Image)]


def photos_of(dataset: Any) -> list[Photo]:
    """List the images of a Dataset, without their labels. The list is empty if it has no column of encoded images."""
    columns = image_columns(dataset)
    columns = [name for name in columns if name in _USUAL_IMAGE_COLUMNS] or columns
    if len(columns) > 1:
        raise ValueError(f"The Dataset has several columns of images: {a_few(columns)}. Keep one with select_columns.")
    images = _undecoded_images(dataset, columns[0]) if columns else []
    return [
        Photo(f"Dataset[{row}]", partial(_image_bytes, images, row), thread_safe=True) for row in range(len(images))
    ]


def _undecoded_images(dataset: Any, column: str) -> Any:
    return dataset.select_columns([column]).with_format("arrow")


def _image_bytes(images: Any, row: int) -> bytes:
    cell = images[row].column(0)[0].as_py() or {}
    return read_image_file(cell["path"]) if cell.get("path") and not cell["bytes"] else cell.get("bytes") or b""


def from_hugging_face(dataset: Any, split: str, options: ReadOptions) -> ImageSet:
    """Wrap all rows of a `datasets.Dataset`. `split` only appears in the results, and seeds the episodes."""
    if not is_hugging_face(dataset):
        raise ValueError(f"Give a path, a name or a datasets.Dataset to open, and not {type(dataset).__name__}.")
    if options.split_column not in (None, "none") or options.layout is not None:
        raise ValueError("A datasets.Dataset is used whole, so layout and split_column cannot apply. Use its filter().")
    if not image_columns(dataset):
        from gemd_plugin.data.torch_dataset import from_torch_dataset

        if options.columns:
            raise ValueError("This Dataset has no column of type Image, so its columns must be named image and label.")
        return from_torch_dataset(dataset, split=split)
    origin = Path("the Dataset")
    names = {name: kind.names for name, kind in dataset.features.items() if hasattr(kind, "names")}
    image, label = pick_columns(origin, dataset.column_names, image_columns(dataset), list(names), options)
    if options.split_column is None:
        _refuse_several_splits(dataset, label)
    class_names, indices = class_indices(_values(dataset, label), names.get(label), origin)

    images = _HuggingFaceSet(dataset, image, split)
    images.layout = f"a Hugging Face Dataset (column {label})"
    bad_rows = [f"Row {row} of the Dataset has no label." for row in np.flatnonzero(indices < 0).tolist()]
    images.skipped_rows = settle_bad_rows(bad_rows, options.skip_bad_rows)
    spellings = one_spelling(class_names, origin)
    images.set_classes(rows_by_class([spellings[name] for name in class_names], indices, np.flatnonzero(indices >= 0)))
    return images


def _values(dataset: Any, column: str) -> list[Any]:
    return dataset.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()


def _refuse_several_splits(dataset: Any, label: str) -> None:
    for column in Table(Path(), dataset.column_names, []).usual("split")[0]:
        name = dataset.column_names[column]
        values = {str(value).lower() for value in _values(dataset, name)}
        if name != label and len(values) > 1 and (name.lower().startswith(("split", "is")) or "train" in values):
            raise DataError(
                f"The column {name} splits the Dataset, which would be used whole. Pick the rows of one split with its "
                'filter(), or give split_column="none" to gp.open_dataset.'
            )


def pick_columns(
    origin: Path, columns: list[str], images: list[str], with_names: list[str], options: ReadOptions
) -> tuple[str, str]:
    """Return the columns of the images and of the classes, or ask which they are.

    Args:
        images: The columns that hold images.
        with_names: The columns that have class names (`ClassLabel`).
    """
    table = Table(origin, columns, [])
    if options.image_column is not None:
        chosen = columns[chosen_column(table, options.image_column, "--image-column")]
        if chosen not in images:
            raise DataError(f"The column {chosen} of {origin} holds no images. These do: {', '.join(images)}.")
        images = [chosen]
    images = [name for name in images if name in _USUAL_IMAGE_COLUMNS] or images
    if len(images) > 1:
        raise unclear(table, [columns.index(name) for name in images], "holds the images", "--image-column")

    if options.label_column is not None:
        return images[0], columns[chosen_column(table, options.label_column, "--label-column")]
    surest, *less_sure = ([columns[column] for column in group] for group in table.usual("label"))
    if len(set(surest) & set(with_names)) == 1:
        surest = [name for name in surest if name in with_names]
    labels = surest or with_names or [name for group in less_sure for name in group]
    if len(labels) != 1:
        rivals = labels or [name for name in columns if name not in images]
        if not rivals:
            raise DataError(f"{origin} has images but no labels. Add a column with the class of each image.")
        raise unclear(table, [columns.index(name) for name in rivals], "holds the classes", "--label-column")
    return images[0], labels[0]


def class_indices(values: Sequence[Any], names: Sequence[str] | None, origin: Path) -> tuple[list[str], np.ndarray]:
    """Return the class names in the order of their labels, and each row's index into them, or -1 if it has no label."""
    values = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
    if not all(value is None or isinstance(value, str | int) for value in values):
        raise DataError(f"The labels of {origin} are not one number or name per row. Pick another --label-column.")
    no_label = {None} if set(values) == {-1, 1} and names is None else {None, -1}
    labels = sorted(value for value in set(values) - no_label if str(value).strip())
    if not labels:
        raise DataError(
            f"No row of {origin} has one number or name as its label. Give another split or --label-column."
        )
    if names is not None and not all(label in range(len(names)) for label in labels):
        raise DataError(f"{origin} has labels from {labels[0]} to {labels[-1]}, but {len(names)} class names.")
    class_names = [str(label if names is None else names[label]) for label in labels]
    repeated = {name for name, count in Counter(class_names).items() if count > 1}  # ImageNet has two called "crane"
    class_names = [
        f"{name} ({label})" if name in repeated else name for name, label in zip(class_names, labels, strict=True)
    ]
    positions = {label: position for position, label in enumerate(labels)}
    return class_names, np.array([positions.get(value, -1) for value in values])
