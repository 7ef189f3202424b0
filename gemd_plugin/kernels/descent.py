"""`maths.span.softmax_descent` in one launch. Each program takes all the steps of one episode."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from gemd_plugin.maths.span import Sgd

LAUNCH = {"num_warps": 8, "num_stages": 2}


@triton.jit(do_not_specialize=["ways", "count", "steps", "offset_step", "offset_episode", "record_step"])
def descend(
    gram, onehot, offsets, around, states, residuals,
    ways, count, steps, offset_step, offset_episode, record_step, lr, momentum, weight_decay,
    LINEARISED: tl.constexpr, CLASSES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile holds every class of some images, for the softmax. Steps alternate between two slots for (A, V)."""
    episode, size = tl.program_id(0).to(tl.int64), ways * count
    batch, own = tl.num_programs(0).to(tl.int64) * size, episode * size
    gram, offsets, classes = gram + episode * count * count, offsets + episode * offset_episode, tl.arange(0, CLASSES)
    rows, real = classes[:, None] * count, classes[:, None] < ways
    for step in range(steps):
        old, new = states + step % 2 * 2 * batch + own, states + (step + 1) % 2 * 2 * batch + own
        for first in range(0, count, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            places, inside = rows + columns, real & (columns < count)
            logits = tl.load(offsets + places, inside, 0.0)
            for start in range(0, count, DEPTH):
                inner = start + tl.arange(0, DEPTH)
                left = tl.load(old + rows + inner[None, :], real & (inner[None, :] < count), 0.0)
                within = (inner[:, None] < count) & (columns < count)
                logits += tl.dot(
                    left, tl.load(gram + inner[:, None] * count + columns, within, 0.0), input_precision="ieee"
                )
            if LINEARISED:
                probabilities = tl.load(around + own + places, inside, 0.0)
                residual = probabilities * (logits - tl.sum(probabilities * logits, 0)[None, :])
            else:
                logits = tl.where(real, logits, float("-inf"))
                powers = tl.exp(logits - tl.max(logits, 0)[None, :])
                residual = powers / tl.sum(powers, 0)[None, :] - tl.load(onehot + own + places, inside, 0.0)
            point, velocity = tl.load(old + places, inside, 0.0), tl.load(old + batch + places, inside, 0.0)
            velocity = momentum * velocity + residual + weight_decay * point
            tl.store(new + batch + places, velocity, inside)
            tl.store(new + places, point - lr * velocity, inside)
            tl.store(residuals + own + places, residual, inside)
        offsets, around, residuals = offsets + offset_step, around + batch, residuals + record_step
        tl.debug_barrier()  # the next step reads what every thread has stored


def tile(ways: int) -> dict[str, int]:
    classes = max(16, triton.next_power_of_2(ways))
    return {"CLASSES": classes, "COLUMNS": min(128, 4096 // classes), "DEPTH": 16}


def softmax_descent(
    gram: Tensor, onehot: Tensor, offsets: Tensor, sgd: Sgd, record: bool, around: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    episodes, ways, count = onehot.shape
    offsets = offsets if offsets[0, 0].is_contiguous() else offsets.contiguous()
    states = gram.new_zeros(2, 2, *onehot.shape)
    residuals = gram.new_empty(sgd.steps if record else 1, *onehot.shape)
    given = gram.contiguous(), onehot.contiguous(), offsets, residuals if around is None else around.contiguous()
    sizes = ways, count, sgd.steps, *offsets.stride()[:2], onehot.numel() * record
    rates = map(float, (sgd.lr, sgd.momentum, sgd.weight_decay))
    descend[(episodes,)](*given, states, residuals, *sizes, *rates, around is not None, **tile(ways), **LAUNCH)
    return states[sgd.steps % 2, 0], residuals
