"""Compile the Triton kernels for A100 and H100 cards, and list their registers and memory. No GPU is required.

python -m benchmarks.kernels
"""

import re
import subprocess
import tempfile
from itertools import product
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.measure import print_table
from gemd_plugin.kernels import descent, polar, sinkhorn

ARCHITECTURES = (80, 90)
COLUMNS = ("Kernel", "Target", "Registers", "Spilled bytes", "Shared bytes")

_INTEGERS = "ways count steps offset_step offset_episode record_step n m p iterations"
_TYPES = {"live": "*i32"} | dict.fromkeys(_INTEGERS.split(), "i32")
_TYPES |= dict.fromkeys(("lr", "momentum", "weight_decay", "inverse", "weight"), "fp32")


def _descent(ways, linearised=False):
    return descent.descend, descent.tile(ways) | {"LINEARISED": linearised}, descent.LAUNCH


def _sinkhorn(nodes):
    return sinkhorn.solve, sinkhorn.block_shape(nodes, nodes), {"num_warps": sinkhorn.WARPS}


# Each entry holds a kernel, its constants and its launch options. Arguments missing from _TYPES are float32 arrays.
VARIANTS = {
    "descent, 16 ways": _descent(16),
    "descent, 32 ways": _descent(32),
    "descent, 64 ways": _descent(64),
    "descent, 128 ways": _descent(128),
    "descent's adjoint, 32 ways": _descent(32, linearised=True),
    "Sinkhorn, 25 nodes": _sinkhorn(25),
    "Sinkhorn, 121 nodes": _sinkhorn(121),
    "Sinkhorn, 196 nodes": _sinkhorn(196),
    "GEMD-M's layer, square": (polar.square, polar.TILE, {"num_warps": polar.WARPS}),
    "GEMD-M's layer, advance": (polar.advance, polar.TILE, {"num_warps": polar.WARPS}),
}


def resources(name, architecture):
    """Return the registers of one thread, the bytes that spill to its stack, and the shared bytes of one program."""
    function, constants, options = VARIANTS[name]
    signature = {key: "constexpr" if key in constants else _TYPES.get(key, "*fp32") for key in function.arg_names}
    compiled = triton.compile(ASTSource(function, signature, constants), GPUTarget("cuda", architecture, 32), options)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(spilled), compiled.metadata.shared


if __name__ == "__main__":
    print(f"Triton {triton.__version__}\n")
    cases = product(VARIANTS, ARCHITECTURES)
    print_table(COLUMNS, ((name, f"sm_{architecture}", *resources(name, architecture)) for name, architecture in cases))
