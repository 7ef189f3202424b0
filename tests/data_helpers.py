"""Small generated datasets, and a record writer that shares no code with the package's."""

import io
import json
import struct

import numpy as np
from PIL import Image


def noise(seed, size=(8, 8)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8))


def encoded(picture, format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


def make_folders(root, classes, count=3, suffix=".png"):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for position in range(count):
            noise([label, position]).save(root / name / f"{position}{suffix}")
    return root


def build(root, images, texts):
    """Opening reads no image, so the files may be empty."""
    for name, content in {**dict.fromkeys(images.split(), ""), **texts}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (root / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return root


def masked_crc(data):
    """CRC-32C bit by bit, from its polynomial."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(payload, length=None):
    header = struct.pack("<Q", len(payload) if length is None else length)
    return header + masked_crc(header) + payload + masked_crc(payload)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def example(image, label, packed=True, label_first=False):
    integers = _field(1, _varint(label)) if packed else b"\x08" + _varint(label)
    entries = [
        _field(1, _field(1, b"image") + _field(2, _field(1, _field(1, image)))),
        _field(1, _field(1, b"label") + _field(2, _field(3, integers))),
    ]
    return _field(1, b"".join(entries[::-1] if label_first else entries))


def make_records(root, classes):
    """`classes` lists each class's encoded images. All are test classes."""
    root.mkdir(parents=True, exist_ok=True)
    for label, images in enumerate(classes):
        (root / f"{label}.tfrecords").write_bytes(b"".join(framed(example(image, label)) for image in images))
    spec = {
        "__class__": "DatasetSpecification",
        "name": root.name,
        "classes_per_split": {"TRAIN": 0, "VALID": 0, "TEST": len(classes)},
        "images_per_class": dict(enumerate(map(len, classes))),
        "class_names": {label: f"class{label}" for label in range(len(classes))},
        "path": "/stale",
        "file_pattern": "{}.tfrecords",
    }
    (root / "dataset_spec.json").write_text(json.dumps(spec))
    return root
