"""Chooses the unlabelled photos that are most worth labelling next."""

import heapq
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.gallery import CHUNK
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.neighbours import sketches
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataWarning, check_integer
from gemd_plugin.progress import progress_bar

MAX_SUGGESTIONS = 1_000
_MAX_CANDIDATES = 4_000  # the choice is made among this many of the most doubtful photos


class Suggestion(NamedTuple):
    """A photo that is worth labelling.

    Attributes:
        name: The photo's path, or a name such as "Photo 3".
        index: Its position among the photos that were given to `suggest`.
        likeliest: The class that the classifier now finds most likely.
        probability: The probability of that class.

    Examples:
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
        >>> classifier = gp.ImageClassifier(backbone, verbose=False)
        >>> classifier = classifier.fit(["photos/red/0.png", "photos/blue/0.png"], ["red", "blue"])
        >>> (suggestion,) = classifier.suggest(["photos/red/0.png", "photos/red/1.png"])  # the first has a label
        >>> suggestion.name, suggestion.index, suggestion.likeliest
        ('photos/red/1.png', 1, 'red')
    """

    name: str
    index: int  # type: ignore[assignment]
    likeliest: Label
    probability: float


class _Candidate(NamedTuple):
    suggestion: Suggestion
    doubt: float
    sketch: Tensor


def suggest(fitted: FittedClassifier, photos: Iterable[Photo], count: int, show: bool) -> list[Suggestion]:
    """Choose `count` photos, the most useful first."""
    check_integer("count", count, 1, MAX_SUGGESTIONS)
    candidates = heapq.nlargest(_MAX_CANDIDATES, _candidates(fitted, photos, show), key=lambda photo: photo.doubt)
    if not candidates:
        return []
    vectors = torch.cat([candidate.sketch for candidate in candidates])
    doubt = torch.tensor([candidate.doubt for candidate in candidates], device="cpu")
    labelled = sketches(fitted.model.head, fitted.gallery.descriptions)
    return [candidates[index].suggestion for index in most_useful(vectors, doubt, labelled, count)]


def _candidates(fitted: FittedClassifier, photos: Iterable[Photo], show: bool) -> Iterator[_Candidate]:
    """Classify the photos. Skip those that cannot be read, are labelled already, or repeat an earlier photo."""
    classes = fitted.classes
    seen = {entry.key for entry in fitted.gallery.entries}
    with progress_bar(None, "looking", "photo", show=show) as bar:
        for index, result in enumerate(fitted.classify(photos)):
            bar.update()
            if result.description is None:
                warnings.warn(f"{result.error} It is passed over.", DataWarning, stacklevel=2)
            elif result.key not in seen:
                seen.add(result.key)
                row = result.probabilities
                suggestion = Suggestion(result.photo.name, index, classes[row.argmax()], float(row.max()))
                doubt = float(doubts(torch.from_numpy(row)))
                yield _Candidate(suggestion, doubt, sketches(fitted.model.head, result.description[None]))


def doubts(probabilities: Tensor) -> Tensor:
    """Return 1 - (the gap between the two largest probabilities). It is never 0, so sure photos can be ranked too."""
    top = probabilities.topk(2).values
    return (1 - top[..., 0] + top[..., 1]).clamp_min(1e-6)


def most_useful(candidates: Tensor, doubt: Tensor, labelled: Tensor, count: int) -> list[int]:
    """Choose `count` of the unit vectors `candidates` [M, D] greedily, and return their indices.

    Let coverage_i be the cosine from candidate i to the nearest photo that is chosen or among `labelled` [N, D].
    Each step takes the candidate j with the largest

        gain_j = sqrt(doubt_j) * sum_i doubt_i * max(0, cosine_ij - coverage_i).

    That favours a doubtful photo that is near many other doubtful photos, and far from the earlier choices.
    """
    cosines = (candidates @ candidates.T).fill_diagonal_(-1)
    # A photo is only as near to itself as to its nearest neighbour. Otherwise outliers win by covering themselves.
    cosines.diagonal().copy_(cosines.amax(1))
    coverage = torch.cat([(chunk @ labelled.T).amax(1) for chunk in candidates.split(CHUNK)])
    doubt = doubt.to(cosines)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = (cosines - coverage).clamp_min_(0) @ doubt * doubt.sqrt()
        if not gains.any():  # all candidates are covered
            gains = doubt.clone()
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        coverage = coverage.maximum(cosines[chosen[-1]])
    return chosen
