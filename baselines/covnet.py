"""CovNet takes the nearest class mean of second moments.

Wertheimer and Hariharan, "Few-Shot Learning with Localization in Realistic Settings", CVPR 2019. For an image's
local features X [n, C], the description is sign(M) sqrt(|M| + 1e-5), elementwise, of the uncentred M = X'X / n.
The logit is minus the squared distance to the class's mean description.
"""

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
    """CovNet: the nearest class mean of signed-root second-moment matrices.

    Departures from the paper: its localisation and batch folding are not part of this head.

    Args:
        scale: A factor on the logits.
        dim: The number of channels after the 1x1 reduction. None means no reduction.
        reduction: Its kind. "orthogonal" and "groups" are fixed; "conv_bn" and "conv_bn_relu" must be trained.
    """
    classifier = PrototypeClassifier(VectorMetric("euclidean", scale))
    return Head(in_channels, SecondMoment(), classifier, reduction=reduction_for(covnet, in_channels, dim, reduction))


class SecondMoment(nn.Module):
    """Maps [N, C, H, W] to descriptions [N, C(C+1)/2]. A weighted triangle has the whole matrix's distances."""

    def forward(self, maps: Tensor) -> Tensor:
        def describe(channels: Tensor) -> Tensor:
            moment = channels @ channels.mT / channels.shape[2]
            return to_triangle(moment.sign() * (moment.abs() + 1e-5).sqrt())

        return in_chunks(describe, maps.flatten(2), cost=2 * maps.shape[1] ** 2)
