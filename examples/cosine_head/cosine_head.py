"""A head of your own, in one file: `pip install examples/cosine_head`, then `gemd eval digits --head cosine`.

The commands that tune, train, calibrate, explain and export the built-in heads work on this head too.
"""

import torch.nn.functional as F
from torch import Tensor, nn

import gemd_plugin as gp
from gemd_plugin.abilities import Schedule


class Patches(nn.Module):
    """The descriptor. It turns feature maps [N, C, H, W] into one vector for each position, [N, HW, C]."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.flatten(2).mT

    def vector(self, patches: Tensor) -> Tensor:
        """Return one vector for each image, [N, C]. Pre-training and the answer "none of these" use it."""
        return F.normalize(patches.amax(1))


class NearestDirection(gp.Classifier):
    """The classifier. `fit` returns each class's mean direction, and `score` compares the queries with them."""

    def __init__(self, temperature: float, peak: float) -> None:
        super().__init__()
        self.temperature, self.peak = temperature, peak

    def pooled(self, patches: Tensor) -> Tensor:
        return F.normalize(self.peak * patches.amax(1) + (1 - self.peak) * patches.mean(1))

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> dict[str, Tensor]:
        sums = support.new_zeros(ways, support.shape[2]).index_add(0, targets, self.pooled(support))
        return {"directions": F.normalize(sums)}

    def score(self, state: dict[str, Tensor], query: Tensor) -> Tensor:
        return self.pooled(query) @ state["directions"].T / self.temperature

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """For `gemd explain`: each patch of one image sends its share to the most similar patches of the other."""
        return (F.normalize(first) @ F.normalize(second).T / self.temperature).softmax(1) / len(first)


@gp.declares(flows=True, tunable={"peak": (0.0, 0.5, 1.0)}, finetuning=Schedule(steps=20, lr=1e-3))
def cosine(in_channels: int, *, temperature: float = 0.1, peak: float = 1.0) -> gp.Head:
    """The cosine to each class's mean of max-pooled features.

    peak: the share of max-pooling; the rest is average pooling.
    """
    return gp.Head(in_channels, Patches(), NearestDirection(temperature, peak))


@gp.hookimpl
def gemd_heads() -> dict[str, object]:
    return {"cosine": cosine}
