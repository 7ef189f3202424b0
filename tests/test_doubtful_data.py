"""Data that can be read in two ways is asked about, and the flag in the question gives each reading."""

import json
import re
import runpy
import unicodedata

import numpy as np
import pytest
from PIL import Image

import gemd_plugin as gp
from gemd_plugin import plugins
from gemd_plugin.adapters.layouts import LAYOUTS
from gemd_plugin.data.images import load_image
from gemd_plugin.errors import DataError, DataWarning
from gemd_plugin.opening import open_photos
from tests.data_helpers import build, make_folders
from tests.photo_helpers import class_folders, tiny_backbone
from tests.test_label_tables import LOOSE, OTHERS, PETS, ROWS, SORTED, stems


def sizes(location, **options):
    """The size of each class in each split."""
    whole = gp.open_dataset(location, "all", **options)
    splits = {split: gp.open_dataset(location, split, **options) for split in whole.splits} or {"": whole}
    return {split: dict(zip(images.class_names, images.class_sizes, strict=True)) for split, images in splits.items()}


def both(count, names="fern moss"):
    return dict.fromkeys(names.split(), count)


SKIP = {"skip_bad_rows": True}
# (input, options, its classes or the error's words, the warning's words)
PUBLISHED = [
    ("masks_beside_photos", {}, {"": both(8)}, "8 pairs of images with one name.*mask"),
    ("list_beside_masks/notes/trainval.txt", {"label_column": 2}, {"": {"1": 4, "2": 4}}, "outlines/fern_0.png"),
    ("aligned_columns", {}, "which column holds the classes: 2, 3", None),
    ("aligned_columns", {"label_column": 3}, {"": both(4)}, None),
    ("label_studio_json", {}, {"": both(4)}, None),
    ("label_studio_csv", {}, {"": both(4)}, None),
    ("captions", {}, "24 classes for 24 images.*captions", None),
    ("unlabelled_test_beside_classes", {}, {"": both(4)}, "'test' is named like a split"),
    ("coordinates", {}, {"": both(4)}, None),
    ("confidence_column", {}, {"": both(4)}, None),
    ("blank_in_split_column", {}, "line 9, does not say which split", None),
    ("blank_in_split_column", SKIP, {"train": {"fern": 3, "moss": 2}, "valid": both(1)}, "Skipped 1 row"),
    ("row_names", {}, {"": {"1": 3, "2": 3}}, None),
    ("namesake", {}, "(?s)2 rows.*site_b/shot2.jpg, which is neither", None),
    ("stray_table", {}, {"": both(4)}, "without 'who.csv'"),
    ("features/mixed.npz", {}, {"train": dict.fromkeys("01234", 4), "test": dict.fromkeys("56789", 4)}, None),
    ("features/shifted.npz", {}, "17 features, but labels", None),
    ("yolo_export", {}, "detection set.*YOLO", None),
    ("voc_export", {}, "detection set.*VOC", None),
    ("splits_without_labels", {}, "have no labels", None),
    ("inspection_parts", {}, {"train": {"bolt": 4, "washer": 4}, "test": {"bolt": 6, "washer": 6}}, "6 images.*left"),
    ("extra_attributes", {}, dict.fromkeys(("train", "valid", "test"), both(2)), "several ways"),
    ("split_named_mid_file", {}, dict.fromkeys(("train", "valid", "test"), both(2)), None),
    ("table_in_side_folder/divisions/few.csv", {},
     dict.fromkeys(("train", "test"), both(2, "sound flawed")), None),
    ("inspection_one_part", {}, {"train": {"good": 4}, "test": {"good": 2, "dent": 2, "scuff": 2}}, "train lacks"),
    ("more_classes_in_valid", {}, {"train": both(4), "valid": both(2) | {"reed": 2, "sedge": 2}}, "'reed', 'sedge'"),
    ("coco_mixed_boxes", {}, "(?s)--skip-bad-rows.*shot0.jpg, which has several classes", None),
    ("coco_mixed_boxes", SKIP, {"train": {"fern": 3, "moss": 4}}, "Skipped 2 rows"),
    ("few_images_missing", {}, "(?s)3 rows.*--skip-bad-rows.*shot5.*shot18.*shot31", None),
    ("few_images_missing", SKIP, {"": {"fern": 19, "moss": 18}}, "Skipped 3 rows"),
    ("several_marks", SKIP, {"train": both(3)}, "marks several classes"),
    ("pixel_arrays/plants.npz", {}, {"train": both(4, "0 1"), "valid": both(2, "0 1"), "test": both(2, "0 1")}, None),
    ("matlab_labels", {}, {"train": {"1": 2, "2": 2}, "valid": {"1": 1, "2": 1}, "test": {"1": 1, "2": 1}}, None),
    ("zipped/plants.zip", {}, "archive. Unpack it", None),
]  # fmt: skip


