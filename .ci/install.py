"""tox's installer: pip, with one copy of torch (5 GB) per Python, or with every dependency at its lower bound."""

import configparser
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

PIP = [sys.executable, "-I", "-m", "pip", "install", "--no-compile"]


def share_torch(work_dir):
    shared = Path(work_dir) / f".torch-{sys.implementation.cache_tag}"
    if not shared.exists():
        scratch = shared.with_name(f"{shared.name}.{os.getpid()}")
        subprocess.run([*PIP, "--target", scratch, "torch", "torchvision"], check=True)
        scratch.rename(shared)
    (Path(sysconfig.get_path("purelib")) / "shared_torch.pth").write_text(f"{shared}\n")


def lower_bounds():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    constraints = Path(sys.prefix) / "oldest.txt"
    constraints.write_text(setup["options"]["install_requires"].replace(">=", "=="))
    return constraints


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    if mode == "--share-torch":
        share_torch(arguments.pop(0))
    else:
        arguments += ["--constraint", lower_bounds()]
    sys.exit(subprocess.run([*PIP, *arguments]).returncode)
