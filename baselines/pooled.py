"""ProtoNet and RFS, the two classic heads on an image's average-pooled features q.

ProtoNet is from Snell, Swersky and Zemel, "Prototypical Networks for Few-shot Learning", 2017:

    logit_k = -|q - the mean of class k|^2

RFS is from Tian, Wang, Krishnan, Tenenbaum and Isola, "Rethinking Few-Shot Image Classification", ECCV 2020:

    logits = Wq / |q| + b, where W and b minimise c * the support's summed cross-entropy + |W|^2 / 2
"""

from gemd_plugin.abilities import Schedule, declares
from gemd_plugin.contract import Head
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.heads.linear import C_CHOICES, UnitNormClassifier
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.heads.prototypes import PrototypeClassifier, VectorMetric


@declares(pooled=True, tunable={"similarity": ("euclidean", "cosine", "inner")})
def protonet(in_channels: int, *, similarity: str = "euclidean", scale: float = 1.0) -> Head:
    """ProtoNet: the nearest class mean of average-pooled features.

    Args:
        similarity: "euclidean" (minus the squared distance), "inner" (the inner product) or "cosine".
        scale: A factor on the logits.
    """
    return Head(in_channels, MeanPool(), PrototypeClassifier(VectorMetric(similarity, scale)))


@declares(
    pooled=True,
    batches=True,
    standardised_training=True,
    metatrainable=False,
    training_caveat="Its paper only pre-trains, and with c below 10 it ends well below protonet. Use rfs:c=30.",
    linear=True,
    finetuning=Schedule(steps=70, lr=0.005, batch_size=None),
    tunable={"c": C_CHOICES},
)
def rfs(in_channels: int, *, classifier: str = "logistic", c: float = 1.0, lr: float = 1.0) -> Head:
    """RFS: logistic regression on average-pooled features of unit length.

    The paper fits on five augmented copies of each support image, which `gemd eval` adds only with --views. Without
    them the same `c` regularises five times as strongly, so tune it.

    Args:
        classifier: "logistic" (regression), "svm", or "softmax" (a linear layer that SGD trains, as in GEMD-T).
        c: The weight of the loss against the penalty, for "logistic" and "svm". Smaller values regularise more.
        lr: The learning rate of "softmax".
    """
    linear = UnitNormClassifier(classifier, (c, c), lr)
    unread = {"c": c} if classifier == "softmax" else {"lr": lr}
    warn_unread(rfs, f"with classifier={classifier!r}", **unread)
    return Head(
        in_channels, MeanPool(), linear, tunable=linear.tunable, metatrainable=classifier != "softmax" and c >= 10
    )
