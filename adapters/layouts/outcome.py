"""One check of what was read, whichever reader read it. It looks for signs that these are not the user's classes."""

import re
import unicodedata
import warnings

from gemd_plugin.adapters.catalogue import FileSet
from gemd_plugin.adapters.names import class_like, joined_labels
from gemd_plugin.adapters.request import Request
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, DataWarning, a_few

_MANY_CLASSES = 20
_MISSING_VALUE = re.compile(r"(?i:nan|null|n/a|#n/a)|NA|#[A-Z/0]+[!?]")  # as pandas, R and Excel write it
_MASK_OR_IMAGE = re.compile(r"[-_ ]?(masks?|images?)(?![a-z])", re.IGNORECASE)


def check_outcome(images: ImageSet, layout: str, request: Request) -> None:
    """Raise a DataError where the reading is probably wrong and a flag can confirm it. Warn of the other signs."""
    where, names, options = request.path, list(images.class_names), request.options
    count = sum(map(int, images.class_sizes))
    confirm = "--layout folders" if layout == "folders" else "--label-column"
    is_confirmed = options.layout == "folders" or options.label_column is not None

    if not class_like(names) and not is_confirmed and layout in ("folders", "table"):
        raise DataError(
            f"The images of {where} have no labels: {a_few(names)} do not look like class names. Sort the images into "
            f"a folder for each class, or add a table of labels. If those are the classes, give {confirm}."
        )
    if len(names) == 1 and (len(images.splits) <= 1 or images.image_splits or images.split == "all"):
        _warn(f"{where} has a single class here, {names[0]!r}. If you expected more, check it with `gemd data`.")
    if len(names) >= _MANY_CLASSES and len(names) > 0.8 * count and not images.image_splits:
        message = f"{where} has {len(names):,} classes for {count:,} images, so its labels may be captions or ids"
        if layout == "table" and request.labels and request.labels.guessed:
            raise DataError(f"{message}: {a_few(names)}. To read the {images.layout} as classes, give {confirm}.")
        _warn(f"{message}: {a_few(names)}.")
    if joined := joined_labels(names):
        _warn(f"In {where}, these labels look like several classes joined, and count as one: {a_few(sorted(joined))}.")
    if missing := [name for name in names if _MISSING_VALUE.fullmatch(name) or (name == "-1" and len(names) > 2)]:
        _warn(f"The labels of {where} have {a_few(missing)}, which counts as a class.")
    first_spellings: dict[str, str] = {}
    for name in names if layout in ("table", "parquet") else ():  # folders such as a and A are made on purpose
        first = first_spellings.setdefault(_simplified(name), name)
        if first != name:
            _warn(f"The labels of {where} have {first!r} and {name!r}, which count as two classes.")
    if isinstance(images, FileSet) and (twins := _images_of_one_stem(images)):
        _warn(
            f"{where} has {len(twins):,} pairs of images with one name, such as {a_few(twins[0])}. Both are read as "
            "photos. If one is a mask or a copy, remove it."
        )


def _simplified(label: str) -> str:
    """Drop case, spaces, dots, and the ".0" of a whole number."""
    label = re.sub(r"(?<=\d)[.,]0+$", "", label)
    return re.sub(r"[\s.]", "", unicodedata.normalize("NFKC", label).casefold())


def _images_of_one_stem(images: FileSet) -> list[tuple[str, str]]:
    """Find pairs within a class such as 1.jpg and 1.png, 1.jpg and 1_mask.png, or images/1.png and masks/1.png."""
    first_names: dict[tuple[int, str], str] = {}
    twins = []
    for image in images.ids():
        name = images.image_name(image)
        stem = _MASK_OR_IMAGE.sub("", name.rpartition(".")[0] or name).replace("//", "/")
        first = first_names.setdefault((image.label, stem), name)
        if first != name:
            twins.append((first, name))
    return twins


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)
