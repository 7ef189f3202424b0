"""Who competes, and one competitor's work on one dataset under one protocol."""

import copy
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gemd_plugin.assembly import assemble_head
from gemd_plugin.contract import Head
from gemd_plugin.data.episodes import EpisodeSampler
from gemd_plugin.describing.fingerprints import fingerprint
from gemd_plugin.describing.views import named_views
from gemd_plugin.evaluation.datasets import Dataset
from gemd_plugin.evaluation.settings import listed
from gemd_plugin.files import digest
from gemd_plugin.finetuning.finetune import FineTuning, parse_finetuning
from gemd_plugin.version import __version__


@dataclass(frozen=True)
class Entrant:
    """A head, by spec or as a module, with what is done beside fitting it.

    Attributes:
        views: the kinds of further views that each support image gets.
        trained: the head that came with the backbone, from which a spec inherits.
    """

    label: str
    head: str | Head
    finetune: FineTuning | None
    views: tuple[str, ...]
    trained: Head | None

    def job(self, dataset: Dataset, sampler: EpisodeSampler) -> "Job":
        """Its work on these episodes, with a head of its own."""
        head = (
            copy.deepcopy(self.head)
            if isinstance(self.head, Head)
            else assemble_head(self.head, dataset.source, self.trained)
        )
        dataset.embedder.wanted.update(head.stages)
        return Job(self, dataset, sampler, head.to(dataset.embedder.device).eval())

    def given(self, options: Mapping[str, Any]) -> "Entrant":
        """The same entrant with further options in its spec."""
        if not options:
            return self
        spec, added = str(self.head), ",".join(f"{name}={value}".replace(" ", "") for name, value in options.items())
        return replace(self, head=f"{spec}{',' if ':' in spec else ':'}{added}")


def entrants(heads: Any, finetune: Any, views: Sequence[str], trained: Head | None) -> list[Entrant]:
    """Every head under every fine-tuning."""
    if isinstance(heads, Mapping):
        named = list(heads.items())
    else:
        specs = [heads] if isinstance(heads, str) else heads or [(trained and trained.name) or "gemd_t"]
        named = [(spec, spec) for spec in specs]
    named_views(views)
    found = []
    for label, head in named:
        if not isinstance(label, str) or not isinstance(head, str | Head):
            raise ValueError('heads must be names, or modules by label, as in {"mine": head}.')
        for spec in listed(finetune):
            tuning = parse_finetuning(spec)
            parts = [label, *([] if tuning is None else [spec if isinstance(spec, str) else tuning.strategy])]
            parts += [f"views:{','.join(views)}"] if views else []
            found.append(Entrant("+".join(parts), head, tuning, tuple(views), trained))
    return found


@dataclass(frozen=True, eq=False)
class Job:
    entrant: Entrant
    dataset: Dataset
    sampler: EpisodeSampler
    head: Head

    @property
    def title(self) -> str:
        protocol = [self.sampler.protocol.title] if len(self.dataset.samplers) > 1 else []
        return " ".join([self.dataset.images.name, *protocol, self.entrant.label])

    @property
    def finetune(self) -> FineTuning | None:
        return self.entrant.finetune and self.entrant.finetune.for_head(self.head)

    @property
    def adapts(self) -> bool:
        """Whether the backbone is trained on each episode, so that no map can be kept."""
        return self.entrant.finetune is not None and self.entrant.finetune.strategy != "frozen"

    def check(self, episodes: int) -> None:
        """Refuse now, rather than after hours, what some episode would run into."""
        if self.dataset.embedder.backbone is None and (
            self.adapts or self.entrant.views or self.head.views is not None
        ):
            raise ValueError(
                f"{self.entrant.label} works on pictures, but {self.dataset.images.name} holds ready features. Give "
                "the images, or leave out fine-tuning, views and heads that crop."
            )
        views = len(named_views(self.entrant.views))
        for support, ways in self.sampler.shapes(episodes):
            self.head.check_support(support * views, ways)

    def conditions(self) -> dict[str, Any]:
        """What a results file records of it."""
        images, embedder = self.dataset.images, self.dataset.embedder
        return {
            "dataset": images.name,
            "head": self.entrant.label,
            "split": images.split,
            "split_file": images.split_file and Path(images.split_file).name,
            "protocol": self.sampler.protocol.recorded(),
            "preprocessing": None if embedder.backbone is None else asdict(embedder.preprocessing),
            "options": self.head.options,
            "finetune": self.finetune and asdict(self.finetune),
            "views": list(self.entrant.views),
            "transductive": self.head.transductive,
        }

    @cached_property
    def key(self) -> str:
        """A hash of all that its answers depend on, the images aside: each finished episode holds those."""
        head = fingerprint(self.head) or uuid.uuid4().hex
        return digest(self.conditions(), self.sampler.seed, self.dataset.embedder.identity(), head, __version__)
