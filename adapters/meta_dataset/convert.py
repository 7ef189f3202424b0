"""Writing any image set as Meta-Dataset records."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from PIL import Image, ImageOps

from gemd_plugin.adapters.meta_dataset.example import serialise_example
from gemd_plugin.adapters.meta_dataset.record_file import framed
from gemd_plugin.adapters.meta_dataset.records import RecordSet
from gemd_plugin.adapters.meta_dataset.spec import FILE_PATTERN, SPEC_NAME, spec_content
from gemd_plugin.adapters.names import SPLITS
from gemd_plugin.adapters.omniglot import OmniglotSet
from gemd_plugin.data.images import is_plain_jpeg
from gemd_plugin.data.source import EmptySplitError, ImageId, ImageSet
from gemd_plugin.errors import check_integer
from gemd_plugin.files import PathLike, check_writable, write_text
from gemd_plugin.plugins import open_dataset
from gemd_plugin.printing import note
from gemd_plugin.progress import progress_bar

# Lies in the destination while it is being written: it locks the folder, and marks what a kill left as ours.
_UNFINISHED = ".unfinished-conversion"


def convert(
    source: PathLike,
    destination: Path,
    *,
    split_file: Path | None = None,
    all_test: bool = False,
    resize: int | None = None,
    lossless: bool = False,
) -> str:
    """Write one file per class and then, last, the spec that makes them a dataset. Returns a summary."""
    if resize is not None:
        check_integer("--resize", resize, 1, 4096)
    parts = _open_splits(source, split_file, all_test)
    for images in parts.values():
        note(images.summary())
    orders = {split: _class_order(images, all_test) for split, images in parts.items()}
    classes = {
        split: [(images.class_names[label], int(images.class_sizes[label])) for label in orders[split]]
        for split, images in parts.items()
    }
    alphabets = {
        split: list(zip(images.alphabets, map(len, images.hierarchy.groups), strict=True))
        for split, images in parts.items()
        if isinstance(images, OmniglotSet) and images.hierarchy
    }
    total = sum(size for own in classes.values() for _, size in own)
    in_id_order = [(images, label) for split, images in parts.items() for label in orders[split]]
    with _claimed(destination), progress_bar(total, "converting", "image") as bar:
        for class_id, (images, label) in enumerate(in_id_order):
            path = destination / FILE_PATTERN.format(class_id)
            with path.open("wb") as file:
                for position in range(images.class_sizes[label]):
                    encoded = _encode(images, ImageId(label, position), resize, lossless)
                    file.write(framed(serialise_example(encoded, class_id)))
                    bar.update()
                file.flush()
                os.fsync(file.fileno())  # the spec must not reach the disk before the records do
        spec = spec_content(destination.resolve(), classes, alphabets)
        write_text(destination / SPEC_NAME, json.dumps(spec, indent=2) + "\n")
    counts = ", ".join(f"{len(classes.get(split, ()))} {split}" for split in SPLITS)
    used = None if all_test else next(iter(parts.values())).split_file
    return f"Wrote {total:,} images to {destination}. Classes: {counts}{f', by {used}' if used else ''}."


def _open_splits(source: PathLike, split_file: Path | None, all_test: bool) -> dict[str, ImageSet]:
    if all_test:
        parts = {"test": open_dataset(source, "all")}
    else:
        parts = {}
        for split in SPLITS:
            with suppress(EmptySplitError):
                parts[split] = images = open_dataset(source, split, split_file)
                if images.unsplit:
                    parts = {"test": images}
                    break
        parts = parts or {"test": open_dataset(source, "all", split_file)}
    if any(isinstance(images, RecordSet) for images in parts.values()):
        raise ValueError(f"{source} holds records already. Give a folder of images.")
    if shared := next((images.image_splits for images in parts.values() if images.image_splits and not all_test), None):
        raise ValueError(
            f"The {' and '.join(shared)} splits of {source} hold the same classes, but records are split by class. "
            "Give a --split-file of classes, or --all-test, or one split's own folder."
        )
    return parts


def _class_order(images: ImageSet, all_test: bool) -> list[int]:
    """The source's order, but each alphabet in one block, and nothing left of an ignored split file's."""
    if isinstance(images, OmniglotSet) and images.hierarchy:
        return [label for group in images.hierarchy.groups for label in group]
    labels = list(range(len(images.class_names)))
    return sorted(labels, key=images.class_names.__getitem__) if all_test else labels


def _encode(images: ImageSet, image: ImageId, resize: int | None, lossless: bool) -> bytes:
    """As upstream does: an RGB JPEG stays as it is, and all else is encoded at Pillow's default quality."""
    picture = images.load(image)  # even where the bytes are kept, a damaged file must not get in
    if isinstance(images, OmniglotSet):
        picture = ImageOps.invert(picture)
    elif resize is None and isinstance(content := images.read(image), bytes) and is_plain_jpeg(content):
        return content
    if resize is not None:
        picture = picture.resize((resize, resize), Image.Resampling.LANCZOS)
    buffer = io.BytesIO()
    picture.save(buffer, "PNG" if lossless or max(picture.size) > 65500 else "JPEG")  # JPEG's longest side
    return buffer.getvalue()


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Take a new or empty folder, or one that a killed conversion left. A failure leaves no records in it."""
    marker, existed = folder / _UNFINISHED, folder.exists()
    taken = existed and (not folder.is_dir() or (any(folder.iterdir()) and not marker.exists()))
    if taken or (folder / SPEC_NAME).exists():
        raise ValueError(
            f"{folder} exists and is not an empty folder. Give a new folder for this dataset alone, such as "
            "records/NAME, or remove the old one."
        )
    check_writable(marker)
    lock = FileLock(marker, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"Another conversion is writing {folder}. Wait for it, or choose another.") from None
    try:
        _remove_unfinished(folder)
        yield
    finally:
        _remove_unfinished(folder)
        lock.release()
        marker.unlink(missing_ok=True)
        if not existed and not any(folder.iterdir()):
            folder.rmdir()


def _remove_unfinished(folder: Path) -> None:
    if not (folder / SPEC_NAME).exists():
        for path in folder.glob(FILE_PATTERN.format("*")):
            if path.stem.isdecimal():
                path.unlink()
