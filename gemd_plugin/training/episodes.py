"""The episodes of meta-training, from our sampler or from learn2learn's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from gemd_plugin.data.episodes import Episode, EpisodeSampler, default_protocol
from gemd_plugin.data.loading import ImageDataset
from gemd_plugin.errors import GemdError
from gemd_plugin.training.batches import Batch, Feed, Pick, TrainingImages, derived_seed, seeded
from gemd_plugin.training.recipe import Recipe


class Tasks(Protocol):
    """A learn2learn `Taskset`, or anything else whose `sample()` gives one task's images and labels."""

    def sample(self) -> Any: ...


class EpisodeFeed(Feed):
    """Each episode comes from one dataset, chosen uniformly, and is turned or mirrored as a whole."""

    def __init__(self, images: TrainingImages, recipe: Recipe, seed: int) -> None:
        super().__init__(images)
        self.recipe, self.seed = recipe, seed
        self.items_per_step = recipe.episodes_per_step or 1
        self.steps = recipe.steps or -(-recipe.length * recipe.episodes_per_epoch // self.items_per_step)
        self.samplers = [self._sampler(dataset) for dataset in images.datasets]

    def _sampler(self, dataset: ImageDataset) -> "EpisodeSampler | _Learn2learnSampler":
        recipe = self.recipe
        rule = "fixed" if recipe.sampler == "learn2learn" else recipe.sampler
        protocol = default_protocol(dataset.images, recipe.ways, recipe.shots, recipe.queries, rule)
        sampler = EpisodeSampler(dataset.images, protocol, self.seed)
        first = sampler[0]  # an impossible episode is refused now, with a message that names the class
        self.images.check_count(self.items_per_step * (len(first.support) + len(first.query)))
        return _Learn2learnSampler(dataset, first, self.seed) if recipe.sampler == "learn2learn" else sampler

    def indices(self, step: int, rank: int, processes: int) -> range:
        return range(step * self.items_per_step + rank, (step + 1) * self.items_per_step, processes)

    def plan(self, step: int, rank: int, processes: int) -> list[Any]:
        return [self._picks(index) for index in self.indices(step, rank, processes)]

    def _picks(self, index: int) -> tuple[list[Pick], int]:
        draw = random.Random(derived_seed(self.seed, index))
        dataset, symmetry = draw.randrange(len(self.samplers)), draw.randrange(self.recipe.symmetries)
        episode = self.samplers[dataset][index]
        pairs = zip(episode.support + episode.query, episode.support_targets + episode.query_targets, strict=True)
        picks = [Pick(dataset, image, symmetry, target, draw.getrandbits(62)) for image, target in pairs]
        return picks, len(episode.support)


class TaskFeed(EpisodeFeed):
    """The caller's own tasks, already preprocessed. Each class's first `shots` images are its support."""

    def __init__(self, tasks: Tasks, images: TrainingImages, recipe: Recipe, seed: int) -> None:
        if recipe.shots is None:
            raise ValueError("Give shots, which splits each of the tasks into support and queries.")
        super().__init__(images, recipe, seed)
        self.tasks, self.shots = tasks, recipe.shots
        example = self._task(0)
        self.on_host = example.images.is_cpu and example.targets.is_cpu

    def plan(self, step: int, rank: int, processes: int) -> list[Any]:
        return list(self.indices(step, rank, processes))

    def load(self, plan: list[Any]) -> list[Batch]:
        return [self._task(index) for index in plan]

    def _task(self, index: int) -> Batch:
        seed = derived_seed(self.seed, index)
        with _seeded_python(seed), seeded(seed):
            images, labels = self.tasks.sample()
        support, query, targets = _partition(torch.as_tensor(labels), self.shots)
        order = torch.cat([support, query])
        return Batch(images[order.to(images.device)], targets[order], len(support))


class _Learn2learnSampler:
    """learn2learn's `FusedNWaysKShots` on the images' numbers, giving episodes shaped like `example`."""

    def __init__(self, dataset: ImageDataset, example: Episode, seed: int) -> None:
        try:
            from learn2learn.data import MetaDataset, transforms
        except ImportError as error:
            raise GemdError(f"The learn2learn sampler needs learn2learn ({error}). Install it first.") from error
        self.dataset, self.seed = dataset, seed
        ways = len(example.classes)
        self.shots = len(example.support) // ways
        per_class = self.shots + len(example.query) // ways
        starts = dataset.class_starts
        numbers = {label: list(range(starts[label], starts[label + 1])) for label in range(len(starts) - 1)}
        large = {label: listed for label, listed in numbers.items() if len(listed) >= per_class}
        if len(large) < len(numbers):
            small = dataset.images.class_names[min(numbers.keys() - large.keys())]
            raise ValueError(f"Class {small!r} has under {per_class} images. Ask for fewer shots or queries.")
        indexed = MetaDataset(dataset, labels_to_indices=numbers)
        self.draw = transforms.FusedNWaysKShots(indexed, n=ways, k=per_class)

    def __getitem__(self, index: int) -> Episode:
        with _seeded_python(derived_seed(self.seed, self.dataset.images.name, index)):
            images = [self.dataset.image_id(item.index) for item in self.draw(None)]
        support, query, targets = _partition(torch.tensor([image.label for image in images]), self.shots)
        return Episode(
            classes=tuple(sorted({image.label for image in images})),
            support=tuple(images[place] for place in support),
            query=tuple(images[place] for place in query),
            support_targets=tuple(targets[support].tolist()),
            query_targets=tuple(targets[query].tolist()),
        )


def _partition(labels: Tensor, shots: int) -> tuple[Tensor, Tensor, Tensor]:
    """The places of the support and of the queries, and every label's rank among the distinct ones."""
    classes, targets = labels.unique(return_inverse=True)
    places = [(targets == target).nonzero()[:, 0] for target in range(len(classes))]
    if (fewest := min(map(len, places))) <= shots:
        raise ValueError(f"A task has a class of {fewest} images, so {shots} shots leave it no query.")
    return torch.cat([each[:shots] for each in places]), torch.cat([each[shots:] for each in places]), targets


@contextmanager
def _seeded_python(seed: int) -> Iterator[None]:
    """learn2learn draws from the `random` module."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)
