"""Matching Networks let the support images vote for their classes. We leave out the paper's context embeddings.

Vinyals, Blundell, Lillicrap, Kavukcuoglu and Wierstra, "Matching Networks for One Shot Learning", 2016.

    attention = softmax(scale * cos(q, s)) over the support images s
    logit_k   = ln(the sum of the attention on the images of class k)
"""

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_choice, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.moments import one_hot, unit_norm


@declares(pooled=True, tunable={"scale": (1.0, 5.0, 10.0, 20.0, 40.0, 80.0)})
def matchingnet(in_channels: int, *, scale: float = 1.0, balanced: bool = True, standardise: bool = True) -> Head:
    """Matching Networks: each class's share of an attention over the support images.

    Departures from the paper: there are no context embeddings, and `balanced` is ours.

    Args:
        scale: A factor on the cosines. A backbone that was not trained for this head needs 10 or more.
        balanced: Whether to divide each class's share by its relative size. The paper does not, so with unequal shots
            the largest class wins nearly every query.
        standardise: Whether training standardises the logits, so that any backbone suits. The paper does not.
    """
    check_choice("standardise", standardise, (False, True))
    return Head(in_channels, MeanPool(), SupportAttention(scale, balanced), standardised_training=standardise)


class SupportAttention(Classifier):
    def __init__(self, scale: float, balanced: bool) -> None:
        super().__init__()
        check_number("scale", scale)
        check_choice("balanced", balanced, (False, True))
        self.scale, self.balanced = scale, balanced

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        votes = one_hot(targets, ways, support).T  # [N, ways]
        if self.balanced:
            mean_shots = len(support) / ways
            votes = votes * (mean_shots / votes.sum(0))
        return {"support": unit_norm(support), "votes": votes}

    def score(self, state: State, query: Tensor) -> Tensor:
        attention = (self.scale * unit_norm(query) @ state["support"].T).softmax(1)
        return (attention @ state["votes"]).clamp_min(torch.finfo(query.dtype).tiny).log()
