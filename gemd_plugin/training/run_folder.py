"""Making sure that a folder belongs to one run, and to one process at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gemd_plugin.errors import DataError, GemdError
from gemd_plugin.files import check_format_version, check_writable, write_text

FORMAT_VERSION = 1
IDENTITY_FILE = "run.json"


@contextmanager
def claim(folder: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Hold `folder` for the run that `identity` describes. Another run's folder is refused, untouched."""
    record = folder / IDENTITY_FILE
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give --out the name of a folder.")
    if not record.exists() and (weights := sorted(folder.glob("[!.]*.safetensors"))):
        raise ValueError(f"{folder} holds {weights[0].name}, which a run could overwrite. Choose another --out.")
    check_writable(record)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise GemdError(f"Another process is training in {folder}. Stop it, or choose another --out.") from error
    try:
        identity = json.loads(json.dumps({"format_version": FORMAT_VERSION, **identity}))
        if record.exists() and any(folder.glob("[!.]*.safetensors")):
            _check_same(record, identity)
        else:  # a run that failed before its first save has nothing to protect
            write_text(record, json.dumps(identity, indent=2) + "\n")
        for leftover in folder.glob(f".{'[0-9a-f]' * 32}.tmp*"):  # from a process killed while it saved
            leftover.unlink()
        yield
    finally:
        lock.release()


def _check_same(record: Path, identity: dict[str, Any]) -> None:
    try:
        stored = dict(json.loads(record.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DataError(f"{record} is damaged ({error}). Restore it, or choose another --out.") from error
    check_format_version(record, stored.get("format_version"), FORMAT_VERSION)
    if changes := list(dict.fromkeys(_differences(stored, identity))):
        raise ValueError(
            f"{record.parent} holds a different run: {'; '.join(changes[:4])}. "
            "Repeat its command to resume it, or choose another --out."
        )


def _differences(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict) and stored.keys() == wanted.keys():
        for key in wanted:
            yield from _differences(stored[key], wanted[key], key)
    elif stored != wanted:
        both = [list(each) if isinstance(each, dict) else each for each in (stored, wanted)]
        yield f"{name or 'its record'} was {json.dumps(both[0])} and is now {json.dumps(both[1])}"
