"""Paths, atomic writes, locks, hashes, and the check of a file's format version."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from gemd_plugin.errors import DataError
from gemd_plugin.printing import encodable, note

PathLike = str | os.PathLike[str]

_ABANDONED_SECONDS = 3600  # a writer that is alive changes its scratch file more often
_announcements: dict[str, Callable[[], object]] = {}


def user_path(path: PathLike) -> Path:
    """Turn a user's path into a `Path`, with ~ expanded to the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft.png)


def lock_for(path: PathLike) -> BaseFileLock:
    target = Path(os.path.realpath(user_path(path)))
    check_writable(target)
    return FileLock(target.with_name(f"{_hidden_prefix(target)}.lock"))


def if_lock_is_stale(lock: BaseFileLock) -> str:
    """Without `flock`, as on some clusters, the lock is the file itself. It stays if its process was killed."""
    return f"If no such process is running, on this machine or another, delete {lock.lock_file}."


def say_when_replaced(path: PathLike, announce: Callable[[], object]) -> None:
    """Have `announce` called when `atomic_path` replaces this file. A command that fails before that says nothing."""
    _announcements[os.path.realpath(user_path(path))] = announce


@contextmanager
def locked(path: PathLike, patience: float = 0) -> Iterator[None]:
    """Lock `path` while it is changed. Another process that wants the lock waits, and says so after `patience` s."""
    lock = lock_for(path)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        note(f"gemd: note: Waiting for another process that is changing {path}. {if_lock_is_stale(lock)}")
        lock.acquire()
    try:
        _remove_abandoned_scratch(Path(os.path.realpath(user_path(path))), seconds=0)
        yield
    finally:
        lock.release()


@contextmanager
def atomic_path(path: PathLike, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds, and is deleted if it does not.

    A file that is replaced keeps its permissions. With `durable`, the data is flushed to the disk first, so that a
    power cut cannot leave an empty file.
    """
    target = Path(os.path.realpath(user_path(path)))
    check_writable(target)
    scratch = target.with_name(f"{_hidden_prefix(target)}{uuid.uuid4().hex[:24]}.tmp{target.suffix}")
    if durable:  # the others are in caches, which have large folders and clean them by themselves
        _remove_abandoned_scratch(target, _ABANDONED_SECONDS)
    try:
        if target.exists():
            scratch.touch(0o600)  # the file may be private
        yield scratch
        if durable:
            with scratch.open("r+b") as written:
                os.fsync(written.fileno())
        with suppress(FileNotFoundError, PermissionError):  # a new file, or a disk without permissions
            shutil.copymode(target, scratch)
        if (announce := _announcements.pop(str(target), None)) and target.exists():
            announce()
        scratch.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):  # name the user's file, not the scratch file
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(scratch: Path) -> None:
    """Remove a scratch file or folder."""
    if scratch.is_dir():
        shutil.rmtree(scratch)
    else:
        scratch.unlink()


def _remove_abandoned_scratch(target: Path, seconds: float) -> None:
    """Remove what a killed process left of its try to write `target`, if that has not changed for `seconds`."""
    for scratch in target.parent.glob(f"{_hidden_prefix(target)}*.tmp*"):
        with suppress(OSError):  # it may be gone already, or belong to another user
            if not seconds or time.time() - scratch.stat().st_mtime > seconds:
                remove_scratch(scratch)


def _hidden_prefix(target: Path) -> str:
    return f".{digest(target.name)[:8]}"


def check_writable(path: PathLike) -> None:
    """Create the folder of an output file, and raise a ValueError if the file could not be written there."""
    target = user_path(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not a regular file. Give the name of a file to write.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"Cannot write {target}: its folder is read-only. Choose another place.")


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(encodable(text).encode())


def cache_root() -> Path:
    """The folder for everything that can be rebuilt: $GEMD_CACHE, or gemd-plugin in the user's cache."""
    if chosen := os.environ.get("GEMD_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemd-plugin"


def digest(*parts: object) -> str:
    """A stable hash of byte strings and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:32]


def check_format_version(path: PathLike, found: object, newest: int) -> None:
    if isinstance(found, bool) or not isinstance(found, int) or found < 1:
        raise DataError(f"{path} has no valid format_version, so it is damaged or was not written by gemd.")
    if found > newest:
        raise DataError(
            f"{path} has format version {found}, newer than this release reads ({newest}). Upgrade gemd-plugin."
        )
