import json
import os
import pickle
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

from gemd_plugin.data.source import ImageId
from gemd_plugin.data.torch_dataset import from_torch_dataset
from gemd_plugin.errors import DataError
from gemd_plugin.plugins import open_dataset
from tests.data_helpers import encoded, make_folders, noise

PIXELS = np.stack([np.asarray(noise(number)) for number in range(4)])
LAST = ImageId(1, 1)  # PIXELS[3], in the sets whose labels run 0, 1, 0, 1 or 0, 0, 1, 1
CSV = "filename,label\n0.png,n1\n1.png,n1\n2.png,n2\n3.png,n2\n"


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(5):
        noise(number).save(tmp_path / "images" / f"{number}.png")
    (tmp_path / "val.csv").write_text("filename,label\n4.png,n3\n")
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        CSV.partition("\n")[2].encode(),
        CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CSV.replace(",", ";").replace("\n", ";;\n;;\n")).encode(),
        ("\n" + CSV.replace(",", ", ").replace("\n", " \n\n")).encode(),
        b'Label,FileName\r"n2","3.png"\rn1,1.png\rn2,images\\2.png\rn1,0.png',
    ],
)
def test_csv_files_read_the_same_however_they_were_saved(listed, content):
    (listed / "test.csv").write_bytes(content)
    images = open_dataset(listed)
    assert (images.class_names, images.class_sizes, images.unsplit) == (["n1", "n2"], [2, 2], False)
    assert images.image_name(LAST) == "images/3.png" and np.array_equal(images.load(LAST), PIXELS[3])
    assert open_dataset(listed, "valid").class_names == ["n3"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CSV + "9.png,n2\n", r"9\.png, which is neither"),
        (CSV + "0.png,n2\n", "a second time"),
        (CSV + "4.png,n3\n", "'n3' in both valid and test"),
        (CSV + "4.png\n", "line 6, has no label"),
        (CSV + "4.png,n2,x\n", "line 6, has more cells"),
        (CSV + '"4.png,n2\n', "not valid CSV"),
        ("filename,label\n", "lists no images"),
    ],
)
def test_a_bad_csv_file_names_the_cause(listed, content, cause):
    (listed / "test.csv").write_text(content)
    with pytest.raises(DataError, match=cause):
        open_dataset(listed)


def test_accents_match_in_either_form_and_near_twins_are_reported(tmp_path):
    make_folders(tmp_path, ["\xe9meu"])
    rows = "filename,label\ne\u0301meu/0.png,\xe9meu\n\xe9meu/1.png,e\u0301meu\n2.png,\xe9meu\n"
    (tmp_path / "test.csv").write_text(rows, "utf-8")
    assert open_dataset(tmp_path).class_sizes == [3]
    (tmp_path / "test.csv").write_text(rows.replace("0.png,\xe9meu", "0.png,\xc9meu."), "utf-8")
    with pytest.warns(UserWarning, match="count as two classes"):
        assert open_dataset(tmp_path).class_sizes == [1, 2]


def test_another_file_called_test_is_no_list(tmp_path):
    (make_folders(tmp_path, "ab") / "test.json").write_text('{"results": []}')
    assert open_dataset(tmp_path).class_names == ["a", "b"]


@pytest.mark.parametrize("prefix", ["{root}/data/", "/another/machine/data/", "C:\\sets\\data\\"])
def test_json_lists(tmp_path, prefix):
    make_folders(tmp_path / "data", "abc", 2)
    content = {}
    for name, labels in {"base": [0], "novel": [2, 1]}.items():
        paths = [f"{prefix.format(root=tmp_path)}{'abc'[label]}/{n}.png" for label in labels for n in (1, 0)]
        content = {"label_names": list("abc"), "image_names": paths, "image_labels": sorted(labels * 2)[::-1]}
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    images = open_dataset(tmp_path)
    assert images.class_names == ["b", "c"] and open_dataset(tmp_path, "train").class_names == ["a"]
    assert np.array_equal(images.load(LAST), noise([2, 1]))
    (tmp_path / "novel.json").write_text(json.dumps({**content, "image_labels": [0, 0, 0, 7]}))
    with pytest.raises(DataError, match=r"novel\.json pairs .* with 7"):
        open_dataset(tmp_path)


def dump(path, content, protocol=2):
    path.write_bytes(pickle.dumps(content, protocol))


@pytest.mark.parametrize("protocol", range(6))
def test_mini_imagenet_pickles(tmp_path, protocol):
    classes = defaultdict(list, n2=[1, np.int64(3)], n1=np.array([0, 2], ">i4"))
    content = OrderedDict(image_data=np.asfortranarray(PIXELS), class_dict=classes)
    dump(tmp_path / "mini-imagenet-cache-validation.pkl", content, protocol)
    images = open_dataset(tmp_path, "valid")
    assert (images.name, images.class_names) == ("mini-imagenet", ["n1", "n2"])
    assert np.array_equal(images.load(LAST), PIXELS[3])
    dump(tmp_path / "mini-imagenet-cache-train.pkl", content, protocol)
    with pytest.raises(DataError, match="'n1' in both train and valid"):
        open_dataset(tmp_path, "valid")


