"""The measurements behind ImageClassifier: docs/results.md quotes some of them.

    python -m benchmarks.classifier_quality sharpness cub40 cifar100      # training classes
    python -m benchmarks.classifier_quality framing vgg_flower --split valid
    python -m benchmarks.classifier_quality quality cub40 dtd10 cifar100  # test classes
    python -m benchmarks.classifier_quality unlabelled cub40 dtd10 cifar100 --shots 1 3
    python -m benchmarks.classifier_quality labelling cub40 dtd10 cifar100 --shots 1 3
    python -m benchmarks.classifier_quality large cifar_fs --split train

All but the last take a few photos of ten evenly spaced classes, keep their maps in the feature cache, and draw tasks
from them. The fitting is the classifier's own.
"""

import argparse
import math
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple
from unittest import mock

import torch
from PIL import Image
from torch import Tensor

from gemd_plugin.assembly import LoadedBackbone, assemble
from gemd_plugin.classifier import partitions
from gemd_plugin.classifier.calibration import finite_logits, support_lead
from gemd_plugin.classifier.decision import decide
from gemd_plugin.classifier.estimator import ImageClassifier
from gemd_plugin.classifier.gallery import PhotoEntry as Entry
from gemd_plugin.classifier.labels import labelled_photos
from gemd_plugin.classifier.model import PHOTO_BACKBONE, PHOTO_BACKBONES, PHOTO_HEAD, photo_model
from gemd_plugin.classifier.neighbours import sketches
from gemd_plugin.classifier.novelty import DEFAULT_REJECT
from gemd_plugin.classifier.report import fit_report, whole_percents
from gemd_plugin.classifier.suggestion import doubts, most_useful
from gemd_plugin.contract import MAX_SUPPORT
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.source import ImageId, photo_of
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.describer import describe
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.plugins import open_dataset

CLASSES = 10
PHOTOS = {"train": 12, "valid": 10, "test": 16}


class Task(NamedTuple):
    support: Tensor
    targets: Tensor
    query: Tensor
    answers: Tensor


def descriptions_of(model: FewShotModel, photos: Sequence[Photo]) -> Tensor:
    return torch.cat([batch.descriptions for batch in describe(model, photos, cache=MapCache())])  # type: ignore[misc]


def sample(model: FewShotModel, location: str, split: str, scene: Callable | None = None) -> Tensor:
    """Descriptions [classes, photos, ...]. `scene` turns a photo and its number into another picture."""
    images = open_dataset(location, split)
    step = len(images.class_names) // CLASSES
    ids = [ImageId(step * label, place) for label in range(CLASSES) for place in range(PHOTOS[split])]
    photos = [photo_of(images, image) for image in ids]
    if scene:
        photos = [Photo(photo.name, partial(scene, photo, number)) for number, photo in enumerate(photos)]
    return descriptions_of(model, photos).unflatten(0, (CLASSES, -1))


