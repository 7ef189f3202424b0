import shutil

import numpy as np
from PIL import Image

from tests.data_helpers import encoded, make_folders, make_records, noise


def section(out, title):
    """The indented lines under a heading."""
    lines = out.partition(f"\n{title}")[2].split("\n")[1:]
    return [line.strip() for line in lines[: next(place for place, line in enumerate(lines) if line[:1] != " ")]]


def test_a_dataset_is_shown_with_its_faults(gemd, tmp_path):
    root = make_folders(tmp_path / "pets", ["train/cat", "train/dog", "test/cat", "test/dog"])
    (root / "train/cat/1.png").write_bytes(b"<html>")
    shutil.copy(root / "train/cat/0.png", root / "train/dog/again.png")
    noise([1, 2]).save(root / "test/dog/leak.bmp")
    smooth = noise(9).resize((96, 96), Image.BICUBIC)
    smooth.save(root / "test/cat/large.png")
    smooth.resize((64, 64)).save(root / "test/cat/small.jpg", quality=95)
    status, out, _ = gemd("data", root, "--out", sheet := tmp_path / "sheet.png")
    assert status == 0 and "Read pets: split folders, train split of the images, 2 classes, 7 images." in out
    assert [own.split() for own in out.split("\n")[3:6]] == [
        ["Class", "train", "test"],
        ["cat", "3", "5"],
        ["dog", "4", "4"],
    ]
    assert [line.split()[0] for line in section(out, "Unreadable")] == [str(root / "train/cat/1.png")]
    assert section(out, "Duplicates within") == ["train/cat/0.png = train/dog/again.png, in 2 different classes"]
    assert section(out, "Duplicates across") == ["train/dog/2.png (train) = test/dog/leak.bmp (test)"]
    assert section(out, "Look-alikes") == ["test/cat/large.png ~ test/cat/small.jpg"]
    with Image.open(sheet) as picture:
        first = picture.crop((8, 20, 88, 100)).resize((8, 8), Image.BOX)
    assert np.corrcoef(np.ravel(first), np.ravel(noise([0, 0])))[0, 1] > 0.9


def test_the_sheet_replaces_its_own_kind_and_no_photo(gemd, tmp_path):
    root = make_records(tmp_path / "records", [[encoded(noise(number)) for number in range(3)]])
    for _ in range(2):
        status, out, err = gemd("data", root, "--out", tmp_path / "sheet.png", "--images-per-class", 2)
    assert status == 0 and "Checked 2 images" in out and "Replacing" in err
    noise(0).save(photo := tmp_path / "photo.png")
    assert gemd("data", root, "--out", photo)[0] == 1 and photo.read_bytes() == encoded(noise(0))


def test_the_column_flags_reach_the_table(gemd, tmp_path):
    make_folders(tmp_path, ["all"], 3)
    (table := tmp_path / "labels.csv").write_text("path,label,coat\nall/0.png,a,x\nall/1.png,a,y\nall/2.png,b,z\n")
    assert "2 classes" in gemd("data", table, "--no-sheet")[1]
    assert "3 classes" in gemd("data", table, "--no-sheet", "--label-column", "coat")[1]


def test_a_faulty_split_does_not_hide_the_others(gemd, tmp_path):
    make_folders(tmp_path, "ab")
    (tmp_path / "splits.json").write_text('{"train": ["a", "zebra"], "test": ["b"]}')
    status, out, err = gemd("data", tmp_path, "--no-sheet")
    assert status == 1 and "test split by splits.json, 1 class, 3 images" in out and "'zebra'" in err
