"""Heads leave torch's precision flags and its number of threads as they found them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import product

import pytest
import torch

import gemd_plugin as gp
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.maths.threads import on_threads

CPU = torch.device("cpu")
FULL = ["highest", False]
PATIENCE = 60  # seconds; only a broken test waits so long
MATMUL, ON_CPU = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
OWNERS = (torch.backends, MATMUL, ON_CPU) if hasattr(torch.backends, "fp32_precision") else ()
SETTINGS = [
    *(partial(torch.set_float32_matmul_precision, level) for level in ("highest", "high", "medium")),
    *(partial(setattr, MATMUL, "allow_tf32", value) for value in (True, False)),
    *(partial(setattr, owner, "fp32_precision", value) for owner in OWNERS for value in ("tf32", "none")),
]


def flags():
    found = [owner.fp32_precision for owner in OWNERS]
    for question in (torch.get_float32_matmul_precision, lambda: MATMUL.allow_tf32):
        found.append("raises")
        with suppress(RuntimeError):
            found[-1] = question()
    return found


@pytest.fixture
def reset():
    def to_defaults():
        torch.set_float32_matmul_precision("highest")
        for owner in OWNERS:
            owner.fp32_precision = "none"

    yield to_defaults
    to_defaults()


def test_tf32_is_off_inside_a_head_and_later_settings_act_as_without_it(reset):
    for before, after in product(SETTINGS, repeat=2):
        seen = []
        for head in (False, True):
            reset()
            before()
            with full_precision(torch.device("cpu")) if head else nullcontext():
                assert not head or flags()[-2:] == ["highest", False]
            between = flags()
            after()
            seen.append((between, flags()))
        assert seen[0] == seen[1], (before, after)


class Watching(gp.Classifier):
    """Scores by calling `inside`, and notes the flags that hold afterwards."""

    def __init__(self, inside=lambda: None):
        super().__init__()
        self.inside, self.seen = inside, []

    def score(self, state, query):
        self.inside()
        self.seen.append(flags()[-2:])
        return query @ query.T


def score(classifier):
    return gp.Head(2, torch.nn.Flatten(), classifier).score({}, torch.eye(2))


@contextmanager
def paused(call):
    """Runs `call(pause)` in another thread, where `pause()` blocks. Yields a function that lets the call finish."""
    arrived, released = threading.Event(), threading.Event()

    def pause(*_):
        arrived.set()
        assert released.wait(PATIENCE)

    def finish():
        released.set()
        return future.result(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call, pause)
        try:
            assert arrived.wait(PATIENCE)
            yield finish
        finally:
            finish()


def scoring(pause):
    classifier = Watching(pause)
    score(classifier)
    return classifier.seen


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["first in, first out", "last in, first out"])
def test_two_threads_score_in_full_precision_and_leave_the_flags_as_they_were(order, reset):
    for setting in SETTINGS:
        reset()
        setting()
        before = flags()
        with paused(scoring) as finish_first, paused(scoring) as finish_second:
            assert [(finish_first, finish_second)[index]() for index in order] == [[FULL], [FULL]]
        assert flags() == before, setting


def test_nested_blocks_stay_in_full_precision_until_the_outer_one_ends(reset):
    torch.set_float32_matmul_precision("medium")
    before = flags()
    with full_precision(CPU):
        with pytest.raises(ZeroDivisionError):
            score(Watching(lambda: 1 / 0))
        assert flags()[-2:] == FULL
    assert flags() == before


class Squaring(torch.nn.Module):
    def forward(self, matrix):
        with full_precision(matrix.device):
            return matrix @ matrix, torch.tensor(torch.get_float32_matmul_precision() == "highest")


@pytest.mark.filterwarnings("ignore:Dynamo does not know")  # it runs such calls outside its graph
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_code_runs_in_full_precision_and_leaves_the_flags_as_they_were(tracer, reset):
    torch.set_float32_matmul_precision("high")
    matrix = torch.rand(3, 3)
    if tracer == "compile":
        traced = torch.compile(Squaring(), backend="eager")
    else:
        traced = torch.export.export(Squaring(), (matrix,), strict=False).module()
    for _ in range(2):
        square, was_full = traced(matrix)
        torch.testing.assert_close(square, matrix @ matrix)
        assert was_full and torch.get_float32_matmul_precision() == "high"


def in_new_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result(PATIENCE)


@pytest.fixture
def four_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_workers_share_the_cores_and_other_threads_keep_all_of_them(four_cores):
    def sharing(pause):
        both_started = threading.Barrier(2)

        def work(_):
            both_started.wait(PATIENCE)
            pause()
            return torch.get_num_threads()

        return on_threads(work, range(2), CPU)

    with paused(sharing) as finish_first:
        assert in_new_thread(torch.get_num_threads) == 4
        with paused(sharing) as finish_second:
            assert finish_first() == finish_second() == [2, 2]
    assert torch.get_num_threads() == in_new_thread(torch.get_num_threads) == 4
