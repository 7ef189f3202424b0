import json
import pickle
import unicodedata

import numpy as np
import pytest

from gemd_plugin import plugins
from gemd_plugin.data.loading import ImageDataset
from gemd_plugin.data.source import ImageId
from gemd_plugin.data.subset import limit_images
from gemd_plugin.errors import DataError
from gemd_plugin.plugins import open_dataset
from tests.data_helpers import make_folders, noise

SPLIT = {"train": ["a", "b"], "valid": ["c"], "test": ["d", "é"]}


@pytest.fixture
def flat(tmp_path):
    return make_folders(tmp_path / "pets", "abcdé")


def test_a_flat_folder_serves_every_split_but_validation(flat):
    for split in ("train", "test", "all"):
        images = open_dataset(flat, split)
        assert (images.name, list(images.class_names), images.class_sizes) == ("pets", list("abcdé"), [3] * 5)
        assert images.unsplit and not images.official
    with pytest.raises(DataError, match="split file"):
        open_dataset(flat, "valid")
    copy = pickle.loads(pickle.dumps(images))
    assert copy.image_name(ImageId(1, 2)) == "b/2.png"
    assert np.array_equal(copy.load(ImageId(1, 2)), noise([1, 2]))


def test_classes_may_be_called_train_and_test(tmp_path):
    with pytest.raises(DataError, match=r"no labels.*--layout folders"):
        open_dataset(make_folders(tmp_path, ["test", "train"]))
    assert open_dataset(tmp_path, layout="folders").class_names == ["test", "train"]


def test_an_empty_folder_is_no_class(flat):
    (flat / "empty").mkdir()
    with pytest.warns(UserWarning, match="'empty'"):
        assert len(open_dataset(flat).class_names) == 5


def test_what_is_no_dataset_is_named(flat, tmp_path):
    (tmp_path / "void").mkdir()
    for location, fault in [(flat / "a", "no class folders"), (tmp_path / "void", "no images"), ("gone", "exist")]:
        with pytest.raises(DataError, match=fault):
            open_dataset(location)


def test_a_damaged_image_is_named_by_its_whole_path(flat):
    (flat / "a" / "0.png").write_bytes(b"nothing")
    with pytest.raises(DataError, match=r"pets.a.0\.png"):
        open_dataset(flat).load(ImageId(0, 0))


def test_the_fingerprint_follows_the_images_not_their_place(flat):
    before = open_dataset(flat).fingerprint()
    moved = flat.rename(flat.with_name("moved"))
    assert open_dataset(moved).fingerprint() == before
    noise(9, (9, 9)).save(moved / "c" / "2.png")
    assert open_dataset(moved).fingerprint() != before


