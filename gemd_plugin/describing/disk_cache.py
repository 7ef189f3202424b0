"""A bounded store of byte strings on disk, safe against kills and against other runs."""

import os
import re
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gemd_plugin.errors import SpeedWarning
from gemd_plugin.files import atomic_path, cache_root

DEFAULT_DISK_GB = 20.0
DEFAULT_MEMORY_GB = 2.0

_OURS = re.compile(r"[0-9a-f]{32}|\.[0-9a-f]{32}\.tmp")
_ABANDONED_SECONDS = 600


class DiskCache:
    """One file per key, written atomically, with a checksum. The least recently used go first.

    A missing or damaged entry is a miss, so no lock is needed and nothing here can fail a run.
    """

    def __init__(self, limit_gb: float = DEFAULT_DISK_GB) -> None:
        self.folder = cache_root() / "maps-v1"
        self.limit = int(limit_gb * 2**30)
        self.writable = True
        self._room = 0  # bytes that may be written before the folder is measured again

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                content = memoryview(bytearray(os.fstat(file.fileno()).st_size))
                file.readinto(content)
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return content[:-4] if content[-4:] == _checksum(key, content[:-4]) else None

    def put(self, key: str, content: bytes) -> None:
        size = len(content) + 4
        if not self.writable or size > self.limit // 10:
            return
        try:
            if size > self._room:
                self._make_room()
            self._room -= size
            with atomic_path(self._path(key), durable=False) as scratch, scratch.open("wb") as file:
                file.write(content)
                file.write(_checksum(key, content))
        except FileNotFoundError:
            pass  # cleared by another process meanwhile
        except (OSError, ValueError) as error:
            self.writable = False
            warnings.warn(
                f"Going on without the disk cache: {error}. Set GEMD_CACHE to move it.", SpeedWarning, stacklevel=2
            )

    def usage(self) -> tuple[int, int]:
        """The number of entries, and their bytes."""
        sizes = [size for _, size, _ in self._entries()]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        for _, _, path in self._entries():
            Path(path).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key

    def _entries(self) -> Iterator[tuple[float, int, str]]:
        """(time of last use, bytes, path) of each file that this class wrote."""
        for shelf in self.folder.glob("??"):
            with suppress(OSError), os.scandir(shelf) as files:
                for file in files:
                    if _OURS.fullmatch(file.name):
                        with suppress(FileNotFoundError):
                            yield file.stat().st_mtime, file.stat().st_size, file.path

    def _make_room(self) -> None:
        """Free a tenth of the limit. Measuring again after writing that much also counts other runs' files."""
        self._room = self.limit // 10
        entries = sorted(self._entries())
        total = sum(size for _, size, _ in entries)
        for used, size, path in entries:
            scratch = path.endswith(".tmp")
            if time.time() - used > _ABANDONED_SECONDS if scratch else total > self.limit - self._room:
                Path(path).unlink(missing_ok=True)
                total -= size


def _checksum(key: str, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4, "little")
