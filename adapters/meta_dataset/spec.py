"""`dataset_spec.json`, in its three kinds: flat, bilevel (Omniglot) and hierarchical (ImageNet)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
_FLAT, _BILEVEL, _DAG = (f"{kind}DatasetSpecification" for kind in ("", "BiLevel", "Hierarchical"))


@dataclass(frozen=True)
class Spec:
    """Names and sizes by absolute class id; each split's ids; and each split's groups of ids."""

    name: str
    class_names: list[str]
    class_sizes: list[int]
    class_ids: dict[str, list[int]]
    hierarchy: Literal["bilevel", "dag"] | None
    groups: dict[str, list[list[int]]]


def read_spec(path: Path) -> Spec:
    content = read_json_object(path)
    try:
        spec = _parse(content)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        fault = f"it lacks the entry {error}." if isinstance(error, KeyError) else error
        raise DataError(f"{path} is not a valid Meta-Dataset spec: {fault}") from error
    names = {split: dict.fromkeys(spec.class_names[i] for i in ids) for split, ids in spec.class_ids.items()}
    select_classes(names, "all", path)  # refuses a class that is in two splits
    return spec


def _parse(content: Mapping[str, Any]) -> Spec:
    kind = content["__class__"]
    check_choice("__class__", kind, (_FLAT, _BILEVEL, _DAG))
    check_choice("file_pattern", content.get("file_pattern", FILE_PATTERN), [FILE_PATTERN])
    if not isinstance(name := content["name"], str) or not name:
        raise ValueError("its name must be text.")
    names = [str(class_name) for class_name in _in_order(content["class_names"])]
    groups: dict[str, list[list[int]]] = {}
    if kind == _DAG:
        ids, sizes, groups = _ontology(content, names)
    elif kind == _BILEVEL:
        sizes = _in_order(content["images_per_class"])
        alphabets = _blocks(_in_order(content["classes_per_superclass"]), len(names))
        owned = _blocks(_by_split(content["superclasses_per_split"]), len(alphabets))
        groups = {split: [alphabets[i] for i in own] for split, own in zip(SPLITS, owned, strict=True)}
        ids = {split: [i for alphabet in own for i in alphabet] for split, own in groups.items()}
    else:
        sizes = _in_order(content["images_per_class"])
        ids = dict(zip(SPLITS, _blocks(_by_split(content["classes_per_split"]), len(names)), strict=True))
    if len(sizes) != len(names):
        raise ValueError(f"it names {len(names)} classes but counts the images of {len(sizes)}.")
    for class_name, size in zip(names, sizes, strict=True):
        check_integer(f"the image count of {class_name!r}", size, 0, 2**40)
    return Spec(name, names, sizes, ids, "dag" if kind == _DAG else "bilevel" if groups else None, groups)


def _in_order(by_id: Mapping[str, Any]) -> list[Any]:
    return [by_id[str(number)] for number in range(len(by_id))]


def _by_split(counts: Mapping[str, int]) -> list[int]:
    return [counts[split.upper()] for split in SPLITS]


def _blocks(counts: Sequence[int], total: int) -> list[list[int]]:
    """0 to total - 1, cut into runs of the given lengths."""
    for count in counts:
        check_integer("a count of classes", count, 0)
    if sum(counts) != total:
        raise ValueError(f"its counts of classes add up to {sum(counts)}, but it lists {total}.")
    return [list(range(start, end)) for start, end in pairwise(accumulate(counts, initial=0))]


def _ontology(
    content: Mapping[str, Any], names: list[str]
) -> tuple[dict[str, list[int]], list[int], dict[str, list[list[int]]]]:
    """Each split's class ids, every class's size, and the classes below each inner node."""
    id_of = {name: number for number, name in enumerate(names)}
    ids, sizes, groups = {}, {}, {}
    for split in SPLITS:
        children = {node["wn_id"]: node["children_ids"] for node in content["split_subgraphs"][split.upper()]}
        try:
            upwards = list(TopologicalSorter(children).static_order())
        except CycleError:
            raise ValueError(f"its {split} ontology has a cycle.") from None
        leaves: dict[str, set[int]] = {}  # sets, because a node may have several parents
        for node in upwards:
            below = [leaves[child] for child in children[node]]
            leaves[node] = set().union(*below) if below else {id_of[node]}
        ids[split] = sorted(id_of[node] for node in children if not children[node])
        sizes.update({i: content["images_per_class"][split.upper()][names[i]] for i in ids[split]})
        groups[split] = [sorted(leaves[node]) for node in sorted(children) if children[node]]
    return ids, [sizes[number] for number in sorted(sizes)], groups


def spec_content(
    folder: Path, classes: Mapping[str, Sequence[tuple[str, int]]], alphabets: Mapping[str, Sequence[tuple[str, int]]]
) -> dict[str, Any]:
    """A spec as upstream writes it, from each split's (class, images) and, if any, (alphabet, classes)."""

    def counts(parts: Mapping[str, Sequence[object]]) -> dict[str, int]:
        return {split.upper(): len(parts.get(split, ())) for split in SPLITS}

    def column(parts: Mapping[str, Sequence[tuple[str, int]]], field: int) -> dict[int, object]:
        return dict(enumerate(row[field] for split in SPLITS for row in parts.get(split, ())))

    layout: dict[str, Any] = {"__class__": _FLAT, "classes_per_split": counts(classes)}
    if alphabets:
        layout = {
            "__class__": _BILEVEL,
            "superclasses_per_split": counts(alphabets),
            "classes_per_superclass": column(alphabets, 1),
            "superclass_names": column(alphabets, 0),
        }
    return {
        "name": folder.name,
        **layout,
        "images_per_class": column(classes, 1),
        "class_names": column(classes, 0),
        "path": str(folder),
        "file_pattern": FILE_PATTERN,
    }