def test_a_pickle_from_python_2(tmp_path):
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(K\x00tU\x01btR"
        b"(K\x01(K\x01K\x01K\x01K\x03tcnumpy\ndtype\n(U\x02u1K\x00K\x01tR(K\x03U\x01|tb\x89U\x03\x01\x80\xfftb"
    )
    (tmp_path / "FC100_test.pickle").write_bytes(b"\x80\x02}(U\x04data" + array + b"U\x06labels]K\x07au.")
    assert open_dataset(tmp_path).load(ImageId(0, 0)).getpixel((0, 0)) == (1, 128, 255)


def test_tiered_imagenet_and_fc100_pickles(tmp_path):
    (folder := tmp_path / "tiered-imagenet").mkdir()
    files = [np.frombuffer(encoded(noise(number)), np.uint8)[:, None] for number in range(4)]
    for split in ("train", "test"):
        labels = {"label_specific": np.array([0, 1, 0, 1]), "label_specific_str": ["crane", "crane"]}
        dump(folder / f"{split}_labels.pkl", labels)
    dump(folder / "test_images_png.pkl", files)
    assert np.array_equal(open_dataset(tmp_path).load(LAST), PIXELS[3])
    dump(folder / "FC100_test.pickle", {"data": PIXELS, "labels": [8, 9, 8, 9]})
    with pytest.raises(DataError, match="fc100 and tiered-imagenet"):
        open_dataset(folder)
    assert np.array_equal(open_dataset(folder / "FC100_test.pickle").load(LAST), PIXELS[3])


def test_a_pickle_runs_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dump(tmp_path / "FC100_test.pickle", {"data": MakesAFolder()})
    with pytest.raises(DataError, match=r"FC100_test\.pickle.*asks to run .*mkdir"):
        open_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Quota exceeded</html>", "not a pickle"),
        (pickle.dumps({"data": PIXELS})[:-40], "not a pickle"),
        (pickle.dumps({"data": np.array([None])}), "array of type 'O"),
        (pickle.dumps({"data": PIXELS}), "lacks 'labels'"),
        (pickle.dumps({"data": PIXELS, "labels": [0]}), "1 labels for 4 images"),
        (pickle.dumps({"data": PIXELS / 255, "labels": [0] * 4}), "float64"),
        (pickle.dumps([1]), "not laid out"),
    ],
    ids=range(7),
)
def test_a_bad_pickle_is_named(tmp_path, content, cause):
    (tmp_path / "FC100_test.pickle").write_bytes(content)
    with pytest.raises(DataError, match=rf"FC100_test\.pickle.*{cause}"):
        open_dataset(tmp_path)


def test_cub_takes_the_split_of_chen_et_al(tmp_path):
    names = [f"{number:03}.Bird" for number in range(1, 201)]
    make_folders(tmp_path / "cubirds200" / "CUB_200_2011" / "images", names, 1)
    for folder in ("cubirds200", "cubirds200/CUB_200_2011", "cubirds200/CUB_200_2011/images"):
        found = [open_dataset(tmp_path / folder, split).class_names for split in ("train", "valid", "test")]
        assert found == [names[::2], names[1::4], names[3::4]]
    (tmp_path / "cubirds200_splits.json").write_text(json.dumps({"train": names[2:], "test": names[:2]}))
    assert open_dataset(tmp_path / "cubirds200").class_names == names[:2]


def test_cifar_fs_as_learn2learn_leaves_it(tmp_path):
    make_folders(tmp_path / "cifarfs", ["cifar100/data/a", "processed/train/a", "processed/test/b"])
    images = open_dataset(tmp_path / "cifarfs")
    assert (images.name, images.class_names) == ("cifarfs", ["b"])


def test_aircraft_variants_are_cropped_to_their_boxes(tmp_path):
    (folder := tmp_path / "data" / "images").mkdir(parents=True)
    for number in range(4):
        noise(number).save(folder / f"{number}.jpg", "PNG")
    (folder.parent / "images_variant_train.txt").write_text("0 Cessna 172\n1 F/A-18\n")
    (folder.parent / "images_variant_trainval.txt").write_text("0 Cessna 172\n1 F/A-18\n2 Cessna 172\n")
    (folder.parent / "images_variant_test.txt").write_text("3 F/A-18\n")
    whole = open_dataset(tmp_path)
    assert (whole.class_names, whole.class_sizes, whole.unsplit) == (["Cessna 172", "F/A-18"], [2, 2], True)
    (folder.parent / "images_box.txt").write_text("3 2 3 5 8\n")
    cropped = open_dataset(tmp_path)
    assert np.array_equal(cropped.load(LAST), PIXELS[3][2:8, 1:5])
    assert cropped.content_key(LAST) != whole.content_key(LAST)


