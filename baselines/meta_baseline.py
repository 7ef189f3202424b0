"""Meta-Baseline takes the class mean with the largest cosine.

Chen, Liu, Xu, Darrell and Wang, "Meta-Baseline", ICCV 2021.

    logit_k = t * cos(q, the mean of class k), where meta-training learns t
"""

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.heads.prototypes import Metric, PrototypeClassifier
from gemd_plugin.maths.moments import unit_norm


@declares(pooled=True)
def meta_baseline(in_channels: int, *, scale: float = 10.0) -> Head:
    """Meta-Baseline: the cosine to each class's mean, times a factor that meta-training learns.

    Args:
        scale: The first value of that factor.
    """
    return Head(in_channels, MeanPool(), PrototypeClassifier(ScaledCosine(scale)))


class ScaledCosine(Metric):
    def __init__(self, scale: float) -> None:
        super().__init__()
        check_number("scale", scale)
        self.scale = nn.Parameter(torch.tensor(float(scale)))

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        return self.scale * (unit_norm(query) @ unit_norm(prototypes["prototypes"]).T)
