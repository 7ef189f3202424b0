"""A head of your own, in one file: `pip install examples/cosine_head`, then `gemd eval digits --head cosine`."""

import torch.nn.functional as F
from torch import Tensor, nn

import gemd_plugin as gp


class MaxPool(nn.Module):
    """The descriptor: maps [N, C, H, W] to unit vectors [N, C], each image on its own."""

    def forward(self, maps: Tensor) -> Tensor:
        return F.normalize(maps.amax((2, 3)))


class NearestDirection(gp.Classifier):
    """The classifier: `fit` returns what it learned, and `score` reads it."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> dict[str, Tensor]:
        sums = support.new_zeros(ways, support.shape[1]).index_add(0, targets, support)
        return {"directions": F.normalize(sums)}

    def score(self, state: dict[str, Tensor], query: Tensor) -> Tensor:
        return query @ state["directions"].T / self.temperature


def cosine(in_channels: int, *, temperature: float = 0.1) -> gp.Head:
    """The cosine to each class's mean of max-pooled features."""
    return gp.Head(in_channels, MaxPool(), NearestDirection(temperature))


@gp.hookimpl
def gemd_heads() -> dict[str, object]:
    return {"cosine": cosine}