@pytest.fixture(scope="module")
def published(shared, tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    for write in runpy.run_path(shared / "faults" / "write_inputs.py")["CASES"]:
        write(root / write.__name__)
    return root


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "options", "expected", "warning"), PUBLISHED, ids=[case[0] for case in PUBLISHED])
def test_datasets_as_people_have_published_them(published, name, options, expected, warning):
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            sizes(published / name, **options)
    elif warning:
        with pytest.warns(DataWarning) as caught:
            assert sizes(published / name, **options) == expected
        assert any(re.search(warning, str(each.message), re.DOTALL) for each in caught)
    else:
        assert sizes(published / name, **options) == expected


@pytest.mark.filterwarnings("ignore::gemd_plugin.errors.DataWarning")
def test_the_right_files_are_read_of_those(published):
    images = gp.open_dataset(published / "list_beside_masks/notes/trainval.txt", label_column=2)
    assert {images.path(image).parent.name for image in images.ids()} == {"images"}
    assert stems(gp.open_dataset(published / "row_names")) == {"1": list("456"), "2": list("123")}
    flowers = gp.open_dataset(published / "matlab_labels")
    assert [(flowers.image_name(image), name) for image, name in flowers.pairs()] == [
        ("jpg/image_00007.jpg", "1"),
        ("jpg/image_00008.jpg", "2"),
    ]
    with np.load(published / "features/mixed.npz") as arrays:
        tested = gp.open_dataset(published / "features/mixed.npz")
        assert np.allclose(tested.read(next(tested.ids()))[-1].ravel(), arrays["X_test"][0])


@pytest.mark.parametrize(
    ("name", "words"), [("bands_as_pages", "6 pages"), ("twelve_bits", "14 of its 16"), ("thirteen_bands", "13 bands")]
)
def test_images_that_rgb_cannot_show_are_named(published, gemd, name, words):
    images = gp.open_dataset(published / name)
    with pytest.raises(DataError, match=words) if "bands" in words else pytest.warns(DataWarning, match=words):
        images.load(next(images.ids()))
    assert gemd("data", published / name, "--no-sheet")[1].count(words) == sum(images.class_sizes)


