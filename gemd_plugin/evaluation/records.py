"""What a results file holds, as types. The same types write a file and check one that is read.

Every key has a default unless a report needs it, because older files lack the newer keys. Unknown keys are ignored.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, StrictBool

from gemd_plugin.data.episodes import Protocol
from gemd_plugin.errors import unknown
from gemd_plugin.schemas import number, validated, whole

KEY_LENGTH = 8
"""The number of hexadecimal digits that `episode_keys` holds for each episode."""


def _text_as_count(value: Any) -> Any:
    """Earlier releases wrote a count as text if it was given as a NumPy integer."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _read_protocol(entries: Any) -> Protocol | None:
    if not entries:
        return None
    known = [setting.name for setting in fields(Protocol)]
    for key in validated(dict[str, Any], entries, "protocol"):
        if key not in known:  # if it were ignored, a report would mix two protocols
            raise unknown("protocol field", key, known)
    return Protocol(**{key: _text_as_count(value) for key, value in entries.items()})


_Count = Annotated[int, whole(0), BeforeValidator(_text_as_count)]
_Percent = Annotated[float, number(ge=0, le=100)]
_StoredProtocol = Annotated[Protocol, PlainValidator(_read_protocol), PlainSerializer(Protocol.recorded)]


@dataclass(frozen=True, kw_only=True)
class BackboneRecord:
    """The model that made the maps. It is part of a file's settings, and a row of ready features has its own.

    Attributes:
        weights: A hash of the backbone's weights.
        checkpoint: The checkpoint's metadata, if there was a checkpoint.
        pretrained_weights: The full name of the published weights that were loaded, such as "resnet18.a1_in1k".
    """

    backbone: str | None = None
    backbone_config: dict[str, Any] | None = None
    weights: str | None = None
    checkpoint: dict[str, Any] | None = None
    pretrained_weights: str | None = None
    image_size: _Count | None = None

    def __post_init__(self) -> None:
        validated(list[Any], (self.checkpoint or {}).get("training_data") or [], "checkpoint.training_data")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The other settings that all rows of a file share."""

    split: str = "test"
    episodes: _Count | None = None
    seed: _Count | None = None
    images_per_class: _Count | None = None
    finetune: dict[str, Any] | None = None
    device: str | None = None
    version: str | None = None


@dataclass(frozen=True)
class TuningTrial:
    """The options that differed from the defaults, and the mean accuracy on validation episodes."""

    options: dict[str, Any]
    mean: _Percent


@dataclass(frozen=True)
class TuningData:
    dataset: str
    split: str
    protocol: _StoredProtocol


@dataclass(frozen=True, kw_only=True)
class TuningRecord:
    """The options that tuning chose for one row, and how it chose them."""

    chosen: dict[str, Any] = field(default_factory=dict)
    summary: str | None = None
    budget: dict[str, _Count] = field(default_factory=dict)
    on: list[TuningData] = field(default_factory=list)
    trials: list[TuningTrial] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ResultRow:
    """One head on one dataset under one protocol.

    Attributes:
        stated_mean: The file's "mean". A report computes every statistic from `accuracies` instead.
        data_fingerprint: A hash of the classes' names and sizes, a sample of the images, and the size of each file.
        seconds_per_episode: The time to fit and score. Episodes during which the backbone worked ahead do not count.
        skipped_rows: The number of bad rows of the dataset's table that were left out.
        unofficial_split: Whether the records bear the name of a dataset of Meta-Dataset, but have another split.
        classes_fingerprint: A hash of the classes' names and sizes, which the features of any model share.
        untrained_weights: The names of the head's weights that no checkpoint had trained.
        newer_options: The options in which the head departs from its `former_defaults`.
        former_episodes_fingerprint: What the first release stored as `episodes_fingerprint` for these episodes.
        episode_keys: A short hash of each episode's images, joined together.
        copied_queries: The number of queries that were copies of a support image of their episode.
        accuracies: In percent, one for each episode.
    """

    dataset: str
    head: str
    stated_mean: Annotated[Any, Field(alias="mean")] = None
    ci95: float | None = None
    split: str = "test"
    split_file: str | None = None
    skipped_rows: _Count = 0
    unofficial_split: StrictBool = False
    classes_fingerprint: str | None = None
    protocol: _StoredProtocol | None = None
    preprocessing: dict[str, Any] | None = None
    options: dict[str, Any] | None = None
    finetune: dict[str, Any] | None = None
    views: list[str] = field(default_factory=list)
    transductive: StrictBool = False
    untrained_weights: list[str] = field(default_factory=list)
    newer_options: list[str] = field(default_factory=list)
    tuning_record: Annotated[TuningRecord | None, Field(alias="tuning")] = None
    data_fingerprint: str | None = None
    episodes_fingerprint: str | None = None
    former_episodes_fingerprint: str | None = None
    episode_keys: str = ""
    copied_queries: _Count = 0
    seconds_per_episode: float | None = None
    accuracies: Annotated[list[_Percent], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class Result(ResultRow, RunRecord, BackboneRecord):
    """A row together with the settings of its file. Where both have a key, the row's value counts.

    Attributes:
        origin: The name of the file.
        name, published: The row's display name in an experiment, and that experiment's published tables.
        arguments, unrecorded, command, versions: See `invocation`.
        training_run, seed_means: Only a report sets these: the hash of one training seed's weights, and in a row that
            pools several, the mean accuracy for each such hash.
    """

    origin: str
    name: str | None = None
    published: list[str] = field(default_factory=list)
    arguments: dict[str, Any] | None = None
    unrecorded: list[str] = field(default_factory=list)
    command: str | None = None
    versions: dict[str, str] | None = None
    training_run: str | None = None
    seed_means: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, row: Mapping[str, Any], settings: Mapping[str, Any], origin: str) -> "Result":
        """Raises a ValueError that names the bad key. A null counts as a missing key."""
        entries = {**settings, **row, "origin": origin}
        return validated(cls, {key: value for key, value in entries.items() if value is not None})

    @cached_property
    def mean(self) -> float:
        return statistics.fmean(self.accuracies)

    @property
    def training_data(self) -> tuple[str, ...]:
        """The datasets that the checkpoint was trained on."""
        return tuple(map(str, (self.checkpoint or {}).get("training_data") or ()))

    @property
    def tuning(self) -> str | None:
        """The budget and the data with which the options were chosen, in words. It is `None` without tuning."""
        return None if self.tuning_record is None else self.tuning_record.summary

    def same_episodes(self, other: "Result") -> bool:
        """Whether the two saw the same images, in the episodes that both of them ran."""
        shared = min(len(self.episode_keys), len(other.episode_keys))
        if self.episode_keys[:shared] != other.episode_keys[:shared]:
            return False
        return (self.episodes_fingerprint or self.origin) == (other.episodes_fingerprint or other.origin)
