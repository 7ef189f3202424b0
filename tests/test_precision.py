"""Heads leave torch's precision flags as they found them."""

from contextlib import nullcontext, suppress
from functools import partial
from itertools import product

import pytest
import torch

from gemd_plugin.maths.precision import full_precision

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
