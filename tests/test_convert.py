import json
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from gemd_plugin.adapters.meta_dataset import convert
from gemd_plugin.data.source import ImageId
from gemd_plugin.errors import DataError
from gemd_plugin.plugins import open_dataset
from tests.data_helpers import encoded, example, framed, make_folders, noise

FIRST = ImageId(0, 0)


@pytest.fixture
def source(tmp_path):
    return make_folders(tmp_path / "pets", "abcd", 2, ".jpg")


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "records" / "pets"


def spec_of(folder):
    return json.loads((folder / "dataset_spec.json").read_text())


def test_the_files_are_those_of_an_independent_writer(gemd, source, dest):
    (source / "splits.json").write_text('{"train": ["d", "a"], "val": ["c"], "test": ["b"]}')
    status, out, _ = gemd("convert", source, dest)
    assert status == 0 and "2 train, 1 valid, 1 test" in out and "splits.json" in out
    for label, name in enumerate("dacb"):
        files = [(source / name / f"{place}.jpg").read_bytes() for place in range(2)]
        either_order = [b"".join(framed(example(f, label, True, swap)) for f in files) for swap in (False, True)]
        assert (dest / f"{label}.tfrecords").read_bytes() in either_order
    assert spec_of(dest) == {
        "__class__": "DatasetSpecification",
        "name": "pets",
        "classes_per_split": {"TRAIN": 2, "VALID": 1, "TEST": 1},
        "images_per_class": dict.fromkeys("0123", 2),
        "class_names": dict(zip("0123", "dacb", strict=True)),
        "path": str(dest),
        "file_pattern": "{}.tfrecords",
    }
    assert len(list(dest.iterdir())) == 5


@pytest.mark.parametrize("flags", [[], ["--all-test"]])
def test_unsplit_classes_become_test_classes(gemd, source, dest, flags):
    if flags:
        (source / "splits.json").write_text('{"train": ["d", "a"], "test": ["b"]}')
    assert gemd("convert", source, dest, *flags)[0] == 0
    assert open_dataset(dest, "test").class_names == open_dataset(dest, "all").class_names == list("abcd")


@pytest.mark.parametrize("flags", [[], ["--all-test"]])
def test_the_chosen_columns_give_the_classes(gemd, source, dest, flags):
    rows = [f"{name}/{place}.jpg,a/0.jpg,{name},size{place}" for name in "abcd" for place in range(2)]
    (source / "notes.csv").write_text("\n".join(["left,right,pet,size", *rows]))
    assert gemd("convert", source, dest, "--image-column", "left", "--label-column", "size", *flags)[0] == 0
    records = open_dataset(dest)
    assert (records.class_names, records.class_sizes) == (["size0", "size1"], [4, 4])


def test_resizing_is_lanczos_then_jpeg(gemd, source, dest):
    assert gemd("convert", source, dest, "--resize", 84)[0] == 0
    with Image.open(source / "a" / "0.jpg") as picture:
        assert open_dataset(dest).read(FIRST) == encoded(picture.resize((84, 84), Image.LANCZOS), "JPEG")


def test_a_sideways_photo_is_stored_upright(gemd, source, dest):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0, (4, 6)).save(source / "a" / "0.jpg", exif=exif)
    assert gemd("convert", source, dest)[0] == 0
    assert open_dataset(dest).load(FIRST).size == (4, 6)


def test_omniglot_is_inverted_and_keeps_its_alphabets(gemd, tmp_path, dest):
    background = [f"images_background/{name}" for name in ("Latin/c1", "Latin/c2", "Tagalog/c1")]
    evaluation = [f"images_evaluation/{name}" for name in ("Keble/c1", "ULOG/c1", "ULOG/c2")]
    source = make_folders(tmp_path / "omniglot", background + evaluation, 1)
    assert gemd("convert", source, dest, "--lossless")[0] == 0
    spec = spec_of(dest)
    assert spec["superclasses_per_split"] == {"TRAIN": 1, "VALID": 1, "TEST": 2}
    assert list(spec["superclass_names"].values()) == ["Latin", "Tagalog", "Keble", "ULOG"]
    folders, records = open_dataset(source), open_dataset(dest)
    assert records.class_names == folders.class_names == ["Keble-c1", "ULOG-c1", "ULOG-c2"]
    assert records.hierarchy == folders.hierarchy
    assert np.array_equal(folders.load(FIRST), noise([3, 0]))
    assert np.array_equal(records.load(FIRST), 255 - np.asarray(noise([3, 0])))


def test_a_damaged_image_or_an_interrupt_leaves_nothing(gemd, source, dest, monkeypatch):
    (source / "c" / "1.jpg").write_bytes(b"\xff\xd8 cut")
    status, _, err = gemd("convert", source, dest)
    assert status == 1 and "1.jpg is damaged" in err and not dest.exists()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(convert, "_encode", interrupt)
    assert gemd("convert", source, dest)[0] == 130 and not dest.exists()


def test_a_killed_run_is_no_dataset_and_can_be_repeated(gemd, source, dest):
    script = """
import os, sys
from pathlib import Path
from gemd_plugin.adapters.layouts import open_location
from gemd_plugin.adapters.meta_dataset import convert
convert.as_image_set = open_location  # spares loading the other plugins
convert.spec_content = lambda *_: os._exit(9)
convert.convert(sys.argv[1], Path(sys.argv[2]))
"""
    assert subprocess.run([sys.executable, "-c", script, source, dest], capture_output=True).returncode == 9
    with pytest.raises(DataError, match="did not finish"):
        open_dataset(dest)
    (source / "d").rename(source / ".d")
    assert gemd("convert", source, dest)[0] == 0
    assert open_dataset(dest).class_names == list("abc") and len(list(dest.iterdir())) == 4


def test_nothing_is_overwritten(gemd, source, dest, tmp_path):
    assert gemd("convert", source, dest)[0] == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for taken in (dest, source, dest / "0.tfrecords"):
        status, _, err = gemd("convert", source, taken)
        assert status == 1 and "not an empty folder" in err
    assert "records already" in gemd("convert", dest, tmp_path / "again")[2]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_running_conversion_is_left_alone(gemd, source, dest):
    dest.mkdir(parents=True)
    (dest / "0.tfrecords").touch()
    with FileLock(dest / ".unfinished-conversion"):
        assert "Another conversion" in gemd("convert", source, dest)[2]
    assert (dest / "0.tfrecords").exists()
