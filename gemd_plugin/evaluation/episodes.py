"""The evaluation loop: one head on the episodes of one dataset."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.budgets import Batcher, episodes_per_batch
from gemd_plugin.contract import Support
from gemd_plugin.data.episodes import Episode
from gemd_plugin.describing.views import named_views
from gemd_plugin.errors import NonFiniteError
from gemd_plugin.evaluation.descriptions import Described, DescriptionCache, ImageView, Request, describer_key
from gemd_plugin.evaluation.jobs import EvaluationJob
from gemd_plugin.evaluation.journal import EpisodeResult
from gemd_plugin.files import digest
from gemd_plugin.models.few_shot import FewShotModel

SAMPLED_EPISODES = 8
"""How many episodes are drawn to learn their average size."""

_MATRIX_COST = 32  # on a CPU, a description that is a matrix counts as this many times its size


class _ScoredEpisode(NamedTuple):
    """An episode's logits [Q, ways] on the CPU, and the hashes of its support images and then of its queries."""

    logits: Tensor
    keys: list[str]


class _Round(NamedTuple):
    """Episodes whose images are described together, by their indices."""

    episodes: dict[int, Episode]
    request: Request


def episode_content(episode: Episode, keys: Iterable[str]) -> str:
    """A hash of an episode's images and classes. `keys` are the hashes of the support and then of the queries."""
    return digest("".join(keys).encode(), episode.support_targets, episode.query_targets)


