"""Tables of labels and lists of splits, in the forms in which people publish them."""

import json
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemd_plugin.data.tables import read_rows
from gemd_plugin.errors import DataError
from gemd_plugin.opening import open_photos
from gemd_plugin.plugins import open_dataset
from tests.data_helpers import build

LOOSE = "images/1.jpg images/2.jpg images/3.jpg"
PETS = {"cat": ["1", "3"], "dog": ["2"]}
SORTED = "images/cat/1.jpg images/dog/2.jpg images/cat/3.jpg"
OTHERS = "images/cat/4.jpg images/dog/5.jpg"
ROWS = "1.jpg,cat\n2.jpg,dog\n3.jpg,cat\n"


def stems(images):
    found = {name: [] for name in images.class_names}
    for image, name in images.pairs():
        assert images.path(image).is_file()
        found[name].append(images.path(image).stem.lstrip("0"))
    return found


def folders(pattern, *splits):
    """The three pets under the last split's name, and two more under each of the others."""
    pets = {"cat": "13", "dog": "2"}, {"cat": "4", "dog": "5"}
    return " ".join(
        pattern.format(split=split, name=name) + f"/{number}.jpg"
        for split in splits
        for name, numbers in pets[split != splits[-1]].items()
        for number in numbers
    )


TABLES = {
    "no header": "1.jpg,cat\n2.jpg,dog\n3.jpg,cat",
    "no header, class first": "cat;1.jpg\ndog;2.jpg\ncat;3.jpg",
    "no header, ids": "1,cat\n2,dog\n3,cat",
    "no header under a title": "Photos, May\n\n1.jpg;cat\n2.jpg;dog\n3.jpg;cat",
    "titles": "Survey 2024,,\nCategory:,pets\n,,\nFile Name,Class\n" + ROWS,
    "another language": "Datei;Tier\n1.jpg;cat\n2.jpg;dog\n3.jpg;cat",
    "pandas' index": ",image_id,target\n1,2,dog\n2,3,cat\n3,1,cat",
    "row numbers and ids": "no,id,breed\n1,2,dog\n2,3,cat\n3,1,cat",
    "extra columns": "when;IMAGE;weight;Label;notes\nx;1.JPG;1,5;cat;a, b, c\ny;2.jpg;2,5;dog\nz;3.jpg;1,0;cat;",
    "numbers and names": "path,class_id,class_name\n1.jpg,0,cat\n2.jpg,1,dog\n3.jpg,0,cat",
    "a coarser label": "path,label,super_label\n1.jpg,cat,pet\n2.jpg,dog,pet\n3.jpg,cat,pet",
    "one-hot by crosses": "photo;cat;dog\n1.jpg;x\n2.jpg;;X\n3.jpg;x;",
    "one-hot": "image,dog,cat\n1,0.0,1.0\n2,1.0,0.0\n3,0.0,1.0",
    "one-hot, extras": "filename,width,cat,dog\n1.jpg,64,TRUE,FALSE\n2.jpg,32,FALSE,TRUE\n3.jpg,64,TRUE,FALSE",
    "more cells than names": "filename, label, concept\n1.jpg,cat,3,4\n2.jpg,dog,6,7,8\n3.jpg,cat,3,4",
    "other machines": "path,label\nC:\\my\\images\\1.jpg,cat\n/home/x/2.jpg,dog\n./images/3.jpg,cat",
    "a column without a name": "file,label,a;b,\n1.jpg,cat,,blurred\n2.jpg,dog,,\n3.jpg,cat,,",
    "two files joined": "file,label\n1.jpg,cat\nfile,label\n2.jpg,dog\n3.jpg,cat",
    "a url too": "url,file,label\nhttp://x/a.jpg,1.jpg,cat\nhttp://x/b.jpg,2.jpg,dog\nhttp://x/c.jpg,3.jpg,cat",
}
UNSPLIT = {
    **{name: (LOOSE, {"labels.csv": text}) for name, text in TABLES.items()},
    "beside the images": ("1.jpg 2.jpg 3.jpg", {"May.csv": "file,label\n" + ROWS}),
    "among the images": (LOOSE, {"images/_classes.csv": "file,label\n" + ROWS}),
    "in a folder of its own": (LOOSE, {"annotations/all.tsv": ROWS.replace(",", "\t")}),
    "zeros lost": ("pics/001.jpg pics/002.jpg pics/003.jpg", {"meta.csv": "id,label\n1,cat\n2,dog\n3,cat"}),
    "parts": (
        "ham_part_1/1.jpg ham_part_1/2.jpg ham_part_2/3.jpg",
        {"m.csv": "image_id,dx,age\n1,cat,1\n2,dog,1\n3,cat,2"},
    ),
    "spaces": (LOOSE, {"labels.txt": "# name class\n" + ROWS.replace(",", " ")}),
    "json lines": (
        LOOSE,
        {
            "metadata.jsonl": "\n".join(
                json.dumps({"file_name": f"{n}.jpg", "label": name}) for name in PETS for n in PETS[name]
            )
        },
    ),
    "json by file": (LOOSE, {"labels.json": {"1.jpg": "cat", "2.jpg": "dog", "3.jpg": "cat"}}),
    "json by class": (LOOSE, {"labels.json": {"cat": ["1.jpg", "3.jpg"], "dog": ["2.jpg"]}}),
    "json by column": (LOOSE, {"labels.json": {"files": ["1.jpg", "2.jpg", "3.jpg"], "labels": ["cat", "dog", "cat"]}}),
    "coco": (
        LOOSE,
        {
            "annotations.json": {
                "images": [{"id": n + 7, "file_name": f"{n}.jpg"} for n in (1, 2, 3)],
                "annotations": [{"image_id": n + 7, "category_id": n % 2} for n in (1, 2, 3)],
                "categories": [{"id": 0, "name": "dog"}, {"id": 1, "name": "cat"}],
            }
        },
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", UNSPLIT)
def test_a_table_gives_the_classes(tmp_path, form):
    images = open_dataset(build(tmp_path, *UNSPLIT[form]))
    assert stems(images) == PETS and images.unsplit


@pytest.mark.parametrize("tables", [{"labels.csv": ROWS}, {"may/l.csv": ROWS[:20], "sept/l.csv": ROWS[20:]}])
def test_labels_that_cut_across_the_folders_are_the_classes(tmp_path, tables):
    with pytest.warns(UserWarning, match=r"not its folders \('may', 'sept'\)"):
        assert stems(open_dataset(build(tmp_path, "may/1.jpg may/2.jpg sept/3.jpg", tables))) == PETS


CLASS_SPLITS = {
    "meta folders": ("meta-train/owl/9.jpg " + folders("{split}/{name}", "meta-test"), {}),
    "base and novel": ("Base/owl/9.jpg " + folders("{split}/{name}", "Novel"), {}),
    "class lists": (
        f"{SORTED} images/owl/9.jpg",
        {"splits/x/train.txt": "owl", "splits/x/test.txt": "cat\r\n\r\ndog\r\n"},
    ),
    "class lists, headed": (
        f"{SORTED} images/owl/9.jpg",
        {"trainclasses.csv": "class\nowl", "testclasses.csv": "class\ncat\ndog"},
    ),
    "class lists in json": (f"{SORTED} images/owl/9.jpg", {"train.json": ["owl"], "test.json": ["cat", "dog"]}),
    "another split file": (
        f"{SORTED} images/owl/9.jpg",
        {"class_split.json": {"base": ["owl"], "novel": ["cat", "dog"]}},
    ),
    "a table of classes": (f"{SORTED} images/owl/9.jpg", {"c.csv": "Class;Split\nowl;train\ncat;Test\ndog;test"}),
    "class lists and a table": (
        f"{LOOSE} images/9.jpg",
        {"labels.csv": ROWS + "9.jpg,owl", "train.txt": "owl", "test.txt": "cat\ndog"},
    ),
    "easyfsl": (
        f"{SORTED} images/owl/9.jpg",
        {
            f"{split}.json": {"class_names": names, "class_roots": [f"./data/x/images/{name}" for name in names]}
            for split, names in {"train": ["owl"], "test": ["cat", "dog"]}.items()
        },
    ),
    "folders among the images": (
        f"{SORTED} images/owl/9.jpg",
        {"train.txt": "owl/\nowl/9.jpg", "test.txt": "cat/\ncat/1.jpg\ncat/3.jpg\ndog/\ndog/2.jpg"},
    ),
    "class and image": (
        f"{SORTED} images/owl/9.jpg",
        {"train.csv": "class_name,image_name\nowl,9", "test.csv": "class_name,image_name\ncat,1\ndog,2\ncat,3"},
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", CLASS_SPLITS)
def test_splits_of_classes(tmp_path, form):
    images = open_dataset(build(tmp_path, *CLASS_SPLITS[form]))
    assert (stems(images), images.splits, images.image_splits) == (PETS, ("train", "test"), ())
    assert open_dataset(tmp_path, "train").class_names == ["owl"]
    assert stems(open_photos(tmp_path, "fit")) == {**PETS, "owl": ["9"]}


FLAT = "train/4.jpg train/5.jpg test/1.jpg test/2.jpg test/3.jpg"
REST = "4.jpg,cat\n5.jpg,dog\n"
IMAGE_SPLITS = {
    "folders": (folders("{split}/{name}", "train", "test"), {}),
    "folders with a suffix": (folders("{split}/{name}", "training_set", "test_set"), {}),
    "folders of an archive": (folders("x/{split}/{split}/{name}", "seg_train", "seg_test"), {}),
    "folders, eval": (folders("{split}/images/{name}", "Train", "eval"), {}),
    "roboflow": (
        FLAT,
        {
            "train/_classes.csv": "filename, cat, dog\n4.jpg, 1, 0\n5.jpg, 0, 1",
            "test/_classes.csv": "filename, cat, dog\n1.jpg, 1, 0\n2.jpg, 0, 1\n3.jpg, 1, 0",
        },
    ),
    "tables named for their splits": (
        FLAT,
        {"Training_set.csv": "filename,label\n" + REST, "Testing_set.csv": "filename,label\n" + ROWS},
    ),
    "one table for split folders": (FLAT, {"labels.csv": ROWS + REST}),
    "a table for one split": (
        "train/cat/images/4.jpg train/dog/images/5.jpg test/images/1.jpg test/images/2.jpg test/images/3.jpg",
        {"test/test_annotations.txt": ROWS.replace(",", "\t").replace("\n", "\t0\t9\n")},
    ),
    "a split column": (
        f"{LOOSE} images/4.jpg images/5.jpg",
        {"d.csv": "file,label,data set\n" + ROWS.replace("\n", ",test\n") + REST.replace("\n", ",train\n")},
    ),
    "a yes-or-no column": (
        f"{LOOSE} images/4.jpg images/5.jpg",
        {"d.csv": "file,label,is_training_img\n" + ROWS.replace("\n", ",0\n") + REST.replace("\n", ",1\n")},
    ),
    "food-101": (
        f"{SORTED} {OTHERS}",
        {"meta/train.txt": "cat/4\ndog/5", "meta/test.txt": "cat/1\ndog/2\ncat/3", "meta/classes.txt": "cat\ndog"},
    ),
    "caffe": (
        f"{SORTED} {OTHERS}",
        {"trainval.txt": "cat/4.jpg 0\ndog/5.jpg 1", "test.txt": "cat/1.jpg 0\ndog/2.jpg 1\ncat/3.jpg 0"},
    ),
    "image lists and a table": (
        f"{LOOSE} images/4.jpg images/5.jpg",
        {"labels.csv": ROWS + REST, "sets/train.txt": "4\n5", "sets/test.txt": "1\n2\n3"},
    ),
    "a split file of images": (
        f"{SORTED} {OTHERS}",
        {"splits.json": {"train": ["cat/4.jpg", "dog/5.jpg"], "test": ["cat/1.jpg", "dog/2.jpg", "cat/3.jpg"]}},
    ),
    "coop": (
        f"{LOOSE} images/4.jpg images/5.jpg",
        {
            "split_x.json": {
                "train": [["4.jpg", 0, "cat"], ["5.jpg", 1, "dog"]],
                "test": [["1.jpg", 0, "cat"], ["2.jpg", 1, "dog"], ["3.jpg", 0, "cat"]],
            }
        },
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", IMAGE_SPLITS)
def test_splits_of_images_serve_fitting_and_scoring(tmp_path, form):
    images = open_photos(build(tmp_path, *IMAGE_SPLITS[form]), "score")
    assert (stems(images), images.split, images.image_splits) == (PETS, "test", ("train", "test"))
    assert stems(open_photos(tmp_path, "fit")) == {"cat": ["4"], "dog": ["5"]}
    assert sum(open_dataset(tmp_path, "all").class_sizes) == 5
    assert "test split of the images" in images.summary() and images.summary().endswith("2 classes, 3 images.")


def test_a_contest_is_read_as_its_training_split(tmp_path):
    texts = {
        "train.csv": "id,label\n1,cat\n2,dog\n3,cat",
        "test.csv": "id\n1",
        "sample_submission.csv": "id,label\n1,cat",
    }
    build(tmp_path, "train/1.jpg train/2.jpg train/3.jpg test/1.jpg", texts)
    with pytest.warns(UserWarning) as caught:
        images = open_photos(tmp_path, "fit")
    assert stems(images) == PETS and {images.path(image).parent.name for image in images.ids()} == {"train"}
    assert all(name in str([w.message for w in caught]) for name in ("test.csv", "sample_submission", "test/1.jpg"))
    with pytest.raises(DataError, match=r"no classes in the test split.*train"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("predictions.csv", "path,label\n1.jpg,dog\n2.jpg,dog\n3.jpg,cat"),
        ("earlier.csv", "path,label\n1.jpg,dog\n2.jpg,dog\n3.jpg,cat"),
        ("fixes.csv", "path,label\n1.jpg,fox"),
        ("credits.csv", "file,photographer\n1.jpg,Ann\n2.jpg,Ann\n3.jpg,Bo"),
        ("groups.csv", "file,category\n1.jpg,pet\n2.jpg,pet\n3.jpg,pet"),
        ("sizes.csv", "file,width,height\n1.jpg,1,1\n2.jpg,1,2\n3.jpg,2,2"),
        ("labels.xlsx", "PK"),
        ("lists/test.txt", "zebra\nyak"),
        ("broken.csv", '"1.jpg,cat'),
    ],
)
def test_class_folders_stay_the_classes_and_an_unused_table_is_named(tmp_path, name, text):
    with pytest.warns(UserWarning, match=f"class folders, without '{name}'"):
        images = open_dataset(build(tmp_path, SORTED, {name: text}))
    assert stems(images) == PETS and images.unsplit


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (
            {"l.csv": "file,colour,shape\n1.jpg,red,round\n2.jpg,red,flat"},
            "colour, shape. Pick one with --label-column",
        ),
        ({"l.csv": "file,class,category\n1.jpg,a,x\n2.jpg,b,x"}, "class, category. Pick one with --label-column"),
        ({"l.csv": "left,right,label\n1.jpg,2.jpg,a\n2.jpg,3.jpg,b"}, "left, right. Pick one with --image-column"),
        ({"l.csv": "file,cat,dog\n1.jpg,1,0\n2.jpg,1,1"}, "line 3, marks several classes"),
        ({"l.csv": "file,label\n1.jpg,cat\n2.jpg,dog, big\n3.jpg,cat"}, "line 3, has more cells"),
        ({"l.csv": "file,label\n1.jpg,Tit, blue\n2.jpg,Tit, coal"}, "line 2, has more cells"),
        ({"l.csv": "id,label\n7,cat\n1,cat\n2,dog"}, "line 2, lists 7, which is neither"),
        ({"l.csv": "7,cat\n1,cat\n2,dog"}, "line 1, lists 7, which is neither"),
        ({"l.csv": "file,label\n7.jpg,cat"}, r"lists 7\.jpg, which is neither"),
        ({"l.csv": "id,label\n1,cat\n2,dog", "images/1.png": ""}, "could be any of"),
        ({"l.csv": "file\n1.jpg\n2.jpg"}, "'l.csv' gives its images no classes"),
        ({"l.csv": "file,label\n1.jpg,\n2.jpg,"}, "nothing in its column label"),
        ({"results.csv": ROWS}, "named like a model's answers"),
        ({"labels.xlsx": "PK"}, "Save it as CSV"),
        ({"a.csv": ROWS, "b.csv": ROWS.replace("dog", "fox")}, "Several tables.*'a.csv', 'b.csv'"),
    ],
)
def test_a_doubtful_table_is_an_error_that_names_the_cause(tmp_path, texts, cause):
    with pytest.raises(DataError, match=cause):
        open_dataset(build(tmp_path, LOOSE, texts))


def test_columns_and_tables_can_be_picked(tmp_path, gemd):
    text = "file,colour,pet\n1.jpg,red,cat\n2.jpg,red,dog\n3.jpg,tan,cat"
    build(tmp_path, SORTED, {"annotations/a.csv": text})
    assert stems(open_dataset(tmp_path, label_column="COLOUR")) == {"red": ["1", "2"], "tan": ["3"]}
    assert stems(open_dataset(tmp_path / "annotations" / "a.csv", image_column=1, label_column=3)) == PETS
    assert "(column colour), no split" in gemd("data", tmp_path, "--label-column", "colour", "--no-sheet")[1]
    with pytest.raises(DataError, match=r"no single column 'size'.*file, colour, pet"):
        open_dataset(tmp_path, label_column="size")
    with pytest.raises(DataError, match="no table of labels"):
        open_dataset(tmp_path / "images", label_column="pet")


def test_images_of_one_name_are_told_apart_by_their_class(tmp_path):
    build(
        tmp_path,
        "cat/1.jpg dog/1.jpg owl/1.jpg",
        {"train.csv": "image,class\n1,owl", "test.csv": "image,class\n1,cat\n1,dog"},
    )
    assert stems(open_dataset(tmp_path)) == {"cat": ["1"], "dog": ["1"]}


def test_one_hot_classes_may_be_numbers_that_are_ids_too(tmp_path):
    build(tmp_path, LOOSE, {"l.csv": "id,1,2\n1,1,0\n2,0,1\n3,1,0"})
    assert stems(open_dataset(tmp_path)) == {"1": ["1", "3"], "2": ["2"]}


@pytest.mark.filterwarnings("ignore:.*left out")
def test_an_id_means_the_image_and_not_its_mask(tmp_path):
    masks = " notes/masks/1.png notes/masks/2.png"
    images = open_dataset(build(tmp_path, LOOSE + masks, {"notes/list.txt": "1 7 1\n2 8 1"}), label_column=2)
    assert [(images.image_name(image), name) for image, name in images.pairs()] == [
        ("images/1.jpg", "7"),
        ("images/2.jpg", "8"),
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [("class_0", "class_1"), ("cat_images", "dog_images"), ("label1", "label2")])
def test_plainly_named_folders_are_classes_without_a_warning(tmp_path, names):
    assert open_dataset(build(tmp_path, " ".join(f"{name}/1.jpg" for name in names), {})).class_names == list(names)


def test_a_missing_value_as_a_label_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="'#N/A', which counts as a class"):
        open_dataset(build(tmp_path, LOOSE, {"l.csv": ROWS.replace("dog", "#N/A")}))


def test_a_benchmark_takes_a_published_split_of_its_classes_but_not_of_its_images(tmp_path):
    names = [f"00{number}.Bird" for number in range(1, 5)]
    lists = {
        f"{split}.txt": "\n".join(f"{name}/{split}.jpg {name[2]}" for name in names) for split in ("train", "test")
    }
    root = build(
        tmp_path / "CUB_200_2011", " ".join(f"images/{n}/{own}.jpg" for n in names for own in ("train", "test")), lists
    )
    with pytest.warns(UserWarning, match=r"without 'test\.txt', 'train\.txt'"):
        assert open_dataset(root).class_names == names[3:]
    build(root, "", {"train.txt": "\n".join(names[2:]), "test.txt": "\n".join(names[:2])})
    assert open_dataset(root).class_names == names[:2]


def test_rival_splits_are_picked_with_the_split_file(tmp_path):
    build(
        tmp_path, SORTED, {"s/a/train.txt": "cat", "s/a/test.txt": "dog", "s/b/train.txt": "dog", "s/b/test.txt": "cat"}
    )
    with pytest.raises(DataError, match=r"several ways.*--split-file"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, "test", tmp_path / "s/a").class_names == ["dog"]
    assert open_dataset(tmp_path, "test", tmp_path / "s/b/train.txt").class_names == ["cat"]


def test_folds_of_the_images_are_named_and_left_alone(tmp_path):
    lists = {"train1": "cat/1.jpg", "test1": "cat/3.jpg", "train2": "cat/3.jpg", "test2": "cat/1.jpg"}
    build(tmp_path, SORTED, {f"labels/{name}.txt": text for name, text in lists.items()})
    with pytest.warns(UserWarning, match=r"several ways.*--split-file"):
        assert stems(open_dataset(tmp_path)) == PETS
    with pytest.warns(UserWarning, match=r"dog/2\.jpg"):
        assert stems(open_dataset(tmp_path, "test", tmp_path / "labels/test2.txt")) == {"cat": ["1"]}


def test_a_split_of_images_can_be_split_again_by_class(tmp_path):
    build(tmp_path, folders("x/{split}/{name}", "train", "test"), {"c.json": {"train": ["dog"], "test": ["cat"]}})
    assert stems(open_dataset(tmp_path / "x", "test", tmp_path / "c.json")) == {"cat": ["4", "1", "3"]}


def test_a_standard_list_decides_whatever_lies_beside_it(tmp_path):
    rows = "image,filename,class,label\n2.jpg,1.jpg,x,cat\n3.jpg,2.jpg,x,dog\n1.jpg,3.jpg,y,cat"
    with pytest.warns(UserWarning, match=r"without 'test_labels\.csv'"):
        assert stems(open_dataset(build(tmp_path, LOOSE, {"test.csv": rows, "test_labels.csv": ROWS}))) == PETS


def test_only_the_split_that_is_asked_for_needs_its_images(tmp_path):
    build(tmp_path, LOOSE, {"test.csv": "filename,label\n" + ROWS, "train.csv": "filename,label\n9.jpg,owl"})
    assert stems(open_dataset(tmp_path)) == PETS
    with pytest.raises(DataError, match=r"9\.jpg"):
        open_dataset(tmp_path, "train")


@given(
    delimiter=st.sampled_from([",", ";", "\t", ", ", "|"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from([[], [["Photos, May; all"]], [["Photos", "", ""], ["", "", ""]]]),
    rows=st.permutations([["1.jpg", "\xe9meu", ""], ["2.jpg", "Tit, blue; big", "x"], ["3.jpg", "'=1", ""]]),
)
def test_rows_read_the_same_however_they_were_saved(tmp_path_factory, delimiter, encoding, ending, title, rows):
    lines = [*title, ["File Name", "CLASS", "Notes"], *rows]
    text = "".join(delimiter.join(f'"{cell}"' if "," in cell else cell for cell in row) + ending for row in lines)
    (path := tmp_path_factory.mktemp("rows") / "t.csv").write_bytes(text.encode(encoding))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [row for _, row in read_rows(path, ["path"], ["label", "action"])]
    assert found == [{"path": row[0], "label": row[1].lstrip("'"), "action": ""} for row in rows]
    assert len(caught) == (encoding == "cp1252")
