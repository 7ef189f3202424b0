"""Hugging Face datasets, in files that the datasets library wrote. The hub is a local stand-in."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

import gemd_plugin as gp
from gemd_plugin.data.source import ImageId
from gemd_plugin.errors import DataError, DataWarning
from tests.data_helpers import encoded, make_folders, noise
from tests.photo_helpers import tiny_backbone

NAMES = ["ant", "bee", "cat", "dog"]
COMMIT = "a" * 40


def dataset(labels, seed=0, label="label", names=NAMES, **columns):
    images = [{"bytes": encoded(noise([seed, row])), "path": None} for row in range(len(labels))]
    data = datasets.Dataset.from_dict({"image": images, label: labels, **columns})
    return data.cast_column("image", datasets.Image()).cast_column(label, datasets.ClassLabel(names=names))


def write(root, **files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        data.to_parquet(root / f"{name}.parquet", batch_size=2)
    return root


@pytest.fixture
def insects(tmp_path):
    test = dataset([3, 2, 3, 2, 2, 3], seed=1)
    files = {f"data/test-0000{n}-of-00002": test.shard(2, n, contiguous=True) for n in (0, 1)}
    return write(tmp_path / "insects", **files, **{"data/train-00000-of-00001": dataset([0, 1, 1])})


@pytest.mark.filterwarnings("error::gemd_plugin.errors.GemdWarning")
def test_a_local_copy_has_its_class_names_splits_and_images(insects, gemd):
    images = pickle.loads(pickle.dumps(gp.open_dataset(insects)))
    assert (images.name, images.class_names, images.splits) == ("insects", ["cat", "dog"], ("train", "test"))
    assert [images.read(image) for image in images.ids()] == [encoded(noise([1, row])) for row in (1, 3, 4, 0, 2, 5)]
    assert gp.open_dataset(insects, "train").class_sizes == [1, 2]
    assert gp.open_dataset(insects / "data/test-00001-of-00002.parquet").class_sizes == [2, 1]
    assert "Removed the images of 2 Parquet files" in gemd("cache", "clear")[1]
    assert images.read(ImageId(0, 0)) == encoded(noise([1, 1]))


def test_episodes_are_those_of_the_same_images_in_folders(tmp_path):
    folder = make_folders(tmp_path / "folders" / "bugs", NAMES, 4)
    paths = sorted(folder.glob("*/*"))
    data = datasets.Dataset.from_dict({"img": list(map(str, paths)), "label": [path.parent.name for path in paths]})
    copy = write(tmp_path / "bugs", test=data.cast_column("img", datasets.Image()).class_encode_column("label"))
    options = {"protocol": {"ways": 3, "shots": 1, "queries": 2}, "episodes": 5, "progress": False}
    backbone = tiny_backbone()
    ours, theirs = (gp.evaluate(path, "protonet", backbone, **options)["results"][0] for path in (copy, folder))
    assert ours["episode_keys"] == theirs["episode_keys"] and ours["accuracies"] == theirs["accuracies"]


def test_a_changed_file_is_read_again(tmp_path):
    first = gp.open_dataset(write(tmp_path, test=dataset([0, 1]))).read(ImageId(0, 0))
    assert gp.open_dataset(write(tmp_path, test=dataset([0, 1], seed=5))).read(ImageId(0, 0)) != first


def test_two_label_columns_are_asked_about_and_a_split_file_applies(tmp_path):
    def part(seed):
        data = dataset([0, 1, 2, 3], seed, "fine_label", coarse_label=[0, 0, 1, 1])
        return data.cast_column("coarse_label", datasets.ClassLabel(names=["insect", "pet"]))

    write(tmp_path, **{"default/train/0000": part(0), "default/test/0000": part(1)})
    with pytest.raises(DataError, match=r"fine_label, coarse_label\. Pick one with --label-column"):
        gp.open_dataset(tmp_path)
    assert gp.open_dataset(tmp_path, label_column="coarse_label").image_splits == ("train", "test")
    (tmp_path / "splits.json").write_text('{"train": ["ant", "cat"], "test": ["dog", "bee"]}')
    images = gp.open_dataset(tmp_path, label_column="fine_label")
    assert (images.class_names, images.class_sizes) == (["dog", "bee"], [2, 2])


def test_rows_and_splits_without_labels(tmp_path):
    write(tmp_path, train=dataset([0, 1, -1]), test=dataset([-1, -1]))
    with (
        pytest.warns(DataWarning, match="test split.*no labels"),
        pytest.raises(DataError, match="row 2, has no label"),
    ):
        gp.open_dataset(tmp_path, "train")
    with pytest.warns(DataWarning):
        images = gp.open_dataset(tmp_path, "train", skip_bad_rows=True)
    assert (images.class_sizes, images.skipped_rows, images.splits) == ([1, 1], 1, ("train",))


def test_a_lone_train_split_is_no_split_unless_a_column_says_so(tmp_path):
    assert gp.open_dataset(write(tmp_path, train=dataset([0, 1]))).unsplit
    write(tmp_path, train=dataset([0, 1, 0, 1], subset=["train", "train", "test", "test"]))
    assert gp.open_dataset(tmp_path).read(ImageId(0, 0)) == encoded(noise([0, 2]))
    with pytest.raises(DataError, match="--split-column"):
        gp.open_dataset(write(tmp_path, train=dataset([0, 1, 0, 1], split=[0, 0, 1, 1])))
    assert gp.open_dataset(tmp_path, split_column="3:0=train,1=test").class_sizes == [1, 1]


def test_older_files_have_their_class_names_in_the_card(tmp_path):
    path = write(tmp_path, **{"data/test": dataset([0, 3])}) / "data/test.parquet"
    pq.write_table(pq.read_table(path).replace_schema_metadata(None), path)
    assert gp.open_dataset(tmp_path).class_names == ["0", "3"]
    info = datasets.DatasetInfo(features=dataset([0]).features)
    card = datasets.info.DatasetCardData()
    datasets.info.DatasetInfosDict({"default": info}).to_dataset_card_data(card)
    (tmp_path / "README.md").write_text(f"---\n{card}\n---\n# Insects")
    assert gp.open_dataset(tmp_path).class_names == ["ant", "dog"]


def test_incomplete_and_mixed_copies_are_refused(insects, tmp_path):
    write(insects, **{"small/test": dataset([0, 1])})
    with pytest.raises(DataError, match="several datasets: 'data', 'small'"):
        gp.open_dataset(insects)
    shard = insects / "data/test-00001-of-00002.parquet"
    shard.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(DataError, match=r"00001-of-00002.*git lfs pull"):
        gp.open_dataset(insects / "data")
    shard.unlink()
    with pytest.raises(DataError, match="1 of its 2 Parquet files"):
        gp.open_dataset(insects / "data")
    dataset([0, 1]).save_to_disk(tmp_path / "saved")
    with pytest.raises(DataError, match="load_from_disk"):
        gp.open_dataset(tmp_path / "saved")


def test_parquet_without_images_is_a_table_of_labels(tmp_path):
    make_folders(tmp_path, ["images"], 2)
    write(
        tmp_path,
        labels=datasets.Dataset.from_dict({"file": ["0.png", "1.png"], "label": ["cat", "dog"], "md5": [b"x", b"y"]}),
    )
    assert gp.open_dataset(tmp_path).image_name(ImageId(1, 0)) == "images/1.png"


def test_a_dataset_from_python():
    data = dataset([3, 0, 3, 0, 1, 1]).select([5, 3, 2, 1, 0, 4]).with_format("torch")
    images = gp.open_dataset(data)
    assert images.class_names == ["ant", "bee", "dog"]
    assert np.array_equal(images.load(ImageId(0, 0)), noise([0, 3]))
    counts = {"ways": 2, "shots": 1, "queries": 1}
    assert gp.evaluate(data, "protonet", tiny_backbone(), protocol=counts, episodes=1, progress=False)["results"]
    three = data.select([0, 1, 2])
    classifier = gp.ImageClassifier(tiny_backbone(), "protonet", folds=0, verbose=False).fit(three)
    assert classifier.predict(three).tolist() == ["bee", "ant", "dog"]
    with pytest.raises(DataError, match="column split splits the Dataset"):
        gp.open_dataset(dataset([0, 1], split=["train", "test"]))
    with pytest.raises(ValueError, match=r"data\['test'\]"):
        gp.open_dataset(datasets.DatasetDict(test=data))


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's interface as `snapshot_download` uses, for the dataset me/insects."""

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.asked.append(path)
        files, headers = self.server.files, {}
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/me/insects" not in path:
            body, headers = None, {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path:
            body = files[name]
            headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": COMMIT}
        elif "/tree/" in path:
            entries = [(name, hashlib.sha1(content).hexdigest(), len(content)) for name, content in files.items()]
            body = json.dumps(
                [{"type": "file", "path": n, "oid": oid, "size": size} for n, oid, size in entries]
            ).encode()
        else:
            body = json.dumps(
                {"id": "me/insects", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        self.send_response(404 if body is None else 200)
        for key, value in {**headers, "Content-Length": len(body or b"")}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_hub_name_is_downloaded(insects, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked = []
    server.files = {f"data/{path.name}": path.read_bytes() for path in (insects / "data").iterdir()}
    server.files["insects.py"] = b"raise SystemExit"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    script = """
from gemd_plugin.cli import main
main(["data", "hf://me/insects", "--no-sheet", "--quiet"])
main(["data", "hf://me/nothing"])
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
    environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    try:
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    finally:
        server.shutdown()
    assert "Read insects: Parquet (column label), test split, 2 classes, 6 images." in done.stdout, done.stderr
    assert "Unreadable files: none" in done.stdout
    assert "gemd: error: The dataset me/nothing could not be downloaded" in done.stderr
    assert not any(path.endswith(".py") for path in server.asked)