class EpisodeLoop:
    """Runs a job's episodes, in rounds. While the head fits one round, the images of the next pass the backbone.

    A head that declares `batches` gets a whole round at once, of any ways and shots. Others get one episode at a time.
    """

    def __init__(self, job: EvaluationJob, cache: DescriptionCache) -> None:
        self.job = job
        self._cache = cache
        self._describer = describer_key(job.head)
        self._device = job.dataset.embedder.device
        self._views = named_views(job.entrant.views)
        # With batch statistics, an image's features depend on the images that are described with it.
        backbone = job.dataset.embedder.backbone
        has_batch_statistics = backbone is not None and backbone.batch_dependent_layers
        self._round_size = 1 if job.trains_backbone or has_batch_statistics else self._episodes_that_fit()
        batch_size = self._round_size if job.head.abilities.batches else 1
        self.batches = Batcher(batch_size, "episode", "Ask for fewer ways or shots, or lower --memory-gb.")

    def run(self, indices: Sequence[int]) -> Generator[EpisodeResult, None, None]:
        if self.job.trains_backbone:
            for results in self.batches.map(self._run_finetuned, indices):
                yield from results
            return
        rounds = map(self._begin, self._in_rounds(indices))
        following = next(rounds, None)
        try:
            while following is not None:
                episodes, described = following.episodes, following.request.collect()
                following = next(rounds, None)
                overlapped = following is not None and following.request.has_work
                for results in self.batches.map(partial(self._run_frozen, described, overlapped), episodes.items()):
                    yield from results
                del described  # before the next round is collected
        finally:
            if following is not None:
                following.request.cancel()

    def describe(self, episodes: Sequence[Episode]) -> Described:
        """Return the description and the hash of every image and view in the episodes."""
        return self._request(episodes).collect()

    def _request(self, episodes: Sequence[Episode]) -> Request:
        wanted = [item for episode in episodes for item in self._support(episode) + self._queries(episode)]
        return self._cache.request(self.job.dataset, self.job.head, self._describer, wanted)

    def _in_rounds(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        """A round is one batch, and shrinks with it if memory runs out.

        Where episodes are fitted one at a time, rounds start small and double, so that the first results come early.
        """
        size = self.batches.size
        while indices:
            yield indices[:size]
            indices = indices[size:]
            size = self.batches.size if self.job.head.abilities.batches else min(2 * size, self._round_size)

    def _begin(self, indices: Sequence[int]) -> _Round:
        episodes = {index: self.job.sampler[index] for index in indices}
        return _Round(episodes, self._request(list(episodes.values())))

    def _episodes_that_fit(self) -> int:
        """It depends on shapes and never on timings, so that a run repeats exactly."""
        job = self.job
        episodes = [job.sampler[index] for index in range(SAMPLED_EPISODES)]
        first = ImageView(episodes[0].support[0])
        description, _ = self._cache.get(job.dataset, job.head, self._describer, [first])[first]
        images = fmean(len(episode.support) * len(self._views) + len(episode.query) for episode in episodes)
        cost = images * description.nbytes
        if self._device.type == "cpu" and description.ndim > 1:
            # Heads that compare matrices, such as sets of patches, take seconds or minutes for one episode on a CPU.
            # A large batch would gain little, and an interruption would lose all of it.
            cost *= _MATRIX_COST
        return episodes_per_batch(self._device, cost)

    def _support(self, episode: Episode) -> list[ImageView]:
        """All support images as they are, then all of them in the first view, and so on."""
        return [ImageView(image, view) for view in self._views for image in episode.support]

    def _support_targets(self, episode: Episode) -> tuple[int, ...]:
        return episode.support_targets * len(self._views)

    def _queries(self, episode: Episode) -> list[ImageView]:
        return [ImageView(image) for image in episode.query]

    def _run_frozen(
        self, described: Described, overlapped: bool, batch: list[tuple[int, Episode]]
    ) -> list[EpisodeResult]:
        with torch.no_grad():
            scored, seconds = self._score_frozen([episode for _, episode in batch], described)
        return [
            self._result(index, episode, scores, seconds / len(batch), overlapped)
            for (index, episode), scores in zip(batch, scored, strict=True)
        ]

    def _run_finetuned(self, indices: list[int]) -> list[EpisodeResult]:
        (index,) = indices
        episode = self.job.sampler[index]
        with torch.no_grad():
            scored, seconds = self._score_finetuned(episode)
        return [self._result(index, episode, scored, seconds, overlapped=False)]

    def _score_frozen(self, episodes: list[Episode], described: Described) -> tuple[list[_ScoredEpisode], float]:
        """Fit and score on the descriptions. Also return the seconds that fitting and scoring took."""

        def stacked(items: list[ImageView]) -> Tensor:
            return torch.stack([described[item][0] for item in items])

        # Targets go to the device in one copy, and logits come back in one, because each copy waits for a GPU.
        targets = [self._support_targets(episode) for episode in episodes]
        all_targets = torch.tensor(list(chain(*targets)), device=self._device)
        supports = [
            Support(stacked(self._support(episode)), on_device, len(episode.classes))
            for episode, on_device in zip(episodes, all_targets.split(list(map(len, targets))), strict=True)
        ]

        started = self._clock()
        head = self.job.head
        states = head.fit_batch(supports)
        queries = (stacked(self._queries(episode)) for episode in episodes)
        if self._device.type == "cuda":
            logits = head.score_batch(states, list(queries))
        else:  # the queries of one episode fit in the CPU's cache
            logits = [head.score(state, query) for state, query in zip(states, queries, strict=True)]
        logits = _to_cpu_in_one_copy(logits)
        seconds = time.perf_counter() - started

        scored = []
        for episode, scores in zip(episodes, logits, strict=True):
            keys = [described[ImageView(image)][1] for image in episode.support + episode.query]
            scored.append(_ScoredEpisode(scores, keys))
        return scored, seconds

    def _score_finetuned(self, episode: Episode) -> tuple[_ScoredEpisode, float]:
        """Fine-tune a copy of the backbone on the support set, and score the queries with it."""
        dataset, embedder = self.job.dataset, self.job.dataset.embedder
        assert embedder.backbone is not None
        support_keys, support = embedder.pixels([item.photo(dataset.images) for item in self._support(episode)])
        query_keys, query = embedder.pixels([item.photo(dataset.images) for item in self._queries(episode)])
        keys = support_keys[: len(episode.support)] + query_keys
        for image, key in zip(episode.support + episode.query, keys, strict=True):
            dataset.warn_if_copy(image, key)

        started = self._clock()
        model = FewShotModel(embedder.backbone, self.job.head, finetune=self.job.finetune)
        tuned = model.fit_(support, self._support_targets(episode)).fitted
        # The queries are described in parts but scored together, because a transductive head learns from all of them.
        parts = Batcher(embedder.batch_size).map(lambda rows: tuned.describe(query[rows]), range(len(query)))
        logits = tuned.head.score_described(torch.cat(list(parts))).cpu()
        return _ScoredEpisode(logits, keys), time.perf_counter() - started

    def _result(
        self, index: int, episode: Episode, scored: _ScoredEpisode, seconds: float, overlapped: bool
    ) -> EpisodeResult:
        logits, keys = scored
        if logits.isnan().any():
            label = self.job.entrant.label
            raise NonFiniteError(f"The head {label} gave NaN scores in episode {index}. Check its options.")
        predicted = logits.argmax(1).tolist()
        correct = sum(guess == target for guess, target in zip(predicted, episode.query_targets, strict=True))
        support_keys = set(keys[: len(episode.support)])
        return EpisodeResult(
            index=index,
            content=episode_content(episode, keys),
            accuracy=100 * correct / len(predicted),
            seconds=seconds,
            predicted=predicted,
            probabilities=logits.double().softmax(1).amax(1).round(decimals=4).tolist(),
            copies=sum(key in support_keys for key in keys[len(episode.support) :]),
            overlapped=overlapped,
        )

    def _clock(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def _to_cpu_in_one_copy(tensors: list[Tensor]) -> list[Tensor]:
    joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
