"""The choice between a Triton kernel and the torch code that computes the same."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gemd_plugin.errors import SpeedWarning

_Result = TypeVar("_Result", bound=Sequence[Tensor])
Sizes = tuple[int, ...]


class KernelWarning(SpeedWarning, RuntimeWarning):
    """A Triton kernel or a CUDA graph does not work on this GPU, so the slower torch code runs instead."""


def warn_of_fall_back(what: str, device: torch.device, error: Exception) -> None:
    cause = " ".join(str(error).split())[:200]
    warnings.warn(
        f"{what} does not work on {device}, so the slower torch code runs instead, with the same answers. "
        f"{type(error).__name__}: {cause}",
        KernelWarning,
        stacklevel=3,
    )


def check_agreement(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """The tolerance follows each tensor's size, because a fixed one would let any small values pass."""
    for ours, right in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, right, rtol=1e-3, atol=1e-4 * right.abs().max().item())


def has_plain_tensors() -> bool:
    """Under torch.func, and while torch traces the code, tensors are wrappers that have no memory of their own."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` the current GPU. Triton launches on the current GPU, wherever the tensors are."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return nullcontext()


class Kernel(Generic[_Result]):
    """A function that runs as a Triton kernel on CUDA, and as torch code everywhere else.

    The torch code also runs if autograd or torch.func must see the call, if the dtype is not float32, or if Triton is
    not installed. A kernel that fails to build or gives a wrong answer is not used again on that device, with one
    warning. Triton builds other binaries for other sizes, so each size is checked before its first use.

    Args:
        reference: The torch code. Its first argument is a tensor, and it changes none of its arguments.
        module: The name of the module with the kernel's launcher, which has the name and arguments of `reference`.
            That module imports Triton, so it is imported on first use.
        sizes_of: Returns the sizes in a call's arguments that decide which binary runs.
        test_case: Takes a device and such sizes, and makes small arguments on which to compare the kernel with
            `reference`. It must not draw from the global random generator.
        suits: Says whether the kernel should take the given arguments.

    Attributes:
        works: Whether the kernel works, for each device on which it was tried.
    """

    device_type = "cuda"

    def __init__(
        self,
        reference: Callable[..., _Result],
        module: str,
        sizes_of: Callable[..., Sizes],
        test_case: Callable[..., tuple[Any, ...]],
        suits: Callable[..., bool] = lambda *_: True,
    ) -> None:
        self.reference = reference
        self.module = module
        self.sizes_of = sizes_of
        self.test_case = test_case
        self.suits = suits
        self.works: dict[torch.device, bool] = {}
        self._checked: set[tuple[torch.device, Sizes]] = set()

    def __call__(self, *arguments: Any) -> _Result:
        device = arguments[0].device
        if device.type == self.device_type and self.works.get(device, True) and self._takes(arguments):
            try:
                with as_current(device):
                    sizes = self.sizes_of(*arguments)
                    if (device, sizes) not in self._checked:
                        self.check(device, sizes)
                        self._checked.add((device, sizes))
                        self.works.setdefault(device, True)
                    return self.launch(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's compiler, the driver and the comparison raise different kinds
                self.works[device] = False
                warn_of_fall_back(f"The Triton kernel {self.module}", device, error)
        return self.reference(*arguments)

    def launch(self, *arguments: Any) -> _Result:
        """Run the kernel, and never the torch code."""
        return getattr(import_module(self.module), self.reference.__name__)(*arguments)

    def check(self, device: torch.device, sizes: Sizes) -> None:
        """Raise an error unless the kernel builds for these sizes, and agrees with the torch code."""
        arguments = self.test_case(device, *sizes)
        check_agreement(self.launch(*arguments), self.reference(*arguments))

    def _takes(self, arguments: tuple[Any, ...]) -> bool:
        floats = [value for value in arguments if isinstance(value, Tensor) and value.is_floating_point()]
        return (
            all(value.dtype == torch.float32 for value in floats)
            and not (torch.is_grad_enabled() and any(value.requires_grad for value in floats))
            and has_plain_tensors()
            and self.suits(*arguments)
            and find_spec("triton") is not None
        )
