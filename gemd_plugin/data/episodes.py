"""Meta-Dataset's episode sampler (Triantafillou et al. 2020). N-way K-shot sampling is a special case of it.

An episode is drawn in three steps: its classes, then the numbers of support and query images of each class, and then
the images. Stored results are paired by their seed, so the order of the random draws must never change.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError, check_choice, check_integer, check_number, unknown
from gemd_plugin.files import digest

_FIXED_WAYS, _FIXED_SHOTS, _FIXED_QUERIES = 5, 5, 15
_MAX_LEAVES = 392  # Meta-Dataset never draws a node of ImageNet's ontology that spans more classes


@dataclass(frozen=True)
class Protocol:
    """How episodes are drawn. The defaults are Meta-Dataset's, which we call the official protocol.

    Attributes:
        ways: The number of classes. With `None`, each episode draws it from `min_ways` to `max_ways`.
        shots: The support images of each class, or a range (fewest, most) from which each episode draws one number.
            With `None`, the classes share a random budget unevenly: see `support_budget` and `share_shots`.
        queries: The query images of each class. With `None`, the smallest class decides, up to `max_queries`.
        max_support: The largest support budget.
        max_support_per_class: The most that one class adds to the budget. The class may still get more shots.
        min_log_weight, max_log_weight: The range of the random alpha_c in `share_shots`.
        min_class_size: Classes with fewer images are never drawn.
        ignore_hierarchy: Whether to draw from all classes, even if the image set has a `Hierarchy`.
        ignore_hierarchy_probability: The probability that one episode ignores the hierarchy.
        dirichlet: If set, the ways x queries query images are shared unevenly among the classes. The proportions come
            from a symmetric Dirichlet distribution with this concentration. Veilleux et al. (2021) use 2.
    """

    ways: int | None = None
    shots: int | tuple[int, int] | None = None
    queries: int | None = None
    min_ways: int = 5
    max_ways: int = 50
    max_queries: int = 10
    max_support: int = 500
    max_support_per_class: int = 100
    min_log_weight: float = math.log(0.5)
    max_log_weight: float = math.log(2)
    min_class_size: int = 0
    ignore_hierarchy: bool = False
    ignore_hierarchy_probability: float = 0.0
    dirichlet: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _python_value(getattr(self, field.name)))
        self._check_counts()
        check_choice("ignore_hierarchy", self.ignore_hierarchy, (False, True))
        if self.ignore_hierarchy_probability != 1:
            check_number("ignore_hierarchy_probability", self.ignore_hierarchy_probability, zero=True, below=1)
        if self.dirichlet is not None:
            check_number("dirichlet", self.dirichlet, below=1e9)
            object.__setattr__(self, "dirichlet", float(self.dirichlet))
        low, high = self.min_log_weight, self.max_log_weight
        if not (isinstance(low, Real) and isinstance(high, Real) and -100 <= low <= high <= 100):
            raise ValueError(f"The log weights must be in order, from -100 to 100, not {low!r} and {high!r}.")

    def _check_counts(self) -> None:
        if self.ways is not None:
            check_integer("ways", self.ways, 2)
        if isinstance(self.shots, tuple) and len(self.shots) == 2:
            fewest, most = self.shots
            check_integer("the fewest shots", fewest)
            check_integer("the most shots", most, fewest)
        elif self.shots is not None:
            check_integer("shots", self.shots)
        if self.queries is not None:
            check_integer("queries", self.queries)
        for name in ("min_ways", "max_queries", "max_support", "max_support_per_class"):
            check_integer(name, getattr(self, name))
        check_integer("max_ways", self.max_ways, self.min_ways if self.ways is None else 1)
        check_integer("min_class_size", self.min_class_size, 0)

    @property
    def shot_range(self) -> tuple[int, int] | None:
        """The fewest and the most shots, or `None` if the classes share a budget."""
        if isinstance(self.shots, int):
            return self.shots, self.shots
        return self.shots

    def recorded(self) -> dict[str, Any]:
        """The fields, as files store and hash them."""
        settings = asdict(self)
        if self.dirichlet is None:  # the first release had no such field, and its hashes must stay valid
            del settings["dirichlet"]
        return settings

    @property
    def title(self) -> str:
        """A name such as "official" or "5-way 1-shot", followed by every setting that is unusual for that name."""
        settings = asdict(self)
        dirichlet = settings.pop("dirichlet")
        if self.ways and self.shot_range:
            fewest, most = self.shot_range
            shots = str(most) if fewest == most else f"{fewest} to {most}"
            name = f"{self.ways}-way {shots}-shot"
            usual = settings | {"queries": _FIXED_QUERIES, "min_class_size": 0}  # only these two are worth showing
        else:
            name = "official"
            usual = asdict(Protocol())
        parts = [name, *(f"{key}={value}" for key, value in settings.items() if value != usual[key])]
        if dirichlet:
            parts.append(f"Dirichlet({dirichlet:g}) queries")
        return ", ".join(parts)


def _python_value(value: Any) -> Any:
    """Turn NumPy's numbers, which JSON would store as text, into Python's, and the lists of JSON into tuples."""
    if isinstance(value, list | tuple):
        return tuple(map(_python_value, value))
    return value.item() if isinstance(value, np.generic) else value


def default_protocol(
    images: ImageSet,
    ways: int | None = None,
    shots: int | tuple[int, int] | None = None,
    queries: int | None = None,
    sampler: str = "auto",
    **other_fields: Any,
) -> Protocol:
    """Complete the user's settings to a `Protocol` for `images`.

    Args:
        sampler: What happens to the counts that are `None`. "official" draws them, as Meta-Dataset does. "fixed" uses
            5 ways, 5 shots and 15 queries, and ignores hierarchies. "auto" means "official" if `images` are
            Meta-Dataset records and no count is given, and "fixed" otherwise.
        other_fields: Any other fields of `Protocol`.
    """
    check_choice("sampler", sampler, ("auto", "official", "fixed"))
    field_names = [field.name for field in fields(Protocol)]
    for name in other_fields:
        if name not in field_names:
            raise unknown("protocol field", name, field_names)
    no_counts = ways is None and shots is None and queries is None
    if sampler == "official" or (sampler == "auto" and images.official and no_counts):
        return Protocol(ways, shots, queries, **other_fields)
    ways = _FIXED_WAYS if ways is None else ways
    shots = _FIXED_SHOTS if shots is None else shots
    queries = _FIXED_QUERIES if queries is None else queries
    other_fields = {"min_ways": ways, "max_ways": ways, "ignore_hierarchy": True, **other_fields}
    return Protocol(ways, shots, queries, **other_fields)


@dataclass(frozen=True)
class Episode:
    """The ids of an episode's images, sorted by target. Target t stands for the class `classes[t]` of the image set."""

    classes: tuple[int, ...]
    support: tuple[ImageId, ...]
    query: tuple[ImageId, ...]
    support_targets: tuple[int, ...]
    query_targets: tuple[int, ...]


