"""The measurements behind ImageClassifier: docs/classifier.md quotes them.

    python benchmarks/classifier_quality.py defaults cub40 cifar100       # training classes
    python benchmarks/classifier_quality.py sharpness cub40 cifar100      # training classes
    python benchmarks/classifier_quality.py quality cub40 dtd10 cifar100  # test classes

Each takes a few photos of ten evenly spaced classes, keeps their maps in the feature cache, and draws tasks
from them. The fitting is the classifier's own.
"""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from gemd_plugin.classifier.calibration import finite_logits, support_lead
from gemd_plugin.classifier.decision import decide
from gemd_plugin.classifier.embedding import DEFAULT_BACKBONE, DEFAULT_HEAD, described, frozen_model
from gemd_plugin.classifier.gallery import Entry
from gemd_plugin.classifier.photos import find_photos
from gemd_plugin.classifier.report import fit_report
from gemd_plugin.data.source import ImageId
from gemd_plugin.evaluation.disk_cache import DEFAULT_DISK_GB, DiskCache
from gemd_plugin.evaluation.features import Describer, Embedder, MapStore
from gemd_plugin.models.assembly import build_head
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.plugins import list_heads, open_dataset

CLASSES = 10
PHOTOS = {"train": 12, "test": 16}
REJECT = 0.05


class Task(NamedTuple):
    support: Tensor
    targets: Tensor
    query: Tensor
    answers: Tensor
    strangers: Tensor


def sample(model: FewShotModel, location: str, split: str) -> Tensor:
    """Descriptions [classes, photos, ...]."""
    images = open_dataset(location, split)
    store = MapStore(model.backbone, torch.device("cpu"), DiskCache(DEFAULT_DISK_GB), 1)
    embedder = Embedder(images, model.preprocessing, store, set(model.head.stages))
    step = len(images.class_names) // CLASSES
    ids = [ImageId(step * label, place) for label in range(CLASSES) for place in range(PHOTOS[split])]
    return torch.stack(Describer(embedder, model.head, 0).rows(ids)).unflatten(0, (CLASSES, -1))


