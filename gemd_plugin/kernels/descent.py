"""`maths.span.softmax_descent` in one launch. Each program takes all the steps of one episode."""

# Triton would read annotations as Triton types, so the kernel's arguments have none.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from gemd_plugin.maths.span import Sgd

LAUNCH = {"num_warps": 8, "num_stages": 2}

# A binary must depend only on the ways, for which it was checked. So it may not depend on where a tensor starts.
_INPUTS = ["gram", "onehot", "offsets", "around"]


@triton.jit(do_not_specialize=[*_INPUTS, "ways", "count", "steps", "offset_step", "offset_episode", "record_step"])
def descend(
    gram, onehot, offsets, around, states, residuals,
    ways, count, steps, offset_step, offset_episode, record_step, lr, momentum, weight_decay,
    LINEARISED: tl.constexpr, CLASSES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile holds all classes of `COLUMNS` images, because the softmax needs all classes at once.

    `states` [2, 2, E, ways, N] has two slots, each with the coefficients A and their velocity. A step reads one slot
    and writes the other.
    """
    episode = tl.program_id(0).to(tl.int64)
    size = ways * count
    batch = tl.num_programs(0).to(tl.int64) * size  # the entries of one array [E, ways, N]
    base = episode * size  # where this episode starts in such an array
    gram += episode * count * count
    offsets += episode * offset_episode
    classes = tl.arange(0, CLASSES)
    rows = classes[:, None] * count
    real = classes[:, None] < ways
    for step in range(steps):
        old = states + step % 2 * 2 * batch + base
        new = states + (step + 1) % 2 * 2 * batch + base
        for first in range(0, count, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            places = rows + columns
            inside = real & (columns < count)
            logits = tl.load(offsets + places, inside, 0.0)
            for start in range(0, count, DEPTH):
                inner = start + tl.arange(0, DEPTH)
                left = tl.load(old + rows + inner[None, :], real & (inner[None, :] < count), 0.0)
                within = (inner[:, None] < count) & (columns < count)
                right = tl.load(gram + inner[:, None] * count + columns, within, 0.0)
                logits += tl.dot(left, right, input_precision="ieee")
            if LINEARISED:
                probabilities = tl.load(around + base + places, inside, 0.0)
                residual = probabilities * (logits - tl.sum(probabilities * logits, 0)[None, :])
            else:
                logits = tl.where(real, logits, float("-inf"))
                powers = tl.exp(logits - tl.max(logits, 0)[None, :])
                residual = powers / tl.sum(powers, 0)[None, :] - tl.load(onehot + base + places, inside, 0.0)
            coefficients = tl.load(old + places, inside, 0.0)
            velocity = tl.load(old + batch + places, inside, 0.0)
            velocity = momentum * velocity + residual + weight_decay * coefficients
            tl.store(new + batch + places, velocity, inside)
            tl.store(new + places, coefficients - lr * velocity, inside)
            tl.store(residuals + base + places, residual, inside)
        offsets += offset_step
        around += batch
        residuals += record_step
        tl.debug_barrier()  # the next step reads what every thread has stored


def tile(ways: int) -> dict[str, int]:
    classes = max(16, triton.next_power_of_2(ways))
    return {"CLASSES": classes, "COLUMNS": min(128, 4096 // classes), "DEPTH": 16}


def softmax_descent(
    gram: Tensor, onehot: Tensor, offsets: Tensor, sgd: Sgd, record: bool, around: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    episodes, ways, count = onehot.shape
    if not offsets[0, 0].is_contiguous():  # the steps and episodes may have any strides, so the mask is not copied
        offsets = offsets.contiguous()
    states = gram.new_zeros(2, 2, *onehot.shape)
    residuals = gram.new_empty(sgd.steps if record else 1, *onehot.shape)
    linearised = around is not None
    around = residuals if around is None else around.contiguous()  # an unused argument must still be a tensor
    record_step = onehot.numel() if record else 0
    descend[(episodes,)](
        gram.contiguous(), onehot.contiguous(), offsets, around, states, residuals,
        ways, count, sgd.steps, offsets.stride(0), offsets.stride(1), record_step,
        float(sgd.lr), float(sgd.momentum), float(sgd.weight_decay),
        linearised, **tile(ways), **LAUNCH,
    )  # fmt: skip
    return states[sgd.steps % 2, 0], residuals
