"""Seeds for evaluation and training. Neither changes the caller's random generators."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from gemd_plugin.files import digest


def derived_seed(*parts: object) -> int:
    """A seed that depends on all of `parts`, such as the run's seed and the number of a step."""
    return int(digest(*parts)[:15], 16)


def restoring_generators(device: torch.device) -> AbstractContextManager[None]:
    """At the end of a block, put torch's generators for the CPU and for `device` back as they were."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for a block, and then put it back as it was."""
    with restoring_generators(torch.device("cpu")):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the GPUs too
        yield
