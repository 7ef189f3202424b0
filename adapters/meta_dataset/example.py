"""The `tfrecord` package's schema and writer, loaded so that they can share a process with TensorFlow.

Both libraries put `tensorflow.Example` into protobuf's global pool, and whichever is imported second fails.
So `tfrecord` is never imported: its schema goes into a private pool, and its writer is bound to that.
"""

import ast
import builtins
from functools import cache, partialmethod
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from gemd_plugin.errors import GemdError


def _package_file(name: str) -> Path:
    spec = find_spec("tfrecord")
    if spec is None or spec.origin is None:
        raise GemdError("Records need the tfrecord package: pip install tfrecord")
    return Path(spec.origin).with_name(name)


@cache
def _schema() -> SimpleNamespace:
    """The message classes of `tfrecord.example_pb2`, whose longest bytes literal is the compiled schema."""
    nodes = ast.walk(ast.parse(_package_file("example_pb2.py").read_bytes()))
    literals = [node.value for node in nodes if isinstance(node, ast.Constant)]
    compiled = max((literal for literal in literals if isinstance(literal, bytes)), key=len)
    messages = descriptor_pool.DescriptorPool().AddSerializedFile(compiled).message_types_by_name
    classes: dict[str, Any] = {name: message_factory.GetMessageClass(messages[name]) for name in messages}
    example = classes["Example"]
    # Otherwise the order of the two keys, and with it the file, changes from run to run.
    example.SerializeToString = partialmethod(example.SerializeToString, deterministic=True)
    return SimpleNamespace(**classes)


@cache
def writer_class() -> Any:
    """`tfrecord.TFRecordWriter`."""

    def private_import(name: str, *arguments: Any) -> Any:
        return SimpleNamespace(example_pb2=_schema()) if name == "tfrecord" else __import__(name, *arguments)

    spec = spec_from_file_location("_private_tfrecord_writer", _package_file("writer.py"))
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": private_import}
    spec.loader.exec_module(module)
    return module.TFRecordWriter


def masked_crc(data: bytes) -> bytes:
    return writer_class().masked_crc(data)


def parse_example(payload: bytes) -> tuple[bytes, int]:
    """The encoded image and the class id in a `tf.Example`. Anything else raises ValueError."""
    try:
        features = _schema().Example.FromString(payload).features.feature
    except (DecodeError, UnicodeDecodeError) as error:
        raise ValueError("it is not a tf.Example") from error
    images, labels = features["image"].bytes_list.value, features["label"].int64_list.value
    if len(images) != 1 or len(labels) != 1:
        raise ValueError(f"it holds {len(images)} images and {len(labels)} labels, not one of each")
    return images[0], labels[0]
