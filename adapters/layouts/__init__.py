"""The named layouts. Each has a module with a function `read(request)`, which returns `None` for other data.

A reader claims data only on evidence that is certain. Where two readings are plausible, it raises an error that names
the flag for each.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.adapters.hugging_face import hub
from gemd_plugin.adapters.layouts import (
    aircraft,
    cars,
    cub,
    digits,
    features,
    flowers,
    folders,
    omniglot,
    parquet,
    pickles,
    pixels,
    records,
    table,
)
from gemd_plugin.adapters.layouts.outcome import check_outcome
from gemd_plugin.adapters.layouts.refusals import refuse_unread
from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.tables.files import chosen_lists
from gemd_plugin.adapters.tables.split_columns import is_declined, read_splits
from gemd_plugin.data.read_options import NO_OPTIONS, ReadOptions
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, check_choice
from gemd_plugin.files import user_path


class Layout(NamedTuple):
    """A reader, and what it needs to find, for the error when it does not."""

    read: Callable[[Request], ImageSet | None]
    needs: str
    has_columns: bool = False


# The readers are asked in this order.
LAYOUTS = {
    "digits": Layout(digits.read, "the name digits"),
    "pixels": Layout(pixels.read, "an .npz or .safetensors file"),
    "features": Layout(features.read, "an .npz or .safetensors file"),
    "records": Layout(records.read, "dataset_spec.json and .tfrecords files"),
    "pickles": Layout(pickles.read, "learn2learn's pickles of miniImageNet, tieredImageNet or FC100"),
    "parquet": Layout(parquet.read, "Parquet files with a column of images", has_columns=True),
    "omniglot": Layout(omniglot.read, "images_background/ or images_evaluation/"),
    "aircraft": Layout(aircraft.read, "images/ and images_variant_*.txt"),
    "cars": Layout(cars.read, "cars_annos.mat or the devkit"),
    "flowers": Layout(flowers.read, "jpg/ and imagelabels.mat"),
    "cub": Layout(cub.read, "200 folders such as images/001.Black_footed_Albatross/"),
    "table": Layout(table.read, "a table with a column of image names and one of classes", has_columns=True),
    "folders": Layout(folders.read, "a folder of images for each class"),
}


def open_location(
    location: str, split: str, split_file: Path | None, options: ReadOptions = NO_OPTIONS
) -> ImageSet | None:
    """Open one split of a folder, a file, a hub name or "digits". Return `None` if it is missing or unknown."""
    if options.layout is not None:
        check_choice("layout", options.layout, LAYOUTS)
    on_hub = hub.parse(location)
    path = user_path(location) if on_hub is None else hub.download(on_hub)
    if not location or not (location == "digits" or path.exists()):
        return None
    request = Request(path, split, split_file, options)
    for name, layout in LAYOUTS.items():
        is_asked = options.layout in (None, name) and (layout.has_columns or not options.columns)
        if is_asked and (images := layout.read(request)):
            if on_hub is not None:
                images.name = on_hub.name
            _check_split_column_is_used(images, name, request)
            check_outcome(images, name, request)
            return images

    if options.columns and (options.layout is None or not LAYOUTS[options.layout].has_columns):
        reading = "has no table of labels" if options.layout is None else f"is read as {options.layout}"
        raise DataError(f"{location} {reading}, so --image-column and --label-column cannot apply.")
    if options.layout is not None:
        raise DataError(
            f"{location} is not in the layout {options.layout}, which needs {LAYOUTS[options.layout].needs}."
        )
    refuse_unread(request)
    return None


def _check_split_column_is_used(images: ImageSet, layout: str, request: Request) -> None:
    column = request.options.split_column
    if column is None or is_declined(column) or layout == "parquet":  # that reader checks the column itself
        return
    if layout not in ("table", "folders"):
        raise DataError(f"{request.path} is read as {layout}, so --split-column cannot apply.")
    faults = []
    paths = [*request.tables.paths, *(chosen_lists(request.split_file) or ())]
    for content in filter(None, map(request.tables.read, paths)):
        try:
            read_splits(content, column)
        except DataError as fault:
            faults.append(fault)
        else:
            if not images.unsplit:
                return
    raise faults[0] if faults else DataError(f"No table splits {request.path}, so --split-column cannot apply.")
