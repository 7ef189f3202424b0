"""Writes this folder's files: `python -m tests.released.write`, with the release that they stand for."""

import inspect
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import gemd_plugin as gp
from gemd_plugin.cli import _COMMANDS, main
from gemd_plugin.plugins import head_options
from gemd_plugin.training.engine import Stage
from gemd_plugin.training.recipe_files import list_recipes
from tests.released import EVALUATION, FOLDER, TRAINING, flags, lookup, parameters, queries
from tests.training_helpers import write_patterns

NAMES = {
    "gemd_plugin": [name for name in gp.__all__ if name != "__version__"],
    "gemd_plugin.adapters.learn2learn": ["fast_adapt", "import_learn2learn"],
    "gemd_plugin.adapters.meta_dataset": ["Episodes", "EpisodeBatch", "task_dataset"],
    "gemd_plugin.training": ["pretrain", "distill", "metatrain"],
    "gemd_plugin.figures.heat": ["heat_map"],
    "gemd_plugin.figures.matches": ["match_patches"],
    "gemd_plugin.testing": ["check_head"],
    "gemd_plugin.contract": ["learning"],
}
RECIPE = """\
format_version: 1
backbone: resnet12
backbone_options: {widths: [4, 8]}
image_size: 16
head: gemd_t:dim=4,reduction=conv_bn
reduction_gain: 3
augmentation: affine
batch_size: 6
steps: 4
lr: 1e-2
validations: 2
validation_episodes: 2
validation_ways: 3
validation_shots: 2
validation_queries: 2
"""


def surface():
    names = [f"{module}:{name}" for module, listed in NAMES.items() for name in listed]
    for name in [name for name in names if inspect.isclass(lookup(name))]:
        names += [f"{name}.{member}" for member in vars(lookup(name)) if not member.startswith("_")]
    functions = [name for name in names if inspect.isfunction(lookup(name)) or inspect.isclass(lookup(name))]
    return {
        "names": {name: parameters(lookup(name)) if name in functions else None for name in names},
        "heads": {head: {key: repr(value) for key, value in head_options(head).items()} for head in gp.list_heads()},
        "commands": {command: flags(command) for command in _COMMANDS},
        "recipes": list_recipes(),
    }


def tiles():
    """Noisy enough that the heads make mistakes, and different ones."""
    write_patterns(Path("tiles"), train=3, valid=3, count=4)
    random = np.random.default_rng(0)
    for path in sorted(Path().glob("tiles/*/*.png")):
        pixels = np.asarray(Image.open(path))
        Image.fromarray((0.25 * pixels + random.uniform(0, 190, pixels.shape)).astype(np.uint8)).save(path)


def runs():
    Path("recipe.yaml").write_text(RECIPE)
    assert main(["pretrain", *TRAINING, "--out", "whole"]) == 0
    shutil.move("whole/model.safetensors", "checkpoint.safetensors")
    shutil.rmtree("whole")
    step = Stage.step

    def stop_in_the_second_step(self, batches):
        if self.run.position.step == 1:
            signal.raise_signal(signal.SIGTERM)
        return step(self, batches)

    Stage.step = stop_in_the_second_step
    assert main(["pretrain", *TRAINING, "--out", "stopped"]) == 128 + signal.SIGTERM


def answers():
    model = gp.load_checkpoint("checkpoint.safetensors")
    photos = [path for shots, name in enumerate("012", 1) for path in sorted(Path().glob(f"tiles/*{name}/*"))[:shots]]
    labels, found = [path.parent.name for path in photos], {}
    Path("classifiers").mkdir()
    for head in gp.list_heads():
        classifier = gp.ImageClassifier(checkpoint="checkpoint.safetensors", head=head, reject=0.2, verbose=False)
        classifier.fit(photos, labels).save(f"classifiers/{head}.safetensors")
        found[head] = [classifier.predict(queries()).tolist(), classifier.predict_proba(queries()).tolist()]
    with torch.no_grad():
        images = torch.arange(6 * 3 * 16 * 16).square().remainder(17).view(6, 3, 16, 16) / 17
        found["checkpoint"] = model.fit_(images[:4], [0, 0, 1, 2])(images[4:]).tolist()
    return found


if __name__ == "__main__":
    os.chdir(FOLDER)
    tiles()
    runs()
    assert main(["eval", *EVALUATION, "--no-cache", "--out", "results.json"]) == 0
    assert main(["report", "results.json", "--out", "report.csv"]) == 0
    for name, content in (("surface", surface()), ("answers", answers())):
        Path(f"{name}.json").write_text(json.dumps(content) + "\n")
