"""Keeping matrix iterations out of reduced precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32 products: Newton-Schulz diverges on singular matrices under either."""
    matmul = torch.backends.cuda.matmul
    # Newer releases of torch refuse to read the old flag once the new one has been set.
    flag, strict = (
        ("fp32_precision", "ieee") if hasattr(torch.backends, "fp32_precision") else ("allow_tf32", False)
    )
    before = getattr(matmul, flag) if device.type == "cuda" else strict
    relaxed = before in (True, "tf32")
    if relaxed:
        setattr(matmul, flag, strict)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if relaxed:
            setattr(matmul, flag, before)
