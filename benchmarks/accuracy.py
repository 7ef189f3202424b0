"""Accuracy under unequal shots, and with a pool of unlabelled images, on the frozen default backbone at 128 px.

python -m benchmarks.accuracy shots cifar100 quickdraw --head gemd_multi rfs:c=10
python -m benchmarks.accuracy pool cifar100 quickdraw omniglot
"""

import argparse
import random
from collections import defaultdict
from statistics import fmean

import torch

import gemd_plugin as gp
from benchmarks.measure import all_maps, gain, print_table
from gemd_plugin.assembly import assemble_head
from gemd_plugin.data.source import ImageId
from gemd_plugin.data.subset import limit_images
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.embedder import Embedder
from gemd_plugin.models.heads import maps_for

BACKBONE = "resnet18.a1_in1k"
LARGE_SHOTS = (1, 10, 50)
POOL_PER_CLASS = 12


def describer(folder, classes, per_class):
    """spec -> (head, descriptions [classes, per_class, ...]) of some test classes."""
    images = limit_images(gp.open_dataset(folder), per_class)
    labels = random.Random(0).sample(range(len(images.class_sizes)), classes)
    backbone = gp.create_backbone(BACKBONE, image_size=128).eval()
    backbone.place(torch.device("cpu"))
    photos = [images.photo(ImageId(label, index)) for label in labels for index in range(per_class)]
    maps = all_maps(Embedder(backbone, cache=MapCache()), photos, (-3, -2, -1))

    def describe(spec):
        head = assemble_head(spec, backbone).eval()
        return head, head.describe(maps_for(head, maps)).unflatten(0, (classes, per_class))

    return describe


def shuffled(descriptions, classes, seed):
    """Some classes' descriptions [classes, per_class, ...], with classes and images in random order."""
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(len(descriptions), generator=generator)[:classes]
    return descriptions[chosen[:, None], torch.rand(classes, descriptions.shape[1], generator=generator).argsort(1)]


def accuracy(head, drawn, shots, queries, pool=None):
    """Fit on each class's first `shots` images, and test on its last `queries`."""
    ways = len(shots)
    support = torch.cat([images[:count] for images, count in zip(drawn, shots, strict=False)])
    state = head.fit(support, torch.arange(ways).repeat_interleave(torch.tensor(shots)), ways, pool)
    guesses = head.score(state, drawn[:ways, -queries:].flatten(0, 1)).argmax(1)
    return 100 * (guesses == torch.arange(ways).repeat_interleave(queries)).float().mean().item()


def shots(data, head, episodes, **_):
    """Two classes, one of which keeps a single image while the other gains more. Both have ten queries."""
    found = defaultdict(list)
    for folder in data:
        describe = describer(folder, 6, max(LARGE_SHOTS) + 10)
        for spec in head:
            model, descriptions = describe(spec)
            for seed in range(episodes):
                drawn = shuffled(descriptions, 2, seed)
                for count in LARGE_SHOTS:
                    found[spec, count].append(accuracy(model, drawn, [1, count], 10))
    rows = (
        (f"`{spec}`", f"{fmean(found[spec, 1]):.1f}", *(gain(found[spec, n], found[spec, 1]) for n in LARGE_SHOTS[1:]))
        for spec in head
    )
    print_table(("Head", *(f"1:{count}" for count in LARGE_SHOTS)), rows)


def pool(data, head, episodes, ways):
    """The gain from a pool of the episode's own classes, of other classes, or of both."""
    found = defaultdict(list)
    for folder in data:
        model, descriptions = describer(folder, 2 * ways, 20)(head[0])
        for seed in range(episodes):
            drawn = shuffled(descriptions, 2 * ways, seed)
            for count in (1, 5):
                spare = drawn[:, count : count + POOL_PER_CLASS]
                pools = {"none": None, "the same classes": spare[:ways], "half other classes": spare}
                for kind, images in (pools | {"only other classes": spare[ways:]}).items():
                    unlabelled = None if images is None else images.flatten(0, 1)
                    found[kind, count].append(
                        accuracy(model, drawn, [count] * ways, 20 - count - POOL_PER_CLASS, unlabelled)
                    )
    kinds = [kind for kind, count in found if count == 1 and kind != "none"]
    rows = ((kind, *(gain(found[kind, count], found["none", count]) for count in (1, 5))) for kind in kinds)
    print_table(("The pool holds", "1 shot", "5 shots"), rows)


if __name__ == "__main__":
    studies = {"shots": shots, "pool": pool}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--head", nargs="+", default=["gemd_multi"])
    parser.add_argument("--episodes", type=int, default=10, help="for each dataset")
    parser.add_argument("--ways", type=int, default=10, help="of the pool study")
    arguments = vars(parser.parse_args())
    with torch.no_grad():
        studies[arguments.pop("study")](**arguments)
