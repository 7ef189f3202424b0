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
    """Images [N, 3, H, W] and labels [N] from 0 to ways - 1, grouped by class. `fast_adapt` takes it."""

    support: Tensor
    support_labels: Tensor
    query: Tensor
    query_labels: Tensor


class Episodes(Dataset[EpisodeBatch]):
    """`episodes` seeded episodes, each from one of the sources, chosen uniformly.

    `transform` defaults to the official decoding; pass `model.preprocessing` for other backbones. `protocol`
    takes `ways`, `shots`, `queries`, `sampler` and the other fields of `Protocol`. Episode i is the same in
    any process, so `DataLoader(episodes, batch_size=None, num_workers=8)` loads them in parallel.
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
        several = [sources] if isinstance(sources, str | os.PathLike | ImageSet) else sources
        if not (sets := [_open(source, split) for source in several]):
            raise ValueError("sources is empty. Give at least one folder.")
        self._samplers = [EpisodeSampler(images, default_protocol(images, **protocol), seed) for images in sets]
        self._count, self._seed, self._transform = episodes, seed, transform or Preprocessing()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[EpisodeBatch]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> EpisodeBatch:
        index = range(len(self))[index]
        sampler = self._samplers[int(digest("source", self._seed, index), 16) % len(self._samplers)]
        episode = sampler[index]

        def stack(ids: Sequence[ImageId]) -> Tensor:
            return torch.stack([self._transform(sampler.images.load(image)) for image in ids])

        return EpisodeBatch(
            stack(episode.support),
            torch.tensor(episode.support_targets),
            stack(episode.query),
            torch.tensor(episode.query_targets),
        )


def task_dataset(
    source: Source, split: str = "train", *, transform: Transform | None = None, per_class: int | None = None
) -> Any:
    """A `learn2learn.data.MetaDataset` whose `labels_to_indices` is made without reading an image.

    learn2learn keeps dictionaries with an entry for every image. For Quick Draw's tens of millions, set
    `per_class`, which keeps that many of each class, drawn uniformly.
    """
    from gemd_plugin.adapters.learn2learn import import_learn2learn

    meta_dataset = import_learn2learn("learn2learn.data").MetaDataset
    images = _open(source, split)
    dataset = ImageDataset(
        images if per_class is None else limit_images(images, per_class), transform or Preprocessing()
    )
    indices = {label: list(range(*span)) for label, span in enumerate(pairwise(dataset.class_starts))}
    return meta_dataset(dataset, labels_to_indices=indices)


def _open(source: Source, split: str) -> ImageSet:
    return source if isinstance(source, ImageSet) else open_dataset(source, split)
