"""The Triton kernels, each with sizes that reach its different binaries."""

from typing import NamedTuple

from gemd_plugin.baselines.deepemd_solvers import SINKHORN
from gemd_plugin.heads.descent import ADJOINT, DESCENT
from gemd_plugin.heads.gemd_m_layer import POLAR_STEPS
from gemd_plugin.kernels.dispatch import Kernel, Sizes


class Checks(NamedTuple):
    kernel: Kernel
    sizes: list[Sizes]


_WAYS = [(5,), (20,), (50,), (100,)]  # tiles of 16, 32, 64 and 128 classes
KERNELS = {
    "descent": Checks(DESCENT, _WAYS),
    "descent's adjoint": Checks(ADJOINT, _WAYS),
    "Sinkhorn": Checks(SINKHORN, [(1, 1), (25, 25), (70, 121), (196, 196), (9, 2048)]),
    "GEMD-M's layer": Checks(POLAR_STEPS, [(1, 1), (25, 64), (121, 128), (128, 128), (70, 70)]),
}
