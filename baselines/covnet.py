"""CovNet (Wertheimer and Hariharan, 2019): prototypes of second moments."""

from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head
from gemd_plugin.heads.prototypes import PrototypeClassifier, VectorMetric
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.symmetric import to_triangle


@declares(local_features=True, shared_reduction=True, tunable={"dim": (None, 128, 256)})
def covnet(
    in_channels: int, *, dim: int | None = None, scale: float = 1.0, reduction: ReductionKind = "orthogonal"
) -> Head:
    """CovNet: the nearest class mean of signed-root second-moment matrices."""
    classifier = PrototypeClassifier(VectorMetric("euclidean", scale))
    return Head(in_channels, SecondMoment(), classifier, reduction=reduction_for(covnet, in_channels, dim, reduction))


class SecondMoment(nn.Module):
    """sign(M) sqrt(|M| + 1e-5) of the uncentred M = XX'/n, as the isometric triangle: half the size, same distances."""

    def forward(self, maps: Tensor) -> Tensor:
        def describe(channels: Tensor) -> Tensor:
            moment = channels @ channels.mT / channels.shape[2]
            return to_triangle(moment.sign() * (moment.abs() + 1e-5).sqrt())

        return in_chunks(describe, maps.flatten(2), cost=2 * maps.shape[1] ** 2)
