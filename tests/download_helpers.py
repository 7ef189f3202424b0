"""Miniatures of Meta-Dataset's thirteen downloads. Eight come from ../shared, and the other five are written here."""

import gzip
import io
import json
import pickle
import subprocess
import sys
import tarfile

import numpy as np

from tests.data_helpers import encoded, noise


def official_spec(shared, name):
    return json.loads((shared / f"reference/meta-dataset/specs/dataset_specs/{name}_dataset_spec.json").read_text())


def write_downloads(shared, root):
    subprocess.run([sys.executable, shared / "reference/meta-dataset/downloads/write_downloads.py", root], check=True)

    (imagenet := root / "ILSVRC2012_img_train").mkdir()
    for number, name in enumerate(official_spec(shared, "ilsvrc_2012")["class_names"].values()):
        write_tar(imagenet / f"{name}.tar", {f"{name}_{n}.JPEG": encoded(noise([number, n]), "JPEG") for n in (2, 1)})

    for number, name in enumerate(official_spec(shared, "omniglot")["class_names"].values()):
        folder = root.joinpath(
            "omniglot", "images_background" if number < 964 else "images_evaluation", *name.rsplit("-", 1)
        )
        folder.mkdir(parents=True)
        for drawing in range(2):
            noise([number, drawing, 1]).convert("1").save(folder / f"{drawing}.png")

    rng = np.random.default_rng(0)
    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    (raw / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + rng.bytes(30 * 784)))
    (raw / "t10k-labels-idx1-ubyte").write_bytes(bytes(8) + bytes(range(10)) * 3)
    for path, key, ways in (
        ("cifar-10-batches-py/test_batch", b"labels", 10),
        ("cifar-100-python/test", b"fine_labels", 100),
    ):
        (root / path).parent.mkdir()
        planes = rng.integers(0, 256, (2 * ways, 3), np.uint8).repeat(1024, axis=1)  # each picture has one colour
        (root / path).write_bytes(pickle.dumps({b"data": planes, key: list(range(ways)) * 2}, 2))
    return root


def write_tar(path, files):
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
