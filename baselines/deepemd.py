"""DeepEMD (Zhang et al., 2020): the optimal matching of two images' nodes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.baselines.deepemd_nodes import Crops, Pyramid
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.heads.prototypes import Gradients, Metric, PrototypeClassifier, StructuredLayer
from gemd_plugin.heads.reduction import ReductionKind, make_reduction
from gemd_plugin.maths import transport
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import unit_norm

# solver: (function, regularisation, iterations), as tuned in the GEMD paper
_ITERATIVE = {"sinkhorn": (transport.sinkhorn, 0.03, 50), "ipot": (transport.ipot, 0.1, 40)}
_WEIGHT_FLOOR = 1e-3 + 1e-5


def deepemd(
    in_channels: int,
    *,
    solver: str = "sinkhorn",
    regularisation: float | None = None,
    solver_steps: int | None = None,
    variant: str = "fcn",
    grids: Sequence[int] = (2, 3),
    patches: int = 9,
    refine_steps: int = 100,
    lr: float = 100.0,
    batch_size: int = 4,
    scale: float = 12.5,
    dim: int | None = None,
    reduction: ReductionKind = "orthogonal",
) -> Head:
    """DeepEMD: the cosine similarity of local features under their optimal matching.

    solver: "sinkhorn", "ipot" or "exact". regularisation, solver_steps: None takes the GEMD paper's.
    variant: the nodes are "fcn" (the map's positions), "pyramid" (those and pooled `grids`), "grid" (image
        crops around the cells of `grids`) or "sampling" (`patches` random crops).
    refine_steps: epochs of the structured layer, used above one shot; 0 keeps the plain prototypes.
    """
    check_choice("variant", variant, ("fcn", "pyramid", "grid", "sampling"))
    layer = StructuredLayer(refine_steps, batch_size, lr, dampening=0.9, at_one_shot=False)
    return Head(
        in_channels,
        Pyramid(grids) if variant == "pyramid" else LocalFeatures(),
        PrototypeClassifier(EarthMover(solver, regularisation, solver_steps, scale), layer),
        reduction=make_reduction(in_channels, dim, reduction),
        views=Crops(variant, grids, patches) if variant in ("grid", "sampling") else None,
    )


def cross_reference(nodes: Tensor, others: Tensor) -> Tensor:
    """[A, B, n]: the weight of each node of [A, n, C] by its response to the mean node of each of [B, m, C]."""
    weights = (nodes @ others.mean(1).T).mT.relu() + _WEIGHT_FLOOR
    return weights / weights.sum(2, keepdim=True)


def directions(nodes: Tensor) -> Tensor:
    """Nodes less their mean over channels, at unit length."""
    return unit_norm(nodes - nodes.mean(2, keepdim=True))


class EarthMover(Metric):
    """scale * sum_ij F_ij S_ij, for cosines S and the optimal flow F of unit mass at the cost 1 - S.

    Gradients reach costs and weights: through the iterations, or for "exact" from the flow and the duals.
    """

    def __init__(self, solver: str, regularisation: float | None, steps: int | None, scale: float) -> None:
        super().__init__()
        check_choice("solver", solver, (*_ITERATIVE, "exact"))
        check_number("scale", scale)
        if regularisation is not None:
            check_number("regularisation", regularisation)
            if regularisation < transport.MIN_REGULARISATION:
                raise ValueError(
                    f"regularisation must be at least {transport.MIN_REGULARISATION}. Use solver='exact'."
                )
        if steps is not None:
            check_integer("solver_steps", steps)
        self.solver, self.regularisation, self.steps, self.scale = solver, regularisation, steps, scale

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        return self._logits(prototypes["prototypes"], query, through_flow=True)

    def gradients(self, support: Tensor, targets: Tensor, ways: int) -> Gradients:
        """The structured layer holds each flow constant, as in the paper's evaluation."""

        def of_batch(trainable: State, batch: Tensor) -> Sequence[Tensor]:
            nodes = trainable["prototypes"]
            logits = self._logits(nodes, support[batch], through_flow=False)
            return torch.autograd.grad(F.cross_entropy(logits, targets[batch]), nodes)

        return of_batch

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """The optimal flow [n, m] between two images' nodes [n, C] and [m, C]."""
        weights = cross_reference(first[None], second[None])[0], cross_reference(second[None], first[None])[0]
        return self._plan(1 - directions(first[None]) @ directions(second[None]).mT, *weights)[0]

    def _plan(self, cost: Tensor, source: Tensor, target: Tensor) -> Tensor:
        if self.solver == "exact":
            return transport.network_simplex(cost, source, target)[0]
        solve, regularisation, steps = _ITERATIVE[self.solver]
        return solve(cost, source, target, self.regularisation or regularisation, self.steps or steps)

    def _logits(self, prototypes: Tensor, query: Tensor, *, through_flow: bool) -> Tensor:
        prototypes = prototypes.to(query)
        ways, nodes, _ = prototypes.shape
        columns = directions(prototypes).flatten(0, 1).T

        def match(chunk: Tensor, source: Tensor, target: Tensor) -> Tensor:
            cosines = (directions(chunk) @ columns).unflatten(2, (ways, nodes)).transpose(1, 2).flatten(0, 1)
            source, target = source.flatten(0, 1), target.flatten(0, 1)
            if not through_flow:
                with torch.no_grad():
                    plan = self._plan(1 - cosines, source, target)
                return (plan * cosines).sum((1, 2)).view(-1, ways)
            if self.solver != "exact":
                return (self._plan(1 - cosines, source, target) * cosines).sum((1, 2)).view(-1, ways)
            plan, row_duals, column_duals = transport.network_simplex(1 - cosines, source, target)
            dual_cost = (row_duals * source).sum(1) + (column_duals * target).sum(1)
            return ((plan * cosines).sum((1, 2)) - (dual_cost - dual_cost.detach())).view(-1, ways)

        with torch.set_grad_enabled(through_flow and torch.is_grad_enabled()):
            sources, targets = (
                cross_reference(query, prototypes),
                cross_reference(prototypes, query).transpose(0, 1),
            )
        return self.scale * in_chunks(match, query, sources, targets, cost=2 * ways * nodes * query.shape[1])
