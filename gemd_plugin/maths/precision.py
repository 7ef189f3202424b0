"""Keeping matrix iterations out of reduced precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32 products: Newton-Schulz diverges on singular matrices under either."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as restore:
        if torch.amp.is_autocast_available(device.type):
            restore.enter_context(torch.autocast(device.type, enabled=False))
        try:
            if (before := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:  # torch refuses that question once its newer flags are in use
            restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield
