import gzip
import hashlib
import json
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from gemd_plugin.adapters.meta_dataset import Episodes, record_file, task_dataset
from gemd_plugin.adapters.meta_dataset import example as examples
from gemd_plugin.adapters.meta_dataset.records import RecordSet
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageId
from gemd_plugin.errors import DataError
from gemd_plugin.files import cache_root
from gemd_plugin.plugins import open_dataset
from tests.data_helpers import encoded, example, framed, make_records, noise

CLASSES = [[encoded(noise([label, place], (2, 2))) for place in range(4)] for label in range(6)]


@pytest.fixture
def records(tmp_path):
    return make_records(tmp_path / "tiny", CLASSES)


@pytest.fixture(scope="module")
def tf_written(shared):
    return shared / "reference" / "meta-dataset" / "tf_written"


def read_all(folder, split="test"):
    images = open_dataset(folder, split)
    sizes = enumerate(images.class_sizes)
    return [[images.read(ImageId(label, place)) for place in range(size)] for label, size in sizes]


def test_what_tensorflow_wrote_reads_and_decodes_the_same(tf_written):
    expected = json.loads((tf_written / "digits_expected.json").read_text())
    classes = [files for split in ("train", "valid", "test") for files in read_all(tf_written / "digits", split)]
    images = open_dataset(tf_written / "digits", "all")
    assert len(classes) == len(expected) and images.official
    for label, files in enumerate(classes):
        facts = expected[str(label)]
        assert hashlib.sha256(b"".join(files)).hexdigest() == facts["sha256_of_concatenated_image_bytes"]
        mean = Preprocessing()(images.load(ImageId(label, 0))).mean().item()
        assert mean == pytest.approx(facts["first_image_decoder_mean"], abs=0.01)


def test_decoding_agrees_with_tensorflow(tf_written, tmp_path):
    with np.load(tf_written / "resize_reference.npz") as arrays:
        files = [arrays[f"encoded_{i}"].tobytes() for i in range(6)]
        images = open_dataset(make_records(tmp_path, [files]))
        for i, content in enumerate(files):
            expected = torch.from_numpy(arrays[f"output_{i}"]).permute(2, 0, 1)
            assert (Preprocessing()(Image.fromarray(arrays[f"pixels_{i}"])) - expected).abs().max() < 1e-5
            error = (Preprocessing()(images.load(ImageId(0, i))) - expected).abs()
            assert error.max() < (1e-5 if content.startswith(b"\x89PNG") else 0.05) and error.mean() < 0.01


