"""Replaying many small operations as one CUDA graph, which needs one launch in place of thousands."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from gemd_plugin.kernels.dispatch import as_current, check_agreement, has_plain_tensors, warn_of_fall_back

_CALLS_BEFORE_CAPTURE = 2
_CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time


class Replayed:
    """Calls `work(argument)` again and again. On CUDA, the third call is captured, and later calls replay it.

    The first call loads the libraries and checks the kernels, which a capture does not allow. The graph is compared
    with `work` once, so it costs two more calls, and would not pay for a short run.

    If the graph disagrees or cannot be captured, that device uses no more graphs, and there is one warning.

    Args:
        work: It must launch the same operations in every call, and must not wait for the GPU.
        state: The tensors that `work` both reads and changes, in place.

    Attributes:
        works: Whether graphs work, for each device on which one was tried.
    """

    device_type = "cuda"
    works: ClassVar[dict[torch.device, bool]] = {}

    def __init__(self, work: Callable[[Tensor], None], state: Sequence[Tensor]) -> None:
        self._work, self._state = work, state
        self._calls = 0
        self._replay: Callable[[Tensor], None] | None = None

    def __call__(self, argument: Tensor) -> None:
        device = argument.device
        may_capture = device.type == self.device_type and self.works.get(device, True) and has_plain_tensors()
        if self._replay is not None:
            self._replay(argument)
        elif self._calls >= _CALLS_BEFORE_CAPTURE and may_capture:
            self._capture_and_check(argument)
        else:
            self._work(argument)
        self._calls += 1

    def _capture_and_check(self, argument: Tensor) -> None:
        """Whatever becomes of the graph, the state ends as after one call of `work`."""
        start = self._copy_of_state()
        self._work(argument)
        expected = self._copy_of_state()
        try:
            replay = _captured(self._work, argument)
            self._set_state(start)
            replay(argument)
            check_agreement(_changes(start, self._state), _changes(start, expected))
            self._replay = replay
            self.works.setdefault(argument.device, True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the driver and the comparison raise different kinds
            self.works[argument.device] = False
            warn_of_fall_back("A CUDA graph", argument.device, error)
        self._set_state(expected)

    def _copy_of_state(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self._state]

    def _set_state(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._state, values, strict=True):
            tensor.copy_(value)


def _changes(before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Tensor]:
    return [new - old for old, new in zip(before, after, strict=True)]


def _captured(work: Callable[[Tensor], None], argument: Tensor) -> Callable[[Tensor], None]:
    """Record the operations of `work`, and return a function that replays them on another argument."""
    device, recorded_argument = argument.device, argument.clone()
    graph = torch.cuda.CUDAGraph()
    with _capturing(graph, device):
        work(recorded_argument)

    def replay(new_argument: Tensor) -> None:
        recorded_argument.copy_(new_argument)
        with as_current(device):
            graph.replay()

    return replay


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    # With "thread_local", the backbone's thread may go on using the GPU meanwhile.
    capture = torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local")
    back_to_this_stream = torch.cuda.stream(torch.cuda.current_stream(device))  # torch forgets that if a capture fails
    with _CAPTURE_LOCK, as_current(device), back_to_this_stream, capture:
        yield


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each GPU, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