def test_split_folders(tmp_path):
    make_folders(tmp_path, ["train/a", "train/b", "Val/c", "test/d"])
    found = {split: open_dataset(tmp_path, split).class_names for split in ("train", "val", "test", "all")}
    assert found == {"train": ["a", "b"], "val": ["c"], "test": ["d"], "all": list("abcd")}
    assert open_dataset(tmp_path / "test").name == f"{tmp_path.name}-test"
    with pytest.raises(ValueError, match="split of its own"):
        open_dataset(tmp_path, "test", "splits.json")
    make_folders(tmp_path, ["test/a"])
    with pytest.raises(DataError, match="'a' in both train and test"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("place", ["pets_splits.json", "pets/splits.json"])
def test_a_split_file_is_found_and_recorded(flat, place):
    (path := flat.parent / place).write_text(json.dumps(SPLIT))
    for split, names in {**SPLIT, "all": list("abcdé")}.items():
        images = open_dataset(flat, split)
        assert (images.class_names, images.split_file, images.unsplit) == (names, str(path), False)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(SPLIT, ensure_ascii=False).encode("utf-8-sig"),
        json.dumps(SPLIT, ensure_ascii=False).encode("utf-16"),
        json.dumps(SPLIT, indent=1).replace("\n", "\r\n\r\n").encode(),
        json.dumps(SPLIT).replace("valid", "val").replace("test", "TEST").replace('"d"', '"d "').encode(),
        unicodedata.normalize("NFD", json.dumps(SPLIT, ensure_ascii=False)).encode(),
    ],
)
def test_hand_edited_split_files_read_the_same(flat, content):
    (flat / "splits.json").write_bytes(content)
    assert {split: open_dataset(flat, split).class_names for split in SPLIT} == SPLIT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"train": ["a"], "test": ["a", "b"]}', "'a' in both train and test"),
        (b'{"test": ["a", "a"]}', "'a' twice in test"),
        (b'{"test": ["a"], "test": ["b"]}', "'test' is repeated"),
        (b'{"val": ["a"], "valid": ["b"]}', "valid split twice"),
        (b'{"test": ["zebra"]}', "lacks: 'zebra'"),
        (b'{"tset": ["a"]}', "key 'tset'"),
        (b'{"test": "a"}', "must be a list"),
        (b'{"train": ["a"]}', "no classes in the test split.*train"),
        (b'{"test": ["a",\n]}', "not valid JSON.*line"),
        (b'["a"]', "JSON object"),
        ('{"test": ["a"]}'.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_split_file_names_the_cause(flat, content, cause):
    (flat / "splits.json").write_bytes(content)
    with pytest.raises(DataError, match=rf"splits\.json.*{cause}"):
        open_dataset(flat)


def test_classes_that_a_split_file_omits_are_reported(flat):
    (flat / "splits.json").write_text('{"test": ["a", "b", "c"]}')
    with pytest.warns(UserWarning, match="'d', 'é'"):
        assert open_dataset(flat).class_names == list("abc")


def test_omniglot_has_the_official_classes_in_the_official_order(shared, tmp_path):
    specs = shared / "reference" / "meta-dataset" / "specs" / "dataset_specs"
    spec = json.loads((specs / "omniglot_dataset_spec.json").read_text())
    names = list(spec["class_names"].values())
    for number, name in enumerate(names):
        folder = tmp_path.joinpath("images_background" if number < 964 else "images_evaluation", *name.rsplit("-", 1))
        folder.mkdir(parents=True)
        (folder / "1.png").touch()
    parts = [open_dataset(tmp_path, split) for split in ("train", "valid", "test")]
    assert [part.class_names for part in parts] == [names[:883], names[883:964], names[964:]]
    sizes = [len(group) for part in parts for group in part.hierarchy.groups]
    assert sizes == list(spec["classes_per_superclass"].values())
    assert open_dataset(tmp_path / "images_evaluation").class_names == names[964:]


def test_the_built_in_digits():
    images = open_dataset("digits")
    assert (len(images.class_names), sum(images.class_sizes), images.unsplit) == (10, 1797, True)
    assert np.asarray(images.load(ImageId(0, 0)))[0, :, 0].tolist() == [0, 0, 80, 207, 143, 16, 0, 0]


def test_another_plugin_looks_before_the_built_in_layouts(flat):
    class Other:
        @plugins.hookimpl
        def gemd_open_dataset(self, location):
            return "theirs"

    manager = plugins._registry().manager
    built_in = manager.hook.gemd_open_dataset.get_hookimpls()[0]
    manager.register(other := Other())
    manager.unregister(built_in.plugin)
    manager.register(built_in.plugin, built_in.plugin_name)  # the newest would otherwise go first
    try:
        assert open_dataset(flat) == "theirs"
    finally:
        manager.unregister(other)


def test_a_dataset_is_indexed_by_number_or_id(flat):
    (flat / "a" / "2.png").unlink()
    dataset = ImageDataset(open_dataset(flat), np.asarray)
    assert [label for _, label in dataset] == [0] * 2 + [1] * 3 + [2] * 3 + [3] * 3 + [4] * 3
    assert np.array_equal(dataset[3][0], noise([1, 1]))
    assert np.array_equal(dataset[ImageId(1, 1)][0], noise([1, 1]))


def test_limits_nest_and_draw_from_the_whole_class():
    whole = open_dataset("digits")

    def kept(limit):
        images = limit_images(whole, limit)
        assert images.class_sizes == [limit] * 10
        return {images.image_name(ImageId(label, place)) for label in range(10) for place in range(limit)}

    assert kept(5) < kept(20) and len(kept(20)) == 200
    assert np.mean([int(name.partition("/")[2]) for name in kept(20)]) == pytest.approx(89, abs=15)
    small = limit_images(whole, 5)
    original = ImageId(*map(int, small.image_name(ImageId(3, 4)).split("/")))
    assert small.content_key(ImageId(3, 4)) == whole.content_key(original)
    assert np.array_equal(small.load(ImageId(3, 4)), whole.load(original))
    assert small.fingerprint() != limit_images(whole, 5, seed=1).fingerprint()


def test_two_levels_of_folders_are_announced(tmp_path):
    make_folders(tmp_path, ["felines/cat", "felines/lynx", "canines/dog", "canines/wolf"], 1)
    with pytest.warns(UserWarning, match=r"two levels.*'dog', 'wolf' count as one"):
        assert open_dataset(tmp_path).class_sizes == [2, 2]


@pytest.mark.parametrize(
    ("link", "target", "sizes", "said"),
    [
        ("a/loop", "loop", [3] * 5, "leads nowhere: 'a/loop'"),
        ("fox", "../gone", [3] * 5, "leads nowhere: 'fox'"),
        ("a/up", "..", [3] * 5, "link back.*'a/up'"),
        ("a/far", "../..", [3] * 5, "link back.*'a/far'"),
        ("a/more", "../b", [6, 3, 3, 3, 3], "3 image.*more than once.*'a/more/0.png', 'b/0.png'"),
        ("a/twin.png", "0.png", [4, 3, 3, 3, 3], "1 image.*more than once"),
    ],
)
def test_links_never_add_or_drop_images_in_silence(flat, link, target, sizes, said):
    (flat / link).symlink_to(target)
    with pytest.warns(UserWarning, match=said):
        assert open_dataset(flat).class_sizes == sizes


@pytest.mark.filterwarnings("error")
def test_a_link_to_a_class_elsewhere_is_followed(flat):
    (flat / "fox").symlink_to(make_folders(flat.parent / "store", ["fox"], 2) / "fox")
    assert open_dataset(flat).class_sizes == [3, 3, 3, 3, 2, 3]


def test_images_outside_the_classes_are_reported(flat):
    noise(0).save(flat / "loose.png")
    with pytest.warns(UserWarning, match=r"1 image is in no class folder.*'loose\.png'"):
        assert sum(open_dataset(flat).class_sizes) == 15


def test_files_and_sub_folders_of_a_class_take_turns_by_name(flat):
    make_folders(flat / "a", ["1", "1.png-more"], 1)
    images = open_dataset(flat)
    names = [images.image_name(ImageId(0, position)) for position in range(5)]
    assert names == ["a/0.png", "a/1/0.png", "a/1.png", "a/1.png-more/0.png", "a/2.png"]
