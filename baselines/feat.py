"""FEAT adapts the prototypes of an episode to each other, with one layer of self-attention.

Ye, Hu, Zhan and Sha, "Few-Shot Learning via Embedding Adaptation with Set-to-Set Functions", CVPR 2020. For the class
means P [ways, C] of the support's pooled features, and a query's pooled feature q:

    A       = softmax(P W_Q (P W_K)' / sqrt(C))
    P'      = LayerNorm(P + dropout(A P W_V W_O))
    logit_k = -|q - P'_k|^2 / temperature

Its weights must be meta-trained. A contrastive loss helps with that; see `AdaptedPrototypes.auxiliary_loss`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_choice, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.moments import by_class, class_means, squared_distances


@declares(pooled=True)
def feat(
    in_channels: int,
    *,
    temperature: float = 64.0,
    dropout: float = 0.5,
    balance: float = 0.1,
    standardise: bool = True,
) -> Head:
    """FEAT: ProtoNet, with prototypes that a learned self-attention adapts to the episode.

    Departures from the paper: the attention's output starts at zero, and both losses share one temperature. The head
    must be meta-trained.

    Args:
        temperature: The squared distances are divided by it.
        dropout: The dropout rate on the attention's output.
        balance: The weight of the contrastive loss in `gemd metatrain`.
        standardise: Whether training standardises the logits, so that any backbone suits. The paper does not.
    """
    check_choice("standardise", standardise, (False, True))
    classifier = AdaptedPrototypes(SetAttention(in_channels, dropout), temperature, balance)
    return Head(in_channels, MeanPool(), classifier, standardised_training=standardise)


class SetAttention(nn.Module):
    """The set-to-set function: vectors [n, C] become vectors [n, C], each of which has seen the others."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        check_number("dropout", dropout, zero=True, below=1)
        self.to_query = nn.Linear(width, width, bias=False)
        self.to_key = nn.Linear(width, width, bias=False)
        self.to_value = nn.Linear(width, width, bias=False)
        self.to_output = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)
        # Training then starts from ProtoNet, apart from the normalisation.
        nn.init.zeros_(self.to_output.weight)
        nn.init.zeros_(self.to_output.bias)

    def forward(self, vectors: Tensor) -> Tensor:
        inputs = vectors.to(self.norm.weight.dtype)
        attention = (self.to_query(inputs) @ self.to_key(inputs).T / inputs.shape[1] ** 0.5).softmax(1)
        change = self.to_output(attention @ self.to_value(inputs))
        return self.norm(inputs + self.dropout(change)).to(vectors.dtype)


class AdaptedPrototypes(Classifier):
    def __init__(self, adapt: SetAttention, temperature: float, balance: float) -> None:
        super().__init__()
        check_number("temperature", temperature)
        check_number("balance", balance, zero=True)
        self.adapt, self.temperature, self.balance = adapt, temperature, balance

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return {"prototypes": self.adapt(class_means(support, targets, ways))}

    def score(self, state: State, query: Tensor) -> Tensor:
        return -squared_distances(query, state["prototypes"]) / self.temperature

    def auxiliary_loss(self, descriptions: Tensor, targets: Tensor, ways: int) -> Tensor | None:
        """Adapt the images of each class as one set. Each image should then be nearest to the mean of its own set."""
        if not self.balance:
            return None
        centres = torch.stack([self.adapt(images).mean(0) for images in by_class(descriptions, targets, ways)])
        return self.balance * F.cross_entropy(self.score({"prototypes": centres}, descriptions), targets)
