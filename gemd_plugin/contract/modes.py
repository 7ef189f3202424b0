"""Switching gradients and evaluation mode on for a block of code."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def learning() -> Iterator[None]:
    """Allow gradients, even inside `torch.no_grad` or `torch.inference_mode`.

    Use it in a `Classifier.fit` that optimises something. Clone a tensor that was made outside before you use it.

    Yields:
        Nothing. The modes from before return at the end of the block.

    Examples:
        >>> from gemd_plugin.contract import learning
        >>> with torch.inference_mode(), learning():
        ...     weight = torch.ones(2, requires_grad=True)
        ...     (3 * weight).sum().backward()
        >>> weight.grad
        tensor([3., 3.])
    """
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Run the modules in evaluation mode and without gradients. Each sub-module gets its mode back afterwards."""
    was_training = {part: part.training for module in modules for part in module.modules()}
    try:
        for module in modules:
            module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in was_training.items():
            part.training = training
