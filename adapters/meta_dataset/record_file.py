"""Checked random access to one TFRecord file.

A record is: u64 length, CRC of the length, payload, CRC of the payload. The index, which lies in the cache,
is a stamp of the file, the offset of every record and of the file's end, and a hash of the records' CRCs. Neither
an offset nor an open file outlives a read, so memory and descriptors stay flat and forked workers share nothing.
"""

import hashlib
import os
import struct
from array import array
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from crc32c import crc32c

from gemd_plugin.data.images import MAX_FILE_BYTES
from gemd_plugin.errors import DataError
from gemd_plugin.files import atomic_path, cache_root, digest

_INDEX_FORMAT_VERSION = 2
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_SPAN = struct.Struct("=QQ")


def damaged(path: Path, offset: int, fault: str) -> DataError:
    return DataError(f"{path} is damaged at byte {offset}: {fault}. Copy or convert the file again.")


def masked_crc(data: bytes) -> bytes:
    """CRC-32C, rotated right by 15 bits and offset, as TensorFlow stores it."""
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def framed(payload: bytes) -> bytes:
    return _header(len(payload)) + payload + masked_crc(payload)


def checksum(path: Path, count: int) -> int:
    """A hash of all the records of a file that must hold `count`."""
    try:
        stamp = _stamp(path.stat(), count)
        return (_cached_span(path, stamp, count) or _fresh_span(path, stamp, count, count))[1]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def read_record(path: Path, position: int, count: int) -> tuple[bytes, int]:
    """The payload and the offset of record `position`, in a file that must hold `count` records."""
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            stamp = _stamp(status, count)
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


def _stamp(status: os.stat_result, count: int) -> bytes:
    return digest(_INDEX_FORMAT_VERSION, count, status.st_size, status.st_mtime_ns, status.st_ctime_ns).encode()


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
    """The offsets of the records and of the end, and last the hash, all without reading a payload."""
    offsets, offset, hasher = array("Q", [0]), 0, hashlib.blake2b(digest_size=8)
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while offset < size:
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
            file.seek(end - _FOOTER_BYTES)
            hasher.update(file.read(_FOOTER_BYTES))
            offsets.append(offset := end)
    if len(offsets) - 1 != count:
        raise DataError(
            f"{path} holds {len(offsets) - 1} records, but dataset_spec.json says {count}. The file is cut "
            "short, or the spec belongs to another conversion. Copy or convert the dataset again."
        )
    offsets.append(int.from_bytes(hasher.digest(), "little"))
    return offsets
