"""The arguments of `evaluate`, as a few checked values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from gemd_plugin.data.episodes import EpisodeSampler, Protocol, default_protocol
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import check_choice, check_integer, check_number, unknown
from gemd_plugin.files import PathLike

MAX_EPISODES = 1_000_000
MAX_GB = 1_000_000
MAX_TRIALS = 1_000

Counts = Protocol | Mapping[str, Any] | None


def listed(given: Any) -> list[Any]:
    """One value, or a list or tuple of them, as a list."""
    return list(given) if isinstance(given, list | tuple) else [given]


@dataclass(frozen=True)
class Sampling:
    """Which episodes are drawn from each dataset, and how their images are decoded."""

    split: str
    split_file: PathLike | None
    images_per_class: int | None
    protocols: Sequence[Counts]
    episodes: int
    seed: int
    decoding: str

    def __post_init__(self) -> None:
        check_integer("episodes", self.episodes, 1, MAX_EPISODES)
        check_choice("decoding", self.decoding, ("auto", "official", "backbone"))

    def samplers(self, images: ImageSet, *, validating: bool = False) -> list[EpisodeSampler]:
        """One for each protocol. Validation classes may be fewer than the ways, and then all of them are drawn."""
        protocols = [p if isinstance(p, Protocol) else default_protocol(images, **(p or {})) for p in self.protocols]
        most = max(2, len(images.class_names))
        if validating:
            protocols = [
                replace(p, ways=p.ways and min(p.ways, most), min_ways=min(p.min_ways, most)) for p in protocols
            ]
        return [EpisodeSampler(images, protocol, self.seed) for protocol in protocols]


@dataclass(frozen=True)
class Tuning:
    """How heads' options are chosen.

    Attributes:
        on: datasets whose validation classes decide for all. By default each dataset's own decide for it.
        trials: the most settings that one head may try.
        episodes: for each setting, on each of those datasets.
    """

    on: Any = None
    trials: int = 12
    episodes: int = 100

    def __post_init__(self) -> None:
        check_integer("the tuning's trials", self.trials, 2, MAX_TRIALS)
        check_integer("the tuning's episodes", self.episodes, 1, MAX_EPISODES)

    @classmethod
    def parse(cls, tune: bool | Mapping[str, Any]) -> "Tuning | None":
        if not isinstance(tune, Mapping):
            check_choice("tune", tune, (False, True))
            return cls() if tune else None
        known = [field.name for field in fields(cls)]
        for key in tune.keys() - set(known):
            raise unknown("key of tune", key, known)
        return cls(**tune)


@dataclass(frozen=True)
class Machine:
    """Where the work runs, what it may hold, and what it shows. None of it changes a result.

    Attributes:
        rank, world: this process's number, among those that share the episodes.
        bars, notes: whether this process shows progress bars, and remarks on what it read and chose.
    """

    device: torch.device
    rank: int
    world: int
    disk_gb: float
    memory_gb: float
    batch_size: int | None
    bars: bool
    notes: bool

    def __post_init__(self) -> None:
        check_number("disk_gb", self.disk_gb, zero=True, below=MAX_GB)
        check_number("memory_gb", self.memory_gb, zero=True, below=MAX_GB)

    @property
    def cache_gb(self) -> float:
        """The limit of each cache in memory. Without the disk, maps and descriptions share `memory_gb`."""
        return self.memory_gb if self.disk_gb else self.memory_gb / 2
