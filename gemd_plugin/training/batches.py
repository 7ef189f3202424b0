"""What each step trains on, as a function of the seed and the step alone.

So a resumed run needs no stored generator, and any number of workers or processes see the same images.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemd_plugin.data.loading import ImageDataset
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.files import digest
from gemd_plugin.training.augmentation import AUGMENTATIONS, apply_symmetry
from gemd_plugin.training.recipe import Recipe

_MEMORY_BYTES = 1 << 30  # sets smaller than this in all are decoded only once
_MAX_BATCH_BYTES = 8 << 30
_EXAMPLES_PER_CLASS = 5


class Pick(NamedTuple):
    """One training image, and the seed of its augmentation."""

    dataset: int
    image: ImageId
    symmetry: int
    target: int
    seed: int


class Batch(NamedTuple):
    """Images [N, 3, H, W] and targets [N]. In an episode, the first `support` of them are the support set."""

    images: Tensor
    targets: Tensor
    support: int = 0


def derived_seed(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for a block, and then put it back as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class TrainingImages:
    """Loads and augments picks from several datasets."""

    def __init__(self, sets: Sequence[ImageSet], recipe: Recipe, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.augmentation = AUGMENTATIONS[recipe.augmentation](preprocessing)
        self.datasets = [ImageDataset(images, self.augmentation.decode) for images in sets]
        self._small = sum(map(len, self.datasets)) * 12 * preprocessing.size**2 <= _MEMORY_BYTES
        self._decoded: dict[tuple[int, ImageId], Tensor] = {}

    def check_count(self, count: int) -> None:
        """Refuse a step whose pixels alone would fill the memory."""
        if count * 12 * (size := self.preprocessing.size) ** 2 > _MAX_BATCH_BYTES:
            raise ValueError(
                f"A step of {count:,} images at {size} px is past the limit of {_MAX_BATCH_BYTES >> 30} GB of pixels. "
                "Make the images, batches or episodes smaller."
            )

    def load(self, picks: Sequence[Pick], support: int = 0) -> Batch:
        images = torch.stack([self._varied(pick) for pick in picks])
        return Batch(self.preprocessing.normalise(images), torch.tensor([pick.target for pick in picks]), support)

    def _varied(self, pick: Pick) -> Tensor:
        key = (pick.dataset, pick.image)
        if (decoded := self._decoded.get(key)) is None:
            decoded, _ = self.datasets[pick.dataset][pick.image]
            # Each worker would hold a copy of its own.
            if self._small and isinstance(decoded, Tensor) and torch.utils.data.get_worker_info() is None:
                self._decoded[key] = decoded
        with seeded(pick.seed):
            return apply_symmetry(self.augmentation.vary(decoded), pick.symmetry)


class Feed:
    """A stage's data. `plan` runs in the main process; `load` turns its result into tensors in a worker."""

    steps: int
    items_per_step: int
    """Images, or episodes, over all processes."""
    on_host = True
    """Whether `load` gives CPU tensors. Only those can come from a worker, or be pinned."""
    one_shape = False
    """Whether every step's batch has the same shape."""

    def __init__(self, images: TrainingImages) -> None:
        self.images = images

    def plan(self, step: int, rank: int, processes: int) -> list[tuple[list[Pick], int]]:
        """This process's batches, each as its picks and the size of its support set."""
        raise NotImplementedError

    def examples(self) -> Iterator[list[tuple[list[Pick], int]]]:
        """Plans that together hold a few images of every class, where classes outlast a step."""
        return iter(())

    def load(self, plan: list[tuple[list[Pick], int]]) -> list[Batch]:
        return [self.images.load(picks, support) for picks, support in plan]


class ClassFeed(Feed):
    """A fixed number of images of each dataset per step, with all datasets' classes numbered in one row.

    Each dataset is read in shuffled passes, so its classes appear in proportion to their sizes.
    """

    one_shape = True

    def __init__(self, images: TrainingImages, recipe: Recipe, seed: int) -> None:
        super().__init__(images)
        self.seed, self.symmetries = seed, recipe.symmetries
        sets = [dataset.images for dataset in images.datasets]
        self.counts = [recipe.batch_size * recipe.batch_weights.get(each.name, 1) for each in sets]
        self.first_classes = list(accumulate((len(each.class_sizes) for each in sets), initial=0))
        self.classes = self.first_classes[-1] * self.symmetries
        self.items_per_step = sum(self.counts)
        self.steps = recipe.steps or -(-recipe.length * sum(map(len, images.datasets)) // self.items_per_step)
        images.check_count(self.items_per_step)
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def plan(self, step: int, rank: int, processes: int) -> list[tuple[list[Pick], int]]:
        generator = np.random.default_rng([self.seed, step])
        picks = []
        for dataset, count in enumerate(self.counts):
            symmetries = generator.integers(self.symmetries, size=count).tolist()
            seeds = generator.integers(1 << 62, size=count).tolist()
            for place, (symmetry, seed) in enumerate(zip(symmetries, seeds, strict=True), step * count):
                picks.append(self._pick(dataset, self._image_at(dataset, place), symmetry, seed))
        # Dealt in turn, so that each process's BatchNorm sees the same mix of datasets.
        return [(picks[rank::processes], 0)]

    def examples(self) -> Iterator[list[tuple[list[Pick], int]]]:
        picks = [
            self._pick(number, ImageId(label, position), symmetry, derived_seed(self.seed, label, position))
            for number, dataset in enumerate(self.images.datasets)
            for label, size in enumerate(dataset.images.class_sizes)
            for position in range(size)[:: max(1, size // _EXAMPLES_PER_CLASS)][:_EXAMPLES_PER_CLASS]
            for symmetry in range(self.symmetries)
        ]
        size = min(self.counts)
        return ([(picks[first : first + size], 0)] for first in range(0, len(picks), size))

    def _pick(self, dataset: int, image: ImageId, symmetry: int, seed: int) -> Pick:
        target = (self.first_classes[dataset] + image.label) * self.symmetries + symmetry
        return Pick(dataset, image, symmetry, target, seed)

    def _image_at(self, dataset: int, place: int) -> ImageId:
        images = self.images.datasets[dataset]
        epoch, offset = divmod(place, len(images))
        if self._orders.get(dataset, (None,))[0] != epoch:
            order = np.arange(len(images), dtype=np.uint32)
            np.random.default_rng(derived_seed(self.seed, dataset, epoch)).shuffle(order)
            self._orders[dataset] = (epoch, order)
        return images.image_id(int(self._orders[dataset][1][offset]))
