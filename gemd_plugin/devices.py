"""Choosing devices, and starting one process on each."""

import os
from typing import TYPE_CHECKING, Any

import torch

from gemd_plugin.errors import check_integer

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_MAX_DEVICES, _MAX_NODES = 64, 4096


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """Check a device's name. "auto" means CUDA if there is a GPU, else the CPU. Apple's "mps" must be named."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "mps"):
        raise ValueError(f"Unknown device {device!r}. Choose auto, cpu, cuda, cuda:N or mps.")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but this machine has {torch.cuda.device_count()} GPUs. Use cpu or auto.")
    if chosen.type == "mps" and not torch.backends.mps.is_available():
        raise ValueError("device is mps, but torch finds no Apple GPU on this machine. Use cpu or auto.")
    return chosen


def is_distributed() -> bool:
    """Whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def launch(device: str | torch.device = "auto", devices: int = 1, nodes: int = 1, precision: Any = None) -> "Fabric":
    """Start `devices` processes on each of `nodes` machines. Under torchrun, torchrun's counts are used instead."""
    from lightning.fabric import Fabric

    chosen = choose_device(device)
    check_integer("devices", devices, 1, 1 if chosen.type == "mps" else _MAX_DEVICES)
    check_integer("nodes", nodes, 1, _MAX_NODES)
    if is_distributed():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
    first = chosen.index or 0
    if chosen.type == "cuda":
        choose_device(f"cuda:{first + devices - 1}")  # refuses more GPUs than there are
    fabric = Fabric(
        accelerator=chosen.type,
        devices=list(range(first, first + devices)) if chosen.type == "cuda" else devices,
        num_nodes=nodes,
        strategy="ddp" if devices * nodes > 1 else "auto",
        precision=precision,
        plugins=_cluster(devices, nodes),
    )
    fabric.launch()
    return fabric


def _cluster(devices: int, nodes: int) -> Any:
    """The Fabric plugin that starts the processes, or `None` to let Fabric decide.

    Inside a SLURM job, Fabric expects srun to have started them all. If srun has started only one, Fabric would
    train on one device in silence, so we let it start the others itself.
    """
    from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment

    if is_distributed() or "SLURM_NTASKS" not in os.environ or not SLURMEnvironment.detect():
        return None
    started = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
    if started == nodes == 1:
        return LightningEnvironment()
    if started != devices * nodes or "SLURM_NTASKS_PER_NODE" not in os.environ:
        raise ValueError(
            f"SLURM started {started} task(s), but this command needs one for each device. Start it as: "
            f"srun --nodes {nodes} --ntasks-per-node {devices} gemd ... --nodes {nodes} --devices {devices}"
        )
    return None
