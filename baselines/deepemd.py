"""DeepEMD (Zhang et al., 2020): the optimal matching of two images' nodes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.baselines.deepemd_nodes import Crops, Pyramid
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.heads.prototypes import Gradients, Metric, PrototypeClassifier, StructuredLayer
from gemd_plugin.heads.reduction import ReductionKind, make_reduction
from gemd_plugin.maths import transport
from gemd_plugin.maths.chunks import chunk_size, in_chunks
from gemd_plugin.maths.moments import class_means, one_hot, unit_norm

# solver: (regularisation, steps), as tuned in the GEMD paper
_TUNED = {"sinkhorn": (0.03, 50), "ipot": (0.1, 40), "exact": (0.0, 0)}
_WEIGHT_FLOOR = 1e-3 + 1e-5


@declares(local_features=True, flows=True)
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
    warm_steps: int | None = 10,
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
    warm_steps: Sinkhorn's steps there after the first epoch, from each pair's last solution. None starts afresh.
    """
    check_choice("variant", variant, ("fcn", "pyramid", "grid", "sampling"))
    layer = StructuredLayer(refine_steps, batch_size, lr, dampening=0.9, at_one_shot=False)
    return Head(
        in_channels,
        Pyramid(grids) if variant == "pyramid" else LocalFeatures(),
        StructuredFc(EarthMover(solver, regularisation, solver_steps, warm_steps, scale), layer),
        reduction=make_reduction(in_channels, dim, reduction),
        views=Crops(variant, grids, patches) if variant in ("grid", "sampling") else None,
    )


def cross_reference(nodes: Tensor, others: Tensor) -> Tensor:
    """[..., A, B, n]: the weights of nodes [..., A, n, C], by their response to each mean node of [..., B, m, C]."""
    responses = (nodes.flatten(-3, -2) @ others.mean(-2).mT).unflatten(-2, nodes.shape[-3:-1]).mT
    weights = responses.relu() + _WEIGHT_FLOOR
    return weights / weights.sum(-1, keepdim=True)


def directions(nodes: Tensor) -> Tensor:
    """Nodes less their mean over channels, at unit length."""
    return unit_norm(nodes - nodes.mean(-1, keepdim=True))


class StructuredFc(PrototypeClassifier):
    """Trains several episodes' prototypes in step where one episode's steps are too small to fill the device."""

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> Iterator[State]:
        layer, (_, count, nodes, width) = self.layer, supports.shape
        size = chunk_size(supports.device, 4 * ways * nodes * max(width, 4 * nodes))
        for group in supports.split(size):
            if layer is None or len(group) == 1 or not layer.applies(count, ways):
                yield from (self.fit(support, targets, ways) for support in group)
                continue
            firsts = count * torch.arange(len(group), device=group.device)[:, None]
            batches = (torch.stack(batch) + firsts for batch in zip(*map(layer.batches, group), strict=True))
            start = torch.stack([class_means(support, targets, ways) for support in group])
            gradients = self.metric.gradients(group.flatten(0, 1), targets.repeat(len(group)), ways)
            trained = layer.train({"prototypes": start}, gradients, batches)["prototypes"]
            yield from ({"prototypes": prototypes} for prototypes in trained)


