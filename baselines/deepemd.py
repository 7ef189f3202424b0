"""DeepEMD compares two images by the optimal matching of their nodes, which are local features.

Zhang, Cai, Lin and Shen, "DeepEMD: Few-Shot Image Classification with Differentiable Earth Mover's Distance and
Structured Classifiers", CVPR 2020. With the cosines S between the nodes of a query and of a prototype,

    logit = scale * sum_ij F_ij S_ij, where F is the optimal flow at the cost 1 - S.

That is in deepemd_metric.py. Above one shot, deepemd_layer.py first trains the prototypes on the support set.
"""

from collections.abc import Sequence

from gemd_plugin.abilities import QuickTraining, declares
from gemd_plugin.baselines.deepemd_layer import StructuredFc
from gemd_plugin.baselines.deepemd_metric import EarthMover
from gemd_plugin.baselines.deepemd_nodes import FeaturePyramid, GridCrops, RandomCrops
from gemd_plugin.baselines.deepemd_solvers import FlowSolver, Ipot, NetworkSimplex, Sinkhorn
from gemd_plugin.contract import Head
from gemd_plugin.errors import check_choice
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.heads.structured import StructuredLayer

_MAX_POSITIONS = 4096  # one pair's costs then take 67 MB
_TUNABLE = {"regularisation": (0.03, 0.1)}
_LAYER_TUNABLE = {"lr": (4.0, 20.0, 100.0, 500.0)}


@declares(
    local_features=True,
    shared_reduction=True,
    flows=True,
    batches=True,
    shortcuts=("refine_steps=20,lr=500", "refine_steps=0"),
    quick_training=QuickTraining("refine_steps=0,solver_steps=10", weights=20_000_000),
    tunable=_TUNABLE | _LAYER_TUNABLE,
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

    Departures from the paper: the default solver is the GEMD paper's choice, and the DeepEMD paper uses "exact". Crops
    are cut from the resized image, so they need a model and not a bare head. In evaluation, "sampling" takes the same
    crops of every image, so that they can be cached. On a narrow backbone the default `lr` can lower the accuracy.

    Args:
        solver: How the matching is found: "sinkhorn", "ipot" or "exact".
        regularisation: Larger values blur the matching. None means 0.03 for "sinkhorn" and 0.1 for "ipot".
        solver_steps: The number of the solver's iterations. None means 50 for "sinkhorn" and 40 for "ipot".
        variant: What is matched. "fcn" takes the map's positions, and "pyramid" adds the map's means over grid cells.
            "grid" takes a crop of the image around each grid cell, and "sampling" takes random crops.
        grids: The grids of "pyramid" and "grid". [2,3] means a 2x2 grid and a 3x3 grid.
        patches: The number of crops of "sampling".
        refine_steps: The epochs of the structured layer, which trains the prototypes above one shot. 0 turns it off.
        warm_steps: After that layer's first epoch, Sinkhorn takes this many steps from its last solution, and flows
            are kept while the prototypes hardly move. None finds every flow afresh, and is several times slower.
        lr: The learning rate of the structured layer.
        batch_size: The number of images in one step of the structured layer.
        scale: A factor on the logits.
        dim: The number of channels after the 1x1 reduction. None means no reduction.
        reduction: Its kind. "orthogonal" and "groups" are fixed; "conv_bn" and "conv_bn_relu" must be trained.
    """
    check_choice("solver", solver, ("sinkhorn", "ipot", "exact"))
    check_choice("variant", variant, ("fcn", "pyramid", "grid", "sampling"))

    flow_solver: FlowSolver
    if solver == "sinkhorn":
        flow_solver = Sinkhorn(regularisation, solver_steps, warm_steps)
    elif solver == "ipot":
        flow_solver = Ipot(regularisation, solver_steps)
    else:
        flow_solver = NetworkSimplex()
        warn_unread(deepemd, "with solver=exact", regularisation=regularisation, solver_steps=solver_steps)

    descriptor = LocalFeatures()
    crops: GridCrops | RandomCrops | None = None
    if variant == "pyramid":
        descriptor = FeaturePyramid(grids)
    elif variant == "grid":
        crops = GridCrops(grids)
    elif variant == "sampling":
        crops = RandomCrops(patches)

    layer = StructuredLayer(refine_steps, batch_size, lr, dampening=0.9, at_one_shot=False)

    if variant not in ("pyramid", "grid"):
        warn_unread(deepemd, "without variant=pyramid or variant=grid", grids=grids)
    if variant != "sampling":
        warn_unread(deepemd, "without variant=sampling", patches=patches)
    if refine_steps == 0:
        warn_unread(deepemd, "with refine_steps=0", lr=lr, batch_size=batch_size)
    if solver != "sinkhorn" or refine_steps < 2:
        warn_unread(deepemd, "without solver=sinkhorn and several refine_steps", warm_steps=warm_steps)

    return Head(
        in_channels,
        descriptor,
        StructuredFc(EarthMover(flow_solver, scale), layer),
        reduction=reduction_for(deepemd, in_channels, dim, reduction),
        views=crops,
        batches=refine_steps > 0,
        tunable=_TUNABLE | _LAYER_TUNABLE if refine_steps > 0 else _TUNABLE,
        max_positions=_MAX_POSITIONS if crops is None else None,
        exportable=solver != "exact" and crops is None,
    )
