"""Meta-Dataset's episode sampler (Triantafillou et al. 2020), of which N-way K-shot is a special case."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any

from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError, check_choice, check_integer, check_number, unknown
from gemd_plugin.files import digest

_MAX_LEAVES = 392  # an ontology node that spans more classes than this is never drawn


@dataclass(frozen=True)
class Protocol:
    """How episodes are drawn. A count left as `None` follows the official rule; the defaults are official.

    `shots` may be an inclusive range, from which each episode draws one number. `queries` counts per class.
    `max_support_per_class` limits what a class adds to the support budget, not the shots it receives.
    With `dirichlet`, the classes share all those queries in proportions drawn from a symmetric Dirichlet
    distribution of that concentration; Veilleux et al. (2021) take 2.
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
        if self.ways is not None:
            check_integer("ways", self.ways, 2)
        if isinstance(self.shots, list | tuple) and len(self.shots) == 2:
            object.__setattr__(self, "shots", tuple(self.shots))  # JSON and YAML give a list
            check_integer("the fewest shots", self.shots[0])
            check_integer("the most shots", self.shots[1], self.shots[0])
        elif self.shots is not None:
            check_integer("shots", self.shots)
        if self.queries is not None:
            check_integer("queries", self.queries)
        for name in ("min_ways", "max_queries", "max_support", "max_support_per_class"):
            check_integer(name, getattr(self, name))
        check_integer("max_ways", self.max_ways, self.min_ways if self.ways is None else 1)
        check_integer("min_class_size", self.min_class_size, 0)
        check_choice("ignore_hierarchy", self.ignore_hierarchy, (False, True))
        if self.ignore_hierarchy_probability != 1:
            check_number("ignore_hierarchy_probability", self.ignore_hierarchy_probability, zero=True, below=1)
        if self.dirichlet is not None:
            check_number("dirichlet", self.dirichlet, below=1e9)
            object.__setattr__(self, "dirichlet", float(self.dirichlet))
        low, high = self.min_log_weight, self.max_log_weight
        if not (isinstance(low, Real) and isinstance(high, Real) and -100 <= low <= high <= 100):
            raise ValueError(f"The log weights must be in order, from -100 to 100, not {low!r} and {high!r}.")

    @property
    def shot_range(self) -> tuple[int, int] | None:
        return self.shots if self.shots is None or isinstance(self.shots, tuple) else (self.shots, self.shots)

    def recorded(self) -> dict[str, Any]:
        """The fields, as files hold and hash them. Even queries go unsaid, as they did before they were a choice."""
        return {key: value for key, value in asdict(self).items() if key != "dirichlet" or value}

    @property
    def title(self) -> str:
        """Such as "official" or "5-way 1-shot", followed by every setting that is not the usual one."""
        name, usual, own = "official", asdict(Protocol()), self.recorded()
        if self.ways and self.shot_range:
            name = f"{self.ways}-way {' to '.join(map(str, dict.fromkeys(self.shot_range)))}-shot"
            usual.update(own, queries=15, min_class_size=0)  # the official rule's constants play no part
        uneven = [f"Dirichlet({own.pop('dirichlet'):g}) queries"] if self.dirichlet else []
        return ", ".join([name, *(f"{key}={value}" for key, value in own.items() if value != usual[key]), *uneven])


@dataclass(frozen=True)
class Episode:
    """Images by id, grouped by class. Target t stands for class `classes[t]` of the image set."""

    classes: tuple[int, ...]
    support: tuple[ImageId, ...]
    query: tuple[ImageId, ...]
    support_targets: tuple[int, ...]
    query_targets: tuple[int, ...]