class EarthMover(Metric):
    """scale * sum_ij F_ij S_ij, for cosines S and the optimal flow F of unit mass at the cost 1 - S.

    Gradients reach costs and weights: through the iterations, or for "exact" from the flow and the duals.
    """

    def __init__(
        self, solver: str, regularisation: float | None, steps: int | None, warm_steps: int | None, scale: float
    ) -> None:
        super().__init__()
        check_choice("solver", solver, _TUNED)
        check_number("scale", scale)
        if regularisation is not None:
            check_number("regularisation", regularisation)
            if regularisation < transport.MIN_REGULARISATION:
                raise ValueError(f"regularisation must be at least {transport.MIN_REGULARISATION}. Use solver='exact'.")
        if steps is not None:
            check_integer("solver_steps", steps)
        if warm_steps is not None:
            check_integer("warm_steps", warm_steps)
        self.solver, self.scale, self.warm_steps = solver, scale, warm_steps
        self.regularisation, self.steps = regularisation or _TUNED[solver][0], steps or _TUNED[solver][1]

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        nodes = prototypes["prototypes"].to(query)
        units = directions(nodes)

        def match(chunk: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
            cosines = _cosines(directions(chunk), units)
            sources, targets = sources.flatten(0, 1), targets.flatten(0, 1)
            if self.solver != "exact":
                return (self._plan(cosines, sources, targets) * cosines).sum((1, 2)).view(len(chunk), -1)
            plan, row_duals, column_duals = transport.network_simplex(1 - cosines, sources, targets)
            dual_cost = (row_duals * sources).sum(1) + (column_duals * targets).sum(1)
            return ((plan * cosines).sum((1, 2)) - (dual_cost - dual_cost.detach())).view(len(chunk), -1)

        cost = 2 * nodes.shape[0] * nodes.shape[1] * query.shape[1]
        return self.scale * in_chunks(match, query, *_weights(query, nodes), cost=cost)

    def gradients(self, support: Tensor, targets: Tensor, ways: int) -> Gradients:
        """The structured layer holds each flow constant, as in the paper's evaluation.

        It meets every pair once an epoch, so Sinkhorn can go on from that pair's last scaling.
        Prototypes and batches may have a leading dimension of episodes.
        """
        units, onehot = directions(support), one_hot(targets, ways, support).T
        scalings = support.new_ones(len(support), ways, support.shape[1])
        solved = 0

        @torch.no_grad()
        def of_batch(trainable: State, batch: Tensor) -> Sequence[Tensor]:
            nonlocal solved
            nodes, images = trainable["prototypes"], units[batch]
            centred = nodes - nodes.mean(-1, keepdim=True)
            lengths = torch.linalg.vector_norm(centred, dim=-1, keepdim=True).clamp_min_(1e-8)
            prototypes = centred.div_(lengths)
            cosines = _cosines(images, prototypes)
            sources, targets = (side.flatten(0, -2) for side in _weights(support[batch], nodes))
            if self.solver == "sinkhorn" and self.warm_steps is not None:
                warm, steps = scalings[batch], self.steps if solved < len(support) else self.warm_steps
                plan = transport.sinkhorn(
                    1 - cosines, sources, targets, self.regularisation, steps, warm.flatten(0, -2)
                )
                scalings[batch], solved = warm, solved + batch.numel()
            else:
                plan = self._plan(cosines, sources, targets)
            pairs = (*batch.shape, ways)
            matched = cosines.mul_(plan).sum(1).unflatten(0, pairs)  # [..., batch, ways, m]
            residuals = ((self.scale * matched.sum(-1)).softmax(-1) - onehot[batch]) * (self.scale / batch.shape[-1])
            # A cosine's gradient for a node: the other direction less its part along the node's own, over its length.
            slopes = residuals[..., None] / lengths[..., None, :, :, 0]
            pulls = (plan.unflatten(0, pairs) * slopes[..., None, :]).transpose(-3, -2).flatten(-2).flatten(-3, -2)
            gradient = (pulls.mT @ images.flatten(-3, -2)).view(nodes.shape)
            return [gradient.addcmul_(prototypes, (matched * slopes).sum(-3)[..., None], value=-1)]

        return of_batch

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """The optimal flow [n, m] between two images' nodes [n, C] and [m, C]."""
        source, target = _weights(first[None], second[None])
        return self._plan(_cosines(directions(first[None]), directions(second[None])), source[0], target[0])[0]

    def _plan(self, cosines: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        if self.solver == "exact":
            return transport.network_simplex(1 - cosines, sources, targets)[0]
        solve = transport.sinkhorn if self.solver == "sinkhorn" else transport.ipot
        return solve(1 - cosines, sources, targets, self.regularisation, self.steps)


def _weights(images: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's node weights on the image's side [..., Q, ways, n] and on the prototype's [..., Q, ways, m]."""
    return cross_reference(images, prototypes), cross_reference(prototypes, images).transpose(-3, -2)


def _cosines(images: Tensor, prototypes: Tensor) -> Tensor:
    """[pairs, n, m], for directions [..., Q, n, C] and [..., ways, m, C], by one product."""
    products = images.flatten(-3, -2) @ prototypes.flatten(-3, -2).mT
    by_pair = products.unflatten(-1, prototypes.shape[-3:-1]).unflatten(-3, images.shape[-3:-1]).transpose(-3, -2)
    return by_pair.contiguous().flatten(0, -3)
