"""Making sure that a folder belongs to one run, and to one process at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, GemdError, a_few
from gemd_plugin.files import PathLike, check_format_version, write_text
from gemd_plugin.outputs import Kind, Output, check_outputs, starts_like
from gemd_plugin.printing import note
from gemd_plugin.training.recipe import DEFAULTS, Recipe

FORMAT_VERSION = 2
RECORD_FILE, START_FILE = "run.json", "start.safetensors"

_is_record = starts_like(rb'\{\s*"format_version": \d+,\s*"command": "(pretrain|distill|metatrain)"')
_PART_OF_A_RUN = Kind(
    "part of a run that this one could overwrite",
    lambda path: (record := path.with_name(RECORD_FILE)).is_file() and _is_record(record),
)


@dataclass(frozen=True)
class Identity:
    """All that decides a run's result. `checkpoint` is a digest of the weights that it starts from."""

    command: str
    recipes: dict[str, Recipe]
    training: Sequence[ImageSet]
    validation: Sequence[ImageSet]
    checkpoint: str | None

    @property
    def sets(self) -> dict[str, Sequence[ImageSet]]:
        """By their entries in the record."""
        return {"fingerprints": self.training, "validation": self.validation}

    def record(self) -> dict[str, Any]:
        record = {
            "format_version": FORMAT_VERSION,
            "command": self.command,
            "recipe": {stage: asdict(recipe) for stage, recipe in self.recipes.items()},
            "datasets": [images.name for images in self.training],
            **{entry: {images.name: images.fingerprint() for images in sets} for entry, sets in self.sets.items()},
            "checkpoint": self.checkpoint,
        }
        return dict(json.loads(json.dumps(record)))

    def class_sizes(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            entry: {each.name: dict(zip(each.class_names, map(int, each.class_sizes), strict=True)) for each in sets}
            for entry, sets in self.sets.items()
        }


def stored_record(folder: Path) -> dict[str, Any] | None:
    """The record of the run in `folder`. One that failed before its first save has nothing to protect."""
    path = folder / RECORD_FILE
    if not path.is_file() or not any(each.name != START_FILE for each in _weights(folder)):
        return None
    try:
        record = dict(json.loads(path.read_bytes()))
        record["recipe"] = {stage: DEFAULTS | settings for stage, settings in record["recipe"].items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it, or choose another --out.") from error
    check_format_version(path, record.get("format_version"), FORMAT_VERSION)
    return record


@contextmanager
def claim(folder: Path, identity: Identity, inputs: Sequence[PathLike | None]) -> Iterator[None]:
    """Hold `folder` for one run. Another run's folder is refused, untouched."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give --out the name of a folder.")
    written = [*_weights(folder), *(folder / name for name in (RECORD_FILE, "log.csv", "curves.png"))]
    check_outputs(*(Output(path, _PART_OF_A_RUN) for path in written), inputs=inputs, announce=False)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise GemdError(f"Another process is training in {folder}. Stop it, or choose another --out.") from error
    try:
        if (stored := stored_record(folder)) is None:
            _write(folder, record := identity.record())
        elif (record := _continued(folder, stored, identity)) != stored:
            _write(folder, record)
        for leftover in folder.glob(f".{'[0-9a-f]' * 32}.tmp*"):  # from a process killed while it saved
            leftover.unlink()
        try:
            yield
        except DataError:
            _write(folder, record | {"damaged": identity.class_sizes()})
            raise
        if record.pop("damaged", None):
            _write(folder, record)
    finally:
        lock.release()


def _weights(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.safetensors"))


def _write(folder: Path, record: dict[str, Any]) -> None:
    write_text(folder / RECORD_FILE, json.dumps(record, indent=2) + "\n")


def _continued(folder: Path, stored: dict[str, Any], identity: Identity) -> dict[str, Any]:
    """The record to go on with. Only a run that damaged data stopped may go on with other images of its classes."""
    record, wanted, mended = json.loads(json.dumps(stored)), identity.record(), []
    for entry, sets in identity.sets.items():
        for images in sets:
            before, now = record.get(entry, {}).get(images.name), wanted[entry][images.name]
            old = stored.get("damaged", {}).get(entry, {}).get(images.name, {})
            if before is None or before == now:
                continue
            if images.has_fingerprint(before):
                wanted[entry][images.name] = before
            elif list(old) == list(images.class_names):
                record[entry][images.name] = now
                mended.append(_mending(images, old))
    del wanted["format_version"]
    if changes := list(dict.fromkeys(_differences({key: record.get(key) for key in wanted}, wanted))):
        raise ValueError(
            f"{folder} holds a different run: {'; '.join(changes[:4])}. "
            "Repeat its command to resume it, or choose another --out."
        )
    for line in mended:
        note(line)
    return record


def _mending(images: ImageSet, old: dict[str, int]) -> str:
    resized = [name for name, size in zip(old, images.class_sizes, strict=True) if size != old[name]]
    counts = f"it had {sum(old.values()):,} images and has {sum(map(int, images.class_sizes)):,}"
    change = f"{counts}, with the change in {a_few(resized)}" if resized else "some of its images were replaced"
    return f"{images.name} ({images.split} split) has changed since the run stopped: {change}."


def _differences(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict) and stored.keys() == wanted.keys():
        for key in wanted:
            yield from _differences(stored[key], wanted[key], key)
    elif stored != wanted:
        both = [list(each) if isinstance(each, dict) else each for each in (stored, wanted)]
        yield f"{name or 'its record'} was {json.dumps(both[0])} and is now {json.dumps(both[1])}"
