"""Cards that torch has no code for, locks that outlive their process, and workers that import the user's script."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from filelock import SoftFileLock

from gemd_plugin import files
from gemd_plugin.devices import choose_device
from gemd_plugin.errors import SpeedWarning
from gemd_plugin.evaluation.results import claimed
from gemd_plugin.heads.reduction import make_reduction
from tests import released

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


def pretend(monkeypatch, capability, builds):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "Card", "get_arch_list": builds}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(("card", "builds"), [((7, 0), CUDA_13), ((6, 1), CUDA_13), ((12, 0), ["sm_70", "sm_90"])])
def test_a_card_without_code_gives_the_cpu_with_a_note(monkeypatch, card, builds):
    pretend(monkeypatch, card, builds)
    with pytest.warns(SpeedWarning, match="The CPU is used.*no code for the Card.*install a build"):
        assert choose_device("auto").type == "cpu"
    with pytest.raises(ValueError, match=r"no code for the Card.*use cpu"):
        choose_device("cuda")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("card", "builds"),
    [((7, 5), CUDA_13), ((8, 9), CUDA_13), ((9, 0), CUDA_13), ((13, 0), CUDA_13), ((9, 4), ["gfx942"])],
)
def test_a_card_with_code_is_used(monkeypatch, card, builds):
    pretend(monkeypatch, card, builds)
    assert choose_device("auto").type == choose_device("cuda:0").type == "cuda"


@pytest.mark.cuda
def test_a_trained_reduction_is_no_convolution_of_cudnn(monkeypatch):
    reduction, maps = make_reduction(64, 16, "conv_bn").eval(), torch.randn(4, 64, 5, 3)
    expected = reduction(maps).detach()
    monkeypatch.delattr(torch.nn.functional, "conv2d")
    torch.testing.assert_close(reduction.cuda()(maps.cuda()).cpu(), expected)


@pytest.fixture
def stale_marker(monkeypatch, tmp_path):
    """A file system without flock, on which a process of another machine was killed while it held the lock."""
    monkeypatch.setattr(files, "FileLock", SoftFileLock)
    marker = Path(files.lock_for(tmp_path / "out").lock_file)
    marker.write_text("12345\nanother-node\n")
    return marker


def test_a_refusal_names_the_stale_marker(stale_marker, tmp_path):
    with pytest.raises(Exception, match="If no such process is running") as refusal, claimed(tmp_path / "out"):
        pass
    assert f"delete {stale_marker}" in str(refusal.value)


def test_a_wait_names_the_stale_marker_and_ends_when_it_is_deleted(stale_marker, tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr(
        files, "note", lambda text: notes.append(text) or threading.Timer(0, stale_marker.unlink).start()
    )
    with files.locked(tmp_path / "out"):
        assert f"delete {stale_marker}" in notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["True", "__name__ == '__main__'"])
def test_a_script_without_a_guard_is_told_of_it_where_workers_are_spawned(tmp_path, guard):
    (tmp_path / "train.py").write_text(f"""
import multiprocessing
from gemd_plugin.training import pretrain
multiprocessing.set_start_method("spawn", force=True)
if {guard}:
    pretrain({str(released.FOLDER / "tiles")!r}, "narrow-rfs", "run", steps=1, batch_size=4, generations=0,
             validations=0, workers=1, device="cpu")
""")
    run = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert ('under `if __name__ == "__main__":`' in run.stderr) == (guard == "True") == bool(run.returncode), run.stderr
    assert "Another process" not in run.stderr
