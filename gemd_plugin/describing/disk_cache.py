"""A cache of byte strings on disk, with a size limit. Several processes may use it at once, and may be killed."""

import os
import re
import threading
import time
import uuid
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.errors import SpeedWarning
from gemd_plugin.files import cache_root

DEFAULT_DISK_GB = 20.0
DEFAULT_MEMORY_GB = 2.0

_OUR_FILE_NAME = re.compile(r"[0-9a-f]{32}|\.[0-9a-f]{32}\.tmp")  # a key, or a scratch file
_ABANDONED_SECONDS = 600  # a scratch file of this age was left by a killed process
_CHECKSUM_BYTES = 4


class _CacheFile(NamedTuple):
    last_used: float
    size: int
    path: str


class DiskCache:
    """Keeps one file for each key, written atomically and with a checksum. The least recently used are deleted first.

    A missing or damaged file counts as a cache miss. So no lock is needed, and the cache can never make a run fail.
    """

    def __init__(self, limit_gb: float = DEFAULT_DISK_GB) -> None:
        self.folder = cache_root() / "maps-v1"
        self.limit = int(limit_gb * 2**30)
        self.writable = True
        self._room_file = self.folder.with_suffix(".room")
        self._room = 0  # the bytes that this process has reserved and not yet written
        self._lock = threading.Lock()  # for `_room` and `writable`, since several threads write

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                content = memoryview(bytearray(os.fstat(file.fileno()).st_size))
                file.readinto(content)
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)  # the time of the last change serves as the time of the last use
        content, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        return content if checksum == _checksum(key, content) else None

    def put(self, key: str, content: bytes) -> None:
        size = len(content) + _CHECKSUM_BYTES
        if not self.writable or size > self.limit // 10:
            return
        try:
            with self._lock:
                if size > self._room:
                    self._reserve(max(size, self.limit // 1000))
                self._room -= size
            _write(self._path(key), content + _checksum(key, content))
        except FileNotFoundError:
            pass  # another process has just cleared the cache
        except OSError as error:
            with self._lock:
                is_first_failure, self.writable = self.writable, False
            if is_first_failure:
                message = f"Going on without the disk cache: {error}. Set GEMD_CACHE to move it."
                warnings.warn(message, SpeedWarning, stacklevel=2)

    def usage(self) -> tuple[int, int]:
        """Return the number of files and their total bytes."""
        sizes = [file.size for file in self._files()]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        for file in self._files():
            Path(file.path).unlink(missing_ok=True)
        self._room_file.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key

    def _files(self) -> Iterator[_CacheFile]:
        for subfolder in self.folder.glob("??"):
            with suppress(OSError), os.scandir(subfolder) as entries:
                for entry in entries:
                    if _OUR_FILE_NAME.fullmatch(entry.name):
                        with suppress(FileNotFoundError):
                            yield _CacheFile(entry.stat().st_mtime, entry.stat().st_size, entry.path)

    def _reserve(self, size: int) -> None:
        """Take `size` bytes of the free room, which a small file records for all processes.

        Listing a full cache can take a minute. So that happens only when the room is used up, and not in every run.
        """
        try:
            limit, room = map(int, self._room_file.read_bytes().split())
        except (FileNotFoundError, ValueError):
            limit, room = self.limit, 0
        if limit != self.limit or room < size:
            room = self.limit // 10
            self._make_room(room)
        _write(self._room_file, f"{self.limit} {room - size}".encode())
        self._room = size

    def _make_room(self, room: int) -> None:
        """Delete files until `room` bytes of the limit are free."""
        files = sorted(self._files())
        total = sum(file.size for file in files)
        for file in files:
            if file.path.endswith(".tmp"):
                delete = time.time() - file.last_used > _ABANDONED_SECONDS
            else:
                delete = total > self.limit - room
            if delete:
                Path(file.path).unlink(missing_ok=True)
                total -= file.size


def _write(path: Path, content: bytes) -> None:
    """Write atomically. `atomic_path` makes many more system calls, and at each the threads take turns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        scratch.write_bytes(content)
        scratch.replace(path)
    except OSError:
        scratch.unlink(missing_ok=True)
        raise


def _checksum(key: str, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES, "little")
