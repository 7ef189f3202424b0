"""DeepEMD's logit, for a query's nodes u_i and a prototype's nodes v_j.

weights  s_i ~ max(u_i . mean(v), 0) and d_j ~ max(v_j . mean(u), 0), each summing to 1   `cross_reference`
cosines  S_ij = cos(u_i, v_j), after each node has lost its mean over the channels        `directions`
flow     F moves the mass s to the mass d at the least cost, sum_ij F_ij (1 - S_ij)       deepemd_solvers.py
logit    scale * sum_ij F_ij S_ij                                                         `EarthMover`
"""

import torch
from torch import Tensor

from gemd_plugin.baselines.deepemd_solvers import FlowSolver
from gemd_plugin.contract import State
from gemd_plugin.errors import check_number
from gemd_plugin.heads.prototypes import Metric
from gemd_plugin.maths.chunks import against_shared
from gemd_plugin.maths.moments import unit_norm

_WEIGHT_FLOOR = 1e-3 + 1e-5  # the authors add both, so that every node has some mass


def cross_reference(nodes: Tensor, others: Tensor) -> Tensor:
    """Weigh the nodes [..., A, n, C] of A images by their response to the mean node of B others, [..., B, m, C].

    Returns the weights [..., A, B, n]. They sum to 1 for each pair of images.
    """
    responses = nodes.flatten(-3, -2) @ others.mean(-2).mT  # [..., An, B]
    weights = responses.unflatten(-2, nodes.shape[-3:-1]).mT.relu() + _WEIGHT_FLOOR
    return weights / weights.sum(-1, keepdim=True)


def pair_weights(images: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights of the images' nodes, [..., Q, ways, n], and of the prototypes' nodes, [..., Q, ways, m]."""
    return cross_reference(images, prototypes), cross_reference(prototypes, images).transpose(-3, -2)


def directions(nodes: Tensor) -> Tensor:
    """Subtract from each node its mean over the channels, and scale it to unit length."""
    return unit_norm(nodes - nodes.mean(-1, keepdim=True))


def pair_cosines(images: Tensor, prototypes: Tensor) -> Tensor:
    """Return the cosines [pairs, n, m] between directions [..., Q, n, C] and [..., ways, m, C], from one product."""
    products = images.flatten(-3, -2) @ prototypes.flatten(-3, -2).mT
    products = products.unflatten(-1, prototypes.shape[-3:-1]).unflatten(-3, images.shape[-3:-1])
    return products.transpose(-3, -2).contiguous().flatten(0, -3)  # [..., Q, n, ways, m] to [pairs, n, m]


class EarthMover(Metric):
    """logit = scale * sum_ij F_ij S_ij, for the cosines S and the optimal flow F between a query and a prototype."""

    def __init__(self, solver: FlowSolver, scale: float) -> None:
        super().__init__()
        check_number("scale", scale)
        self.solver = solver
        self.scale = scale

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        nodes = prototypes["prototypes"].to(query)

        def similarities(prototype_directions: Tensor, chunk: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
            cosines = pair_cosines(directions(chunk), prototype_directions)
            return self.solver.similarity(cosines, sources.flatten(0, 1), targets.flatten(0, 1)).view(len(chunk), -1)

        ways, columns, _ = nodes.shape
        rows = query.shape[1]
        elements = 2 * ways * rows * columns  # the cosines and flows of one query
        if torch.is_grad_enabled() and (query.requires_grad or nodes.requires_grad):
            elements += self.solver.recorded_elements(ways, rows, columns)
        shared = [directions(nodes)]
        sources, targets = pair_weights(query, nodes)
        return self.scale * against_shared(similarities, shared, query, sources, targets, cost=elements)

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the optimal flow [n, m] between two images' nodes, [n, C] and [m, C]."""
        sources, targets = pair_weights(first[None], second[None])
        cosines = pair_cosines(directions(first[None]), directions(second[None]))
        return self.solver.flow(cosines, sources[0], targets[0])[0]