def tasks(pool: Tensor, ways: int, shots: int, count: int) -> Iterator[Task]:
    """The same tasks for every head and backbone."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        classes = torch.randperm(CLASSES, generator=generator)[:, None]
        places = torch.rand(pool.shape[:2], generator=generator).argsort(1)
        yield Task(
            pool[classes[:ways], places[:ways, :shots]].flatten(0, 1),
            torch.arange(ways).repeat_interleave(shots),
            pool[classes[:ways], places[:ways, shots:]].flatten(0, 1),
            torch.arange(ways).repeat_interleave(pool.shape[1] - shots),
        )


def models(arguments: argparse.Namespace, backbones: Sequence[str], heads: Sequence[str]) -> Iterator[FewShotModel]:
    for backbone in arguments.backbone or backbones:
        base = LoadedBackbone(photo_model(backbone, image_size=arguments.image_size, device="cpu").backbone)
        yield from (assemble(base, head) for head in arguments.head or heads)


def accuracy(model: FewShotModel, support: Tensor, targets: Tensor, query: Tensor, answers: Tensor) -> float:
    state = model.head.fit(support, targets, int(targets.max()) + 1)
    return percent(model.head.score(state, query).argmax(1) == answers)


def gain(found: Sequence[float], before: Sequence[float]) -> str:
    """The mean difference over the same tasks, and its 95% interval."""
    steps = [new - old for new, old in zip(found, before, strict=True)]
    return f"{fmean(steps):+.1f} ± {1.96 * stdev(steps) / len(steps) ** 0.5:.1f}"


def percent(hits: Tensor) -> float:
    return 100 * float(hits.double().mean())


def calibration_error(confidences: Tensor, hits: Tensor, bins: int = 10) -> float:
    """The expected calibration error in points: the mean gap between confidence and accuracy, over bins."""
    places = (confidences * bins).long().clamp_max(bins - 1)
    return 100 * float(places.bincount(confidences - hits.double()).abs().sum()) / len(hits)


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def sharpness(arguments: argparse.Namespace) -> None:
    """The sharpness with the least cross-entropy on five classes of one photo each."""
    candidates = torch.logspace(0, 3, 121, dtype=torch.float64)
    row("backbone", "head", "declared", *(Path(location).name for location in arguments.data))
    for model in models(arguments, [PHOTO_BACKBONES], [PHOTO_HEAD]):
        head, best = model.head, []
        for location in arguments.data:
            losses = torch.zeros_like(candidates)
            for task in tasks(sample(model, location, "train"), 5, 1, arguments.tasks):
                state = head.fit(task.support, task.targets, 5)
                logits = finite_logits(head, state, task.query) / support_lead(head, state, task.support, task.targets)
                chances = (candidates[:, None, None] * logits).log_softmax(2)
                losses -= chances[:, torch.arange(len(logits)), task.answers].sum(1)
            best.append(float(candidates[losses.argmin()]))
        row(model.backbone.name, head.name, head.abilities.sharpness, *best)


def framing(arguments: argparse.Namespace) -> None:
    """Three ways to make a photo square: on photos as they are, and at the left or right edge of a 16:9 frame."""

    def at_edge(photo: Photo, number: int) -> Image.Image:
        frame, subject = Image.new("RGB", (480, 270), "grey"), photo.load()
        subject.thumbnail((160, 160))
        frame.paste(subject, (number % 2 * (frame.width - subject.width), 55))
        return frame

    row("backbone", "resize", "as they are, 1 photo", "5 photos", "at an edge, 1 photo", "5 photos")
    for backbone in arguments.backbone or [PHOTO_BACKBONE]:
        cropping = photo_model(backbone, image_size=arguments.image_size, crop=True, device="cpu").backbone
        own = cropping.preprocessing
        for way in (own, *(replace(own, resize=mode, crop_fraction=1.0) for mode in ("squash", "border"))):  # type: ignore[arg-type]
            model, figures = assemble(LoadedBackbone(cropping.with_preprocessing(way)), PHOTO_HEAD), []
            for scene in (None, at_edge):
                pools = [sample(model, location, arguments.split, scene) for location in arguments.data]
                for shots in (1, 5):
                    drawn = (task for pool in pools for task in tasks(pool, CLASSES, shots, arguments.tasks))
                    figures.append(fmean(accuracy(model, *task) for task in drawn))
            row(backbone, way.resize, *figures)


def quality(arguments: argparse.Namespace) -> None:
    row("head", "photos", "data", "accuracy", "ECE", "raw ECE", "range holds", "mislabelled first",
        "other data kept")  # fmt: skip
    for model in models(arguments, [PHOTO_BACKBONES], [PHOTO_HEAD]):
        pools = {Path(location).name: sample(model, location, arguments.split) for location in arguments.data}
        for shots in arguments.shots:
            lines = []
            for name, pool in pools.items():
                foreign = [other[:, 0] for other in pools.values() if other is not pool]
                lines.append(judge(model, tasks(pool, arguments.ways, shots, arguments.tasks), foreign))
                row(model.head.name, shots, name, *lines[-1])
            row(model.head.name, shots, "mean", *map(fmean, zip(*lines, strict=True)))


def pool_tasks(
    arguments: argparse.Namespace, pools: Sequence[Tensor], shots: int
) -> Iterator[tuple[Task, Tensor, Tensor]]:
    """Tasks of ten classes with five queries each. The other photos, with their labels, are the unlabelled pool."""
    for task in (task for pool in pools for task in tasks(pool, CLASSES, shots, arguments.tasks)):
        tested = torch.arange(len(task.query)) % (len(task.query) // CLASSES) < 5
        yield (
            task._replace(query=task.query[tested], answers=task.answers[tested]),
            task.query[~tested],
            task.answers[~tested],
        )


def unlabelled(arguments: argparse.Namespace) -> None:
    row("backbone", "photos", "accuracy", "with the pool", "gain", "ECE", "with the pool")
    for model in models(arguments, [PHOTO_BACKBONES], [PHOTO_HEAD]):
        pools = [sample(model, location, arguments.split) for location in arguments.data]
        for shots in arguments.shots:
            confidences, hits = ([], []), ([], [])  # type: ignore[var-annotated]
            for task, pool, _ in pool_tasks(arguments, pools, shots):
                for way, given in enumerate((None, pool)):
                    decision = decide(model.head, task.support, task.targets, 5, given)
                    confidence, answers = decision.probabilities(model.head, task.query).max(1)
                    confidences[way].append(confidence)
                    hits[way].append(answers == task.answers)
            before, after = ([percent(own) for own in way] for way in hits)
            errors = (calibration_error(torch.cat(confidences[way]), torch.cat(hits[way])) for way in (0, 1))
            row(model.backbone.name, shots, fmean(before), fmean(after), gain(after, before), *errors)


def labelling(arguments: argparse.Namespace) -> None:
    """The accuracy after labelling ten more photos, chosen at random, by doubt alone, or as `gemd suggest` does."""
    row("backbone", "photos", "before", "random", "most doubtful", "suggested", "gain over random")
    for model in models(arguments, [PHOTO_BACKBONES], [PHOTO_HEAD]):
        head, pools = model.head, [sample(model, location, arguments.split) for location in arguments.data]
        for shots in arguments.shots:
            generator, found = torch.Generator().manual_seed(0), defaultdict(list)
            for task, pool, labels in pool_tasks(arguments, pools, shots):
                decision = decide(head, task.support, task.targets, 5)
                doubt = doubts(decision.probabilities(head, pool))
                candidates, labelled = (sketches(head, each, decision.novelty.weights) for each in (pool, task.support))
                choices = {
                    "before": [],
                    "random": torch.randperm(len(pool), generator=generator)[:10],
                    "doubtful": doubt.topk(10).indices,
                    "suggested": most_useful(candidates, doubt, labelled, 10),
                }
                for name, chosen in choices.items():
                    grown = torch.cat([task.support, pool[chosen]]), torch.cat([task.targets, labels[chosen]])
                    found[name].append(accuracy(model, *grown, task.query, task.answers))
            row(model.backbone.name, shots, *map(fmean, found.values()), gain(found["suggested"], found["random"]))


def large(arguments: argparse.Namespace) -> None:
    """Time and peak memory at the largest size; then what shards cost, at a size that can also be fitted whole."""
    photos, labels = labelled_photos(open_dataset(arguments.data[0], arguments.split), None, "fit")
    order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0)).tolist()
    fitting, testing = (
        ([photos[k] for k in own], [labels[k] for k in own]) for own in (order[:MAX_SUPPORT], order[-2000:])
    )
    settings = {"backbone": (arguments.backbone or [PHOTO_BACKBONES])[0], "image_size": arguments.image_size}
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        ImageClassifier(**settings, verbose=False).fit(*fitting).save(file := Path(folder, "model.safetensors"))
        seconds, size, classifier = time.process_time() - started, file.stat().st_size, ImageClassifier.load(file)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    row("photos", "CPU seconds", "file GB", "peak GB", "accuracy")
    row(classifier.report_.photos, round(seconds), size / 1e9, peak / 1e9, 100 * classifier.score(*testing))

    (model, gallery, *_), shards = classifier._fitted, math.ceil(MAX_SUPPORT / partitions.SHARD_PHOTOS)
    support, targets = gallery.descriptions[::shards].float(), gallery.targets[::shards]
    query, answers = gallery.descriptions[1::shards].float(), gallery.targets[1::shards]
    row("photos", "shards", "accuracy")
    for count in (1, 3, shards):
        with mock.patch.object(partitions, "SHARD_PHOTOS", math.ceil(len(support) / count)):
            state = decide(model.head, support, targets, 0).state
        row(len(support), count, percent(model.head.score(state, query).argmax(1) == answers))


def judge(model: FewShotModel, drawn: Iterator[Task], foreign: list[Tensor]) -> list[float]:
    """The figures of `quality`, in percent; NaN where one does not apply."""
    head, found = model.head, defaultdict(list)
    for task in drawn:
        decision = decide(head, task.support, task.targets, folds=5)
        logits = finite_logits(head, decision.state, task.query)
        hits, classes = logits.argmax(1) == task.answers, task.targets.unique().tolist()
        found["hits"].append(hits)
        found["calibrated"].append((decision.scale * logits).softmax(1).amax(1))
        found["raw"].append(logits.softmax(1).amax(1))
        limit = decision.novelty.limit(DEFAULT_REJECT)
        for photos in foreign:
            found["far"].append(decision.distances(head, photos) <= limit)
        if interval := fit_report(entries(task.targets), classes, decision.held_out).interval:
            low, high = whole_percents(interval)  # as printed
            found["holds"].append(torch.tensor([low <= percent(hits) <= high]))
        if len(task.targets) > 2 * len(classes):  # the first photo gets the second class's label
            wrong = torch.cat([torch.ones(1, dtype=torch.long), task.targets[1:]])
            suspects = fit_report(entries(wrong), classes, decide(head, task.support, wrong, 5).held_out).suspects
            found["first"].append(torch.tensor([bool(suspects) and suspects[0].name == "0"]))
    joined = defaultdict(lambda: torch.empty(0), {name: torch.cat(parts) for name, parts in found.items()})
    return [
        percent(joined["hits"]),
        *(calibration_error(joined[name], joined["hits"]) for name in ("calibrated", "raw")),
        *(percent(joined[name]) for name in ("holds", "first", "far")),
    ]


def entries(targets: Tensor) -> list[Entry]:
    return [Entry(label, "", str(place)) for place, label in enumerate(targets.tolist())]


def main() -> None:
    measurements = {each.__name__: each for each in (sharpness, framing, quality, unlabelled, labelling, large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--backbone", nargs="+")
    parser.add_argument("--head", nargs="+")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--tasks", type=int, default=30, help="per dataset and number of photos")
    parser.add_argument("--split", choices=PHOTOS, default="test")
    parser.add_argument("--ways", type=int, default=5, help="of `quality`")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 5, 10])
    arguments = parser.parse_args()
    with torch.no_grad():
        measurements[arguments.measurement](arguments)


if __name__ == "__main__":
    main()
