"""Choosing devices, and starting one process on each."""

import os
from typing import TYPE_CHECKING, Any

import torch

from gemd_plugin.errors import check_integer

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """ "auto" is CUDA where present, else the CPU."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"Unknown device {device!r}. Choose auto, cpu, cuda or cuda:N.")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but this machine has {torch.cuda.device_count()} GPUs. Use cpu or auto.")
    return chosen


def is_distributed() -> bool:
    """Whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def launch(device: str | torch.device = "auto", devices: int = 1, nodes: int = 1, precision: Any = None) -> "Fabric":
    """A launched Fabric with `devices` processes on each of `nodes` machines. Under torchrun, its counts hold."""
    from lightning.fabric import Fabric

    chosen = choose_device(device)
    check_integer("devices", devices)
    check_integer("nodes", nodes)
    if is_distributed():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
    first = chosen.index or 0
    if chosen.type == "cuda":
        choose_device(f"cuda:{first + devices - 1}")
    fabric = Fabric(
        accelerator=chosen.type,
        devices=list(range(first, first + devices)) if chosen.type == "cuda" else devices,
        num_nodes=nodes,
        strategy="ddp" if devices * nodes > 1 else "auto",
        precision=precision,
    )
    fabric.launch()
    return fabric
