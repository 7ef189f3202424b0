"""Threads that let decoding, the backbone and the caller's own work overlap.

    decoders (several threads)  ->  backbone (one thread, batch after batch)  ->  the caller, who runs the head

Batches keep their members and their order, so the results do not depend on which thread is faster.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import torch

from gemd_plugin.budgets import core_count
from gemd_plugin.data.photo import Photo
from gemd_plugin.maths.threads import done_future, thread_pool

_Opened = TypeVar("_Opened")
_Result = TypeVar("_Result")

_MAX_DECODERS = 16


class Overlapped(Generic[_Result]):
    """The results of `compute` for batches of opened photos. The work begins at once, and `close` ends the threads.

    Args:
        batches: They are drawn in the caller's thread.
        open_photo: Reads and decodes one photo. A photo that is not `thread_safe` is opened in the caller's thread.
        compute: Takes the opened photos of one batch.
        ahead: The most batches that are in work or wait for the caller. Nothing is drawn ahead of a `live` photo.
        device: Where `compute` works. With `None`, it works in the caller's thread, when its result is asked for.
    """

    def __init__(
        self,
        batches: Iterable[list[Photo]],
        open_photo: Callable[[Photo], _Opened],
        compute: Callable[[list[_Opened]], _Result],
        ahead: int,
        device: torch.device | None,
    ) -> None:
        remaining = iter(batches)
        first = list(islice(remaining, 1))
        self._is_live = bool(first) and first[0][0].live
        first += islice(remaining, 0 if self._is_live else 1)
        self._batches: Iterator[list[Photo]] = chain(first, remaining)
        self._open_photo, self._compute, self._ahead = open_photo, compute, 1 if self._is_live else ahead

        self._decoders = thread_pool(min(core_count(), _MAX_DECODERS), cores=1)
        self._backbone_thread: ThreadPoolExecutor | None = None
        # A single batch has nothing to overlap with, and cuDNN would plan its convolutions anew for a new thread.
        if device is not None and len(first) > 1 and not _has_torch_mode():
            self._backbone_thread = thread_pool(1, cores=torch.get_num_threads())
            self._compute = _in_this_threads_modes(compute, device)
        self._waiting: deque[Callable[[], _Result]] = deque()  # for each batch, the function that gives its result
        self._closed: Future[Any] = Future()
        try:
            self._top_up()
        except BaseException:
            self.close()
            raise

    def next_result(self) -> _Result | None:
        """Wait for the next batch's result. After the last one, return `None`."""
        self._top_up()
        if not self._waiting:
            return None
        result = self._waiting.popleft()()
        if not self._is_live:
            self._top_up()
        return result

    def close(self, *, wait: bool = True) -> None:
        """Drop the batches that have not begun. With `wait`, return only when the backbone is free."""
        self._waiting.clear()
        if not self._closed.done():
            self._closed.set_result(None)
        self._decoders.shutdown(wait=False, cancel_futures=True)  # a slow disk must not delay Ctrl-C
        if self._backbone_thread is not None:
            self._backbone_thread.shutdown(wait=wait, cancel_futures=True)

    def _top_up(self) -> None:
        while len(self._waiting) < self._ahead and (batch := next(self._batches, None)):
            work = partial(self._compute_when_opened, [self._open(photo) for photo in batch])
            self._waiting.append(work if self._backbone_thread is None else self._backbone_thread.submit(work).result)

    def _open(self, photo: Photo) -> Future[Any]:
        if photo.thread_safe:
            return self._decoders.submit(self._open_photo, photo)
        return done_future(self._open_photo(photo))

    def _compute_when_opened(self, opened: list[Future[Any]]) -> _Result:
        for photo in opened:
            futures.wait([photo, self._closed], return_when=futures.FIRST_COMPLETED)
            if self._closed.done():
                raise futures.CancelledError
        return self._compute([photo.result() for photo in opened])


def _has_torch_mode() -> bool:
    """A mode, such as a default device or a counter of operations, holds only in its thread. So does the profiler."""
    modes = torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()
    return modes > 0 or torch.autograd._profiler_enabled()


def _in_this_threads_modes(work: Callable[[Any], _Result], device: torch.device) -> Callable[[Any], _Result]:
    """A new thread inherits no inference mode, no context variables, and neither the current GPU nor its stream."""
    context = copy_context()
    is_inference = torch.is_inference_mode_enabled()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def in_modes(argument: Any) -> _Result:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(is_inference))
            if stream is not None:
                modes.enter_context(torch.cuda.device(device))
                modes.enter_context(torch.cuda.stream(stream))
            return context.run(work, argument)

    return in_modes
