"""Writing any dataset of images as Meta-Dataset records, for `gemd convert`."""

import io
import json
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image, ImageOps

from gemd_plugin.adapters.layouts.omniglot import OmniglotSet
from gemd_plugin.adapters.meta_dataset.destination import locked_folder
from gemd_plugin.adapters.meta_dataset.example import serialise_example
from gemd_plugin.adapters.meta_dataset.official.classes import departure_from_official
from gemd_plugin.adapters.meta_dataset.record_file import framed
from gemd_plugin.adapters.meta_dataset.records import RecordSet
from gemd_plugin.adapters.meta_dataset.spec import FILE_PATTERN, SPEC_NAME, read_spec, spec_content
from gemd_plugin.adapters.names import SPLITS
from gemd_plugin.data.images import is_plain_jpeg
from gemd_plugin.data.read_options import NO_OPTIONS, ReadOptions
from gemd_plugin.data.source import EmptySplitError, ImageId, ImageSet
from gemd_plugin.errors import ResultWarning, check_integer
from gemd_plugin.files import PathLike, write_text
from gemd_plugin.opening import as_image_set
from gemd_plugin.printing import note
from gemd_plugin.progress import progress_bar

_OFFICIAL_NAMES = {"CUB-200-2011": "cu_birds", "FGVC-Aircraft": "aircraft", "Oxford Flowers": "vgg_flower"}
_MAX_JPEG_SIDE = 65500


def convert(
    source: PathLike,
    destination: Path,
    *,
    split_file: Path | None = None,
    all_test: bool = False,
    resize: int | None = None,
    lossless: bool = False,
    reading: ReadOptions = NO_OPTIONS,
) -> str:
    """Write one file of records for each class, and return a summary. The arguments are the flags of `gemd convert`.

    The spec is written last, so a folder whose conversion was interrupted is never read as a dataset.
    """
    if resize is not None:
        check_integer("--resize", resize, 1, 4096)
    sets = _open_splits(source, split_file, all_test, reading)
    _check_convertible(source, sets.values(), all_test)

    classes_by_id: list[tuple[ImageSet, int]] = []
    class_sizes, alphabet_sizes = {}, {}
    for split, images in sets.items():
        note(images.summary())
        labels = _class_order(images, all_test)
        classes_by_id += [(images, label) for label in labels]
        class_sizes[split] = [(images.class_names[label], int(images.class_sizes[label])) for label in labels]
        if isinstance(images, OmniglotSet) and images.hierarchy:
            alphabet_sizes[split] = list(zip(images.alphabets, map(len, images.hierarchy.groups), strict=True))
    total = sum(int(images.class_sizes[label]) for images, label in classes_by_id)

    with locked_folder(destination), progress_bar(total, "converting", "image") as bar:
        for class_id, (images, label) in enumerate(classes_by_id):
            ids = (ImageId(label, position) for position in range(images.class_sizes[label]))
            encoded = (_encode(images, image, resize, lossless) for image in ids)
            _write_class(destination, class_id, encoded, on_written=bar.update)
        spec = spec_content(destination.resolve(), class_sizes, alphabet_sizes)
        write_text(destination / SPEC_NAME, json.dumps(spec, indent=2) + "\n")

    _warn_if_mistaken_for_official(destination, next(iter(sets.values())))
    counts = ", ".join(f"{len(class_sizes.get(split, ()))} {split}" for split in SPLITS)
    used_split_file = next(iter(sets.values())).split_file
    if used_split_file and not all_test:
        counts += f", by {used_split_file}"
    return f"Wrote {total:,} images to {destination}. Classes: {counts}."


def _warn_if_mistaken_for_official(destination: Path, images: ImageSet) -> None:
    message = departure_from_official(read_spec(destination / SPEC_NAME), destination)
    for layout, name in _OFFICIAL_NAMES.items():
        if message is None and images.layout.startswith(layout) and not images.split_file:
            message = (
                f"These records of {layout} do not have Meta-Dataset's split. For that, add --meta-dataset {name}."
            )
    if message:
        warnings.warn(message, ResultWarning, stacklevel=3)


def _open_splits(
    source: PathLike, split_file: Path | None, all_test: bool, reading: ReadOptions
) -> dict[str, ImageSet]:
    """Open every split that has classes. If the data has no split, all its classes become test classes."""
    if all_test:
        return {"test": as_image_set(source, "all", None, reading)}
    sets = {}
    for split in SPLITS:
        try:
            sets[split] = as_image_set(source, split, split_file, reading)
        except EmptySplitError:
            continue
        if sets[split].unsplit:
            return {"test": sets[split]}
    return sets or {"test": as_image_set(source, "all", split_file, reading)}


def _check_convertible(source: PathLike, sets: Iterable[ImageSet], all_test: bool) -> None:
    for images in sets:
        if isinstance(images, RecordSet):
            raise ValueError(f"{source} holds records already. Give a folder of images.")
        if images.image_splits and not all_test:
            raise ValueError(
                f"The {' and '.join(images.image_splits)} splits of {source} hold the same classes, but records are "
                "split by class. Give a --split-file of classes, or --all-test, or the folder of one split."
            )


def _class_order(images: ImageSet, all_test: bool) -> list[int]:
    """Return the labels of a set in the order in which they get their class ids."""
    if isinstance(images, OmniglotSet) and images.hierarchy:  # the spec needs each alphabet's ids to be consecutive
        return [label for alphabet in images.hierarchy.groups for label in alphabet]
    labels = list(range(len(images.class_names)))
    if all_test:  # a split file is ignored then, so it must not decide the order either
        labels.sort(key=lambda label: images.class_names[label])
    return labels


def _encode(images: ImageSet, image: ImageId, resize: int | None, lossless: bool) -> bytes:
    """Encode as Meta-Dataset does: an RGB JPEG is copied, and anything else is saved at Pillow's default quality."""
    picture = images.load(image)  # decode even a file that is copied, so that a damaged one is noticed
    if isinstance(images, OmniglotSet):
        picture = ImageOps.invert(picture)
    elif resize is None:
        content = images.read(image)
        if isinstance(content, bytes) and is_plain_jpeg(content):
            return content
    if resize is not None:
        picture = picture.resize((resize, resize), Image.Resampling.LANCZOS)
    buffer = io.BytesIO()
    picture.save(buffer, "PNG" if lossless or max(picture.size) > _MAX_JPEG_SIDE else "JPEG")
    return buffer.getvalue()


def _write_class(folder: Path, class_id: int, images: Iterable[bytes], on_written: Callable[[], object]) -> None:
    with (folder / FILE_PATTERN.format(class_id)).open("wb") as file:
        for image in images:
            file.write(framed(serialise_example(image, class_id)))
            on_written()
        file.flush()
        os.fsync(file.fileno())  # the spec must not reach the disk before the records do
