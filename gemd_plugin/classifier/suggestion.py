"""Which unlabelled photos are most worth labelling next."""

import heapq
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.classifier.fitted import Fitted
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.neighbours import sketches
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataWarning, check_integer
from gemd_plugin.progress import progress_bar

MAX_SUGGESTIONS = 1_000
_CANDIDATES = 4_000  # the most doubtful photos, among which the choice is made


class Suggestion(NamedTuple):
    """A photo to label, its `index` among those given, and the classifier's present guess."""

    name: str
    index: int  # type: ignore[assignment]
    likeliest: Label
    probability: float


def doubts(probabilities: Tensor) -> Tensor:
    """1 less the gap between the two likeliest classes. It is never 0, so that likeness decides among sure photos."""
    top = probabilities.topk(2).values
    return (1 - top[..., 0] + top[..., 1]).clamp_min(1e-6)


def most_useful(candidates: Tensor, doubt: Tensor, labelled: Tensor, count: int) -> list[int]:
    """The places of `count` of the unit vectors `candidates` [M, D], given those that are `labelled` [N, D].

    Let c_i be candidate i's cosine to the nearest photo that is labelled or chosen. Each step takes the photo j with
    the largest sqrt(doubt_j) times what it adds to sum_i doubt_i c_i: a doubtful photo among many such, far from
    earlier choices. A photo counts as no nearer to itself than to its nearest neighbour, or outliers would win by
    explaining only themselves.
    """
    cosines = (candidates @ candidates.T).fill_diagonal_(-1)
    cosines.diagonal().copy_(cosines.amax(1))
    covered = torch.cat([(chunk @ labelled.T).amax(1) for chunk in candidates.split(256)])
    doubt = doubt.to(cosines)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = (cosines - covered).clamp_min_(0) @ doubt * doubt.sqrt()
        gains = gains if gains.any() else doubt.clone()
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(cosines[chosen[-1]])
    return chosen


def suggest(fitted: Fitted, photos: Iterable[Photo], count: int, show: bool) -> list[Suggestion]:
    """The most useful first. Photos that are labelled already, or repeat another, are passed over."""
    check_integer("count", count, 1, MAX_SUGGESTIONS)
    head, classes, seen = fitted.model.head, fitted.classes, {entry.key for entry in fitted.gallery.entries}

    def candidates() -> Iterator[tuple[float, Suggestion, Tensor]]:
        for index, ((photo, key, fault), row, _, description) in enumerate(fitted.answers(photos)):
            bar.update()
            if key is None or description is None:
                warnings.warn(f"{fault} It is passed over.", DataWarning, stacklevel=2)
            elif key not in seen:
                seen.add(key)
                guess = Suggestion(photo.name, index, classes[row.argmax()], float(row.max()))
                yield float(doubts(torch.from_numpy(row))), guess, sketches(head, description[None])

    with progress_bar(None, "looking", "photo", show=show) as bar:
        kept = heapq.nlargest(_CANDIDATES, candidates(), key=lambda candidate: candidate[0])
    if not kept:
        return []
    doubt, guesses, vectors = zip(*kept, strict=True)
    labelled = sketches(head, fitted.gallery.descriptions)
    return [guesses[k] for k in most_useful(torch.cat(vectors), torch.tensor(doubt, device="cpu"), labelled, count)]