def default_protocol(
    images: ImageSet,
    ways: int | None = None,
    shots: int | tuple[int, int] | None = None,
    queries: int | None = None,
    sampler: str = "auto",
    **other_fields: Any,
) -> Protocol:
    """The protocol that a user means.

    "official" draws every count that is not given, as Meta-Dataset does. "fixed" takes 5 ways, 5 shots and
    15 queries for those, and ignores hierarchies. "auto" is "official" for records when no count is given,
    and otherwise "fixed".
    """
    check_choice("sampler", sampler, ("auto", "official", "fixed"))
    known = [field.name for field in fields(Protocol)]
    for name in other_fields:
        if name not in known:
            raise unknown("protocol field", name, known)
    if sampler == "official" or (sampler == "auto" and images.official and (ways, shots, queries) == (None,) * 3):
        return Protocol(ways, shots, queries, **other_fields)
    ways = 5 if ways is None else ways
    fixed = {"min_ways": ways, "max_ways": ways, "ignore_hierarchy": True, **other_fields}
    return Protocol(ways, 5 if shots is None else shots, 15 if queries is None else queries, **fixed)


def support_budget(remaining: Sequence[int], beta: float, protocol: Protocol) -> int:
    """B = min(500, sum_c floor(beta min(100, r_c) + 1)), where r_c images of class c are not queries."""
    shares = (math.floor(beta * min(protocol.max_support_per_class, count) + 1) for count in remaining)
    return min(protocol.max_support, sum(shares))


def share_shots(sizes: Sequence[int], remaining: Sequence[int], budget: int, alphas: Sequence[float]) -> list[int]:
    """k_c = min(r_c, floor((B - N) w_c / sum w) + 1), with w_c = n_c exp(alpha_c)."""
    weights = [size * math.exp(alpha) for size, alpha in zip(sizes, alphas, strict=True)]
    total, spare = math.fsum(weights), budget - len(sizes)
    return [min(most, math.floor(weight / total * spare) + 1) for weight, most in zip(weights, remaining, strict=True)]


def share_queries(total: int, weights: Sequence[float], room: Sequence[int]) -> list[int]:
    """`total` in proportion to `weights`, by largest remainders. What a class has no `room` for goes to the others."""
    shares = [total * weight / (math.fsum(weights) or 1) for weight in weights]
    counts = [min(math.floor(share), most) for share, most in zip(shares, room, strict=True)]
    for _ in range(total - sum(counts)):
        free = (place for place, most in enumerate(room) if counts[place] < most)
        counts[max(free, key=lambda place: shares[place] - counts[place])] += 1
    return counts


