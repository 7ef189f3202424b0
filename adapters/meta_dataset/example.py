"""The payload of a record: a `tf.Example` with one image and one label.

The package `tfrecord` and TensorFlow both register `tensorflow.Example` in protobuf's global pool, and the second one
to do so fails. Records are read inside users' programs, which may import TensorFlow at any time. So reading uses the
schema below, in a private pool. Writing uses the class from `tfrecord`, unless TensorFlow is installed.
"""

import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

_SCHEMA = """
name: "example.proto"  syntax: "proto3"
message_type { name: "BytesList"  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Int64List"  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".BytesList" }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Int64List" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Features.FeatureEntry" }
  nested_type {
    name: "FeatureEntry"  options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
  }
}
message_type { name: "Example"  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" } }
"""


@cache
def _private_example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


@cache
def _example_class_for_writing() -> Any:
    if "tensorflow" not in sys.modules and find_spec("tensorflow") is None:
        with suppress(TypeError):  # another library has already registered TensorFlow's names
            from tfrecord.example_pb2 import Example

            return Example
    return _private_example_class()


def serialise_example(image: bytes, label: int, *, private: bool = False) -> bytes:
    """With `private`, the schema above is used. The bytes are the same, and `tfrecord` does not import torch."""
    example = (_private_example_class() if private else _example_class_for_writing())()
    example.features.feature["image"].bytes_list.value.append(image)
    example.features.feature["label"].int64_list.value.append(label)
    # Without `deterministic`, the order of the two keys changes from run to run, and so does the file.
    return example.SerializeToString(deterministic=True)


def parse_example(payload: bytes) -> tuple[bytes, int]:
    """Return the encoded image and the class id of a `tf.Example`. Raise a ValueError for any other payload."""
    try:
        features = _private_example_class().FromString(payload).features.feature
    except (DecodeError, UnicodeDecodeError) as error:
        raise ValueError("it is not a tf.Example") from error
    images = features["image"].bytes_list.value
    labels = features["label"].int64_list.value
    if len(images) != 1 or len(labels) != 1:
        raise ValueError(f"it holds {len(images)} images and {len(labels)} labels, not one of each")
    return images[0], labels[0]
