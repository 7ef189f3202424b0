"""Chooses the unlabelled photos that are most worth labelling next."""

import heapq
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.gallery import CHUNK
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.neighbours import Neighbours
from gemd_plugin.classifier.new_classes import FAR_SHARE, new_class_groups
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataWarning, check_integer
from gemd_plugin.progress import progress_bar

MAX_SUGGESTIONS = 1_000
_MAX_CANDIDATES = 4_000  # photos are chosen among so many doubtful ones, and groups sought among so many random ones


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


class Suggestions(list[Suggestion]):
    """The list that `ImageClassifier.suggest` returns.

    Args:
        chosen: The photos to label, which are the list's items.
        new_classes: Also an attribute. It holds groups of the given photos that are like each other and unlike every
            class. Each group may be a class that the classifier lacks. Its most typical photo comes first.

    Examples:
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
        >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos").drop("green")
        >>> (group,) = classifier.suggest("photos").new_classes
        >>> len(group), group[0].name
        (6, 'photos/green/...png')
    """

    def __init__(self, chosen: Iterable[Suggestion] = (), new_classes: Iterable[list[Suggestion]] = ()) -> None:
        super().__init__(chosen)
        self.new_classes = list(new_classes)


class _Candidate(NamedTuple):
    suggestion: Suggestion
    key: str
    doubt: float
    distance: float
    sketch: Tensor


def suggest(fitted: FittedClassifier, photos: Iterable[Photo], count: int, show: bool) -> Suggestions:
    """Choose `count` photos, the most useful first."""
    check_integer("count", count, 1, MAX_SUGGESTIONS)
    neighbours = fitted.neighbours()
    looked_at = _candidates(fitted, neighbours, photos, show)
    doubtful: list[_Candidate] = []
    sample: list[_Candidate] = []
    while batch := list(islice(looked_at, _MAX_CANDIDATES)):
        doubtful = heapq.nlargest(_MAX_CANDIDATES, doubtful + batch, key=lambda photo: photo.doubt)
        sample = heapq.nsmallest(_MAX_CANDIDATES, sample + batch, key=lambda photo: photo.key)  # hashes are random
    if not doubtful:
        return Suggestions()
    vectors = torch.cat([candidate.sketch for candidate in doubtful])
    doubt = torch.tensor([candidate.doubt for candidate in doubtful], device="cpu")
    chosen = [doubtful[row].suggestion for row in most_useful(vectors, doubt, neighbours.sketches, count)]
    return Suggestions(chosen, _new_classes(fitted, neighbours, sample))


def _new_classes(
    fitted: FittedClassifier, neighbours: Neighbours, candidates: list[_Candidate]
) -> list[list[Suggestion]]:
    vectors = torch.cat([candidate.sketch for candidate in candidates])
    is_far = np.array([candidate.distance for candidate in candidates]) > fitted.decision.novelty.limit(FAR_SHARE)
    groups = []
    for rows in new_class_groups(vectors, is_far, neighbours.centres()):
        typical_first = (vectors[rows] @ vectors[rows].mean(0)).argsort(descending=True, stable=True)
        groups.append([candidates[rows[place]].suggestion for place in typical_first])
    return groups


def _candidates(
    fitted: FittedClassifier, neighbours: Neighbours, photos: Iterable[Photo], show: bool
) -> Iterator[_Candidate]:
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
                sketch = neighbours.sketch(result.description[None])
                yield _Candidate(suggestion, result.key, doubt, result.distance, sketch)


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
