"""The choice between a Triton kernel and the torch code that it stands for."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current GPU, wherever the tensors are."""
    other = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if other else nullcontext()


class Kernel(Generic[Result]):
    """A function that runs as a Triton kernel on CUDA, and as torch code everywhere else.

    The torch code also serves calls that autograd must record, dtypes other than float32, and installs without
    Triton. A kernel that fails to build, or disagrees with it on a first case, gives way with one warning.

    Args:
        reference: the torch code. Its first argument is a tensor, and it changes none of its arguments.
        module: holds a launcher of the same name and arguments. It imports Triton, so it is imported on first use.
        first_case: small arguments on a given device. It must not draw from the global random generator.
        suits: whether the kernel takes these arguments, where it has limits.
    """

    device_type = "cuda"

    def __init__(
        self,
        reference: Callable[..., Result],
        module: str,
        first_case: Callable[[torch.device], tuple[Any, ...]],
        suits: Callable[..., bool] = lambda *_: True,
    ) -> None:
        self.reference, self.module, self.first_case, self.suits = reference, module, first_case, suits
        self.works: dict[torch.device, bool] = {}

    def __call__(self, *arguments: Any) -> Result:
        device = arguments[0].device
        if device.type == self.device_type and self.works.get(device, True) and self._takes(arguments):
            try:
                with _current(device):
                    if device not in self.works:
                        self.check(device)
                        self.works[device] = True
                    return self.launch(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's compiler, the driver and the comparison each have their own
                self.works[device] = False
                warnings.warn(
                    f"The Triton kernel {self.module} does not work on {device}, so the slower torch code runs "
                    f"instead, with the same answers. {type(error).__name__}: {' '.join(str(error).split())[:200]}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return self.reference(*arguments)

    def launch(self, *arguments: Any) -> Result:
        """The kernel itself, with no fallback."""
        return getattr(import_module(self.module), self.reference.__name__)(*arguments)

    def check(self, device: torch.device) -> None:
        """Raise unless the kernel builds and agrees with the torch code on the first case."""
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
