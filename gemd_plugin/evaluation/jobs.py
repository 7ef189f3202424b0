"""An entrant is a head that takes part in the comparison. A job is its work on one dataset under one protocol."""

import uuid
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gemd_plugin.assembly import assemble_head
from gemd_plugin.contract import Head
from gemd_plugin.data.episodes import EpisodeSampler
from gemd_plugin.describing.fingerprints import fingerprint
from gemd_plugin.describing.views import named_views
from gemd_plugin.evaluation.evaluated_sets import EvaluatedSet
from gemd_plugin.evaluation.sets import listed
from gemd_plugin.files import digest
from gemd_plugin.finetuning.settings import FineTuning, parse_finetuning
from gemd_plugin.schemas import without_numpy
from gemd_plugin.specs import Spec, parse_spec
from gemd_plugin.version import __version__


@dataclass(frozen=True)
class Entrant:
    """A head, with the fine-tuning and the views that it runs with.

    Attributes:
        label: Its name in the results, as the user typed it.
        views: The kinds of further views that each support image gets.
        trained_head: The head that was trained with the backbone. A spec inherits from it.
        warned: The warnings that were given about this head. Each job makes the head anew, and would repeat them.
    """

    label: str
    head: Spec | Head
    finetune: FineTuning | None
    views: tuple[str, ...]
    trained_head: Head | None
    warned: set[str] = field(default_factory=set)

    def with_options(self, options: Mapping[str, Any]) -> "Entrant":
        """The same entrant with options that tuning has picked. Its label stays."""
        assert isinstance(self.head, Spec)
        return replace(self, head=self.head.with_options(options))

    def job(self, dataset: EvaluatedSet, sampler: EpisodeSampler, *, warn: bool = True) -> "EvaluationJob":
        """Make the job for these episodes. It gets its own copy of the head."""
        embedder, source = dataset.embedder, dataset.source
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            head = assemble_head(self.head, source, self.trained_head)
        if warn:
            self._warn_once(caught)
        embedder.wanted_stages.update(head.stages)
        return EvaluationJob(self, dataset, sampler, head.to(embedder.device).eval())

    def _warn_once(self, caught: Sequence[warnings.WarningMessage]) -> None:
        for warning in caught:
            text = str(warning.message).replace(str(self.head), "")  # tuned options do not make a warning new
            if text not in self.warned:
                self.warned.add(text)
                warnings.warn(warning.message, stacklevel=3)


def make_entrants(heads: Any, finetune: Any, views: Sequence[str], trained_head: Head | None) -> list[Entrant]:
    """Make an entrant of each head with each fine-tuning. See `evaluate` for the arguments."""
    named_views(views)  # refuses unknown names
    if not listed(finetune):
        raise ValueError("finetune is an empty list. Give None to run without fine-tuning.")
    entrants = []
    for label, head in _labelled_heads(heads, trained_head):
        warned: set[str] = set()
        for strategy in listed(finetune):
            finetuning = without_numpy(parse_finetuning(strategy))
            parts = [label]
            if finetuning is not None:
                parts.append(strategy if isinstance(strategy, str) else finetuning.strategy)
            if views:
                parts.append(f"views:{','.join(views)}")
            entrants.append(Entrant("+".join(parts), head, finetuning, tuple(views), trained_head, warned))
    return entrants


def _labelled_heads(heads: Any, trained_head: Head | None) -> list[tuple[str, Spec | Head]]:
    if isinstance(heads, Mapping):
        pairs = list(heads.items())
    elif isinstance(heads, str | Head):
        pairs = [(heads, heads)]
    elif heads:
        pairs = [(text, text) for text in heads]
    elif trained_head is None:
        pairs = [("gemd_t", "gemd_t")]
    elif trained_head.name is None:  # a user's module
        pairs = [("trained", trained_head)]
    else:
        pairs = [(trained_head.name, trained_head.name)]
    if not all(isinstance(label, str) and isinstance(head, str | Head) for label, head in pairs):
        raise ValueError('heads must be names, or modules by label, as in {"mine": head}.')
    return [(label, parse_spec(head) if isinstance(head, str) else head) for label, head in pairs]


@dataclass(frozen=True, eq=False)
class EvaluationJob:
    """One entrant on the episodes of one sampler. It gives one row of the results."""

    entrant: Entrant
    dataset: EvaluatedSet
    sampler: EpisodeSampler
    head: Head

    @property
    def title(self) -> str:
        protocol = [self.sampler.protocol.title] if len(self.dataset.samplers) > 1 else []
        return " ".join([self.dataset.images.name, *protocol, self.entrant.label])

    @property
    def finetune(self) -> FineTuning | None:
        """The entrant's fine-tuning, with the head's defaults filled in."""
        return None if self.entrant.finetune is None else self.entrant.finetune.for_head(self.head)

    @property
    def trains_backbone(self) -> bool:
        """Whether the backbone is fine-tuned on each episode. Then no maps or descriptions can be cached."""
        return self.entrant.finetune is not None and self.entrant.finetune.strategy != "frozen"

    def check(self, episodes: int) -> None:
        """Raise now what one of the episodes would raise, perhaps after hours."""
        needs_pictures = self.trains_backbone or self.entrant.views or self.head.views is not None
        if needs_pictures and self.dataset.embedder.backbone is None:
            raise ValueError(
                f"{self.entrant.label} works on pictures, but {self.dataset.images.name} holds ready features. Give "
                "the images, or leave out fine-tuning, views and heads that crop."
            )
        views = len(named_views(self.entrant.views))
        for support, ways in self.sampler.shapes(episodes):
            self.head.check_support(support * views, ways)

    def conditions(self) -> dict[str, Any]:
        """The settings of this job, as fields of `ResultRow`."""
        images, embedder = self.dataset.images, self.dataset.embedder
        return {
            "dataset": images.name,
            "head": self.entrant.label,
            "split": images.split,
            "split_file": Path(images.split_file).name if images.split_file else None,
            "protocol": self.sampler.protocol,
            "preprocessing": None if embedder.backbone is None else asdict(embedder.preprocessing),
            "options": self.head.options,
            "finetune": None if self.finetune is None else asdict(self.finetune),
            "views": list(self.entrant.views),
            "transductive": self.head.transductive,
        }

    @cached_property
    def key(self) -> str:
        """A hash of all that the answers depend on, except the images. Each finished episode has a hash of those."""
        head = fingerprint(self.head) or uuid.uuid4().hex  # a head that cannot be hashed never resumes
        return digest(self.conditions(), self.sampler.seed, self.dataset.embedder.identity(), head, __version__)
