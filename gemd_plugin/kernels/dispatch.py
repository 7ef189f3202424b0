"""The choice between a Triton kernel and the torch code that computes the same."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gemd_plugin.errors import SpeedWarning

_Result = TypeVar("_Result")


class KernelWarning(SpeedWarning, RuntimeWarning):
    """A Triton kernel does not work on this GPU, so the slower torch code runs instead."""


def _as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` the current GPU. Triton launches on the current GPU, wherever the tensors are."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return nullcontext()


class Kernel(Generic[_Result]):
    """A function that runs as a Triton kernel on CUDA, and as torch code everywhere else.

    The torch code also runs if autograd must record the call, if the dtype is not float32, or if Triton is not
    installed. A kernel that fails to build or gives a wrong answer is not used again on that device, with one warning.

    Args:
        reference: The torch code. Its first argument is a tensor, and it changes none of its arguments.
        module: The name of the module with the kernel's launcher, which has the name and arguments of `reference`.
            That module imports Triton, so it is imported on first use.
        first_case: Makes small arguments on a device. The kernel is compared with `reference` on them before its
            first use. It must not draw from the global random generator.
        suits: Says whether the kernel should take the given arguments.

    Attributes:
        works: Whether the kernel works, for each device on which it was tried.
    """

    device_type = "cuda"

    def __init__(
        self,
        reference: Callable[..., _Result],
        module: str,
        first_case: Callable[[torch.device], tuple[Any, ...]],
        suits: Callable[..., bool] = lambda *_: True,
    ) -> None:
        self.reference = reference
        self.module = module
        self.first_case = first_case
        self.suits = suits
        self.works: dict[torch.device, bool] = {}

    def __call__(self, *arguments: Any) -> _Result:
        device = arguments[0].device
        if device.type == self.device_type and self.works.get(device, True) and self._takes(arguments):
            try:
                with _as_current(device):
                    if device not in self.works:
                        self.check(device)
                        self.works[device] = True
                    return self.launch(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's compiler, the driver and the comparison raise different kinds
                self.works[device] = False
                cause = " ".join(str(error).split())[:200]
                warnings.warn(
                    f"The Triton kernel {self.module} does not work on {device}, so the slower torch code runs "
                    f"instead, with the same answers. {type(error).__name__}: {cause}",
                    KernelWarning,
                    stacklevel=2,
                )
        return self.reference(*arguments)

    def launch(self, *arguments: Any) -> _Result:
        """Run the kernel, and never the torch code."""
        return getattr(import_module(self.module), self.reference.__name__)(*arguments)

    def check(self, device: torch.device) -> None:
        """Raise an error unless the kernel builds and agrees with the torch code on the first case."""
        arguments = self.first_case(device)
        torch.testing.assert_close(self.launch(*arguments), self.reference(*arguments), rtol=1e-3, atol=1e-5)

    def _takes(self, arguments: tuple[Any, ...]) -> bool:
        floats = [value for value in arguments if isinstance(value, Tensor) and value.is_floating_point()]
        return (
            all(value.dtype == torch.float32 for value in floats)
            and not (torch.is_grad_enabled() and any(value.requires_grad for value in floats))
            and self.suits(*arguments)
            and find_spec("triton") is not None
        )
