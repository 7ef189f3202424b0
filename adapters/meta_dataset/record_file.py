"""Random access to the records of one TFRecord file, with their checksums verified.

A record has four parts: the payload's length (8 bytes), a CRC of the length (4), the payload, and its CRC (4).

A file is scanned once, and its index is saved in the cache. The index holds a stamp that tells whether the file has
changed, and then 8 bytes each for: the offset of every record, the offset of the file's end, and a hash of all CRCs.

A read opens both files and closes them again. So memory and open files do not grow with the dataset, and the workers
of a DataLoader share no file positions.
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
_HEADER_BYTES = 12
_FOOTER_BYTES = 4
_GZIP_START = b"\x1f\x8b\x08"
_SPAN = struct.Struct("=QQ")  # two neighbours in the index: where a record starts, and where it ends


def framed(payload: bytes) -> bytes:
    """Return the whole record for a payload."""
    return _header(len(payload)) + payload + _masked_crc(payload)


def read_record(path: Path, position: int, count: int) -> tuple[bytes, int]:
    """Return the payload and the offset of record number `position`, in a file that must hold `count` records."""
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            stamp = _stamp(status, count)
            span = _span_from_index(path, stamp, position)
            if span is not None:
                start, end = span
                try:
                    return _read_payload(file, path, start, end, status.st_size), start
                except DataError:  # the damage may be in the index, so try again with a new one
                    _index_path(path).unlink(missing_ok=True)
            start, end = _span_from_scan(path, stamp, position, count)
            return _read_payload(file, path, start, end, status.st_size), start
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def checksum(path: Path, count: int) -> int:
    """Return a hash of all records, in a file that must hold `count` of them."""
    try:
        stamp = _stamp(path.stat(), count)
        # The index ends with the file's size and the hash, which read like the span of one more record.
        _, records_hash = _span_from_index(path, stamp, count) or _span_from_scan(path, stamp, count, count)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    return records_hash


def damaged(path: Path, offset: int, fault: str) -> DataError:
    return DataError(f"{path} is damaged at byte {offset}: {fault}. Copy or convert the file again.")


def _masked_crc(data: bytes) -> bytes:
    """CRC-32C as TensorFlow stores it: rotated right by 15 bits, plus a constant."""
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


@lru_cache(maxsize=4096)  # lengths repeat, and a scan of Quick Draw checks 50 million of them
def _header(length: int) -> bytes:
    encoded = length.to_bytes(8, "little")
    return encoded + _masked_crc(encoded)


def _read_payload(file: BinaryIO, path: Path, start: int, end: int, file_size: int) -> bytes:
    length = end - start - _HEADER_BYTES - _FOOTER_BYTES
    if not 0 <= length <= MAX_FILE_BYTES or end > file_size:
        raise damaged(path, start, "the record lies outside the file")
    file.seek(start)
    if file.read(_HEADER_BYTES) != _header(length):
        raise damaged(path, start, "the record's length fails its CRC check")
    payload = file.read(length)
    if file.read(_FOOTER_BYTES) != _masked_crc(payload):
        raise damaged(path, start, "the record fails its CRC check")
    return payload


def _stamp(status: os.stat_result, count: int) -> bytes:
    return digest(_INDEX_FORMAT_VERSION, count, status.st_size, status.st_mtime_ns, status.st_ctime_ns).encode()


def _index_path(path: Path) -> Path:
    return cache_root() / "records" / f"{digest(os.fspath(path))}.index"


def _span_from_index(path: Path, stamp: bytes, position: int) -> tuple[int, int] | None:
    """Look a record up in the saved index. Return `None` if the index is missing, out of date or cut short."""
    with suppress(OSError, struct.error), _index_path(path).open("rb", buffering=0) as index_file:
        if index_file.read(len(stamp)) == stamp:
            index_file.seek(8 * position, os.SEEK_CUR)
            return _SPAN.unpack(index_file.read(_SPAN.size))
    return None


def _span_from_scan(path: Path, stamp: bytes, position: int, count: int) -> tuple[int, int]:
    """Scan the file, save its index, and look a record up."""
    try:
        with atomic_path(_index_path(path), durable=False) as scratch, scratch.open("wb") as index_file:
            index = _scan(path, count)
            index_file.write(stamp)
            index.tofile(index_file)
    except DataError:
        raise
    except (OSError, ValueError):  # the cache is read-only or full
        index = _index_in_memory(path, stamp, count)
    return index[position], index[position + 1]


@lru_cache(maxsize=64)
def _index_in_memory(path: Path, stamp: bytes, count: int) -> "array[int]":
    """`stamp` is part of the cache's key, so that a changed file is scanned again."""
    return _scan(path, count)


def _scan(path: Path, count: int) -> "array[int]":
    """Return the numbers of a file's index. Only the headers and CRCs are read, not the payloads."""
    index = array("Q", [0])
    hasher = hashlib.blake2b(digest_size=8)
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        offset = 0
        while offset < file_size:
            header = file.read(_HEADER_BYTES)
            length = int.from_bytes(header[:8], "little")
            if len(header) == _HEADER_BYTES and header != _header(length):
                if offset == 0 and header.startswith(_GZIP_START):
                    raise damaged(path, offset, "it is gzip-compressed")
                raise damaged(path, offset, "the record's length fails its CRC check")
            if length > MAX_FILE_BYTES:
                raise damaged(path, offset, f"the record claims an absurd length of {length:,} bytes")
            end = offset + _HEADER_BYTES + length + _FOOTER_BYTES
            if end > file_size:
                raise damaged(path, offset, "the file ends in the middle of a record")
            file.seek(end - _FOOTER_BYTES)
            hasher.update(file.read(_FOOTER_BYTES))
            index.append(end)
            offset = end
    if len(index) - 1 != count:
        raise DataError(
            f"{path} holds {len(index) - 1} records, but dataset_spec.json says {count}. The file is cut "
            "short, or the spec belongs to another conversion. Copy or convert the dataset again."
        )
    index.append(int.from_bytes(hasher.digest(), "little"))
    return index
