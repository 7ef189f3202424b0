"""The default classifier beside a linear probe and its own parts, on each dataset: docs/results.md quotes this.

    python -m benchmarks.classifier_domains probe DATA... --split train  # chooses the probe's penalty
    python -m benchmarks.classifier_domains views DATA... --split valid --classes 10 --photos 160
    python -m benchmarks.classifier_domains accuracy DATA...
    python -m benchmarks.classifier_domains small DATA...
    python -m benchmarks.classifier_domains unknown DATA...
    python -m benchmarks.classifier_domains groups DATA...
    python -m benchmarks.classifier_domains time DATA

Tasks are drawn from up to 600 photos of each dataset, and every model gets the same tasks. A dataset without splits
has only test classes. The maps stay in the feature cache, so later commands are quick; those of views do not.
"""

import argparse
import copy
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

import gemd_plugin as gp
from benchmarks.classifier_quality import gain, percent, row
from benchmarks.measure import all_maps, measure
from gemd_plugin.assembly import assemble_head
from gemd_plugin.classifier.decision import decide
from gemd_plugin.classifier.model import PHOTO_BACKBONE, photo_model
from gemd_plugin.classifier.neighbours import sketches
from gemd_plugin.classifier.new_classes import FAR_SHARE, new_class_groups
from gemd_plugin.classifier.novelty import DEFAULT_REJECT, fit_familiarity
from gemd_plugin.classifier.presets import PRESETS
from gemd_plugin.classifier.report import unknown_classes
from gemd_plugin.data.source import ImageId, photo_of
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.embedder import Embedder
from gemd_plugin.describing.views import named_views, viewed
from gemd_plugin.models.heads import maps_for

FIRST_FORM = "gemd_multi:details=false,leave_one_out=false,stages="
FIRST_DEFAULT = f"{FIRST_FORM}[-2,-1,token]"  # on DINOv2 alone
PROBE = PRESETS["linear probe"]["head"]
WAYS, QUERIES = 10, 10
SHOTS = (1, 5)


