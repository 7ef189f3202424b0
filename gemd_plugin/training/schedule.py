"""The optimiser, and its learning rate as a function of the step alone."""

import math
from typing import Any

import torch
from torch import nn

from gemd_plugin.training.objectives import Objective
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


def make_optimizer(objective: Objective, recipe: Recipe) -> torch.optim.Optimizer:
    """Each group's `peak_lr` is its rate before `rate_factor`."""
    temperatures = [f"model.head.{name}" for name in objective.model.head.abilities.temperatures]
    by_rate: dict[float, list[nn.Parameter]] = {recipe.lr: []}
    for name, parameter in objective.named_parameters():
        own_rate = recipe.temperature_lr if name in temperatures else None
        by_rate.setdefault(recipe.lr if own_rate is None else own_rate, []).append(parameter)
    groups = [{"params": parameters, "peak_lr": rate} for rate, parameters in by_rate.items()]
    shared: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "foreach": True}
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(recipe.momentum, 0.999), **shared)
    return torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=recipe.nesterov and recipe.momentum > 0, **shared)