class EpisodeSampler:
    """`sampler[index]` draws an episode. Episodes can be drawn in any order and in any process.

    The random numbers of an episode depend only on the seed, the name and split of the image set, and the index.
    Each image is drawn uniformly from its whole class, and no image is in both the support set and the queries.
    """

    def __init__(self, images: ImageSet, protocol: Protocol, seed: int = 0) -> None:
        check_integer("seed", seed, 0)
        self.images = images
        self.protocol = protocol
        self.seed = int(seed)
        self._set_name = f"{images.name} ({images.split} split)"
        self._sizes = [int(size) for size in images.class_sizes]
        self._classes = [label for label, size in enumerate(self._sizes) if size >= protocol.min_class_size]
        self._check_enough_classes(protocol.min_ways)
        self._hierarchy = None if protocol.ignore_hierarchy else images.hierarchy
        self._groups = self._usable_groups()

    def __getitem__(self, index: int) -> Episode:
        check_integer("episode index", index, 0)
        rng = self._generator(int(index))
        classes = self._draw_classes(rng)
        shots, queries = self._draw_counts(rng, classes)

        support: list[ImageId] = []
        query: list[ImageId] = []
        for label, shot_count, query_count in zip(classes, shots, queries, strict=True):
            positions = rng.sample(range(self._sizes[label]), shot_count + query_count)
            support += [ImageId(label, position) for position in positions[:shot_count]]
            query += [ImageId(label, position) for position in positions[shot_count:]]
        targets = {label: target for target, label in enumerate(classes)}
        return Episode(
            classes=tuple(classes),
            support=tuple(support),
            query=tuple(query),
            support_targets=tuple(targets[image.label] for image in support),
            query_targets=tuple(targets[image.label] for image in query),
        )

    def shapes(self, episodes: int) -> Iterator[tuple[int, int]]:
        """Yield (support images, ways) for the first `episodes` episodes, or only once if that is always the same.

        This raises the errors that drawing the episodes would raise, so a caller can check them before any work.
        """
        is_fixed = self.protocol.ways is not None and isinstance(self.protocol.shots, int)
        if is_fixed and min(self._sizes) >= sum(self._needed_per_class()):
            episodes = 1
        for index in range(episodes):
            rng = self._generator(index)
            classes = self._draw_classes(rng)
            shots, _ = self._draw_counts(rng, classes)
            yield sum(shots), len(classes)

    def _generator(self, index: int) -> random.Random:
        return random.Random(int(digest(self.seed, self.images.name, self.images.split, index), 16))

    def _draw_classes(self, rng: random.Random) -> list[int]:
        protocol = self.protocol
        candidates = self._classes
        if self._hierarchy is not None and rng.random() >= protocol.ignore_hierarchy_probability:
            candidates = rng.choice(self._groups)
            if self._hierarchy.kind == "dag":  # the episode takes all classes below the node, up to max_ways
                return rng.sample(candidates, min(protocol.max_ways, len(candidates)))
        ways = protocol.ways
        if ways is None:
            ways = rng.randint(protocol.min_ways, min(protocol.max_ways, len(candidates)))
        self._check_enough_classes(ways)
        return rng.sample(candidates, ways)

    def _draw_counts(self, rng: random.Random, classes: list[int]) -> tuple[list[int], list[int]]:
        """Return the number of support images and the number of query images of each class."""
        self._check_enough_images(classes)
        protocol = self.protocol
        sizes = [self._sizes[label] for label in classes]
        if protocol.shot_range is None:
            per_class = protocol.queries or min(protocol.max_queries, min(sizes) // 2)
            shots = self._draw_uneven_shots(rng, sizes, per_class)
        else:
            fewest, most = protocol.shot_range
            per_class = protocol.queries or min(protocol.max_queries, min(sizes) - most)
            shots = [rng.randint(fewest, most)] * len(classes)
        if protocol.dirichlet is None:
            return shots, [per_class] * len(classes)

        weights = [rng.gammavariate(protocol.dirichlet, 1) for _ in classes]  # normalised, these are Dirichlet
        available = [size - shot_count for size, shot_count in zip(sizes, shots, strict=True)]
        return shots, share_queries(per_class * len(classes), weights, available)

    def _draw_uneven_shots(self, rng: random.Random, sizes: list[int], queries_per_class: int) -> list[int]:
        protocol = self.protocol
        if protocol.max_support < len(sizes):
            raise ValueError(f"max_support is {protocol.max_support}, too few for {len(sizes)} ways. Raise it.")
        remaining = [size - queries_per_class for size in sizes]
        beta = rng.random()
        alphas = [rng.uniform(protocol.min_log_weight, protocol.max_log_weight) for _ in sizes]
        return share_shots(sizes, remaining, support_budget(remaining, beta, protocol), alphas)

    def _usable_groups(self) -> list[list[int]]:
        """The hierarchy's groups that an episode may be drawn from, without the classes that are too small."""
        if self._hierarchy is None:
            return []
        where, min_ways = self._set_name, self.protocol.min_ways
        remedy = "Ignore the hierarchy (ignore_hierarchy), as the fixed sampler does."
        if self.protocol.ways is not None:
            raise ValueError(f"The hierarchy of {where} decides the ways, so they cannot be fixed. {remedy}")
        large_enough = set(self._classes)
        groups = [[label for label in group if label in large_enough] for group in self._hierarchy.groups]

        if self._hierarchy.kind == "dag":
            groups = [group for group in groups if min_ways <= len(group) <= _MAX_LEAVES]
            if not groups:
                raise DataError(f"No node of {where} spans {min_ways} to {_MAX_LEAVES} classes. {remedy}")
            return groups

        if len(large_enough) < len(self._sizes):
            raise ValueError(f"min_class_size cannot leave classes out of the alphabets of {where}. {remedy}")
        fewest = min(map(len, groups))
        if fewest < min_ways:
            raise DataError(f"An alphabet of {where} has {fewest} classes, but an episode needs {min_ways}. {remedy}")
        return groups

    def _needed_per_class(self) -> tuple[int, int]:
        """The support images and the query images that every class of an episode must be able to give."""
        shot_range = self.protocol.shot_range
        shots = 1 if shot_range is None else max(shot_range)
        return shots, self.protocol.queries or 1

    def _check_enough_classes(self, needed: int) -> None:
        if len(self._classes) < needed:
            min_size = self.protocol.min_class_size
            classes = f"classes of {min_size} images or more" if min_size else "classes"
            raise DataError(
                f"{self._set_name} has {len(self._classes)} {classes}, "
                f"but an episode needs {needed}. Ask for fewer ways, or add classes."
            )

    def _check_enough_images(self, classes: list[int]) -> None:
        shots, queries = self._needed_per_class()
        needed = shots + queries
        smallest = min(classes, key=lambda label: self._sizes[label])
        if self._sizes[smallest] < needed:
            raise DataError(
                f"Class {self.images.class_names[smallest]!r} of {self._set_name} has {self._sizes[smallest]} images, "
                f"but an episode needs {needed} ({shots} support + {queries} query). Ask for fewer shots or queries, "
                f"add images, or leave small classes out (min_class_size {needed})."
            )


def support_budget(remaining: Sequence[int], beta: float, protocol: Protocol) -> int:
    """Return the most support images of an official episode: B = min(500, sum_c floor(beta min(100, r_c) + 1)).

    r_c = `remaining[c]` images of class c are not queries, and `beta` is uniform from 0 to 1. The numbers 500 and 100
    are the protocol's `max_support` and `max_support_per_class`.
    """
    shares = (math.floor(beta * min(protocol.max_support_per_class, count) + 1) for count in remaining)
    return min(protocol.max_support, sum(shares))


def share_shots(sizes: Sequence[int], remaining: Sequence[int], budget: int, alphas: Sequence[float]) -> list[int]:
    """Share the budget B among N classes: class c gets k_c = min(r_c, floor((B - N) w_c / sum w) + 1) shots.

    The weight of a class is its size times a random factor, w_c = `sizes[c]` exp(`alphas[c]`).
    """
    weights = [size * math.exp(alpha) for size, alpha in zip(sizes, alphas, strict=True)]
    total = math.fsum(weights)
    spare = budget - len(sizes)  # every class gets one shot first
    return [min(most, math.floor(weight / total * spare) + 1) for weight, most in zip(weights, remaining, strict=True)]


def share_queries(total: int, weights: Sequence[float], available: Sequence[int]) -> list[int]:
    """Share `total` queries in proportion to `weights`. Class c gets at most `available[c]` of them."""
    weight_sum = math.fsum(weights) or 1  # a tiny concentration can make every weight zero
    shares = [total * weight / weight_sum for weight in weights]
    counts = [min(math.floor(share), most) for share, most in zip(shares, available, strict=True)]
    for _ in range(total - sum(counts)):  # each leftover query goes to the class that is furthest below its share
        not_full = (target for target, most in enumerate(available) if counts[target] < most)
        neediest = max(not_full, key=lambda target: shares[target] - counts[target])
        counts[neediest] += 1
    return counts
