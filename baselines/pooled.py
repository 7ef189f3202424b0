"""Heads on the spatial mean: ProtoNet (Snell et al., 2017) and RFS (Tian et al., 2020)."""

from gemd_plugin.abilities import Schedule, declares
from gemd_plugin.contract import Head
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.heads.linear import C_CHOICES, UnitNormClassifier
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.heads.prototypes import PrototypeClassifier, VectorMetric


@declares(pooled=True, tunable={"similarity": ("euclidean", "cosine", "inner")})
def protonet(in_channels: int, *, similarity: str = "euclidean", scale: float = 1.0) -> Head:
    """ProtoNet: the nearest class mean of average-pooled features.

    similarity: "euclidean", "inner" or "cosine".
    """
    return Head(in_channels, MeanPool(), PrototypeClassifier(VectorMetric(similarity, scale)))


@declares(pooled=True, batches=True, linear=True, finetuning=Schedule(70, 0.005, None), tunable={"c": C_CHOICES})
def rfs(in_channels: int, *, classifier: str = "logistic", c: float = 1.0, lr: float = 1.0) -> Head:
    """RFS: logistic regression on average-pooled features of unit length.

    classifier: "logistic" or "svm", which read `c`, or "softmax", which reads `lr`.
    """
    linear = UnitNormClassifier(classifier, (c, c), lr)
    warn_unread(rfs, f"with classifier={classifier!r}", **({"c": c} if classifier == "softmax" else {"lr": lr}))
    return Head(in_channels, MeanPool(), linear, tunable=linear.tunable)
