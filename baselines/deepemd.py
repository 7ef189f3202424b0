"""DeepEMD (Zhang et al., 2020): the optimal matching of two images' nodes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.baselines.deepemd_nodes import Crops, Pyramid
from gemd_plugin.contract import Head, State, Support
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.heads.prototypes import Metric, StructuredClassifier
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.heads.structured import MAX_STEPS, Batch, Gradients, Group, StructuredLayer
from gemd_plugin.kernels.dispatch import Kernel
from gemd_plugin.maths import transport
from gemd_plugin.maths.chunks import against_shared
from gemd_plugin.maths.moments import unit_norm

# solver: (regularisation, steps), as tuned in the GEMD paper
_TUNED = {"sinkhorn": (0.03, 50), "ipot": (0.1, 40), "exact": (0.0, 0)}
_MAX_POSITIONS = 4096  # one pair's costs then take 67 MB
_WEIGHT_FLOOR = 1e-3 + 1e-5


@declares(
    local_features=True,
    shared_reduction=True,
    flows=True,
    batches=True,
    shortcuts=("refine_steps=20,lr=500", "refine_steps=0"),
    tunable={"regularisation": (0.03, 0.1), "lr": (100.0, 500.0)},
)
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
    lr, batch_size: the structured layer's SGD.
    warm_steps: Sinkhorn's steps there after the first epoch, from each pair's last solution. None starts afresh.
    """
    check_choice("variant", variant, ("fcn", "pyramid", "grid", "sampling"))
    metric, cropped = EarthMover(solver, regularisation, solver_steps, scale), variant in ("grid", "sampling")
    layer = StructuredLayer(refine_steps, batch_size, lr, dampening=0.9, at_one_shot=False)
    if variant not in ("pyramid", "grid"):
        warn_unread(deepemd, "without variant=pyramid or variant=grid", grids=grids)
    if variant != "sampling":
        warn_unread(deepemd, "without variant=sampling", patches=patches)
    if solver == "exact":
        warn_unread(deepemd, "with solver=exact", regularisation=regularisation, solver_steps=solver_steps)
    if refine_steps == 0:
        warn_unread(deepemd, "with refine_steps=0", lr=lr, batch_size=batch_size)
    if solver != "sinkhorn" or refine_steps < 2:
        warn_unread(deepemd, "without solver=sinkhorn and several refine_steps", warm_steps=warm_steps)
    return Head(
        in_channels,
        Pyramid(grids) if variant == "pyramid" else LocalFeatures(),
        StructuredFc(metric, layer, warm_steps),
        reduction=reduction_for(deepemd, in_channels, dim, reduction),
        views=Crops(variant, grids, patches) if cropped else None,
        batches=refine_steps > 0,
        max_positions=None if cropped else _MAX_POSITIONS,
        exportable=solver != "exact" and not cropped,
    )


def cross_reference(nodes: Tensor, others: Tensor) -> Tensor:
    """[..., A, B, n]: the weights of nodes [..., A, n, C], by their response to each mean node of [..., B, m, C]."""
    responses = (nodes.flatten(-3, -2) @ others.mean(-2).mT).unflatten(-2, nodes.shape[-3:-1]).mT
    weights = responses.relu() + _WEIGHT_FLOOR
    return weights / weights.sum(-1, keepdim=True)


def directions(nodes: Tensor) -> Tensor:
    """Nodes less their mean over channels, at unit length."""
    return unit_norm(nodes - nodes.mean(-1, keepdim=True))


def _first_case(device: torch.device) -> tuple[Tensor, Tensor, Tensor, float, int, Tensor]:
    cost = torch.arange(2 * 70 * 121, dtype=torch.float32, device=device).view(2, 70, 121).cos() / 2 + 1
    source, target = (side / side.sum(1, keepdim=True) for side in (cost[:, :, 0], cost[:, 0]))
    return cost, source, target, 0.03, 5, cost[:, :, 1]


SINKHORN = Kernel(
    transport.sinkhorn,
    "gemd_plugin.kernels.sinkhorn",
    _first_case,
    suits=lambda cost, _a, _b, regularisation, *_: (
        regularisation >= transport.FLOAT32_REGULARISATION and cost.shape[2] <= 2048
    ),
)


