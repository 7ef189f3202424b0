"""Reading YAML that a user wrote. It holds only plain values, and no code is run."""

import re
from typing import Any

import yaml

_MAX_VALUES = 10_000


def read_yaml(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from error


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last, and aliases that expand to huge values."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._count = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        count_before = self._count
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        # An alias whose target has no size yet stands inside that target, so it expands for ever.
        self._count += self._sizes.get(node, _MAX_VALUES) if is_alias else 1
        if self._count > _MAX_VALUES:
            raise ValueError(f"it holds more than {_MAX_VALUES:,} values, counting what its aliases stand for.")
        self._sizes[node] = self._count - count_before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 would read 1e-4 as text.
_StrictLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
