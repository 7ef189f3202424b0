"""Stanford Cars (Krause et al. 2013), uncropped."""

from pathlib import Path

from gemd_plugin.adapters.catalogue import Catalogue
from gemd_plugin.adapters.layouts.benchmark import benchmark_reader, read_matlab, unsplit_parts
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.errors import DataError

_CARS_ANNOTATIONS = {"cars_train": "devkit/cars_train_annos.mat", "cars_test": "cars_test_annos_withlabels.mat"}


@benchmark_reader
def read(folder: Folder) -> Catalogue | None:
    """Read `cars_annos.mat` and `car_ims`, or the devkit and its two folders."""
    root = folder.path
    combined = root / "cars_annos.mat"
    if not combined.exists() and not (root / _CARS_ANNOTATIONS["cars_train"]).exists():
        return None
    if combined.exists() and (root / "car_ims").is_dir():
        rows = _read_cars(combined, combined, "relative_im_path", "")
    else:
        present = {part: name for part, name in _CARS_ANNOTATIONS.items() if (root / name).exists()}
        if not present:
            raise DataError(f"{root} has cars_annos.mat but no car_ims folder. Unpack the images there.")
        names = root / "devkit" / "cars_meta.mat"
        rows = []
        for part, name in present.items():
            rows += _read_cars(root / name, names, "fname", f"{part}/")
    return Catalogue(unsplit_parts(folder, rows), "Stanford Cars", benchmark_root=folder)


def _read_cars(path: Path, names_path: Path, file_field: str, prefix: str) -> list[tuple[str, str]]:
    """Return (file, class name) for each image that the annotations in `path` list."""
    names = dict(enumerate(read_matlab(names_path, "class_names"), 1))
    annotations = read_matlab(path, "annotations")
    try:
        return [(f"{prefix}{row[file_field]}", str(names[int(row["class"])])) for row in annotations]
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"{path} does not give each image a file name and a known class ({error}).") from error