class EarthMover(Metric):
    """scale * sum_ij F_ij S_ij, for cosines S and the optimal flow F of unit mass at the cost 1 - S.

    Gradients reach costs and weights: through the iterations, or for "exact" from the flow and the duals.
    """

    def __init__(self, solver: str, regularisation: float | None, steps: int | None, scale: float) -> None:
        super().__init__()
        check_choice("solver", solver, _TUNED)
        check_number("scale", scale)
        if regularisation is not None:
            check_number("regularisation", regularisation)
            if regularisation < transport.MIN_REGULARISATION:
                raise ValueError(f"regularisation must be at least {transport.MIN_REGULARISATION}. Use solver='exact'.")
        if steps is not None:
            check_integer("solver_steps", steps, 1, MAX_STEPS)
        self.solver, self.scale = solver, scale
        self.regularisation, self.steps = regularisation or _TUNED[solver][0], steps or _TUNED[solver][1]

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        nodes = prototypes["prototypes"].to(query)

        def match(units: Tensor, chunk: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
            cosines = _cosines(directions(chunk), units)
            sources, targets = sources.flatten(0, 1), targets.flatten(0, 1)
            if self.solver != "exact":
                return (self.plan(cosines, sources, targets) * cosines).sum((1, 2)).view(len(chunk), -1)
            plan, row_duals, column_duals = transport.network_simplex(1 - cosines, sources, targets)
            dual_cost = (row_duals * sources).sum(1) + (column_duals * targets).sum(1)
            return ((plan * cosines).sum((1, 2)) - (dual_cost - dual_cost.detach())).view(len(chunk), -1)

        (ways, columns), rows = nodes.shape[:2], query.shape[1]
        cost = 2 * ways * rows * columns
        if torch.is_grad_enabled() and (query.requires_grad or nodes.requires_grad):  # each step is kept too
            cost += self.steps * (cost // 4 if self.solver == "ipot" else ways * (rows + columns) // 2)
        return self.scale * against_shared(match, [directions(nodes)], query, *_weights(query, nodes), cost=cost)

    def work(self, ways: int, shape: Sequence[int]) -> float:
        return 2.0 * ways * shape[0] * (shape[0] + 20) * (shape[1] + 2 * (self.steps or 200))

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """The optimal flow [n, m] between two images' nodes [n, C] and [m, C]."""
        source, target = _weights(first[None], second[None])
        return self.plan(_cosines(directions(first[None]), directions(second[None])), source[0], target[0])[0]

    def plan(self, cosines: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        if self.solver == "exact":
            return transport.network_simplex(1 - cosines, sources, targets)[0]
        if self.solver == "ipot":
            return transport.ipot(1 - cosines, sources, targets, self.regularisation, self.steps)
        return SINKHORN(1 - cosines, sources, targets, self.regularisation, self.steps)[0]


class StructuredFc(StructuredClassifier):
    """DeepEMD's structured layer, which holds each flow constant, as in the paper's evaluation.

    It meets every pair once an epoch, so Sinkhorn can go on from that pair's last scaling.
    """

    metric: EarthMover

    def __init__(self, metric: EarthMover, layer: StructuredLayer, warm_steps: int | None) -> None:
        super().__init__(metric, layer)
        if warm_steps is not None:
            check_integer("warm_steps", warm_steps, 1, MAX_STEPS)
        self.warm_steps = warm_steps if metric.solver == "sinkhorn" else None

    def step_cost(self, episode: Support) -> int:
        count, nodes, width = episode.descriptions.shape
        return nodes * max(episode.ways * max(4 * width, 4 * self.layer.batch_size * nodes), count * width // 4)

    def gradients(self, group: Group) -> Gradients:
        metric, (count, nodes, width), ways = self.metric, group.descriptions.shape, group.onehot.shape[1]
        scalings, absent = group.onehot.new_ones(count, ways, nodes), group.present.to(group.onehot).log()
        shrink, tiny = absent.new_full((width,), 1 / width), 1e-16 / width

        def of_batch(trainable: State, batch: Batch) -> Sequence[Tensor]:
            prototypes = trainable["prototypes"]
            images = group.descriptions.index_select(0, batch.images.flatten()).unflatten(0, batch.images.shape)
            sources, targets = (side.flatten(0, -2) for side in _weights(images, prototypes))
            # Layer normalisation gives `directions` in one pass, here at the lengths C^-1/2 and C^1/2.
            images = torch.layer_norm(images, [width], shrink, eps=tiny)
            prototypes, _, inverse_spreads = torch.native_layer_norm(prototypes, [width], None, None, tiny)
            cosines, pairs = _cosines(images, prototypes), (*batch.images.shape, ways, nodes)
            if self.warm_steps is None:
                plan = metric.plan(cosines, sources, targets)
            else:
                steps, last = self.warm_steps if batch.epoch else metric.steps, scalings[batch.images].flatten(0, 2)
                plan, last = SINKHORN(1 - cosines, sources, targets, metric.regularisation, steps, last)
                scalings[batch.images] = last.view(pairs)
            matched = cosines.mul_(plan).sum(1).view(pairs)
            logits = absent[: len(images)].add(matched.sum(3), alpha=metric.scale)
            residuals = (logits.softmax(2) - group.onehot[batch.images]) * batch.shares
            # A cosine's gradient for a node: the other direction less its part along the node's own, over its length.
            slopes = residuals[..., None] * inverse_spreads[:, None, :, :, 0] * metric.scale
            pulls = (plan.view(*pairs, nodes) * slopes[..., None, :]).transpose(2, 3).flatten(3).flatten(1, 2)
            gradient = torch.bmm(pulls.mT, images.flatten(1, 2)).view(prototypes.shape)
            return [gradient.addcmul_(prototypes, (matched * slopes).sum(1)[..., None], value=-1 / width)]

        return of_batch


def _weights(images: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's node weights on the image's side [..., Q, ways, n] and on the prototype's [..., Q, ways, m]."""
    return cross_reference(images, prototypes), cross_reference(prototypes, images).transpose(-3, -2)


def _cosines(images: Tensor, prototypes: Tensor) -> Tensor:
    """[pairs, n, m], for directions [..., Q, n, C] and [..., ways, m, C], by one product."""
    products = images.flatten(-3, -2) @ prototypes.flatten(-3, -2).mT
    by_pair = products.unflatten(-1, prototypes.shape[-3:-1]).unflatten(-3, images.shape[-3:-1]).transpose(-3, -2)
    return by_pair.contiguous().flatten(0, -3)