@pytest.mark.filterwarnings("error")
def test_sixteen_bits_that_are_used_get_no_warning(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    for name, top in {"a": 65535, "b": 20000}.items():
        Image.fromarray(np.linspace(0, top, 64).astype("uint16").reshape(8, 8)).save(tmp_path / name / "0.png")
    images = gp.open_dataset(tmp_path)
    assert [np.asarray(images.load(image)).max() for image in images.ids()] == [255, 78]


def test_a_table_that_sorts_the_folders_anew_is_asked_about(tmp_path):
    build(tmp_path, "may/1.jpg may/2.jpg sept/3.jpg", {"survey.csv": "file,label\n" + ROWS})
    with pytest.raises(DataError, match=r"(?s)--layout table.*'cat', 'dog'.*--layout folders.*'may', 'sept'"):
        gp.open_dataset(tmp_path)
    assert stems(gp.open_dataset(tmp_path, layout="table")) == PETS
    assert gp.open_dataset(tmp_path, layout="folders").class_names == ["may", "sept"]


def test_marks_beside_a_column_of_names_are_asked_about(tmp_path):
    build(tmp_path, LOOSE, {"l.csv": "file,species,male,female\n1.jpg,cat,1,0\n2.jpg,dog,1,0\n3.jpg,cat,0,1"})
    with pytest.raises(DataError, match=r"(?s)--label-column species: 'cat', 'dog'.*--label-column one-hot: 'male'"):
        gp.open_dataset(tmp_path)
    assert stems(gp.open_dataset(tmp_path, label_column="one-hot")) == {"female": ["3"], "male": ["1", "2"]}


def table(header, *columns):
    return "\n".join([header, *(",".join(row) for row in zip(("1.jpg", "2.jpg", "3.jpg"), *columns, strict=True))])


NAMES = ("cat", "dog", "cat")


@pytest.mark.filterwarnings("ignore::gemd_plugin.errors.DataWarning")
@pytest.mark.parametrize(
    ("images", "texts"),
    [
        (LOOSE, {"labels.csv": table("file,class_id,label_en", "010", NAMES)}),
        (LOOSE, {"labels.csv": ROWS, "train_folds.csv": table("file,fold", "001")}),
        (LOOSE, {"labels.csv": ROWS, "train_metadata.csv": table("file,camera", "aab")}),
        (LOOSE, {"l.txt": "id class_name size path\n7 cat 1 1.jpg\n8 dog 2 2.jpg\n9 cat 2 3.jpg"}),
        (LOOSE, {"l.csv": "id,label\n1.0,cat\n2.0,dog\n3.0,cat"}),
        (f"{LOOSE} images/4.jpg", {"l.csv": table("file,label,split", NAMES, ["train"] * 3) + "\n4.jpg,,test"}),
        (LOOSE, {"l.csv": table("Image,Choice,Annotation ID,Annotator,Lead Time", NAMES, "123", "111", "456")}),
    ],
)
def test_side_tables_and_further_columns_do_not_become_the_classes(tmp_path, images, texts):
    assert stems(open_photos(build(tmp_path, images, texts), "fit")) == PETS


@pytest.mark.parametrize(
    ("images", "texts", "question"),
    [
        ("raw/1.jpg raw/2.jpg ripe/3.jpg", {"notes.csv": table("file,photographer", "aba")}, "--layout folders"),
        (LOOSE, {"l.csv": table("file,label,train", NAMES, "110")}, '"train:0=test,.=train"'),
        (LOOSE, {"labels.csv": ROWS, "train_test_split.txt": "1.jpg 1\n2.jpg 1\n3.jpg 0"}, '"2:0=test'),
        (LOOSE, {"l.csv": table("file,partition", "012")}, "gives its images no classes"),
        (LOOSE, {"l.csv": table("file,label", ["a;b", "c;b", "a;c"])}, "3 rows cannot be used"),
        ("train/cat/1.jpg train/dog/2.jpg test/Cat/3.jpg test/Dog/4.jpg", {}, "under other names"),
        ("train/cat/1.jpg train/dog/2.jpg test/0/3.jpg test/1/4.jpg", {}, "under other names"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, images, texts, question):
    with pytest.raises(DataError, match=question):
        gp.open_dataset(build(tmp_path, images, texts))


def test_fit_and_score_take_a_fold(tmp_path, gemd):
    photos, model = class_folders(tmp_path / "photos", count=3), tmp_path / "model.safetensors"
    for fold, held_out in {1: "0", 2: "12"}.items():
        for split in ("train", "test"):
            paths = [path for path in sorted(photos.glob("*/*")) if (path.stem in held_out) == (split == "test")]
            build(tmp_path, "", {f"{split}{fold}.txt": "\n".join(str(path.relative_to(photos)) for path in paths)})
    gp.save_checkpoint(gp.FewShotModel(tiny_backbone(), "protonet"), tmp_path / "c.safetensors")
    fold = ("--split-file", tmp_path / "train2.txt")
    assert "on 3 photos" in gemd("fit", photos, "--checkpoint", tmp_path / "c.safetensors", "--out", model, *fold)[1]
    assert "of 6 photos right" in gemd("score", model, photos, *fold)[1]


def test_negative_values_are_named(tmp_path):
    Image.fromarray(np.linspace(-30, 0, 64, dtype="float32").reshape(8, 8)).save(tmp_path / "radar.tif")
    with pytest.warns(DataWarning, match=r"radar\.tif has negative values"):
        load_image(tmp_path / "radar.tif")


def test_a_named_layout_must_fit(tmp_path, gemd):
    make_folders(tmp_path, "ab")
    for name in LAYOUTS.keys() - {"folders"}:
        with pytest.raises(DataError, match=f"not in the layout {name}"):
            gp.open_dataset(tmp_path, layout=name)
    with pytest.raises(ValueError, match="Did you mean 'folders'"):
        gp.open_dataset(tmp_path, layout="folder")
    for command in ("data", "eval", "fit", "score", "convert", "pretrain", "distill", "metatrain"):
        text = " ".join(gemd(command, "--help")[1].split())
        assert all(word in text for word in ("--layout", "--skip-bad-rows", "--split-column", *LAYOUTS))
    assert all(f'"{name}"' in gp.open_dataset.__doc__ for name in LAYOUTS)


def test_a_plugin_that_cannot_see_the_named_layout_is_not_asked(tmp_path):
    class Greedy:
        @plugins.hookimpl
        def gemd_open_dataset(self, columns):
            return columns.image, columns.label

    plugins._registry().manager.register(greedy := Greedy())
    try:
        assert gp.open_dataset(make_folders(tmp_path, "ab"), label_column="x") == (None, "x")
        assert gp.open_dataset(tmp_path, layout="folders").class_names == ["a", "b"]
    finally:
        plugins._registry().manager.unregister(greedy)


def with_column(name, held_out, other):
    rows = [f"{number}.jpg,{label},{held_out if number < 4 else other}" for number, label in enumerate(LABELS, 1)]
    return {"labels.csv": "\n".join([f"file,label,{name}", *rows])}


LABELS = ["cat", "dog", "cat", "cat", "dog"]
TRAINING = {"cat": ["4"], "dog": ["5"]}


@pytest.mark.parametrize("images", [f"{LOOSE} images/4.jpg images/5.jpg", f"{SORTED} {OTHERS}"])
@pytest.mark.filterwarnings("ignore:.*without 'labels.csv'")
class TestSplitColumns:
    @pytest.mark.parametrize(
        "column",
        [("purpose", "Test", "training"), ("is_test", "x", ""), ("fold", "val", "train"), ("isTrain", "N", "Y")],
    )
    def test_that_say_what_they_mean_are_followed(self, tmp_path, images, column):
        assert stems(open_photos(build(tmp_path, images, with_column(*column)), "fit")) == TRAINING

    @pytest.mark.parametrize(
        "column", [("split", "1", "0"), ("holdout", "x", ""), ("use for test", "yes", "no"), ("note", "test", "")]
    )
    def test_that_do_not_are_asked_about(self, tmp_path, images, column):
        name, mark, _ = column
        with pytest.raises(DataError, match=f'--split-column "{name}:.*--split-column none'):
            gp.open_dataset(build(tmp_path, images, with_column(*column)))
        assert stems(gp.open_dataset(tmp_path, "train", split_column=f"{name}:{mark}=test,*=train")) == TRAINING
        assert gp.open_dataset(tmp_path, split_column="none").class_sizes == [3, 2]
        with pytest.raises(DataError, match="has no '7'"):
            gp.open_dataset(tmp_path, split_column=f"{name}:7=test,*=train")

    def test_that_are_missing_are_an_error(self, tmp_path, images):
        with pytest.raises(DataError, match="no single column 'part'"):
            gp.open_dataset(build(tmp_path, images, with_column("age", "1", "2")), split_column="part")


@pytest.mark.parametrize(
    ("images", "texts"),
    [
        (f"{SORTED} {OTHERS}", {"test.txt": "cat/1.jpg\ndog/2.jpg\ncat/3.jpg"}),
        (f"{SORTED} {OTHERS}", {"test.csv": "filename,label\n" + ROWS}),
        (f"{SORTED} {OTHERS}", {"train.txt": "cat/4.jpg\ndog/5.jpg"}),
        (f"{LOOSE} images/4.jpg images/5.jpg", {"test.csv": ROWS, "labels.csv": ROWS + "4.jpg,cat\n5.jpg,dog"}),
        ("cat/test/1.jpg dog/test/2.jpg cat/test/3.jpg cat/train/4.jpg dog/train/5.jpg", {}),
        ("cat/test/1.jpg dog/test/2.jpg cat/test/3.jpg cat/4.jpg dog/5.jpg", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not list are the test split")
def test_held_out_photos_are_not_fitted(tmp_path, images, texts):
    assert stems(open_photos(build(tmp_path, images, texts), "fit")) == TRAINING
    assert stems(open_photos(tmp_path, "score")) == PETS


def test_splits_inside_classes_join_in_the_order_of_their_paths(tmp_path):
    build(tmp_path, "cat/test/1.jpg cat/train/2.jpg dog/test/3.jpg dog/train/4.jpg", {})
    assert stems(gp.open_dataset(tmp_path, "all")) == {"cat": ["1", "2"], "dog": ["3", "4"]}


@pytest.mark.parametrize("joined", ["cat dog", "cat;dog", "cat|owl", '"cat, dog"', "\"['cat', 'dog']\""])
def test_a_row_with_several_labels_is_a_bad_row(tmp_path, joined):
    build(tmp_path, f"{LOOSE} images/4.jpg", {"labels.csv": f"file,label\n{ROWS}4.jpg,{joined}"})
    with pytest.raises(DataError, match="line 5, marks several classes"):
        gp.open_dataset(tmp_path)
    with pytest.warns(DataWarning):
        assert stems(gp.open_dataset(tmp_path, skip_bad_rows=True)) == PETS


def test_skipped_rows_are_recorded(tmp_path, gemd):
    photos = class_folders(tmp_path / "photos", count=3)
    rows = [f"{path.relative_to(photos)},{path.parent.name}" for path in sorted(photos.glob("*/*"))]
    (table := photos / "labels.csv").write_text("\n".join(["file,label", "gone.png,red", *rows]))
    with pytest.warns(DataWarning, match="Skipped 1 row"):
        results = gp.evaluate(
            table, "protonet", tiny_backbone(), protocol={"ways": 2, "shots": 1, "queries": 1}, episodes=1,
            skip_bad_rows=True, progress=False,
        )  # fmt: skip
    assert results["results"][0]["skipped_rows"] == 1
    status, _, said = gemd("convert", table, tmp_path / "records", "--skip-bad-rows")
    assert status == 0 and "without 1 bad row" in said


def choice(name, *values):
    return {"type": "choices", "from_name": name, "value": {"choices": list(values)}}


def test_label_studio_with_several_questions_and_annotators(tmp_path):
    answers = {
        "1.jpg": [[choice("pet", "cat"), choice("light", "day")]] * 2,
        "2.jpg": [[choice("pet", "dog"), choice("light", "day")]],
        "3.jpg": [[choice("pet", "cat"), choice("light", "night")]],
        "4.jpg": [[choice("pet", "cat"), choice("light", "day")], [choice("pet", "dog"), choice("light", "day")]],
        "5.jpg": [[choice("pet", "cat", "dog"), choice("light", "day")]],
        "6.jpg": [],
    }
    tasks = [
        {
            "data": {"image": f"/data/local-files/?d=my%20set/{name}", "label": "imported"},
            "annotations": [{"id": 1, "result": result} for result in results],
        }
        for name, results in answers.items()
    ]
    build(tmp_path, " ".join(answers), {"project-1.json": json.dumps(tasks)})
    with pytest.raises(DataError, match=r"pet, light\. Pick one with --label-column"):
        gp.open_dataset(tmp_path)
    with pytest.raises(DataError, match=r"(?s)3 rows.*4\.jpg, which has several.*marks several"):
        gp.open_dataset(tmp_path, label_column="pet")
    with pytest.warns(DataWarning):
        assert stems(gp.open_dataset(tmp_path, label_column="pet", skip_bad_rows=True)) == PETS


TWINS = [("\xe9meu", unicodedata.normalize("NFD", "\xe9meu")), ("red fox", "red\xa0fox"), ("cat", "cat ")]


@pytest.mark.parametrize(("plain", "twin"), TWINS)
def test_names_that_look_the_same_are_one_class_wherever_they_enter(tmp_path, plain, twin):
    folders = make_folders(tmp_path / "folders", [twin, plain, "owl"], 1)
    files = [next((folders / name).iterdir()) for name in (twin, plain, "owl")]
    labels = [twin, plain, "owl"]
    np.savez(tmp_path / "f.npz", features=np.eye(3), labels=labels)
    for location in (folders, tmp_path / "f.npz"):
        with pytest.warns(DataWarning, match="counts as the class"):
            assert sizes(location) == {"": {plain: 2, "owl": 1}}
    with pytest.warns(DataWarning, match="counts as the class"):
        classifier = gp.ImageClassifier(tiny_backbone(), "protonet", folds=0, verbose=False).fit(files, labels)
    assert set(classifier.classes_) == {plain, "owl"}
    assert set(classifier.rename({twin: "new"}).classes_) == {"new", "owl"}
    assert gp.open_dataset(make_folders(tmp_path / "alone", [twin, "zebra"])).class_names == sorted([twin, "zebra"])


def test_escape_characters_never_reach_the_terminal(tmp_path, gemd):
    photos, model = class_folders(tmp_path / "photos", count=3), tmp_path / "model.safetensors"
    gp.ImageClassifier(tiny_backbone(), "protonet", verbose=False).fit(photos).save(model)
    new = make_folders(tmp_path / "new", ["\x1b[2J\x07"], 2)
    (new / "\x1b]0;title\x07.png").write_text("damaged")
    for words in (["predict", model, new], ["suggest", model, new], ["data", tmp_path / "\x1b[31m"]):
        _, out, err = gemd(*words)
        assert "\\x1b" in out + err and not {"\x1b", "\x07"} & set(out + err)
    gemd("predict", model, new, "--out", tmp_path / "p.csv")
    assert "\x1b[2J" in (tmp_path / "p.csv").read_text()  # a file keeps the exact path
