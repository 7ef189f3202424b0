"""Reading and writing `dataset_spec.json`. It has three kinds: flat, bilevel (Omniglot) and hierarchical (ImageNet)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal

from gemd_plugin.adapters.names import SPLITS
from gemd_plugin.adapters.splits import select_classes
from gemd_plugin.data.text import read_json_object
from gemd_plugin.errors import DataError, check_choice, check_integer

SPEC_NAME = "dataset_spec.json"
FILE_PATTERN = "{}.tfrecords"
_FLAT = "DatasetSpecification"
_BILEVEL = "BiLevelDatasetSpecification"
_HIERARCHICAL = "HierarchicalDatasetSpecification"


@dataclass(frozen=True)
class DatasetSpec:
    """What a spec says about a dataset. Class ids count from 0 through all splits, and name the files of records.

    Attributes:
        class_names: The name of each class, by id.
        class_sizes: The number of images of each class, by id.
        class_ids: The ids of each split's classes.
        hierarchy: "bilevel" for alphabets, "dag" for an ontology, or `None`.
        groups: For each split, the ids in each alphabet, or below each inner node of the ontology.
    """

    name: str
    class_names: list[str]
    class_sizes: list[int]
    class_ids: dict[str, list[int]]
    hierarchy: Literal["bilevel", "dag"] | None = None
    groups: dict[str, list[list[int]]] = field(default_factory=dict)


def read_spec(path: Path) -> DatasetSpec:
    content = read_json_object(path)
    try:
        spec = _parse(content)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        fault = f"it lacks the entry {error}." if isinstance(error, KeyError) else error
        raise DataError(f"{path} is not a valid Meta-Dataset spec: {fault}") from error
    # Within one split, two classes may have the same name.
    names = {split: dict.fromkeys(spec.class_names[i] for i in ids) for split, ids in spec.class_ids.items()}
    select_classes(names, "all", path)  # refuses a class that is in two splits
    return spec


def _parse(content: Mapping[str, Any]) -> DatasetSpec:
    parsers = {_FLAT: _parse_flat, _BILEVEL: _parse_bilevel, _HIERARCHICAL: _parse_hierarchical}
    check_choice("__class__", content["__class__"], parsers)
    check_choice("file_pattern", content.get("file_pattern", FILE_PATTERN), [FILE_PATTERN])
    if not isinstance(content["name"], str) or not content["name"]:
        raise ValueError("its name must be text.")
    names = [str(name) for name in _in_id_order(content["class_names"])]
    spec = parsers[content["__class__"]](content, names)
    if len(spec.class_sizes) != len(names):
        raise ValueError(f"it names {len(names)} classes but counts the images of {len(spec.class_sizes)}.")
    for name, size in zip(names, spec.class_sizes, strict=True):
        check_integer(f"the image count of {name!r}", size, 0, 2**40)
    return spec


def _parse_flat(content: Mapping[str, Any], names: list[str]) -> DatasetSpec:
    sizes = _in_id_order(content["images_per_class"])
    return DatasetSpec(content["name"], names, sizes, _ids_by_split(content["classes_per_split"], len(names)))


def _parse_bilevel(content: Mapping[str, Any], names: list[str]) -> DatasetSpec:
    sizes = _in_id_order(content["images_per_class"])
    alphabets = _consecutive_ids(_in_id_order(content["classes_per_superclass"]), len(names))
    class_ids, groups = {}, {}
    for split, alphabet_ids in _ids_by_split(content["superclasses_per_split"], len(alphabets)).items():
        groups[split] = [alphabets[alphabet_id] for alphabet_id in alphabet_ids]
        class_ids[split] = [class_id for alphabet in groups[split] for class_id in alphabet]
    return DatasetSpec(content["name"], names, sizes, class_ids, "bilevel", groups)


def _parse_hierarchical(content: Mapping[str, Any], names: list[str]) -> DatasetSpec:
    """Each split has a graph of WordNet ids, whose leaves are the classes."""
    id_of = {name: class_id for class_id, name in enumerate(names)}
    class_ids, groups, size_of = {}, {}, {}
    for split in SPLITS:
        children = {node["wn_id"]: node["children_ids"] for node in content["split_subgraphs"][split.upper()]}
        try:
            leaves = _leaves(children)
        except CycleError:
            raise ValueError(f"its {split} ontology has a cycle.") from None
        class_ids[split] = sorted(id_of[node] for node in children if not children[node])
        groups[split] = [sorted(id_of[leaf] for leaf in leaves[node]) for node in sorted(children) if children[node]]
        for class_id in class_ids[split]:
            size_of[class_id] = content["images_per_class"][split.upper()][names[class_id]]
    sizes = [size_of[class_id] for class_id in sorted(size_of)]
    return DatasetSpec(content["name"], names, sizes, class_ids, "dag", groups)


def _leaves(children: Mapping[str, list[str]]) -> dict[str, set[str]]:
    """Return the leaves below each node, as sets, because several paths may lead to one leaf."""
    leaves: dict[str, set[str]] = {}
    for node in TopologicalSorter(children).static_order():
        below = [leaves[child] for child in children[node]]
        leaves[node] = set().union(*below) if below else {node}
    return leaves


def _in_id_order(by_id: Mapping[str, Any]) -> list[Any]:
    return [by_id[str(number)] for number in range(len(by_id))]


def _ids_by_split(counts: Mapping[str, int], total: int) -> dict[str, list[int]]:
    runs = _consecutive_ids([counts[split.upper()] for split in SPLITS], total)
    return dict(zip(SPLITS, runs, strict=True))


def _consecutive_ids(counts: Sequence[int], total: int) -> list[list[int]]:
    """Cut the ids from 0 to total - 1 into runs of the given lengths."""
    for count in counts:
        check_integer("a count of classes", count, 0)
    if sum(counts) != total:
        raise ValueError(f"its counts of classes add up to {sum(counts)}, but it lists {total}.")
    return [list(range(start, end)) for start, end in pairwise(accumulate(counts, initial=0))]


def spec_content(
    folder: Path, classes: Mapping[str, Sequence[tuple[str, int]]], alphabets: Mapping[str, Sequence[tuple[str, int]]]
) -> dict[str, Any]:
    """Return a spec as Meta-Dataset writes it.

    Args:
        folder: The folder of the records, which also names the dataset.
        classes: For each split, every class's name and number of images.
        alphabets: For each split, every alphabet's name and number of classes. Empty for a flat spec.
    """
    counts, names, sizes = _numbered(classes)
    layout: dict[str, Any] = {"__class__": _FLAT, "classes_per_split": counts}
    if alphabets:
        alphabet_counts, alphabet_names, alphabet_sizes = _numbered(alphabets)
        layout = {
            "__class__": _BILEVEL,
            "superclasses_per_split": alphabet_counts,
            "classes_per_superclass": alphabet_sizes,
            "superclass_names": alphabet_names,
        }
    return {
        "name": folder.name,
        **layout,
        "images_per_class": sizes,
        "class_names": names,
        "path": str(folder),
        "file_pattern": FILE_PATTERN,
    }


def hierarchical_spec_content(
    folder: Path,
    classes: Mapping[str, Sequence[tuple[str, int]]],
    children: Mapping[str, Mapping[str, list[str]]],
    words: Mapping[str, str],
) -> dict[str, Any]:
    """Return a spec with an ontology, which also counts the images below each inner node.

    Args:
        children: For each split, the WordNet ids of each node's children.
        words: The words for each id.
    """
    graphs, counts = {}, {}
    for split in SPLITS:
        size_of = dict(classes[split])
        parents: dict[str, list[str]] = {node: [] for node in children[split]}
        for node, below in children[split].items():
            for child in below:
                parents[child].append(node)
        graphs[split.upper()] = [
            {"wn_id": node, "words": words[node], "children_ids": below, "parents_ids": parents[node]}
            for node, below in children[split].items()
        ]
        leaves = _leaves(children[split])
        counts[split.upper()] = {node: sum(size_of[leaf] for leaf in leaves[node]) for node in children[split]}
    flat = spec_content(folder, classes, alphabets={})
    del flat["classes_per_split"]
    return flat | {"__class__": _HIERARCHICAL, "split_subgraphs": graphs, "images_per_class": counts}


def _numbered(items: Mapping[str, Sequence[tuple[str, int]]]) -> tuple[dict[str, int], dict[int, str], dict[int, int]]:
    """Give ids to the (name, size) pairs of all splits. Return each split's count, and the names and sizes by id."""
    counts = {split.upper(): len(items.get(split, ())) for split in SPLITS}
    in_id_order = [item for split in SPLITS for item in items.get(split, ())]
    names = dict(enumerate(name for name, _ in in_id_order))
    sizes = dict(enumerate(size for _, size in in_id_order))
    return counts, names, sizes
