"""DN4 (Li, Wang, Xu, Huo, Gao and Luo, 2019): an image-to-class measure on local features."""

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.heads.reduction import ReductionKind, make_reduction
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import by_class, unit_norm


@declares(local_features=True, shared_reduction=True, tunable={"neighbours": (1, 3, 5, 7)}, shortcuts=("dim=128",))
def dn4(
    in_channels: int,
    *,
    neighbours: int = 3,
    dim: int | None = None,
    scale: float = 1.0,
    reduction: ReductionKind = "orthogonal",
) -> Head:
    """DN4: how near each of the query's local features is to its nearest among a class's.

    neighbours: how many nearest features count for each position.
    """
    classifier = ImageToClass(neighbours, scale)
    return Head(in_channels, LocalFeatures(), classifier, reduction=make_reduction(in_channels, dim, reduction))


class ImageToClass(Classifier):
    """logit_k = the sum, over the query's positions, of the largest cosines among all class k's local features."""

    def __init__(self, neighbours: int, scale: float) -> None:
        super().__init__()
        check_integer("neighbours", neighbours)
        check_number("scale", scale)
        self.neighbours, self.scale = neighbours, scale

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        classes = by_class(unit_norm(support), targets, ways)
        return {f"class_{target}": shots.flatten(0, 1) for target, shots in enumerate(classes)}

    def score(self, state: State, query: Tensor) -> Tensor:
        classes = [state[f"class_{target}"] for target in range(len(state))]
        neighbours = min(self.neighbours, *map(len, classes))  # as many for every class, or the sums would not compare

        def measure(chunk: Tensor) -> Tensor:
            chunk = unit_norm(chunk)
            return torch.stack([(chunk @ own.T).topk(neighbours).values.sum((1, 2)) for own in classes], 1)

        return self.scale * in_chunks(measure, query, cost=query.shape[1] * max(map(len, classes)))
