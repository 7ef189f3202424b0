"""The evaluation loop: one head, on one dataset's episodes."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import torch
from torch import Tensor

from gemd_plugin.contract import Classifier, Head, State, check_support_size
from gemd_plugin.data.episodes import Episode, EpisodeSampler
from gemd_plugin.errors import GemdError
from gemd_plugin.evaluation.features import Describer, Embedder
from gemd_plugin.evaluation.journal import Outcome
from gemd_plugin.files import digest
from gemd_plugin.finetuning.finetune import FineTuning
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.models.few_shot import FewShotModel

# How many support images, over episodes of one shape, an iterative classifier fits at once.
_SUPPORT_PER_BATCH = {"cpu": 600, "cuda": 4000}

Scored = tuple[int, Episode, Tensor, float]
"""An episode's index, the episode, its logits, and the seconds that fitting and scoring took.

The first episode of a batch bears the whole batch's fit.
"""


def episode_content(embedder: Embedder, episode: Episode) -> str:
    return digest("".join(map(embedder.content_key, episode.support + episode.query)).encode())


def run_episodes(
    sampler: EpisodeSampler,
    indices: Sequence[int],
    embedder: Embedder,
    head: Head,
    finetune: FineTuning | None,
    memory_gb: float,
) -> Iterator[Outcome]:
    episodes = ((index, sampler[index]) for index in indices)
    if finetune is None or finetune.strategy == "frozen":
        scored = _frozen(episodes, Describer(embedder, head, memory_gb))
    else:
        scored = _finetuned(episodes, embedder, FewShotModel(embedder.store.backbone, head, finetune=finetune))
    for index, episode, logits, seconds in scored:
        if logits.isnan().any():
            raise GemdError(f"The head {head.name} gave NaN scores in episode {index}. Check its options.")
        predicted = logits.argmax(1).tolist()
        right = sum(guess == target for guess, target in zip(predicted, episode.query_targets, strict=True))
        probabilities = logits.double().softmax(1).amax(1).round(decimals=4).tolist()
        content = episode_content(embedder, episode)
        yield Outcome(index, content, 100 * right / len(predicted), seconds, predicted, probabilities)


def _frozen(episodes: Iterator[tuple[int, Episode]], describer: Describer) -> Iterator[Scored]:
    classifier, device = describer.head.classifier, describer.embedder.store.device
    batches = type(classifier).fit_many is not Classifier.fit_many
    for support_targets, alike in groupby(episodes, key=lambda item: item[1].support_targets):
        check_support_size(len(support_targets))
        targets, ways = torch.tensor(support_targets, device=device), max(support_targets) + 1
        size = max(1, _SUPPORT_PER_BATCH[device.type] // max(len(targets), 5 * ways)) if batches else 1
        while batch := list(islice(alike, size)):
            rows = describer.rows([image for _, episode in batch for image in episode.support])
            supports = torch.stack(rows).unflatten(0, (len(batch), -1))
            del rows
            states: Iterator[State] | None = None
            for index, episode in batch:
                query = torch.stack(describer.rows(episode.query))
                started = _clock(device)
                with full_precision(device):
                    states = states or iter(classifier.fit_many(supports, targets, ways))
                    logits = classifier.score(next(states), query).cpu()
                yield index, episode, logits, _clock(device) - started


def _finetuned(episodes: Iterator[tuple[int, Episode]], embedder: Embedder, model: FewShotModel) -> Iterator[Scored]:
    device = embedder.store.device
    for index, episode in episodes:
        support, query = embedder.pixels(episode.support), embedder.pixels(episode.query)
        started = _clock(device)
        model.fit_(support, episode.support_targets)
        logits = torch.cat([model(chunk) for chunk in query.split(embedder.batch_size)]).cpu()
        yield index, episode, logits, _clock(device) - started


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
