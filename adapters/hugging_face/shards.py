"""Reading Parquet files with pyarrow, which is optional, and reading single images out of them."""

import os
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemd_plugin.data.images import MAX_FILE_BYTES, read_image_file
from gemd_plugin.errors import DataError
from gemd_plugin.files import atomic_path, cache_root, check_writable, digest, locked

_COPY_SECONDS = 120  # a copy takes less, so a longer wait deserves a note
_SPAN = struct.Struct("<QQ")
_ROWS_AT_ONCE = 32
_BUFFER_BYTES = 2**20


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Give the `pyarrow.parquet.ParquetFile`. Its errors become DataErrors that name the file."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise DataError(f'Reading {path} needs pyarrow: pip install "gemd-plugin[hf]"') from error
    try:
        with path.open("rb") as file:
            yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault, and not the file's
            raise
        raise DataError(
            f"{path} is not a whole Parquet file ({error}). Download it again; a clone needs `git lfs pull`."
        ) from error


def read_rows_of_parquet(path: Path) -> list[dict[str, Any]]:
    """Read a file that is only a table of labels."""
    with opened(path) as file:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path} is too large for a table of labels: the limit is {MAX_FILE_BYTES >> 20} MiB.")
        return file.read().to_pylist()


class Shard:
    """The images in one column of one Parquet file, by row.

    Parquet can only decode a whole group of rows. So the first read copies the images, as they are, into one file in
    the cache, which ends with the offset of each. Later reads take two seeks, and nothing stays in memory.
    """

    def __init__(self, path: Path, column: str, count: int) -> None:
        self.path, self._column, self.count = path, column, count
        status = path.stat()
        # A changed file gets another copy, and each file keeps only its newest.
        self._stem = digest(os.path.realpath(path), column)
        self._copy = cache_root() / "parquet" / f"{self._stem}-{digest(status.st_size, status.st_mtime_ns)}.images"

    def is_copied(self) -> bool:
        return self._copy.exists()

    def read(self, row: int) -> bytes:
        """Return the bytes of the image's file. They are empty if the row has no image."""
        if not self._copy.exists():
            self._write_copy()
        with self._copy.open("rb", buffering=0) as copy:
            copy.seek(-8 * (self.count + 1 - row), os.SEEK_END)
            start, end = _SPAN.unpack(copy.read(_SPAN.size))
            if not start <= end <= start + MAX_FILE_BYTES:
                raise DataError(f"Row {row} of {self.path} is too large, or {self._copy} is damaged. Delete that copy.")
            copy.seek(start)
            return copy.read(end - start)

    def _write_copy(self) -> None:
        try:
            check_writable(self._copy)
        except (OSError, ValueError) as error:
            raise DataError(
                f"Reading {self.path} needs room in the cache. Set GEMD_CACHE to a folder: {error}"
            ) from error
        with locked(self._copy, patience=_COPY_SECONDS):  # the workers of a data loader wait for the first
            if self._copy.exists():
                return
            for outdated in self._copy.parent.glob(f"{self._stem}-*.images"):
                outdated.unlink()
            offsets = array("Q", [0])
            with atomic_path(self._copy) as scratch, scratch.open("wb") as copy:
                for content in self._contents():
                    offsets.append(offsets[-1] + copy.write(content))
                copy.write(struct.pack(f"<{len(offsets)}Q", *offsets))

    def _contents(self) -> Iterator[bytes]:
        with opened(self.path) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[self._column], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    yield self._content(cell)

    def _content(self, cell: Any) -> bytes:
        if not isinstance(cell, dict):
            return cell or b""
        if cell["bytes"] is None and cell.get("path"):  # written without the images, which lie in files
            file = self.path.parent / cell["path"]
            if not file.is_file():
                raise DataError(f"{self.path} holds only the name of the image {file}, which does not exist.")
            return read_image_file(file)
        return cell["bytes"] or b""
