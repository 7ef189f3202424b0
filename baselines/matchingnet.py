"""Matching Networks (Vinyals et al., 2016), without context embeddings."""

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_choice, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.moments import one_hot, unit_norm


@declares(pooled=True, tunable={"scale": (1.0, 5.0, 10.0, 20.0, 40.0, 80.0)})
def matchingnet(in_channels: int, *, scale: float = 1.0, balanced: bool = True) -> Head:
    """Matching Networks: each class's share of an attention over the support images.

    scale: a factor on the cosines. A backbone that was not trained for this head needs 10 or more.
    balanced: count every class's images as equally many. With the paper's plain sum, the largest class wins.
    """
    return Head(in_channels, MeanPool(), Attention(scale, balanced))


class Attention(Classifier):
    """logit_k = ln of the sum, over class k's images s, of softmax_s(scale cos(q, s))."""

    def __init__(self, scale: float, balanced: bool) -> None:
        super().__init__()
        check_number("scale", scale)
        check_choice("balanced", balanced, (False, True))
        self.scale, self.balanced = scale, balanced

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        votes = one_hot(targets, ways, support).T
        if self.balanced:
            votes = votes * (len(votes) / ways / votes.sum(0))
        return {"support": unit_norm(support), "votes": votes}

    def score(self, state: State, query: Tensor) -> Tensor:
        attention = (self.scale * unit_norm(query) @ state["support"].T).softmax(1)
        return (attention @ state["votes"]).clamp_min(torch.finfo(query.dtype).tiny).log()
