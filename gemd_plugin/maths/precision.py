"""Running matrix iterations in full precision, whatever precision the caller has chosen."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


class _FullMatmulPrecision:
    """Keeps TF32 off while any thread is inside.

    torch's flags belong to the whole process. So the first to enter saves them, and the last to leave restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._inside == 0:
                self._save_flags()
            torch.set_float32_matmul_precision("highest")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._inside == 0:
                self._restore.close()

    def _save_flags(self) -> None:
        # Since torch 2.9 each backend has a flag too. The overall setter overwrites those flags, and the overall
        # getter raises if they contradict it. So they are saved first and restored last.
        backends: Any = torch.backends
        if hasattr(backends, "fp32_precision"):
            for flags in (backends.cuda.matmul, backends.mkldnn.matmul):
                self._restore.callback(_restore_flag, flags, flags.fp32_precision)
                flags.fp32_precision = "ieee"
        self._restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())


def _restore_flag(flags: Any, value: str) -> None:
    flags.fp32_precision = "none"  # a flag that inherited its value must go on inheriting
    if flags.fp32_precision != value:
        flags.fp32_precision = value


_FULL_MATMUL_PRECISION = _FullMatmulPrecision()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32 products. Under either, Newton-Schulz diverges on singular matrices.

    Blocks may be nested, and several threads may be inside at once.
    """
    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_FULL_MATMUL_PRECISION)
        yield


def in_float64(tensor: Tensor) -> Tensor:
    """Convert to float64, on the CPU if the device has no float64 (Apple's MPS). `result.to(tensor)` converts back."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()
