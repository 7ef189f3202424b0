"""The evaluation loop: one head, on one dataset's episodes."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.budgets import Batcher, episodes_per_batch
from gemd_plugin.contract import Support
from gemd_plugin.data.episodes import Episode
from gemd_plugin.data.source import photo_of
from gemd_plugin.describing.views import named_views
from gemd_plugin.errors import NonFiniteError
from gemd_plugin.evaluation.descriptions import Descriptions, Shown, describer_key
from gemd_plugin.evaluation.jobs import Job
from gemd_plugin.evaluation.journal import Outcome
from gemd_plugin.files import digest
from gemd_plugin.models.few_shot import FewShotModel

_CPU_SECONDS = 10  # of work in one batch, which an interruption would lose
_CPU_WORK_PER_SECOND = 2e10  # multiply-adds on one thread


class _Answer(NamedTuple):
    """An episode's logits on the CPU, and the keys of its support's and queries' content."""

    logits: Tensor
    keys: list[str]


def episode_content(episode: Episode, keys: Iterable[str]) -> str:
    """A hash of an episode's images, by the keys of its support and then of its queries, and of their classes."""
    return digest("".join(keys).encode(), episode.support_targets, episode.query_targets)


class EpisodeLoop:
    """A job's episodes. Those of a head that `batches` are gathered, whatever their ways and shots."""

    def __init__(self, job: Job, descriptions: Descriptions) -> None:
        self.job, self._descriptions = job, descriptions
        self._device, self._views = job.dataset.embedder.device, named_views(job.entrant.views)
        self._describer = describer_key(job.head)
        self.batches = Batcher(self._batch_size(), "episode", "Ask for fewer ways or shots, or lower --memory-gb.")

    def outcomes(self, indices: Iterable[int]) -> Iterator[Outcome]:
        return chain.from_iterable(self.batches.map(self._run, indices))

    def prepare(self, episodes: Sequence[Episode]) -> list[tuple[Tensor, str]]:
        """The description and key of each support view and query, episode by episode. Fine-tuning has none."""
        parts = [] if self.job.adapts else [part for episode in episodes for part in self._shown(episode)]
        return self._described([*chain(*parts)])

    def expected_seconds(self, episode: Episode) -> float:
        """About what a CPU needs for the episode, by the head's own count of its work; 0 where that is slight."""
        counts = len(episode.support) * len(self._views), len(episode.classes), len(episode.query)
        return self.job.head.work(*counts, self._example.shape) / _CPU_WORK_PER_SECOND / torch.get_num_threads()

    @cached_property
    def _example(self) -> Tensor:
        return self._described([(self.job.sampler[0].support[0], None)])[0][0]

    def _batch_size(self) -> int:
        """It follows from shapes and never from timings, so that a run repeats exactly."""
        if self.job.adapts or not self.job.head.abilities.batches:
            return 1
        sample = [self.job.sampler[index] for index in range(8)]
        size = self._example.nbytes * fmean(len(own.support) * len(self._views) + len(own.query) for own in sample)
        if self._device.type == "cuda":
            return episodes_per_batch(self._device, size)
        seconds = fmean(map(self.expected_seconds, sample)) * torch.get_num_threads()
        return max(1, int(min(episodes_per_batch(self._device, size), _CPU_SECONDS / (seconds or 1e-9))))

    def _run(self, indices: list[int]) -> list[Outcome]:
        episodes = [self.job.sampler[index] for index in indices]
        with torch.no_grad():
            answers, seconds = self._adapted(*episodes) if self.job.adapts else self._frozen(episodes)
        return [self._outcome(*each, seconds / len(indices)) for each in zip(indices, episodes, answers, strict=True)]

    def _shown(self, episode: Episode) -> tuple[list[Shown], list[Shown]]:
        """The support, first whole and then view by view, and the queries."""
        support = [(image, view) for view in self._views for image in episode.support]
        return support, [(image, None) for image in episode.query]

    def _described(self, shown: Sequence[Shown]) -> list[tuple[Tensor, str]]:
        return self._descriptions.get(self.job.dataset, self.job.head, self._describer, shown)

    def _frozen(self, episodes: list[Episode]) -> tuple[list[_Answer], float]:
        head, shown = self.job.head, [self._shown(episode) for episode in episodes]
        described = iter(self.prepare(episodes))
        targets = [episode.support_targets * len(self._views) for episode in episodes]
        on_device = torch.tensor([*chain(*targets)], device=self._device).split([len(own) for own in targets])
        supports, queries, keys = [], [], []
        for episode, parts, own_targets in zip(episodes, shown, on_device, strict=True):
            (support, support_keys), (query, query_keys) = (
                zip(*[next(described) for _ in part], strict=True) for part in parts
            )
            supports.append(Support(torch.stack(support), own_targets, len(episode.classes)))
            queries.append(query)
            keys.append([*support_keys[: len(episode.support)], *query_keys])
        started = self._clock()
        states = head.fit_batch(supports)
        if self._device.type == "cuda":
            logits = head.score_batch(states, [torch.stack(query) for query in queries])
        else:  # one episode's queries at a time stay in the CPU's caches
            logits = [head.score(state, torch.stack(query)) for state, query in zip(states, queries, strict=True)]
        copied = torch.cat([own.flatten() for own in logits]).cpu().split([own.numel() for own in logits])
        answers = [_Answer(flat.view(own.shape), held) for flat, own, held in zip(copied, logits, keys, strict=True)]
        return answers, time.perf_counter() - started

    def _adapted(self, episode: Episode) -> tuple[list[_Answer], float]:
        images, embedder = self.job.dataset.images, self.job.dataset.embedder
        assert embedder.backbone is not None
        (support_keys, support), (query_keys, query) = (
            embedder.pixels([photo_of(images, image)._replace(view=view) for image, view in part])
            for part in self._shown(episode)
        )
        keys = [*support_keys[: len(episode.support)], *query_keys]
        for image, key in zip(episode.support + episode.query, keys, strict=True):
            self.job.dataset.meet(image, key)
        started = self._clock()
        model = FewShotModel(embedder.backbone, self.job.head, finetune=self.job.finetune)
        tuned = model.fit_(support, episode.support_targets * len(self._views)).fitted
        # Described in parts and scored whole, since a transductive head learns from the queries together.
        parts = Batcher(embedder.batch_size).map(lambda part: tuned.describe(query[part]), range(len(query)))
        logits = tuned.head.score_described(torch.cat(list(parts))).cpu()
        return [_Answer(logits, keys)], time.perf_counter() - started

    def _outcome(self, index: int, episode: Episode, answer: _Answer, seconds: float) -> Outcome:
        logits, keys = answer
        if logits.isnan().any():
            raise NonFiniteError(
                f"The head {self.job.entrant.label} gave NaN scores in episode {index}. Check its options."
            )
        predicted = logits.argmax(1).tolist()
        right = sum(guess == target for guess, target in zip(predicted, episode.query_targets, strict=True))
        probabilities = logits.double().softmax(1).amax(1).round(decimals=4).tolist()
        support = set(keys[: len(episode.support)])
        copies = sum(key in support for key in keys[len(episode.support) :])
        content = episode_content(episode, keys)
        return Outcome(index, content, 100 * right / len(predicted), seconds, predicted, probabilities, copies)

    def _clock(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