class EpisodeSampler:
    """`sampler[index]` is a function of the seed, the set's name and split, and the index alone.

    Every image is drawn uniformly from its whole class, and none is both support and query.
    """

    def __init__(self, images: ImageSet, protocol: Protocol, seed: int = 0) -> None:
        check_integer("seed", seed, 0)
        self.images, self.protocol, self.seed = images, protocol, int(seed)
        self._where = f"{images.name} ({images.split} split)"
        self._classes = [label for label, size in enumerate(images.class_sizes) if size >= protocol.min_class_size]
        self._require_classes(protocol.min_ways)
        self._hierarchy = None if protocol.ignore_hierarchy else images.hierarchy
        self._groups = self._eligible_groups()

    def __getitem__(self, index: int) -> Episode:
        check_integer("episode index", index, 0)
        rng, classes, sizes, shots, each = self._outline(int(index))
        queries = [each] * len(classes)
        if alpha := self.protocol.dirichlet:
            room = [size - count for size, count in zip(sizes, shots, strict=True)]
            queries = share_queries(sum(queries), [rng.gammavariate(alpha, 1) for _ in classes], room)
        support: list[ImageId] = []
        query: list[ImageId] = []
        for label, size, count, asked in zip(classes, sizes, shots, queries, strict=True):
            drawn = [ImageId(label, position) for position in rng.sample(range(size), count + asked)]
            support += drawn[:count]
            query += drawn[count:]
        targets = {label: target for target, label in enumerate(classes)}
        return Episode(
            classes=tuple(classes),
            support=tuple(support),
            query=tuple(query),
            support_targets=tuple(targets[image.label] for image in support),
            query_targets=tuple(targets[image.label] for image in query),
        )

    def shapes(self, episodes: int) -> Iterator[tuple[int, int]]:
        """The support's size and the ways of the first episodes. It raises whatever drawing one of them would."""
        protocol = self.protocol
        needed = (protocol.shot_range or (1, 1))[1] + (protocol.queries or 1)
        alike = protocol.ways and isinstance(protocol.shots, int) and min(self.images.class_sizes) >= needed
        for index in range(1 if alike else episodes):
            _, classes, _, shots, _ = self._outline(index)
            yield sum(shots), len(classes)

    def _outline(self, index: int) -> tuple[random.Random, list[int], list[int], list[int], int]:
        """An episode's generator, its classes, their sizes and shots, and the queries of each."""
        rng = random.Random(int(digest(self.seed, self.images.name, self.images.split, index), 16))
        classes = self._draw_classes(rng)
        sizes = [int(self.images.class_sizes[label]) for label in classes]
        return rng, classes, sizes, *self._draw_counts(rng, classes, sizes)

    def _require_classes(self, needed: int) -> None:
        if len(self._classes) < needed:
            floor = self.protocol.min_class_size
            kind = f"classes of {floor} images or more" if floor else "classes"
            raise DataError(
                f"{self._where} has {len(self._classes)} {kind}, "
                f"but an episode needs {needed}. Ask for fewer ways, or add classes."
            )

    def _eligible_groups(self) -> list[list[int]]:
        if self._hierarchy is None:
            return []
        protocol, surviving = self.protocol, set(self._classes)
        remedy = "Ignore the hierarchy (ignore_hierarchy), as the fixed sampler does."
        if protocol.ways is not None:
            raise ValueError(f"The hierarchy of {self._where} decides the ways, so they cannot be fixed. {remedy}")
        groups = [[label for label in group if label in surviving] for group in self._hierarchy.groups]
        if self._hierarchy.kind == "dag":
            groups = [group for group in groups if protocol.min_ways <= len(group) <= _MAX_LEAVES]
            if not groups:
                raise DataError(
                    f"No node of {self._where} spans {protocol.min_ways} to {_MAX_LEAVES} classes. {remedy}"
                )
        elif len(surviving) < len(self.images.class_sizes):
            raise ValueError(f"min_class_size cannot leave classes out of the alphabets of {self._where}. {remedy}")
        elif (fewest := min(map(len, groups))) < protocol.min_ways:
            raise DataError(
                f"An alphabet of {self._where} has {fewest} classes, but an episode needs {protocol.min_ways}. {remedy}"
            )
        return groups

    def _draw_classes(self, rng: random.Random) -> list[int]:
        protocol, pool = self.protocol, self._classes
        if self._hierarchy is not None and rng.random() >= protocol.ignore_hierarchy_probability:
            pool = rng.choice(self._groups)
            if self._hierarchy.kind == "dag":
                return rng.sample(pool, min(protocol.max_ways, len(pool)))
        ways = protocol.ways or rng.randint(protocol.min_ways, min(protocol.max_ways, len(pool)))
        self._require_classes(ways)
        return rng.sample(pool, ways)

    def _draw_counts(self, rng: random.Random, classes: list[int], sizes: list[int]) -> tuple[list[int], int]:
        """The shots of each class, and the queries that every class gets."""
        protocol, smallest = self.protocol, min(sizes)
        shot_range = protocol.shot_range
        most_shots, fewest_queries = shot_range[1] if shot_range else 1, protocol.queries or 1
        if smallest < (needed := most_shots + fewest_queries):
            name = self.images.class_names[classes[sizes.index(smallest)]]
            raise DataError(
                f"Class {name!r} of {self._where} has {smallest} images, but an episode needs {needed} "
                f"({most_shots} support + {fewest_queries} query). Ask for fewer shots or queries, add "
                f"images, or leave small classes out (min_class_size {needed})."
            )
        if shot_range:
            queries = protocol.queries or min(protocol.max_queries, smallest - most_shots)
            return [rng.randint(*shot_range)] * len(sizes), queries
        if protocol.max_support < len(sizes):
            raise ValueError(f"max_support is {protocol.max_support}, too few for {len(sizes)} ways. Raise it.")
        queries = protocol.queries or min(protocol.max_queries, smallest // 2)
        remaining = [size - queries for size in sizes]
        budget = support_budget(remaining, rng.random(), protocol)
        alphas = [rng.uniform(protocol.min_log_weight, protocol.max_log_weight) for _ in sizes]
        return share_shots(sizes, remaining, budget, alphas), queries
