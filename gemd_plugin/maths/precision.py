"""Keeping matrix iterations out of reduced precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32 products: Newton-Schulz diverges on singular matrices under either."""
    with ExitStack() as restore:
        if torch.amp.is_autocast_available(device.type):
            restore.enter_context(torch.autocast(device.type, enabled=False))
        # Since torch 2.9 each backend has a flag too. The overall setter overwrites them, and its getter raises
        # where they contradict it, so they are put aside first and come back last.
        backends: Any = torch.backends
        if hasattr(backends, "fp32_precision"):
            for flags in (backends.cuda.matmul, backends.mkldnn.matmul):
                restore.callback(_restore_flag, flags, flags.fp32_precision)
                flags.fp32_precision = "ieee"
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def _restore_flag(flags: Any, value: str) -> None:
    flags.fp32_precision = "none"  # a flag that inherited its value must go on inheriting
    if flags.fp32_precision != value:
        flags.fp32_precision = value


def in_float64(tensor: Tensor) -> Tensor:
    """`tensor` in float64, on the CPU if its device has none (Apple's MPS). `result.to(tensor)` leads back."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()