def tasks(pool: Tensor, ways: int, shots: int, count: int) -> Iterator[Task]:
    """The same tasks for every head and backbone. `strangers` are photos of the classes left out."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        classes = torch.randperm(CLASSES, generator=generator)[:, None]
        places = torch.rand(pool.shape[:2], generator=generator).argsort(1)
        yield Task(
            pool[classes[:ways], places[:ways, :shots]].flatten(0, 1),
            torch.arange(ways).repeat_interleave(shots),
            pool[classes[:ways], places[:ways, shots:]].flatten(0, 1),
            torch.arange(ways).repeat_interleave(pool.shape[1] - shots),
            pool[classes[ways:], places[ways:, :3]].flatten(0, 1),
        )


def models(backbone: str, heads: Sequence[str]) -> Iterator[tuple[str, FewShotModel]]:
    network = frozen_model(backbone, DEFAULT_HEAD, None, None, "cpu").backbone
    for head in heads:
        yield head, FewShotModel(network, build_head(head, network)).eval()


def percent(hits: Tensor) -> float:
    return 100 * float(hits.double().mean())


def calibration_error(confidences: Tensor, hits: Tensor, bins: int = 10) -> float:
    """The expected calibration error in points: the mean gap between confidence and accuracy, over bins."""
    places = (confidences * bins).long().clamp_max(bins - 1)
    return 100 * float(places.bincount(confidences - hits.double()).abs().sum()) / len(hits)


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def defaults(arguments: argparse.Namespace) -> None:
    row("backbone", "head", "1 photo", "5 photos", "CPU ms a photo")
    for backbone in arguments.backbone or ("resnet18.a1_in1k", "resnet50.a1_in1k", DEFAULT_BACKBONE):
        for head, model in models(backbone, arguments.head or ("rfs", "gemd_t", DEFAULT_HEAD)):
            classifier, accuracies = model.head.classifier, defaultdict(list)
            for pool in (sample(model, location, "train") for location in arguments.data):
                for shots in (1, 5):
                    for task in tasks(pool, CLASSES, shots, arguments.tasks):
                        logits = classifier.score(classifier.fit(task.support, task.targets, CLASSES), task.query)
                        accuracies[shots].append(percent(logits.argmax(1) == task.answers))
            started = time.process_time()
            list(described(model, find_photos([Image.effect_noise((256, 256), 64)] * 10)))
            row(backbone, head, *map(fmean, accuracies.values()), round(100 * (time.process_time() - started)))


def sharpness(arguments: argparse.Namespace) -> None:
    """The sharpness with the least cross-entropy on five classes of one photo each."""
    candidates = torch.logspace(0, 3, 121, dtype=torch.float64)
    row("backbone", "head", *(Path(location).name for location in arguments.data))
    for backbone in arguments.backbone or [DEFAULT_BACKBONE]:
        for head, model in models(backbone, arguments.head or list_heads()):
            classifier, best = model.head.classifier, []
            for location in arguments.data:
                losses = torch.zeros_like(candidates)
                for task in tasks(sample(model, location, "train"), 5, 1, arguments.tasks):
                    state = classifier.fit(task.support, task.targets, 5)
                    logits = finite_logits(classifier, state, task.query)
                    lead = support_lead(classifier, state, task.support, task.targets)
                    scaled = candidates[:, None, None] * logits / lead
                    losses -= scaled.log_softmax(2)[:, torch.arange(len(logits)), task.answers].sum(1)
                best.append(float(candidates[losses.argmin()]))
            row(backbone, head, *best)


def quality(arguments: argparse.Namespace) -> None:
    row("head", "photos", "data", "accuracy", "ECE", "raw ECE", "range holds", "mislabelled first",
        "known lost", "other classes kept", "other data kept")  # fmt: skip
    for backbone in arguments.backbone or [DEFAULT_BACKBONE]:
        for head, model in models(backbone, arguments.head or [DEFAULT_HEAD]):
            pools = {Path(location).name: sample(model, location, arguments.split) for location in arguments.data}
            for shots in arguments.shots:
                lines = []
                for name, pool in pools.items():
                    foreign = [other[:, 0] for other in pools.values() if other is not pool]
                    lines.append(judge(model, tasks(pool, arguments.ways, shots, arguments.tasks), foreign))
                    row(head, shots, name, *lines[-1])
                row(head, shots, "mean", *map(fmean, zip(*lines, strict=True)))


def judge(model: FewShotModel, drawn: Iterator[Task], foreign: list[Tensor]) -> list[float]:
    """The figures of `quality`, in percent; NaN where one does not apply."""
    head, found = model.head, defaultdict(list)
    for task in drawn:
        decision = decide(head, task.support, task.targets, folds=5)
        logits = finite_logits(head.classifier, decision.state, task.query)
        hits, classes = logits.argmax(1) == task.answers, task.targets.unique().tolist()
        found["hits"].append(hits)
        found["calibrated"].append((decision.scale * logits).softmax(1).amax(1))
        found["raw"].append(logits.softmax(1).amax(1))
        limit = decision.familiarity.limit(REJECT)
        found["lost"].append(decision.distances(head, task.query) > limit)
        for kind, photos in (("near", task.strangers), *(("far", other) for other in foreign)):
            if len(photos):
                found[kind].append(decision.distances(head, photos) <= limit)
        if interval := fit_report(entries(task.targets), classes, decision.held_out).interval:
            low, high = math.floor(100 * interval[0]), math.ceil(100 * interval[1])  # as printed
            found["holds"].append(torch.tensor([low <= percent(hits) <= high]))
        if len(task.targets) > 2 * len(classes):  # the first photo gets the second class's label
            wrong = torch.cat([torch.ones(1, dtype=torch.long), task.targets[1:]])
            suspects = fit_report(entries(wrong), classes, decide(head, task.support, wrong, 5).held_out).suspects
            found["first"].append(torch.tensor([bool(suspects) and suspects[0].name == "0"]))
    joined = defaultdict(lambda: torch.empty(0), {name: torch.cat(parts) for name, parts in found.items()})
    return [
        percent(joined["hits"]),
        *(calibration_error(joined[name], joined["hits"]) for name in ("calibrated", "raw")),
        *(percent(joined[name]) for name in ("holds", "first", "lost", "near", "far")),
    ]


def entries(targets: Tensor) -> list[Entry]:
    return [Entry(label, "", str(place)) for place, label in enumerate(targets.tolist())]


def main() -> None:
    measurements = {measure.__name__: measure for measure in (defaults, sharpness, quality)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--backbone", nargs="+")
    parser.add_argument("--head", nargs="+")
    parser.add_argument("--tasks", type=int, default=30, help="per dataset and number of photos")
    parser.add_argument("--split", choices=PHOTOS, default="test", help="of `quality`")
    parser.add_argument("--ways", type=int, default=5, help="of `quality`")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 5, 10], help="of `quality`")
    arguments = parser.parse_args()
    with torch.no_grad():
        measurements[arguments.measurement](arguments)


if __name__ == "__main__":
    main()
