"""Sharing many small pieces of work among a CPU's cores."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")

_MAX_WORKERS = 4  # more would only queue for the interpreter lock
_DEFAULT_COUNT_LOCK = threading.Lock()


def on_threads(work: Callable[[int], _Result], indices: range, device: torch.device) -> list[_Result]:
    """Return `work(index)` for each index. On a CPU, several threads share the indices and the cores.

    Small matrix products and LAPACK calls run faster side by side than one after another on all cores.
    """
    cores = torch.get_num_threads()
    workers = min(cores, _MAX_WORKERS, len(indices))
    if device.type != "cpu" or workers < 2:
        return [work(index) for index in indices]
    with thread_pool(workers, cores // workers) as pool:
        return list(pool.map(work, indices))


def thread_pool(workers: int, cores: int) -> ThreadPoolExecutor:
    """Up to `workers` threads, in each of which torch uses `cores` cores."""
    return _Pool(workers, initializer=_limit_this_thread, initargs=(cores,))


class _Pool(ThreadPoolExecutor):
    def submit(self, work: Callable[..., _Result], /, *arguments: Any, **options: Any) -> Future[_Result]:
        try:
            return super().submit(work, *arguments, **options)
        except RuntimeError:  # Python allows no pool once the main thread has ended, but a server's thread may go on
            return done_future(work(*arguments, **options))


def done_future(result: _Result) -> Future[_Result]:
    future: Future[_Result] = Future()
    future.set_result(result)
    return future


def _limit_this_thread(cores: int) -> None:
    """Let torch use only `cores` cores in this new thread.

    `torch.set_num_threads` sets the count of the calling thread, but also the default that every later thread starts
    with. So another thread puts the default back at once.
    """
    with _DEFAULT_COUNT_LOCK:
        default = torch.get_num_threads()
        torch.set_num_threads(cores)
        restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
        restorer.start()
        restorer.join()