class Pool(NamedTuple):
    """A head, and its descriptions [classes, photos, D] of one dataset."""

    head: gp.Head
    descriptions: Tensor

    def tasks(self, ways: int, shots: int, count: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Yield the support, its targets, the queries [ways, QUERIES, D], and up to 60 photos of other classes."""
        generator = torch.Generator().manual_seed(0)
        for _ in range(count):
            classes = torch.randperm(len(self.descriptions), generator=generator)[:, None]
            places = torch.rand(self.descriptions.shape[:2], generator=generator).argsort(1)
            support = self.descriptions[classes[:ways], places[:ways, :shots]]
            query = self.descriptions[classes[:ways], places[:ways, shots : shots + QUERIES]]
            others = self.descriptions[classes[ways:], places[ways:, : 60 // max(len(classes) - ways, 1)]]
            targets = torch.arange(len(support)).repeat_interleave(shots)
            yield support.flatten(0, 1), targets, query, others.flatten(0, 1)

    def accuracies(self, shots: int, count: int) -> list[float]:
        found = []
        for support, targets, query, _ in self.tasks(WAYS, shots, count):
            logits = self.head.score(self.head.fit(support, targets, len(query)), query.flatten(0, 1))
            found.append(percent(logits.argmax(1) == torch.arange(len(query)).repeat_interleave(QUERIES)))
        return found


def photos_of(location: str, arguments) -> list[list]:
    """Equally many random photos of each of some random classes."""
    images, draw = gp.open_dataset(location, arguments.split), random.Random(0)
    labels = draw.sample(range(len(images.class_sizes)), min(arguments.classes, len(images.class_sizes)))
    count = min(arguments.photos // len(labels), *(images.class_sizes[label] for label in labels))
    places = {label: draw.sample(range(images.class_sizes[label]), count) for label in labels}
    return [[photo_of(images, ImageId(label, place)) for place in places[label]] for label in labels]


def pools(backbone, heads: Sequence[gp.Head], location: str, arguments) -> list[Pool]:
    """Embed the photos once, and describe them by each head."""
    embedder, stages = Embedder(backbone, cache=MapCache()), list({stage for head in heads for stage in head.stages})
    described = [[] for _ in heads]
    for photos in photos_of(location, arguments):
        maps = all_maps(embedder, photos, stages)
        for head, classes in zip(heads, described, strict=True):
            classes.append(head.describe(maps_for(head, maps)))
    return [Pool(head, torch.stack(classes)) for head, classes in zip(heads, described, strict=True)]


def default_and(*specs: str):
    """The default backbones, and the heads: the default, and then `specs` on DINOv2 alone."""
    model = photo_model(device="cpu")
    first = copy.deepcopy(model.backbone.members[0])  # making a head probes it, which would change the cache's key
    return model.backbone, [model.head, *(assemble_head(spec, first).eval() for spec in specs)]


def accuracy_table(pools_of, names, arguments):
    """The first pool's accuracy, and its lead over each other pool with the 95% interval of the paired differences."""
    row("data", *(f"{name}, {shots} shot(s)" for shots in SHOTS for name in names))
    totals = defaultdict(list)

    def cells(found):
        for shots in SHOTS:
            yield fmean(found[shots, 0])
            yield from (gain(found[shots, 0], found[shots, other]) for other in range(1, len(names)))

    for location in arguments.data:
        found = {}
        for index, pool in enumerate(pools_of(location, arguments)):
            for shots in SHOTS:
                found[shots, index] = pool.accuracies(shots, arguments.tasks)
                totals[shots, index] += found[shots, index]
        row(Path(location).name, *cells(found))
    row("mean", *cells(totals))


def probe(arguments):
    others = [f"rfs:stages=token,c={c}" for c in (0.1, 1, 10, 100, 1000, 10000)]
    backbone, (_, *heads) = default_and(PROBE, *others)
    accuracy_table(partial(pools, backbone, heads), [PROBE, *others], arguments)


def accuracy(arguments):
    names = ["default", "over the probe", "over the first default", "over DINOv2 alone"]
    accuracy_table(partial(pools, *default_and(PROBE, FIRST_DEFAULT, "gemd_multi")), names, arguments)


def views(arguments):
    """A model with the views `mirror` and `zoom`, beside either kind alone and beside no views."""
    model = photo_model(**PRESETS[arguments.preset], device="cpu").eval()
    every_view = named_views(["mirror", "zoom"])

    def describe_each_view(images: Tensor) -> Tensor:
        batches = (torch.stack([viewed(image, view) for image in images]) for view in every_view)
        return torch.stack([model.describe(batch) for batch in batches], 1)

    def pools_of(location: str, arguments) -> Iterator[Pool]:
        classes = photos_of(location, arguments)
        batches = Embedder(model.backbone).map_pixels(describe_each_view, chain.from_iterable(classes))
        described = torch.cat([batch for _, batch in batches]).unflatten(0, (len(classes), -1))
        for kinds in (["mirror", "zoom"], [], ["mirror"], ["zoom"]):
            chosen = [every_view.index(view) for view in named_views(kinds)]
            yield Pool(model.head, described[:, :, chosen].mean(2))

    accuracy_table(pools_of, ["mirror and zoom", "over no views", "over mirror", "over zoom"], arguments)


def small(arguments):
    model = photo_model(**PRESETS["small"], device="cpu")
    heads = [model.head, assemble_head(f"{FIRST_FORM}[-2,-1]", model.backbone).eval()]
    accuracy_table(partial(pools, model.backbone, heads), ["gemd_multi", "over its first form"], arguments)


def unknown(arguments):
    """Photos of the dataset's other classes, against the default and against the cosines of the first default."""
    backbone, heads = default_and(FIRST_DEFAULT)
    row("data", "classes", "photos", "caught at a loss of 5%", "first default", "lost at --reject", "caught",
        "the fit's estimate", "first default: lost", "caught")  # fmt: skip
    totals = defaultdict(list)
    for location in arguments.data:
        default, first = pools(backbone, heads, location, arguments)
        for ways, shots in ((6, 5), (2, 5), (6, 1), (2, 1)):
            known = min(ways, len(default.descriptions) - 1)
            new = _rejections(default, known, shots, arguments.tasks, by_cosines=False)
            old = _rejections(first, known, shots, arguments.tasks, by_cosines=True)
            figures = [new[0], old[0], *new[1:], *old[1:3]]
            totals[ways, shots].append(figures)
            row(Path(location).name, known, shots, *figures)
    for (ways, shots), lines in totals.items():
        row("mean", ways, shots, *map(fmean, zip(*lines, strict=True)))


def _rejections(pool: Pool, ways: int, shots: int, count: int, by_cosines: bool) -> list[float]:
    """In percent: caught if exactly 5% are lost; lost and caught at the fitted limit; and the fit's own estimate."""
    head, found = pool.head, []
    for support, targets, query, others in pool.tasks(ways, shots, count):
        decision = None if by_cosines else decide(head, support, targets, folds=0)
        novelty = decision.novelty if decision else fit_familiarity(head, support, targets, ways)
        known, strangers = novelty.distances(head, query.flatten(0, 1)), novelty.distances(head, others)
        limit = novelty.limit(DEFAULT_REJECT)
        foreseen = decision and unknown_classes(decision, None)
        estimate = 100 * foreseen.share if foreseen else math.nan
        exact = percent(strangers > known.quantile(1 - DEFAULT_REJECT))
        found.append((exact, percent(known > limit), percent(strangers > limit), estimate))
    return [fmean(column) for column in zip(*found, strict=True)]


def groups(arguments):
    """How often `gemd suggest` names a group among 50 photos of five known classes, without and with 8 of a new one."""
    backbone, heads = default_and()
    row("data", "photos", "false alarms", "found")
    totals = defaultdict(list)
    for location in arguments.data:
        (pool,) = pools(backbone, heads, location, arguments)
        for shots in SHOTS:
            found = [_groups_in(pool.head, *task[:3]) for task in pool.tasks(6, shots, arguments.tasks)]
            totals[shots] += found
            row(Path(location).name, shots, *map(percent, torch.tensor(found).T))
    for shots, found in totals.items():
        row("mean", shots, *map(percent, torch.tensor(found).T))


def _groups_in(head: gp.Head, support: Tensor, targets: Tensor, query: Tensor) -> tuple[bool, bool]:
    """The last class is the new one. Return whether a group is named without it, and whether it is found."""
    ways, known = len(query) - 1, (len(query) - 1) * QUERIES
    support, targets, photos = support[targets < ways], targets[targets < ways], query.flatten(0, 1)[: known + 8]
    decision = decide(head, support, targets, folds=0)
    labelled, vectors = (sketches(head, each, decision.novelty.weights) for each in (support, photos))
    centres = labelled.unflatten(0, (ways, -1)).mean(1)
    is_far = (decision.distances(head, photos) > decision.novelty.limit(FAR_SHARE)).numpy()
    named = new_class_groups(vectors, is_far, centres)
    is_found = any(fmean(place >= known for place in rows) > 0.5 for rows in named)
    return bool(new_class_groups(vectors[:known], is_far[:known], centres)), is_found


def time(arguments):
    """From a photo's file to its answer, in batches, for classifiers of ten classes with five photos each."""
    classes = photos_of(arguments.data[0], arguments)[:WAYS]
    support = [photo for photos in classes for photo in photos[:5]]
    labels = [label for label in range(len(classes)) for _ in range(5)]
    query = [photo for photos in classes for photo in photos[5:8]]
    row("model", "ms a photo", "over the first default")
    first = None
    for name, settings in {"first default": {"backbone": PHOTO_BACKBONE, "head": FIRST_DEFAULT}, **PRESETS}.items():
        classifier = gp.ImageClassifier(**settings, reject=DEFAULT_REJECT, device="cpu", verbose=False)
        work = partial(classifier.fit(support, labels).predict, query)
        seconds = measure(work, torch.device("cpu"), budget=12).seconds / len(query)
        first = first or seconds
        row(name, 1000 * seconds, f"{seconds / first:.2f}")


def main() -> None:
    measurements = {each.__name__: each for each in (probe, views, accuracy, small, unknown, groups, time)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--preset", choices=("default", "small"), default="default", help="the model of `views`")
    parser.add_argument("--classes", type=int, default=30, help="the most of each dataset")
    parser.add_argument("--photos", type=int, default=600, help="the most of each dataset")
    parser.add_argument("--tasks", type=int, default=200, help="for each dataset and number of photos")
    arguments = parser.parse_args()
    with torch.no_grad():
        measurements[arguments.measurement](arguments)


if __name__ == "__main__":
    main()
