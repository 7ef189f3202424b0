"""Meta-Dataset for training scripts: ready episodes, and a dataset for learn2learn's task samplers."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from gemd_plugin.data.episodes import EpisodeSampler, default_protocol
from gemd_plugin.data.loading import ImageDataset
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.data.subset import limit_images
from gemd_plugin.errors import check_integer
from gemd_plugin.files import PathLike, digest
from gemd_plugin.plugins import open_dataset

Source = PathLike | ImageSet
Transform = Callable[[Image.Image], Tensor]


class EpisodeBatch(NamedTuple):
    """One episode as tensors, with the images grouped by class. `fast_adapt` takes it as its batch.

    Attributes:
        support: The support images, [N, 3, H, W].
        support_labels: Their classes, [N], from 0 to ways - 1.
        query: The query images, [Q, 3, H, W].
        query_labels: Their classes, [Q].

    Examples:
        >>> from gemd_plugin.adapters.meta_dataset import Episodes
        >>> batch = Episodes("photos", ways=3, shots=2, queries=1)[0]
        >>> batch.support_labels, batch.query_labels
        (tensor([0, 0, 1, 1, 2, 2]), tensor([0, 1, 2]))
    """

    support: Tensor
    support_labels: Tensor
    query: Tensor
    query_labels: Tensor


class Episodes(Dataset[EpisodeBatch]):
    """A torch Dataset of episodes, drawn as in Meta-Dataset (Triantafillou et al. 2020) or with fixed counts.

    Each item is an `EpisodeBatch`. An episode is the same in every process, so
    `DataLoader(episodes, batch_size=None, num_workers=8)` loads the same episodes in parallel.

    Args:
        sources: A folder of records, anything else that `open_dataset` reads, an `ImageSet`, or a list of these.
            Each episode comes from one source, which is chosen uniformly.
        split: "train", "valid", "test" or "all". An `ImageSet` is used as it is.
        episodes: The number of episodes.
        seed: Another seed gives other episodes.
        transform: Turns a PIL image into a tensor. The default is Meta-Dataset's: 84 x 84, with values from -1 to 1.
            For a pretrained backbone, pass `model.preprocessing`.
        **protocol: `ways`, `shots`, `queries` (per class), `sampler`, and the sampler's options such as `max_ways`.
            If no count is given, records get Meta-Dataset's episodes of varying size. Otherwise a count that is
            not given is 5 ways, 5 shots or 15 queries.

    Raises:
        DataError: If a source cannot be read, or has no classes in the split.
        ValueError: If there is no source, or a source has too few classes or images for the protocol.

    Examples:
        >>> from gemd_plugin.adapters.meta_dataset import Episodes
        >>> episodes = Episodes("photos", episodes=10, ways=3, shots=2, queries=1)
        >>> support, support_labels, query, query_labels = episodes[0]
        >>> len(episodes), support.shape, query.shape
        (10, torch.Size([6, 3, 84, 84]), torch.Size([3, 3, 84, 84]))
    """

    def __init__(
        self,
        sources: Source | Sequence[Source],
        split: str = "test",
        *,
        episodes: int = 600,
        seed: int = 0,
        transform: Transform | None = None,
        **protocol: Any,
    ) -> None:
        check_integer("episodes", episodes)
        if isinstance(sources, str | os.PathLike | ImageSet):
            sources = [sources]
        sets = [_open(source, split) for source in sources]
        if not sets:
            raise ValueError("sources is empty. Give at least one folder.")
        self._samplers = [EpisodeSampler(images, default_protocol(images, **protocol), seed) for images in sets]
        self._count = episodes
        self._seed = seed
        self._transform = transform or Preprocessing()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[EpisodeBatch]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> EpisodeBatch:
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError past the end
        # A hash picks the source, so that the choice does not depend on which episodes were read before.
        sampler = self._samplers[int(digest("source", self._seed, index), 16) % len(self._samplers)]
        episode = sampler[index]

        def load(ids: Sequence[ImageId]) -> Tensor:
            return torch.stack([self._transform(sampler.images.load(image)) for image in ids])

        return EpisodeBatch(
            load(episode.support),
            torch.tensor(episode.support_targets),
            load(episode.query),
            torch.tensor(episode.query_targets),
        )


def task_dataset(
    source: Source, split: str = "train", *, transform: Transform | None = None, per_class: int | None = None
) -> Any:
    """Open a dataset for learn2learn's task samplers, without reading every image to find its label.

    Args:
        source: A folder of records, anything else that `open_dataset` reads, or an `ImageSet`.
        split: "train", "valid", "test" or "all". An `ImageSet` is used as it is.
        transform: Turns a PIL image into a tensor. The default is the same as for `Episodes`.
        per_class: Keep at most this many images of each class, drawn uniformly. learn2learn holds an entry in memory
            for every image, so set this for Quick Draw, which has 50 million.

    Returns:
        A `learn2learn.data.MetaDataset` of (image, label) pairs, with labels from 0.

    Raises:
        ImportError: If learn2learn is not installed.
        DataError: If the source cannot be read, or has no classes in the split.

    Examples:
        >>> from learn2learn.data import Taskset, transforms
        >>> from gemd_plugin.adapters.meta_dataset import task_dataset
        >>> dataset = task_dataset("photos")
        >>> tasks = Taskset(dataset, [transforms.FusedNWaysKShots(dataset, n=3, k=2), transforms.LoadData(dataset)])
        >>> images, labels = tasks.sample()
        >>> images.shape, sorted(labels.tolist())
        (torch.Size([6, 3, 84, 84]), [0, 0, 1, 1, 2, 2])
    """
    from gemd_plugin.adapters.learn2learn import import_learn2learn

    l2l_data = import_learn2learn("learn2learn.data")
    images = _open(source, split)
    if per_class is not None:
        images = limit_images(images, per_class)
    dataset = ImageDataset(images, transform or Preprocessing())
    indices = {label: list(range(start, end)) for label, (start, end) in enumerate(pairwise(dataset.class_starts))}
    return l2l_data.MetaDataset(dataset, labels_to_indices=indices)


def _open(source: Source, split: str) -> ImageSet:
    return source if isinstance(source, ImageSet) else open_dataset(source, split)