def test_records_ignore_rotation_and_transparency_as_tensorflow_does(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [encoded(noise(0, (4, 6)), "JPEG", exif=exif), encoded(Image.new("RGBA", (1, 1), (1, 2, 3, 0)))]
    images = open_dataset(make_records(tmp_path, [files]))
    assert images.load(ImageId(0, 0)).size == (6, 4)
    assert images.load(ImageId(0, 1)).getpixel((0, 0)) == (1, 2, 3)


def test_any_key_order_and_unpacked_integers(records):
    forms = [(packed, first) for packed in (False, True) for first in (False, True)]
    payloads = [example(image, 1, *form) for image, form in zip(CLASSES[1], forms, strict=True)]
    (records / "1.tfrecords").write_bytes(b"".join(map(framed, payloads)))
    assert read_all(records) == CLASSES


def test_the_index_is_lazy_reused_and_outside_the_dataset(records, monkeypatch):
    before = sorted(records.iterdir())
    records.chmod(0o555)
    images = open_dataset(records)
    assert not list(cache_root().rglob("*.index"))
    assert images.read(ImageId(2, 3)) == CLASSES[2][3]
    assert len(list(cache_root().rglob("*.index"))) == 1 and sorted(records.iterdir()) == before
    records.chmod(0o755)
    monkeypatch.delattr(record_file, "_scan")
    assert pickle.loads(pickle.dumps(images)).read(ImageId(2, 1)) == CLASSES[2][1]


def test_a_stale_damaged_or_unwritable_index_does_no_harm(records, monkeypatch):
    read_all(records)
    changed = [[encoded(noise(place, (3, place + 1))) for place in range(4)], *CLASSES[1:]]
    assert read_all(make_records(records, changed)) == changed
    for spoil in (lambda data: data[:40], lambda data: data[:32] + b"\xff" * 40, lambda data: data[:32] + bytes(40)):
        for index in cache_root().rglob("*.index"):
            index.write_bytes(spoil(index.read_bytes()))
        assert read_all(records) == changed
    monkeypatch.setenv("GEMD_CACHE", os.fspath(records / "0.tfrecords" / "impossible"))
    assert read_all(records) == changed


RECORD = framed(example(CLASSES[0][0], 0))
FAULTS = {
    "flipped byte": (
        RECORD * 2 + RECORD[:50] + bytes([RECORD[50] ^ 1]) + RECORD[51:] + RECORD,
        f"{2 * len(RECORD)}.*CRC",
    ),
    "flipped length": (b"\xff" * 8 + RECORD[8:] + RECORD * 3, "length fails its CRC"),
    "absurd length": (framed(b"", length=2**60), "absurd length"),
    "cut in a record": ((RECORD * 4)[:-3], "middle of a record"),
    "cut in a header": (RECORD * 3 + RECORD[:5], "middle of a record"),
    "cut between records": (RECORD * 3, "holds 3 records.*says 4"),
    "too many": (RECORD * 5, "holds 5 records.*says 4"),
    "empty": (b"", "holds 0 records"),
    "compressed": (gzip.compress(RECORD * 4), "gzip"),
    "no example": (framed(b"\xff\xff") * 4, "not a tf.Example"),
    "no image": (framed(b"") * 4, "0 images"),
    "another class": (framed(example(CLASSES[0][0], 5)) * 4, "class 5"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_names_the_file(records, fault):
    content, cause = FAULTS[fault]
    read_all(records)  # an index of the sound file must not hide anything
    (records / "0.tfrecords").write_bytes(content)
    with pytest.raises(DataError, match=rf"0\.tfrecords.*{cause}"):
        read_all(records)


def test_faults_of_the_folder_are_named(records):
    with pytest.raises(DataError, match=r"datasets of records: tiny\..*\*"):
        open_dataset(records.parent)
    with pytest.raises(DataError, match=r"no classes in the train split.*test"):
        open_dataset(records, "train")
    (records / "3.tfrecords").unlink()
    with pytest.raises(DataError, match=r"lacks '3\.tfrecords'"):
        open_dataset(records)
    (records / "dataset_spec.json").unlink()
    with pytest.raises(DataError, match=r"no dataset_spec\.json"):
        open_dataset(records)
    (records / "dataset_spec.pkl").write_bytes(pickle.dumps({}))
    with pytest.raises(DataError, match=r"dataset_spec\.pkl.*never read"):
        open_dataset(records)


def mutated(data, rng):
    start = rng.randrange(len(data))
    return data[:start] + rng.randbytes(rng.randrange(3)) + data[start + rng.choice([0, 1, 2, len(data)]) :]


def test_fuzzed_files_read_exactly_or_name_the_file(tmp_path):
    rng, path = random.Random(0), make_records(tmp_path, CLASSES[:1]) / "0.tfrecords"
    sound = path.read_bytes()
    for _ in range(400):
        path.write_bytes(content := mutated(sound, rng))
        if content == sound:
            assert read_all(tmp_path) == CLASSES[:1]
        else:
            with pytest.raises(DataError, match=r"0\.tfrecords"):
                read_all(tmp_path)


def test_fuzzed_payloads_with_sound_checksums_give_a_picture_or_name_the_file(tmp_path):
    rng, refused = random.Random(0), 0
    images = open_dataset(make_records(tmp_path, [CLASSES[0][:1]]))
    for _ in range(400):
        (tmp_path / "0.tfrecords").write_bytes(framed(mutated(example(CLASSES[0][0], 0), rng)))
        try:
            assert images.load(ImageId(0, 0)).mode == "RGB"
        except DataError as error:
            refused += 1
            assert "0.tfrecords" in str(error)
    assert 300 < refused < 400


def node(name, *children):
    return {"wn_id": name, "words": name, "children_ids": list(children), "parents_ids": []}


KINDS = {
    "DatasetSpecification": {},
    "BiLevelDatasetSpecification": {
        "superclasses_per_split": {"TRAIN": 1, "VALID": 0, "TEST": 2},
        "classes_per_superclass": {"2": 3, "0": 1, "1": 2},
    },
    "HierarchicalDatasetSpecification": {
        "split_subgraphs": {
            "TRAIN": [node("class0")],
            "VALID": [],
            "TEST": [
                node("b", "class3", "class4", "class5"),
                node("a", "class1", "class2"),
                *(node(f"class{label}") for label in range(1, 6)),
            ],
        },
        "images_per_class": {"TRAIN": {"class0": 4}, "TEST": {f"class{label}": 4 for label in range(1, 6)}},
    },
}


def scrambled(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([None, -1, 3, 10**30, 1.5, "a", "b", [], {}, [[]], True])
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = scrambled(value[key], rng)
    if rng.random() < 0.1:
        del copy[key]
    return copy


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_spec_reads_and_survives_fuzzing(records, kind):
    path, rng = records / "dataset_spec.json", random.Random(0)
    spec = {**json.loads(path.read_text()), "__class__": kind, **KINDS[kind]}
    path.write_text(json.dumps(spec))
    assert read_all(records) == CLASSES[bool(KINDS[kind]) :]
    if KINDS[kind]:
        assert open_dataset(records).hierarchy.groups == ((0, 1), (2, 3, 4))
    for _ in range(300):
        path.write_text(json.dumps(scrambled(spec, rng)))
        try:
            assert open_dataset(records).fingerprint()
        except DataError as error:
            assert "tiny" in str(error)


def test_tensorflows_protobuf_names_are_neither_needed_nor_taken(records):
    """A second process claims TensorFlow's names in the global pool, before and after a read."""
    script = """
import sys
from pathlib import Path
from google.protobuf import descriptor_pb2, descriptor_pool
from gemd_plugin.adapters.meta_dataset.records import ImageId, RecordSet

def claim(name):
    file = descriptor_pb2.FileDescriptorProto(name=name, package="tensorflow", message_type=[{"name": name}])
    descriptor_pool.Default().AddSerializedFile(file.SerializeToString())

claim("BytesList")
print(RecordSet(Path(sys.argv[1]), "test").load(ImageId(0, 0)).size)
claim("Example")
assert not {"tfrecord", "torch"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, records], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "(2, 2)\n"), done.stderr


def test_record_sets_that_differ_in_any_image_have_other_fingerprints(tmp_path):
    images = [bytes([number]) for number in range(40)]
    sets = [open_dataset(make_records(tmp_path / name, [images])) for name in "ab"]
    other = open_dataset(make_records(tmp_path / "c", [[*images[:17], b"x", *images[18:]]]))
    assert sets[0].fingerprint() == sets[1].fingerprint() == sets[0].fingerprint() != other.fingerprint()
    assert sets[0].has_fingerprint(sets[0].released_fingerprint()) and not other.has_fingerprint(sets[0].fingerprint())


def test_the_private_schema_writes_what_tfrecord_does(monkeypatch):
    written = examples.serialise_example(b"image", 300)
    monkeypatch.setattr(examples, "_example_class_for_writing", examples._private_example_class)
    assert examples.serialise_example(b"image", 300) == written
    assert written in [example(b"image", 300, label_first=first) for first in (False, True)]


def test_more_classes_than_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    make_records(tmp_path, [[b"x"]] * 300)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert read_all(tmp_path) == [[b"x"]] * 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")
def test_episodes_are_the_same_for_any_number_of_workers(records):
    episodes = Episodes(records, episodes=4, transform=Preprocessing(8))
    parallel = list(DataLoader(episodes, batch_size=None, num_workers=2))
    for alone, other in zip(episodes, parallel, strict=True):
        assert all(map(torch.equal, alone, other))
    assert len(parallel) == 4 and not torch.equal(parallel[0].query, parallel[1].query)


def test_episodes_pair_images_with_labels_and_mix_their_sources(tmp_path):
    def greys(name, first):
        colours = range(first, first + 5)
        return make_records(tmp_path / name, [[encoded(Image.new("L", (1, 1), grey))] * 4 for grey in colours])

    bright = []
    for support, labels, query, query_labels in Episodes([greys("a", 0), greys("b", 200)], episodes=12):
        assert support.shape[1:] == (3, 84, 84) and len(query) == 5 * 2
        alike = (support[:, 0, 0, 0, None] - query[:, 0, 0, 0]).abs() < 1e-4
        assert torch.equal(alike, labels[:, None] == query_labels)
        bright.append(bool(support.mean() > 0))
    assert set(bright) == {False, True}


def test_fast_adapt_takes_a_ready_episode(tmp_path):
    from gemd_plugin import FewShotModel
    from gemd_plugin.adapters.learn2learn import fast_adapt

    make_records(tmp_path, [[images[0]] * 4 for images in CLASSES])  # each query is a copy of its support
    model = FewShotModel(torch.nn.Conv2d(3, 8, 3), "protonet", image_size=8)
    loss, accuracy = fast_adapt(model, Episodes(tmp_path, transform=model.preprocessing)[0])
    assert accuracy == 1 and loss.requires_grad


@pytest.mark.learn2learn
def test_learn2learn_samples_tasks_without_reading_every_image(records, monkeypatch):
    import learn2learn as l2l

    reads, read = [], RecordSet.read
    monkeypatch.setattr(RecordSet, "read", lambda self, image: reads.append(image) or read(self, image))
    dataset = task_dataset(records, "test", per_class=3)
    assert dataset.labels_to_indices[1] == [3, 4, 5]
    steps = l2l.data.transforms
    tasks = l2l.data.Taskset(dataset, [steps.FusedNWaysKShots(dataset, n=3, k=2), steps.LoadData(dataset)])
    assert not reads
    images, labels = tasks.sample()
    assert images.shape == (6, 3, 84, 84) and labels.tolist() == [image.label for image in reads]
