"""Writes this folder's files: `python -m tests.released.fbe2b3e.write`, with the release that they stand for."""

import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

import gemd_plugin as gp
from gemd_plugin.cli import main
from tests.released import EVALUATION, lookup, parameters, queries
from tests.released import write as first_release
from tests.released.fbe2b3e import FOLDER, OWN_MODULES, TUNED_EVALUATION, fixed_images, own_module

ADDED_NAMES = {
    "gemd_plugin.adapters.learn2learn": ["adaptable"],
    "gemd_plugin.contract": ["Support"],
    "gemd_plugin.abilities": ["Schedule"],
}
RETURNED_CLASSES = [
    "gemd_plugin.classifier.estimator:Prediction",
    "gemd_plugin.classifier.report:FitReport",
    "gemd_plugin.classifier.scoring:ScoreReport",
    "gemd_plugin.classifier.suggestion:Suggestion",
]
LIGHTNING = ["LightningANIL", "LightningMAML", "LightningMetaOptNet", "LightningPrototypicalNetworks"]


def surface():
    for module, names in ADDED_NAMES.items():
        first_release.NAMES.setdefault(module, []).extend(names)
    found = first_release.surface()
    found["lightning"] = {name: parameters(lookup(f"gemd_plugin.adapters.learn2learn:{name}")) for name in LIGHTNING}
    found["fields"] = {name: list(inspect.get_annotations(lookup(name))) for name in RETURNED_CLASSES}
    found["fields"] = {name: [each for each in listed if each[0] != "_"] for name, listed in found["fields"].items()}
    return found


def stored_answers(classifier, path):
    classifier.save(path)
    return [classifier.predict(queries()).tolist(), classifier.predict_proba(queries()).tolist()]


def answers():
    photos = [path for shots, name in enumerate("012", 1) for path in sorted(Path().glob(f"tiles/*{name}/*"))[:shots]]
    labels, found = [path.parent.name for path in photos], {}
    Path("classifiers").mkdir()
    for head in gp.list_heads():
        if gp.create_head(head, 8).transductive:  # a classifier refuses those
            continue
        classifier = gp.ImageClassifier(checkpoint="checkpoint.safetensors", head=head, reject=0.2, verbose=False)
        found[head] = stored_answers(classifier.fit(photos, labels), f"classifiers/{head}.safetensors")

    classifier = gp.ImageClassifier(checkpoint="checkpoint.safetensors", head="gemd_multi", verbose=False)
    pool = sorted(Path().glob("tiles/tiles[0-4]/02.png"))
    classifier.partial_fit(photos, labels, classes=["awaited"], unlabelled=pool)
    found["unlabelled"] = stored_answers(classifier, "classifiers/unlabelled.safetensors")

    for name, (_, head) in OWN_MODULES.items():
        torch.manual_seed(0)
        classifier = gp.ImageClassifier(own_module(name), head, image_size=16, verbose=False)
        found[name] = stored_answers(classifier.fit(photos, labels), f"classifiers/{name}.safetensors")

    with torch.no_grad():
        model, images = gp.load_checkpoint("checkpoint.safetensors"), fixed_images()
        found["checkpoint"] = model.fit_(images[:4], [0, 0, 1, 2])(images[4:]).tolist()
    return found


if __name__ == "__main__":
    # A classifier records its photos' absolute paths, so the files are made in a folder that says nothing.
    scratch = Path(tempfile.gettempdir()) / "released"
    shutil.copytree(FOLDER.parent / "tiles", scratch / "tiles")
    os.chdir(scratch)
    first_release.runs()
    assert main(["eval", *EVALUATION, "--no-cache", "--out", "results.json"]) == 0
    assert main(["eval", *TUNED_EVALUATION, "--no-cache", "--out", "tuned.json"]) == 0
    assert main(["report", "results.json", "--out", "report.csv"]) == 0
    for name, content in (("surface", surface()), ("answers", answers())):
        Path(f"{name}.json").write_text(json.dumps(content) + "\n")
    assert main(["export", "classifiers/gemd_t.safetensors", "--out", "exported.onnx"]) == 0
    shutil.copytree(scratch, FOLDER, ignore=shutil.ignore_patterns("tiles", "recipe.yaml", ".*"), dirs_exist_ok=True)
    shutil.rmtree(scratch)
