"""Train the papers' methods on one narrow backbone with one budget, and test them by benchmarks/rankings.yaml.

    OMP_NUM_THREADS=1 python -m benchmarks.rankings DATA --seeds 0 1 2 --precision bf16-mixed
    gemd report benchmarks/rankings_results/*-seed*.json

DATA is a folder named omniglot, quickdraw or cifar_fs, with its splits. The methods are tested in families, and each
family has one results file for each dataset and seed. The same command resumes, and skips the files that exist. To use
more cores, run one process for each dataset.

Every method pre-trains for the same number of images, and then sees as many again: in distillation, or in episodes.
Where the paper meta-trains one model for each number of shots, those two share that budget. The dropout of each
pre-training, and the scale and rate of each meta-training, are chosen on validation classes with seed 0.
"""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from gemd_plugin import load_checkpoint
from gemd_plugin.files import write_text
from gemd_plugin.training import distill, metatrain, pretrain

HERE = Path(__file__).resolve().parent
EXPERIMENT = HERE / "rankings.yaml"
RESULTS = HERE / "rankings_results"
BATCH_SIZE = 64
FAMILIES = {  # their methods, each with its name in the experiment
    "rfs": {"rfs": "RFS", "protonet": "ProtoNet", "deepemd": "DeepEMD"},
    "deepbdc-stl": {"deepbdc-stl": "STL DeepBDC", "deepbdc": "Meta DeepBDC"},
    "gemd-t": {"gemd-t": "GEMD-T"},
    "gemd-m": {"gemd-m": "GEMD-M"},
}
DROPOUTS = {"rfs": (0, 0.2), "deepbdc-stl": (0, 0.5), "gemd-t": (0, 0.5)}  # for each pre-training
METRIC_METHODS = {  # the pre-training that each starts from, and the shots of its models
    "protonet": ("rfs", (1, 5)),
    "deepemd": ("rfs", (1,)),
    "deepbdc": ("deepbdc-stl", (1, 5)),
    "gemd-m": ("gemd-t", (1, 5)),
}
# Each metric method chooses among three (head, learning rate). Squared distances are large, so two tries scale them.
TRIALS = {
    method: [(head, 1e-4), (f"{head},scale=0.1", 1e-3), (f"{head},scale=0.1", 1e-2)]
    for method, head in [
        ("protonet", "protonet:similarity=euclidean"),
        ("deepbdc", "deepbdc:dim=64"),
        ("gemd-m", "gemd_m:dim=64,refine_steps=0"),
    ]
} | {"deepemd": [("deepemd", lr) for lr in (1e-4, 1e-3, 1e-2)]}
TRIAL_STEPS = 150  # of the one-shot runs that choose among those


@dataclass(frozen=True)
class Protocol:
    steps: int
    augmentation: str
    ways: int
    training_queries: int


DRAWINGS = Protocol(steps=1250, augmentation="affine", ways=20, training_queries=3)
PROTOCOLS = {"omniglot": DRAWINGS, "quickdraw": DRAWINGS, "cifar_fs": Protocol(4000, "shift", 5, 16)}


