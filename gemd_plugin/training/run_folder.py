"""Making sure that a folder belongs to one run, and to one process at a time.

The folder's record, run.json, holds the run's identity. A command may resume the run only if its own is the same.
"""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, GemdError, a_few
from gemd_plugin.files import PathLike, check_format_version, if_lock_is_stale, remove_scratch, write_text
from gemd_plugin.outputs import Kind, Output, check_outputs, starts_like
from gemd_plugin.printing import note
from gemd_plugin.training.recipe import DEFAULTS, Recipe

FORMAT_VERSION = 2
RECORD_FILE = "run.json"
START_FILE = "start.safetensors"

_SCRATCH_FILES = f".{'[0-9a-f]' * 32}.tmp*"
_is_record = starts_like(rb'\{\s*"format_version": \d+,\s*"command": "(pretrain|distill|metatrain)"')


def _belongs_to_a_run(path: Path) -> bool:
    record = path.with_name(RECORD_FILE)
    return record.is_file() and _is_record(record)


_PART_OF_A_RUN = Kind("a file of a training run", _belongs_to_a_run)


@dataclass(frozen=True)
class RunIdentity:
    """All that decides a run's result. `checkpoint` is a hash of the weights that it starts from."""

    command: str
    recipes: dict[str, Recipe]
    training: Sequence[ImageSet]
    validation: Sequence[ImageSet]
    checkpoint: str | None

    @property
    def sets(self) -> dict[str, Sequence[ImageSet]]:
        """The training and the validation data, under the keys that hold their fingerprints in the record."""
        return {"fingerprints": self.training, "validation": self.validation}

    def record(self) -> dict[str, Any]:
        record = {
            "format_version": FORMAT_VERSION,
            "command": self.command,
            "recipe": {stage: asdict(recipe) for stage, recipe in self.recipes.items()},
            "datasets": [images.name for images in self.training],
            "fingerprints": {images.name: images.fingerprint() for images in self.training},
            "validation": {images.name: images.fingerprint() for images in self.validation},
            "checkpoint": self.checkpoint,
        }
        return dict(json.loads(json.dumps(record)))  # so that it equals a record that was read from a file

    def class_sizes(self) -> dict[str, Any]:
        """The number of images of each class, by the keys of `sets`, then by dataset, then by class."""
        return {key: {images.name: _class_sizes(images) for images in sets} for key, sets in self.sets.items()}


def stored_record(folder: Path) -> dict[str, Any] | None:
    """The record of the run in `folder`. A run that failed before its first save counts as none."""
    path = folder / RECORD_FILE
    has_saved = any(file.name != START_FILE for file in _weight_files(folder))
    if not path.is_file() or not has_saved:
        return None
    try:
        record = dict(json.loads(path.read_bytes()))
        record["recipe"] = {stage: DEFAULTS | settings for stage, settings in record["recipe"].items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it, or choose another --out.") from error
    check_format_version(path, record.get("format_version"), FORMAT_VERSION)
    return record


@contextmanager
def claim(folder: Path, identity: RunIdentity, inputs: Sequence[PathLike | None]) -> Iterator[None]:
    """Lock `folder` for one run. The folder of a different run is refused, and stays as it is."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give --out the name of a folder.")
    outputs = [*_weight_files(folder), folder / RECORD_FILE, folder / "log.csv", folder / "curves.png"]
    check_outputs(*(Output(path, _PART_OF_A_RUN) for path in outputs), inputs=inputs, announce=False)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        remedy = f"Stop it, or choose another --out. {if_lock_is_stale(lock)}"
        raise GemdError(f"Another process is training in {folder}. {remedy}") from error
    try:
        stored = stored_record(folder)
        record = identity.record() if stored is None else _resumed_record(folder, stored, identity)
        if record != stored:
            _write_record(folder, record)
        for leftover in folder.glob(_SCRATCH_FILES):  # of a process that was killed while it saved
            remove_scratch(leftover)
        try:
            yield
        except DataError:  # the user may now remove or replace an image, and must be able to resume afterwards
            _write_record(folder, record | {"damaged": identity.class_sizes()})
            raise
        if record.pop("damaged", None):
            _write_record(folder, record)
    finally:
        lock.release()


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.safetensors"))


def _class_sizes(images: ImageSet) -> dict[str, int]:
    return dict(zip(images.class_names, map(int, images.class_sizes), strict=True))


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    write_text(folder / RECORD_FILE, json.dumps(record, indent=2) + "\n")


def _resumed_record(folder: Path, stored: dict[str, Any], identity: RunIdentity) -> dict[str, Any]:
    """Check that `identity` is the stored run, and return the record to continue with.

    The images may differ only if a damaged one stopped the run, and the classes are still the same.
    """
    record = copy.deepcopy(stored)
    wanted = identity.record()
    remarks = []
    for key, sets in identity.sets.items():
        for images in sets:
            before, now = record.get(key, {}).get(images.name), wanted[key][images.name]
            if before is None or before == now:
                continue
            sizes_when_damaged = stored.get("damaged", {}).get(key, {}).get(images.name, {})
            if images.has_fingerprint(before):  # an earlier release computed it in another way
                wanted[key][images.name] = before
            elif list(sizes_when_damaged) == list(images.class_names):
                record[key][images.name] = now
                remarks.append(_describe_change(images, sizes_when_damaged))

    del wanted["format_version"]
    differences = list(dict.fromkeys(_differences({key: record.get(key) for key in wanted}, wanted)))
    if differences:
        raise ValueError(
            f"{folder} holds a different run: {'; '.join(differences[:4])}. "
            "Repeat its command to resume it, or choose another --out."
        )
    for remark in remarks:
        note(remark)
    return record


def _describe_change(images: ImageSet, old_sizes: dict[str, int]) -> str:
    sizes = _class_sizes(images)
    resized = [name for name in sizes if sizes[name] != old_sizes[name]]
    if resized:
        counts = f"it had {sum(old_sizes.values()):,} images and has {sum(sizes.values()):,}"
        change = f"{counts}, with the change in {a_few(resized)}"
    else:
        change = "some of its images were replaced"
    return f"{images.name} ({images.split} split) has changed since the run stopped: {change}."


def _differences(stored: Any, wanted: Any, name: str = "its record") -> Iterator[str]:
    """Describe each innermost value that differs."""
    if isinstance(stored, dict) and isinstance(wanted, dict) and stored.keys() == wanted.keys():
        for key in wanted:
            yield from _differences(stored[key], wanted[key], key)
    elif stored != wanted:
        yield f"{name} was {_briefly(stored)} and is now {_briefly(wanted)}"


def _briefly(value: Any) -> str:
    return json.dumps(list(value) if isinstance(value, dict) else value)
