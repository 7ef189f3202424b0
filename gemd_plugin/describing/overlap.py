"""Threads that let decoding, the backbone and the caller's own work overlap.

    decoders (several threads)  ->  backbone (one thread, batch after batch)  ->  the caller, who runs the head

Batches keep their members and their order, so the results do not depend on which thread is faster.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import torch

from gemd_plugin.budgets import core_count
from gemd_plugin.data.photo import Photo
from gemd_plugin.maths.threads import thread_pool

_Opened = TypeVar("_Opened")
_Result = TypeVar("_Result")

_MAX_DECODERS = 16


class Overlapped(Generic[_Result]):
    """The results of `compute` for batches of opened photos. The work begins at once, and `close` ends the threads.

    Args:
        batches: They are drawn in the caller's thread.
        open_photo: Reads and decodes one photo. A photo that is not `thread_safe` is opened in the caller's thread.
        compute: Takes the opened photos of one batch.
        ahead: The most batches that are in work or wait for the caller. This bounds the memory.
        device: Where `compute` works.
    """

    def __init__(
        self,
        batches: Iterable[list[Photo]],
        open_photo: Callable[[Photo], _Opened],
        compute: Callable[[list[_Opened]], _Result],
        ahead: int,
        device: torch.device,
    ) -> None:
        self._open_photo, self._compute, self._ahead = open_photo, compute, ahead
        remaining = iter(batches)
        first_two = list(islice(remaining, 2))
        self._batches: Iterator[list[Photo]] = chain(first_two, remaining)
        self._decoders = thread_pool(min(core_count(), _MAX_DECODERS), cores=1)
        self._backbone_thread: ThreadPoolExecutor | None = None
        # A single batch has nothing to overlap with, and cuDNN would plan its convolutions anew for a new thread.
        if len(first_two) > 1 and not _has_torch_mode():
            self._backbone_thread = thread_pool(1, cores=torch.get_num_threads())
            self._compute = _in_this_threads_modes(compute, device)
        # For each batch: a future that is done when its result is worth waiting for, and the function that gives it.
        self._waiting: deque[tuple[Future[Any], Callable[[], _Result]]] = deque()
        try:
            self._top_up()
        except BaseException:
            self.close()
            raise

    def next_result(self) -> _Result | None:
        """Wait for the next batch's result. After the last one, return `None`."""
        if not self._waiting:
            return None
        _, result_of = self._waiting.popleft()
        result = result_of()
        self._top_up()
        return result

    def close(self) -> None:
        """Drop the batches that have not begun, and wait for the one that has."""
        self._waiting.clear()
        self._decoders.shutdown(wait=False, cancel_futures=True)
        if self._backbone_thread is not None:
            self._backbone_thread.shutdown(cancel_futures=True)
        self._decoders.shutdown()

    def _top_up(self) -> None:
        while len(self._waiting) < self._ahead and (batch := next(self._batches, None)):
            opened = [self._open(photo) for photo in batch]
            work = partial(self._compute_when_opened, opened)
            if self._backbone_thread is None:
                self._waiting.append((opened[-1], work))
            else:
                computed = self._backbone_thread.submit(work)
                self._waiting.append((computed, computed.result))
            if len(self._waiting) > 1 and self._waiting[0][0].done():  # the photos come slowly, so answer first
                return

    def _open(self, photo: Photo) -> Future[Any]:
        if photo.thread_safe:
            return self._decoders.submit(self._open_photo, photo)
        opened: Future[Any] = Future()
        opened.set_result(self._open_photo(photo))
        return opened

    def _compute_when_opened(self, opened: list[Future[Any]]) -> _Result:
        return self._compute([photo.result() for photo in opened])


def _has_torch_mode() -> bool:
    """A mode, such as a default device or a counter of operations, holds only in the thread that entered it."""
    return torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack() > 0


def _in_this_threads_modes(work: Callable[[Any], _Result], device: torch.device) -> Callable[[Any], _Result]:
    """A new thread inherits neither inference mode nor the current GPU and its stream."""
    is_inference = torch.is_inference_mode_enabled()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def in_modes(argument: Any) -> _Result:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(is_inference))
            if stream is not None:
                modes.enter_context(torch.cuda.device(device))
                modes.enter_context(torch.cuda.stream(stream))
            return work(argument)

    return in_modes
