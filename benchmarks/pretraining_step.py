"""What GEMD-T's descriptor adds to a pre-training step: python -m benchmarks.pretraining_step"""

import json
import time
from statistics import median

import torch

from gemd_plugin.devices import choose_device
from gemd_plugin.training.batches import TrainingBatch
from gemd_plugin.training.objectives import SoftmaxObjective
from gemd_plugin.training.recipe_files import load_recipe
from gemd_plugin.training.schedule import make_optimizer
from gemd_plugin.training.starting_model import new_backbone, trainable_model

CLASSES = 712
HEADS = {"average_pooling": "rfs", "gemd_t": "gemd_t:dim=192"}


def _stepper(head, batch_size, device):
    """A function that times one step of the single-domain recipe in float32, without loading any images."""
    recipe = load_recipe("meta-dataset-sdl-gemd-t", head=head).pretrain
    objective = SoftmaxObjective(trainable_model(new_backbone(recipe), recipe), recipe, CLASSES)
    objective.to(device, memory_format=torch.channels_last).train()
    optimizer = make_optimizer(objective, recipe)
    images = objective.model.backbone.prepared(torch.randn(batch_size, 3, 84, 84))
    batch = TrainingBatch(images, torch.randint(CLASSES, (batch_size,), device=device))

    def step():
        start = time.perf_counter()
        loss, _ = objective([batch], None)
        optimizer.zero_grad()
        (loss / batch_size).backward()
        optimizer.step()
        loss.item()  # waits for a GPU
        return time.perf_counter() - start

    return step


def measure(batch_size=64, repeats=3, device="auto") -> dict:
    """Median seconds a step of Meta-Dataset's ResNet-18 at 84 px. The heads take turns, once warm."""
    torch.manual_seed(0)
    steps = {name: _stepper(head, batch_size, choose_device(device)) for name, head in HEADS.items()}
    rounds = [{name: step() for name, step in steps.items()} for _ in range(repeats + 1)][1:]
    seconds = {name: median(times[name] for times in rounds) for name in steps}
    return {
        "seconds_per_step": seconds,
        "ratio": seconds["gemd_t"] / seconds["average_pooling"],
        "batch_size": batch_size,
        "threads": torch.get_num_threads(),
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
