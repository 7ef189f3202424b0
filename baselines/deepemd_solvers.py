"""The ways in which DeepEMD finds the optimal flow between the nodes of two images.

Every solver takes P pairs of images at once: the cosines S [P, n, m] between their nodes, and the nodes' weights
`sources` [P, n] and `targets` [P, m]. Moving mass from node i to node j costs 1 - S_ij.
"""

import torch
from torch import Tensor

from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.kernels.dispatch import Kernel
from gemd_plugin.maths import transport
from gemd_plugin.maths.span import MAX_STEPS

_MAX_KERNEL_COLUMNS = 2048


class FlowSolver:
    def flow(self, cosines: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the flows F [P, n, m] of least cost. The rows of F sum to `sources`, and its columns to `targets`."""
        raise NotImplementedError

    def similarity(self, cosines: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        """Return sum_ij F_ij S_ij for each pair, [P], with gradients for the cosines and for the weights."""
        return (self.flow(cosines, sources, targets) * cosines).sum((1, 2))

    def recorded_elements(self, pairs: int, rows: int, columns: int) -> int:
        """Estimate the elements that autograd keeps of the solver's steps, so that chunks can be sized."""
        return 0


class NetworkSimplex(FlowSolver):
    """The exact flow, from POT's solver on the CPU."""

    def flow(self, cosines: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        return transport.network_simplex(1 - cosines, sources, targets)[0]

    def similarity(self, cosines: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        flow, row_duals, column_duals = transport.network_simplex(1 - cosines, sources, targets)
        # Autograd cannot follow this solver. The least cost's gradients are the flow, for the costs, and the dual
        # potentials, for the weights. The last term below is zero, and only carries the weights' gradient.
        dual_cost = (row_duals * sources).sum(1) + (column_duals * targets).sum(1)
        return (flow * cosines).sum((1, 2)) - (dual_cost - dual_cost.detach())


class _IterativeSolver(FlowSolver):
    """Takes a fixed number of steps, which autograd follows. The defaults are those that the GEMD paper tuned."""

    default_regularisation: float
    default_steps: int

    def __init__(self, regularisation: float | None, steps: int | None) -> None:
        self.regularisation = self.default_regularisation if regularisation is None else regularisation
        self.steps = self.default_steps if steps is None else steps
        check_number("regularisation", self.regularisation)
        check_integer("solver_steps", self.steps, 1, MAX_STEPS)
        if self.regularisation < transport.MIN_REGULARISATION:
            raise ValueError(
                f"regularisation must be at least {transport.MIN_REGULARISATION}, not {regularisation!r}. "
                "For no regularisation, use solver='exact'."
            )


class Ipot(_IterativeSolver):
    """The inexact proximal point method. With more steps, it approaches the exact flow."""

    default_regularisation = 0.1
    default_steps = 40

    def flow(self, cosines: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        return transport.ipot(1 - cosines, sources, targets, self.regularisation, self.steps)

    def recorded_elements(self, pairs: int, rows: int, columns: int) -> int:
        return self.steps * (pairs * rows * columns // 2)


class Sinkhorn(_IterativeSolver):
    """The flow under entropic regularisation.

    The structured layer meets every pair once in each epoch, and the flows change slowly. So after the first epoch
    it takes only `warm_steps`, from the pair's last solution. With `None`, it starts afresh every time.
    """

    default_regularisation = 0.03
    default_steps = 50

    def __init__(self, regularisation: float | None, steps: int | None, warm_steps: int | None) -> None:
        super().__init__(regularisation, steps)
        if warm_steps is not None:
            check_integer("warm_steps", warm_steps, 1, MAX_STEPS)
        self.warm_steps = warm_steps

    def flow(self, cosines: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        return SINKHORN(1 - cosines, sources, targets, self.regularisation, self.steps)[0]

    def flow_from(
        self, start: Tensor, cosines: Tensor, sources: Tensor, targets: Tensor, *, is_warm: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the flows and the rows' scalings [P, n]. `start` holds the last scalings, or 1 if not `is_warm`."""
        steps = self.warm_steps if is_warm else self.steps
        return SINKHORN(1 - cosines, sources, targets, self.regularisation, steps, start)

    def recorded_elements(self, pairs: int, rows: int, columns: int) -> int:
        return self.steps * (pairs * (rows + columns) // 2)


def _kernel_test_case(device: torch.device, n: int, m: int) -> tuple[Tensor, Tensor, Tensor, float, int, Tensor]:
    """Make arguments for `transport.sinkhorn`, on which the Triton kernel is checked before its first use."""
    cost = torch.arange(2 * n * m, dtype=torch.float32, device=device).view(2, n, m).cos() / 2 + 1
    source, target = (side / side.sum(1, keepdim=True) for side in (cost[:, :, 0], cost[:, 0]))
    return cost, source, target, 0.03, 5, cost[:, :, -1]


def _kernel_suits(cost: Tensor, _source: Tensor, _target: Tensor, regularisation: float, *_: object) -> bool:
    return regularisation >= transport.FLOAT32_REGULARISATION and cost.shape[2] <= _MAX_KERNEL_COLUMNS


SINKHORN = Kernel(
    transport.sinkhorn,
    "gemd_plugin.kernels.sinkhorn",
    lambda cost, *_: cost.shape[1:],
    _kernel_test_case,
    _kernel_suits,
)
