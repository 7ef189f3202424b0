"""Which photos each fit of the head sees: folds for cross-validation, and shards for a large gallery."""

import torch
from torch import Tensor

SHARD_PHOTOS = 3_000
"""Linear heads hold several Gram matrices of what they fit, so more photos than this are fitted in shards."""


def fold_numbers(targets: Tensor, folds: int) -> Tensor:
    """Each photo's fold, or -1 for a class's only photo. Every fold leaves each class at least one.

    There are no more folds than a usual class has photos: thinning only some classes counts against them.
    """
    counts, numbers = targets.bincount(), torch.full_like(targets, -1)
    if folds and (counts > 1).any():
        order = torch.cat([members for members in _members(targets) if len(members) > 1])
        folds = min(folds, int(counts[counts > 1].median()))
        numbers[order] = torch.arange(len(order), device=targets.device) % folds
    return numbers


def shard_masks(targets: Tensor) -> Tensor:
    """[shards, N]: which photos each shard holds. Each photo is in one, and is missing from one unless it is alone.

    A shard takes a window of each class, which moves round the class from shard to shard. Windows overlap in small
    classes, which would otherwise be thinned to nothing.
    """
    classes, shards = _members(targets), max(3, -(-len(targets) // SHARD_PHOTOS))
    masks = targets.new_zeros(shards, len(targets), dtype=torch.bool)
    even_share = len(targets) // shards // len(classes)
    for members in classes:
        step = -(-len(members) // shards)
        window = torch.arange(max(step, min(len(members) - step, even_share)), device=targets.device)
        for shard, mask in enumerate(masks):
            mask[members[(window + shard * len(members) // shards) % len(members)]] = True
    return masks


def _members(targets: Tensor) -> list[Tensor]:
    """Each class's photos. Classes come in the order in which they appear, which their names do not decide."""
    return sorted(targets.argsort(stable=True).split(targets.bincount().tolist()), key=lambda own: int(own[0]))
