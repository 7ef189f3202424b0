"""What the readers of known benchmarks share."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue, ClassFiles
from gemd_plugin.adapters.class_folders import split_folders
from gemd_plugin.adapters.layouts.table import open_chosen_lists
from gemd_plugin.adapters.names import parse_split_name
from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.selection import open_split
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError


def benchmark_reader(read_folder: Callable[[Folder], Catalogue | None]) -> Callable[[Request], ImageSet | None]:
    """Make a reader of a function that recognises a benchmark's folder.

    Papers publish their splits of a benchmark's classes as lists of images and labels. Such lists decide.
    """

    def read(request: Request) -> ImageSet | None:
        folders = [] if request.is_table else [folder for folder in request.chain if not split_folders(folder)]
        catalogue = next(filter(None, map(read_folder, folders)), None)
        if catalogue is None:
            return None
        request.tables.paths = [path for path in request.tables.paths if not _comes_with_benchmark(path)]
        if images := open_chosen_lists(request, lambda _: True):
            return images
        labels = None if request.options.layout else request.labels
        if labels and (labels.are_standard_lists or catalogue.is_divided_by(labels.catalogue.parts)):
            return open_split(labels.catalogue, request)
        return open_split(catalogue, request)

    return read


def _comes_with_benchmark(path: Path) -> bool:
    """Whether this is one of a benchmark's annotation files, and not a table or a split that a user has added."""
    if path.suffix == ".txt":  # FGVC-Aircraft comes with images_train.txt and the like
        return parse_split_name(path.stem) is None or path.stem.startswith("images_")
    return path.suffix == ".mat"


def read_matlab(path: Path, variable: str) -> Any:
    from scipy.io import loadmat

    try:
        return loadmat(path, squeeze_me=True, variable_names=[variable])[variable].reshape(-1)
    except Exception as error:  # a damaged file can raise anything
        raise DataError(f"{path} is not a MATLAB file with {variable} ({error}). Download it again.") from error


def unsplit_parts(root: Folder, rows: Iterable[tuple[str, str]]) -> dict[str, ClassFiles]:
    """Turn (file, class name) pairs into the parts of a catalogue without a split."""
    files: ClassFiles = {}
    for file, name in sorted(set(rows)):
        files.setdefault(name, []).append(root.prefix + file)
    if not files:
        raise DataError(f"The annotations in {root.path} list no images. Download them again.")
    return {UNSPLIT: dict(sorted(files.items()))}
