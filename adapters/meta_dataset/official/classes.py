"""The official classes, splits and counts, and the spec that Meta-Dataset's own converter writes for them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from gemd_plugin.adapters.meta_dataset.spec import DatasetSpec, hierarchical_spec_content, spec_content
from gemd_plugin.adapters.names import SPLITS

_DRAWINGS_PER_CHARACTER = 20
_NAMED_BY_OTHERS = ("mnist", "cifar10", "cifar100")  # Meta-Dataset has no spec for them, so their class names vary


@dataclass(frozen=True)
class OfficialClasses:
    """The classes of one dataset.

    Attributes:
        names, sizes: The name and the number of images of each class, by id.
        split_sizes: The number of classes in train, valid and test, whose ids follow each other in that order.
        alphabets: For Omniglot, the name and number of classes of each alphabet, by split.
    """

    dataset: str
    names: list[str]
    sizes: list[int]
    split_sizes: list[int]
    alphabets: dict[str, list[tuple[str, int]]] = field(default_factory=dict)

    def spec(self, folder: Path, sizes: Sequence[int]) -> dict[str, Any]:
        """Return the content of dataset_spec.json, for records that have these numbers of images."""
        classes = _by_split(list(zip(self.names, sizes, strict=True)), self.split_sizes)
        if not self.dataset.startswith("ilsvrc"):
            return spec_content(folder, classes, self.alphabets) | {"name": self.dataset}
        imagenet = _data("imagenet.json")
        graphs = [{node: children.split() for node, children in graph.items()} for graph in imagenet[self.dataset]]
        children = dict(zip(SPLITS, graphs, strict=True))
        return hierarchical_spec_content(folder, classes, children, imagenet["words"]) | {"name": self.dataset}


@cache
def official_classes(dataset: str) -> OfficialClasses | None:
    entry = _data("classes.json").get(dataset)
    if not isinstance(entry, dict):
        return None
    if "alphabets" not in entry:
        return OfficialClasses(dataset, entry["classes"], entry["sizes"], entry["splits"])
    characters = entry["alphabets"].items()
    names = [f"{alphabet}-character{number + 1:02}" for alphabet, count in characters for number in range(count)]
    alphabets = _by_split(list(characters), entry["alphabet_splits"])
    split_sizes = [sum(count for _, count in alphabets[split]) for split in SPLITS]
    return OfficialClasses(dataset, names, [_DRAWINGS_PER_CHARACTER] * len(names), split_sizes, alphabets)


@cache
def imagenet_duplicates() -> frozenset[str]:
    """The names of the ImageNet files that Meta-Dataset leaves out, because its other datasets hold them too."""
    return frozenset(_data("imagenet.json")["left_out"])


def departure_from_official(spec: DatasetSpec, folder: Path) -> str | None:
    """If the records or their folder bear an official name and have another split, say so in a sentence."""
    official = official_classes(spec.name) or official_classes(folder.name)
    if official is None:
        return None
    counts = [len(spec.class_ids[split]) for split in SPLITS]
    expected = _by_split(official.names, official.split_sizes)
    has_same_names = all(
        {spec.class_names[i] for i in spec.class_ids[split]} == set(expected[split]) for split in SPLITS
    )
    if counts == official.split_sizes and (has_same_names or official.dataset in _NAMED_BY_OTHERS):
        return None
    ours, theirs = ("/".join(map(str, sizes)) for sizes in (counts, official.split_sizes))
    difference = f"{ours} classes for train, valid and test, and not {theirs}" if ours != theirs else "other classes"
    return (
        f"{folder} is named like Meta-Dataset's {official.dataset}, but its split has {difference}. Its accuracies "
        f"cannot be compared with published ones. Rename it, or run gemd convert --meta-dataset {official.dataset}."
    )


def _by_split(items: list[Any], counts: Sequence[int]) -> dict[str, list[Any]]:
    remaining = iter(items)
    return {split: list(islice(remaining, count)) for split, count in zip(SPLITS, counts, strict=True)}


@cache
def _data(name: str) -> dict[str, Any]:
    return json.loads((files("gemd_plugin.adapters.meta_dataset.official") / name).read_bytes())
