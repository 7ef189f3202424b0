"""Choosing devices, and starting one process on each."""

import os
import re
import warnings
from typing import TYPE_CHECKING, Any

import torch

from gemd_plugin.errors import SpeedWarning, check_integer

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_MAX_DEVICES, _MAX_NODES = 64, 4096


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """Check a device's name. "auto" means CUDA if a GPU works, else the CPU. Apple's "mps" must be named."""
    if device == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if problem := _lack_of_code(torch.device("cuda")):
            warnings.warn(f"The CPU is used. {problem}", SpeedWarning, stacklevel=1)
        return torch.device("cpu" if problem else "cuda")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "mps"):
        raise ValueError(f"Unknown device {device!r}. Choose auto, cpu, cuda, cuda:N or mps.")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but this machine has {torch.cuda.device_count()} GPUs. Use cpu or auto.")
    if chosen.type == "cuda" and (problem := _lack_of_code(chosen)):
        raise ValueError(f"device is {device}, which cannot be used. {problem} Or use cpu.")
    if chosen.type == "mps" and not torch.backends.mps.is_available():
        raise ValueError("device is mps, but torch finds no Apple GPU on this machine. Use cpu or auto.")
    return chosen


def _lack_of_code(gpu: torch.device) -> str | None:
    """Say so if this build of torch has no code for the card, as its usual builds have none for a V100 or a GTX 1080.

    Code for sm_XY runs on cards X.Y to X.9. Code for compute_XY is compiled on the spot, for any card from X.Y on.
    """
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds:  # as in a build for AMD's cards
        return None
    card = torch.cuda.get_device_capability(gpu)
    for kind, major, minor in builds:
        if card >= (int(major), int(minor)) and (kind == "compute" or card[0] == int(major)):
            return None
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(gpu)} (compute capability "
        f"{card[0]}.{card[1]}). To use this card, install a build of torch that supports it, from pytorch.org."
    )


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
        for index in reversed(range(first, first + devices)):
            choose_device(f"cuda:{index}")  # refuses a GPU that is absent or too old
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