@pytest.mark.parametrize("devkit", [False, True])
def test_cars(tmp_path, devkit):
    make_folders(tmp_path, ["cars_train", "cars_test"] if devkit else ["car_ims"], 4)
    names = {"class_names": np.array(["Audi R8", "Ram C/V"], object)}

    def annotations(field, prefix):
        rows = [(f"{prefix}{number}.png", number % 2 + 1) for number in range(4)]
        return {"annotations": np.array(rows, [(field, object), ("class", object)])}

    if devkit:
        (tmp_path / "devkit").mkdir()
        savemat(tmp_path / "devkit" / "cars_meta.mat", names)
        savemat(tmp_path / "devkit" / "cars_train_annos.mat", annotations("fname", ""))
        savemat(path := tmp_path / "cars_test_annos_withlabels.mat", annotations("fname", ""))
    else:
        savemat(path := tmp_path / "cars_annos.mat", {**names, **annotations("relative_im_path", "car_ims/")})
    images = open_dataset(tmp_path)
    assert (images.class_names, images.class_sizes) == (["Audi R8", "Ram C/V"], [4, 4] if devkit else [2, 2])
    assert np.array_equal(images.load(LAST), noise([int(devkit), 3]))
    path.write_text("<html>")
    with pytest.raises(DataError, match=path.name):
        open_dataset(tmp_path)


CHANNELS_FIRST = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
LABELS = torch.tensor([5, 70, 5, 70])


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(CHANNELS_FIRST, LABELS),
        TensorDataset(CHANNELS_FIRST / 255, LABELS.float()),
        TensorDataset(CHANNELS_FIRST.float(), LABELS[:, None]),
        list(zip(PIXELS, LABELS.numpy(), strict=True)),
        [(noise(number), str(label)) for number, label in enumerate(LABELS.tolist())],
        [{"image": encoded(noise(number)), "label": label} for number, label in enumerate(LABELS)],
    ],
)
def test_any_labelled_dataset(dataset):
    images = from_torch_dataset(dataset, name="mine")
    assert (images.name, images.class_names, images.class_sizes) == ("mine", ["5", "70"], [2, 2])
    assert np.array_equal(images.load(LAST), PIXELS[3]) and images.image_name(LAST) == "mine[3]"


def test_datasets_that_share_their_first_images_have_other_fingerprints():
    ours, theirs = (
        from_torch_dataset(TensorDataset(CHANNELS_FIRST[rows], LABELS)) for rows in ([0, 1, 2, 3], [0, 1, 3, 2])
    )
    assert ours.fingerprint() != theirs.fingerprint()


def test_part_of_an_image_folder_keeps_its_order_names_and_files(tmp_path):
    images = from_torch_dataset(Subset(ImageFolder(make_folders(tmp_path, "ab", 2)), [3, 0, 2]))
    found = [(images.path(image), label) for image, label in images.pairs()]
    assert found == [(tmp_path / "b/1.png", "b"), (tmp_path / "a/0.png", "a"), (tmp_path / "b/0.png", "b")]


def test_listed_labels_spare_the_images_unless_they_are_wrong():
    class Counting:
        classes, loads = ["even", "odd"], 0

        def __len__(self):
            return 400

        def __getitem__(self, index):
            self.loads += 1
            return torch.zeros(1, 2, 2), index % 2

    dataset = Counting()
    dataset.targets = [0, 1] * 200
    assert from_torch_dataset(dataset).class_names == ["even", "odd"]
    assert from_torch_dataset(Subset(dataset, range(1, 400))).class_sizes == [199, 200]
    assert dataset.loads < 40
    dataset.targets = [0] * 400
    assert from_torch_dataset(dataset).class_sizes == [200, 200]


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (TensorDataset(CHANNELS_FIRST / 128 - 1, LABELS), "normalisation"),
        (TensorDataset(CHANNELS_FIRST * torch.nan, LABELS), "values from nan"),
        (TensorDataset(torch.zeros(4, 9), LABELS), r"shape \[9\]"),
        (TensorDataset(CHANNELS_FIRST), "pair"),
        (TensorDataset(CHANNELS_FIRST, LABELS / 3), "integer or text label"),
        (iter([]), "length"),
    ],
)
def test_a_bad_dataset_is_explained(dataset, cause):
    with pytest.raises(ValueError, match=cause):
        from_torch_dataset(dataset).load(LAST)
