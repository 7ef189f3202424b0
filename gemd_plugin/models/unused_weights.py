"""A gradient of zero for the backbone's weights that the head's maps do not depend on.

Those are the layers after the maps, such as a final linear layer. learn2learn's MAML and DistributedDataParallel
both fail on a weight that gets no gradient at all.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge


def used_weights(backbone: nn.Module, maps: Sequence[Tensor]) -> set[str]:
    """The names of the trainable weights that `maps` were computed from."""
    graph: set[Any] = set()
    waiting: list[Any] = [stage.grad_fn for stage in maps]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in graph:
            graph.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    trainable = {name: weight for name, weight in backbone.named_parameters() if weight.requires_grad}
    return {name for name, weight in trainable.items() if get_gradient_edge(weight).node in graph}


def with_zero_gradients(maps: Tensor, backbone: nn.Module, used: set[str]) -> Tensor:
    """The same maps, which now depend on every other trainable weight through a sum of none of its elements."""
    unused = [weight for name, weight in backbone.named_parameters() if weight.requires_grad and name not in used]
    if not unused:
        return maps
    return maps + sum(weight.flatten()[:0].sum() for weight in unused)
