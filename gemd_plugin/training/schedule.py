"""The optimiser, and its learning rate as a function of the step alone."""

import math

import torch
from torch import nn

from gemd_plugin.training.recipe import Recipe


def rate_factor(recipe: Recipe, step: int, steps: int) -> float:
    """What multiplies the recipe's rates at `step`, counted from 0, of `steps`."""
    rising = round(recipe.warmup * steps)
    if step < rising:
        return (step + 1) / rising
    if recipe.schedule == "step":
        return 0.1 ** sum(step * recipe.length >= milestone * steps for milestone in recipe.milestones)
    done = (step - rising) / (steps - rising)
    return 1 - done if recipe.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


def make_optimizer(module: nn.Module, recipe: Recipe) -> torch.optim.SGD:
    """Each group's `peak_lr` is its rate before `rate_factor`."""
    groups: dict[float, list[nn.Parameter]] = {recipe.lr: []}
    for name, parameter in module.named_parameters():
        own_rate = name.endswith("log_temperature_offset") and recipe.temperature_lr is not None
        groups.setdefault((recipe.temperature_lr or 0.0) if own_rate else recipe.lr, []).append(parameter)
    return torch.optim.SGD(
        [{"params": parameters, "peak_lr": rate} for rate, parameters in groups.items()],
        lr=recipe.lr,
        momentum=recipe.momentum,
        nesterov=recipe.nesterov and recipe.momentum > 0,
        weight_decay=recipe.weight_decay,
        foreach=True,
    )
