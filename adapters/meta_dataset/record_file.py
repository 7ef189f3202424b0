"""Checked random access to one TFRecord file.

A record is: u64 length, CRC of the length, payload, CRC of the payload. The index, which lies in the cache,
is a stamp of the file followed by the offset of every record and of the file's end. Neither an offset nor an
open file outlives a read, so memory and descriptors stay flat and forked workers share nothing.
"""

import os
import struct
from array import array
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from gemd_plugin.adapters.meta_dataset.example import masked_crc
from gemd_plugin.data.images import MAX_FILE_BYTES
from gemd_plugin.errors import DataError
from gemd_plugin.files import atomic_path, cache_root, digest

_INDEX_FORMAT_VERSION = 1
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_SPAN = struct.Struct("=QQ")


def damaged(path: Path, offset: int, fault: str) -> DataError:
    return DataError(f"{path} is damaged at byte {offset}: {fault}. Copy or convert the file again.")


def read_record(path: Path, position: int, count: int) -> tuple[bytes, int]:
    """The payload and the offset of record `position`, in a file that must hold `count` records."""
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            changes = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            stamp = digest(_INDEX_FORMAT_VERSION, count, *changes).encode()
            if span := _cached_span(path, stamp, position):
                with suppress(DataError):  # the index may be the damaged one, so look again without it
                    return _read_span(file, path, *span, status.st_size), span[0]
                _index_path(path).unlink(missing_ok=True)
            start, end = _fresh_span(path, stamp, position, count)
            return _read_span(file, path, start, end, status.st_size), start
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def _read_span(file: BinaryIO, path: Path, start: int, end: int, size: int) -> bytes:
    length = end - start - _HEADER_BYTES - _FOOTER_BYTES
    if not 0 <= length <= MAX_FILE_BYTES or end > size:
        raise damaged(path, start, "the record lies outside the file")
    file.seek(start)
    if file.read(_HEADER_BYTES) != _header(length):
        raise damaged(path, start, "the record's length fails its CRC check")
    payload = file.read(length)
    if file.read(_FOOTER_BYTES) != masked_crc(payload):
        raise damaged(path, start, "the record fails its CRC check")
    return payload


@lru_cache(maxsize=4096)  # lengths repeat, and a scan of Quick Draw checks 50 million of them
def _header(length: int) -> bytes:
    encoded = length.to_bytes(8, "little")
    return encoded + masked_crc(encoded)


def _index_path(path: Path) -> Path:
    return cache_root() / "records" / f"{digest(os.fspath(path))}.index"


def _cached_span(path: Path, stamp: bytes, position: int) -> tuple[int, int] | None:
    with suppress(OSError, struct.error), _index_path(path).open("rb", buffering=0) as index:
        if index.read(len(stamp)) == stamp:
            index.seek(8 * position, os.SEEK_CUR)
            return _SPAN.unpack(index.read(_SPAN.size))
    return None


def _fresh_span(path: Path, stamp: bytes, position: int, count: int) -> tuple[int, int]:
    try:
        with atomic_path(_index_path(path), durable=False) as scratch, scratch.open("wb") as index:
            offsets = _scan(path, count)
            index.write(stamp)
            offsets.tofile(index)
    except DataError:
        raise
    except (OSError, ValueError):  # the cache is read-only or full
        offsets = _remembered_scan(path, stamp, count)
    return offsets[position], offsets[position + 1]


@lru_cache(maxsize=64)
def _remembered_scan(path: Path, stamp: bytes, count: int) -> "array[int]":
    return _scan(path, count)


def _scan(path: Path, count: int) -> "array[int]":
    """The offsets of the records and of the end, from the headers alone."""
    offsets, offset = array("Q", [0]), 0
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while offset < size:
            file.seek(offset)
            header = file.read(_HEADER_BYTES)
            length = int.from_bytes(header[:8], "little")
            if len(header) == _HEADER_BYTES and header != _header(length):
                packed = offset == 0 and header.startswith(b"\x1f\x8b\x08")
                fault = "it is gzip-compressed" if packed else "the record's length fails its CRC check"
                raise damaged(path, offset, fault)
            if length > MAX_FILE_BYTES:
                raise damaged(path, offset, f"the record claims an absurd length of {length:,} bytes")
            if (end := offset + _HEADER_BYTES + length + _FOOTER_BYTES) > size:
                raise damaged(path, offset, "the file ends in the middle of a record")
            offsets.append(offset := end)
    if len(offsets) - 1 != count:
        raise DataError(
            f"{path} holds {len(offsets) - 1} records, but dataset_spec.json says {count}. The file is cut "
            "short, or the spec belongs to another conversion. Copy or convert the dataset again."
        )
    return offsets
