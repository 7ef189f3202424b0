"""Generated datasets whose classes and splits are known are read as those, or refused, and never as something else."""

import csv
import io
import json
import random
import warnings

import pytest

import gemd_plugin as gp
from gemd_plugin.errors import DataError
from tests.data_helpers import build

CLASS_NAMES = [
    ["cat", "dog", "owl", "fox"],
    ["0", "1", "2", "3"],
    ["1", "2", "10", "11"],
    ["blue tit", "Tit, coal", "\xe9meu", "o'hare"],
    ["bus", "train", "car", "van"],
    ["class_0", "class_1", "class_2", "class_3"],
]
SPLIT_WORDS = [("train", "test"), ("Training", "Testing"), ("TRAIN", "val"), ("base", "novel")]
SPLIT_OF = {"test": "test", "Testing": "test", "val": "valid", "novel": "test"}
EXTRA_COLUMNS = {
    "labelled_by": ["ann", "bo"],
    "label_confidence": ["0.8", "0.9"],
    "predicted_label": ["cat", "dog"],
    "x": ["1", "2", "3"],
    "y": ["1", "2", "3"],
    "site": ["lake", "marsh"],
    "notes": ["", "", "blurred, dark"],
    "checked": ["0", "1"],
    "width": ["64"],
    "class_size": ["5", "7"],
    "cv_fold": ["0", "1", "2", "3"],
}


def generate(rng, root):
    """Write one dataset. Return the class of each file, and the split of each file or `None`."""
    names = rng.choice(CLASS_NAMES)[: rng.randint(2, 4)]
    labels = [name for name in names for _ in range(4)]
    rng.shuffle(labels)
    train, held_out = rng.choice(SPLIT_WORDS)
    division = rng.choice(["none", "images", "classes"] if len(names) == 4 else ["none", "images"])
    if division == "classes":
        is_held = [label in names[2:] for label in labels]
    else:
        is_held = [labels[:row].count(label) < 1 + (label == names[0]) for row, label in enumerate(labels)]
    words = [held_out if held else train for held in is_held]
    has_table = rng.random() < 0.7
    ways = ["folders", "lists"] + (["column", "flags", "tables"] if has_table else ["inside"] * (division == "images"))
    way = "none" if division == "none" else rng.choice(ways)

    pattern = rng.choice(["{}", "{:04}", "IMG_{}", "shot-{}"])
    stems = [pattern.format(number) for number in rng.sample(range(1, len(labels) + 1), len(labels))]
    top = rng.choice(["images/", "photos/", ""]) if way != "folders" else ""
    files = []
    for stem, label, word in zip(stems, labels, words, strict=True):
        folders = [word] * (way == "folders") + [label] * (not has_table) + [word] * (way == "inside")
        files.append(top + "/".join([*folders, f"{stem}.jpg"]))
    spell = rng.choice([lambda file: file, lambda file: file.rpartition("/")[2], lambda file: f"/old/place/{file}"])
    listed = stems if rng.random() < 0.25 else list(map(spell, files))

    texts = {}
    if has_table:
        columns = {rng.choice(["file", "Image", "image_id", "Datei"]): listed}
        columns[rng.choice(["label", "Class", "species", "kind", "class_name", "true_label"])] = labels
        if way == "column":
            columns[rng.choice(["split", "Set", "purpose", "fold"])] = words
        if way == "flags":
            marks = rng.choice([("1", "0"), ("True", "False"), ("x", "")])
            name = rng.choice(["split", "holdout", f"is_{SPLIT_OF[held_out]}"])
            columns[name] = [marks[not held] for held in is_held]
        columns |= extra_columns(rng, len(labels))
        groups = {word: [row for row in range(len(labels)) if words[row] == word] for word in (train, held_out)}
        if way != "tables":
            groups = {rng.choice(["labels", "metadata", "survey"]): range(len(labels))}
        texts = table_files(rng, columns, groups)
    elif rng.random() < 0.5:  # a stray table
        texts = table_files(rng, {"file": files} | extra_columns(rng, len(labels)), {"notes": range(len(labels))})
    if way == "lists":
        for word in rng.choice([[train, held_out], [held_out]]):
            texts[f"{word}.txt"] = "\n".join(file for file, own in zip(files, words, strict=True) if own == word)

    build(root, "", dict.fromkeys(files, "") | texts)
    splits = [SPLIT_OF[held_out] if held else "train" for held in is_held]
    return dict(zip(files, labels, strict=True)), None if way == "none" else dict(zip(files, splits, strict=True))


def extra_columns(rng, count):
    return {
        name: rng.choices(EXTRA_COLUMNS[name], k=count) for name in rng.sample(list(EXTRA_COLUMNS), rng.randrange(4))
    }


def table_files(rng, columns, groups):
    header = rng.sample(list(columns), len(columns))
    form, delimiter = rng.choice(["csv", "csv", "titled", "indexed", "json"]), rng.choice(",;\t")
    texts = {}
    for name, numbers in groups.items():
        rows = [[columns[column][row] for column in header] for row in numbers]
        if form == "json":
            texts[f"{name}.json"] = json.dumps([dict(zip(header, row, strict=True)) for row in rows])
            continue
        rows = [header, *rows]
        if form == "indexed":
            rows = [[number or "", *row] for number, row in enumerate(rows)]
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([["Survey of May"], []] * (form == "titled") + rows)
        texts[f"{name}.csv"] = text.getvalue()
    return texts


def files_of(images, root):
    return {images.path(image).relative_to(root).as_posix(): name for image, name in images.pairs()}


def is_read(seed, root):
    labels, splits = generate(random.Random(seed), root)
    try:
        whole = gp.open_dataset(root, "all")
        parts = {split: files_of(gp.open_dataset(root, split), root) for split in whole.splits}
    except DataError as error:
        assert "--" in str(error), f"seed {seed}: no flag answers {error}"
        return False
    assert files_of(whole, root) == labels, f"seed {seed}"
    assert ({file: split for split in parts for file in parts[split]} or None) == splits, f"seed {seed}"
    return True


@pytest.mark.parametrize("start", [0, 300])
def test_no_dataset_reads_as_other_classes_or_splits(tmp_path, start):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read = [is_read(seed, tmp_path / f"set{seed}") for seed in range(start, start + 300)]
    assert sum(read) > 0.7 * len(read)  # refusing everything would not do