class Study:
    """The runs of one dataset. A run that has finished returns at once."""

    def __init__(self, data: Path, folder: Path, precision: str) -> None:
        self.data, self.folder, self.protocol = data.resolve(), folder.resolve() / data.name, PROTOCOLS[data.name]
        self.common = {"augmentation": self.protocol.augmentation, "validation_ways": self.protocol.ways}
        self.common["precision"] = precision
        self.choices_file = RESULTS / f"{data.name}-choices.json"

    def seed_folder(self, seed):
        return self.folder / f"seed{seed}"

    def pretrain(self, method, dropout, out, seed=0, **more):
        settings = {"steps": self.protocol.steps, "dropout": dropout, "seed": seed, "generations": 0, **more}
        return pretrain(self.data, f"narrow-{method}", out, **settings, **self.common)

    def metatrain(self, method, shots, steps, setting, out, seed=0, **more):
        head, lr = setting
        start = self.seed_folder(seed) / METRIC_METHODS[method][0]
        episodes = {"ways": self.protocol.ways, "shots": shots, "queries": self.protocol.training_queries}
        settings = {"checkpoint": start, "head": head, "steps": steps, "lr": lr, "seed": seed, **episodes, **more}
        return metatrain(self.data, f"narrow-{method}", out, **settings, **self.common)

    def chosen(self, name, candidates, accuracy_of):
        """The candidate with the best validation accuracy. All their accuracies are kept beside the results."""
        accuracies = self._choices().get(name)
        if accuracies is None:
            accuracies = {str(candidate): round(accuracy_of(candidate), 2) for candidate in candidates}
            write_text(self.choices_file, json.dumps(self._choices() | {name: accuracies}, indent=2) + "\n")
        return max(candidates, key=lambda candidate: accuracies[str(candidate)])

    def _choices(self):
        return json.loads(self.choices_file.read_text()) if self.choices_file.exists() else {}

    def dropout(self, method):
        def accuracy(dropout):
            out = self.folder / "trials" / f"{method}-{dropout}"
            return self.pretrain(method, dropout, out).metadata["validation_accuracy"]

        return self.chosen(f"dropout of {method}", DROPOUTS[method], accuracy)

    def setting(self, method):
        def accuracy(setting):
            self.pretrained(METRIC_METHODS[method][0], seed=0)
            out = self.folder / "trials" / f"{method}-{TRIALS[method].index(setting)}"
            self.metatrain(method, 1, TRIAL_STEPS, setting, out, validations=1)
            # The run's own result could be its start, which is the same for every setting.
            return load_checkpoint(out / "metatrain.safetensors").metadata["validation_accuracy"]

        return self.chosen(f"head and rate of {method}", TRIALS[method], accuracy)

    def pretrained(self, method, seed):
        """Pre-train with the chosen dropout, and return the run's folder."""
        dropout, out = self.dropout(method), self.seed_folder(seed) / method
        trial = self.folder / "trials" / f"{method}-{dropout}"
        if seed == 0 and trial.exists() and not out.exists():
            shutil.copytree(trial, out)
        self.pretrain(method, dropout, out, seed)
        return out

    def train_transfer_method(self, method, seed):
        settings = {"steps": self.protocol.steps, "dropout": self.dropout(method), "seed": seed, **self.common}
        out = self.seed_folder(seed) / f"{method}-distilled"
        distill(self.data, f"narrow-{method}", out, checkpoint=self.pretrained(method, seed), **settings)

    def train_metric_method(self, method, seed):
        start, all_shots = METRIC_METHODS[method]
        self.pretrained(start, seed)
        images = self.protocol.steps * BATCH_SIZE // len(all_shots)
        for shots in all_shots:
            steps = images // (self.protocol.ways * (shots + self.protocol.training_queries))
            out = self.seed_folder(seed) / f"{method}-{shots}shot"
            self.metatrain(method, shots, steps, self.setting(method), out, seed)

    def train_family(self, family, seed):
        for method in FAMILIES[family]:
            if method in METRIC_METHODS:
                self.train_metric_method(method, seed)
            else:
                self.train_transfer_method(method, seed)

    def test_family(self, family, seed, results):
        """Results record the paths that are typed. So the experiment runs beside its checkpoints, on relative ones."""
        folder = self.seed_folder(seed)
        write_text(folder / EXPERIMENT.name, EXPERIMENT.read_text())
        if not (folder / self.data.name).exists():
            (folder / self.data.name).symlink_to(self.data)
        words = ["eval", self.data.name, "--experiment", EXPERIMENT.name, "--ways", str(self.protocol.ways)]
        words += ["--only", *rows_of(family), "--out", results.name]
        subprocess.run([sys.executable, "-m", "gemd_plugin", *words], cwd=folder, check=True)
        write_text(results, (folder / results.name).read_text())


def rows_of(family):
    """The names of the experiment's runs that name a method of this family."""
    names = dict.fromkeys(run["name"] for run in yaml.safe_load(EXPERIMENT.read_text())["runs"])
    return [name for name in names if any(method in name for method in FAMILIES[family].values())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--folder", type=Path, default=Path("runs/rankings"), help="where the checkpoints are kept")
    parser.add_argument("--precision", default="auto", help="of training; bf16-mixed is faster on some CPUs")
    arguments = parser.parse_args()
    if arguments.data.name not in PROTOCOLS:
        parser.error(f"DATA must be a folder named {' or '.join(PROTOCOLS)}.")
    RESULTS.mkdir(exist_ok=True)
    study = Study(arguments.data, arguments.folder, arguments.precision)
    for seed in arguments.seeds:
        for family in arguments.families:
            results = RESULTS / f"{arguments.data.name}-{family}-seed{seed}.json"
            if not results.exists():
                study.train_family(family, seed)
                study.test_family(family, seed, results)


if __name__ == "__main__":
    main()
