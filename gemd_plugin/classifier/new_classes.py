"""Finds groups of unlabelled photos that look like a class that the classifier lacks.

The photos are clustered by average linkage. A cluster is such a group if it passes three tests:

1. Most of its photos are far: their distance is above the limit that 10% of known photos pass.
2. So many far photos in one cluster are unlikely to be chance. Near copies, as in a burst, count as one photo.
3. The two parts that it was merged from are clearly nearer to each other than it is to any known class.
"""

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from scipy.stats import binom
from torch import Tensor

# Chosen on training and validation classes.
FAR_SHARE = 0.1
_CHANCE = 0.01  # the most for the binomial tail, times the number of clusters
_NEARER = 1.2  # the least for (the distance to the nearest class) / (the distance between the cluster's two parts)

# Near copies are closer than this share of the usual distance within a known class. It is not tuned. It is stricter
# than the rule for labelled photos, because a new class may be tighter than the known ones.
_NEAR_COPY = 0.25


def new_class_groups(sketches: Tensor, is_far: np.ndarray, centres: Tensor) -> list[list[int]]:
    """Return the rows of each group, the clearest group first. No photo is in two groups.

    Args:
        sketches: The unit vectors of the unlabelled photos, [M, D].
        is_far: For each of them, whether its distance is above the limit for `FAR_SHARE`.
        centres: The mean sketch of each known class, [ways, D].
    """
    count = len(sketches)
    if is_far.sum() < 2:
        return []
    distances = (1 - sketches @ sketches.T).clamp_min(0).numpy()
    merges = hierarchy.linkage(squareform(distances, checks=False), "average")

    copy_distance = _NEAR_COPY * float((1 - centres.square().sum(1)).median())

    # Each list starts with the single photos. Every merge then adds one cluster, as in SciPy's numbering.
    sizes, distinct, far = [1] * count, [1] * count, is_far.astype(int).tolist()
    to_classes = list((1 - sketches @ centres.T).numpy())  # the sums over its photos, [ways]
    passed = []
    for left, right, between, _ in merges:
        left, right = int(left), int(right)
        size = sizes[left] + sizes[right]
        sizes.append(size)
        are_copies = between < copy_distance
        distinct.append(1 if are_copies else distinct[left] + distinct[right])
        far.append(max(far[left], far[right]) if are_copies else far[left] + far[right])
        to_classes.append(to_classes[left] + to_classes[right])
        is_apart = to_classes[-1].min() / size > _NEARER * between
        if 2 * far[-1] > distinct[-1] and is_apart:
            chance = count * binom.sf(far[-1] - 1, distinct[-1], FAR_SHARE)
            if chance < _CHANCE:
                passed.append((chance, -size, len(sizes) - 1))

    _, clusters = hierarchy.to_tree(merges, rd=True)
    groups: list[list[int]] = []
    taken: set[int] = set()
    for *_, number in sorted(passed):
        rows = clusters[number].pre_order()
        if taken.isdisjoint(rows):
            groups.append(sorted(rows))
            taken.update(rows)
    return groups
