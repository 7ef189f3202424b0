"""Chooses the photos that each fit sees: folds for cross-validation, and shards or a sample of a large gallery."""

import math

import torch
from torch import Tensor

SHARD_PHOTOS = 3_000
"""Above this many photos, a linear head is fitted in shards, because it holds several N x N Gram matrices."""


def fold_numbers(targets: Tensor, folds: int) -> Tensor:
    """Return each photo's fold, [N]. A class's only photo gets -1, so no fold takes all photos of a class.

    There are no more folds than the median class has photos. Otherwise a fold would take photos from only some
    classes, and those classes would be at a disadvantage in exactly the fit that tests them.
    """
    class_sizes = targets.bincount()
    numbers = torch.full_like(targets, -1)
    if folds and (class_sizes > 1).any():
        folds = min(folds, int(class_sizes[class_sizes > 1].median()))
        tested = torch.cat([rows for rows in _rows_by_class(targets) if len(rows) > 1])
        numbers[tested] = torch.arange(len(tested), device=targets.device) % folds
    return numbers


def shard_masks(targets: Tensor) -> Tensor:
    """Return which photos each shard holds, [shards, N].

    Every photo is in at least one shard. It is also left out of at least one, unless it is its class's only photo.
    A shard takes a window of each class's photos, and the window moves on from shard to shard. In a small class the
    windows overlap, so that each shard still has enough photos of that class.
    """
    classes = _rows_by_class(targets)
    shards = max(3, math.ceil(len(targets) / SHARD_PHOTOS))
    even_share = len(targets) // shards // len(classes)
    masks = targets.new_zeros(shards, len(targets), dtype=torch.bool)
    for rows in classes:
        size = len(rows)
        step = math.ceil(size / shards)
        window = torch.arange(max(step, min(size - step, even_share)), device=targets.device)
        for shard in range(shards):
            start = shard * size // shards
            masks[shard, rows[(start + window) % size]] = True
    return masks


def even_sample(targets: Tensor, count: int) -> Tensor:
    """Return the sorted rows of `count` photos, taken from all classes in turn. Every class gives at least one."""
    places = torch.empty_like(targets)  # each photo's place within its class
    classes = _rows_by_class(targets)
    for rows in classes:
        places[rows] = torch.arange(len(rows), device=targets.device)
    return places.argsort(stable=True)[: max(count, len(classes))].sort().values


def _rows_by_class(targets: Tensor) -> list[Tensor]:
    """The classes come in the order of their first rows, so that renaming a class changes no fold."""
    classes = targets.argsort(stable=True).split(targets.bincount().tolist())
    return sorted(classes, key=lambda rows: int(rows[0]))
