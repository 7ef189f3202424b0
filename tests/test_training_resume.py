import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import gemd_plugin as gp
from gemd_plugin.cli import main
from gemd_plugin.training.engine import TrainingLoop
from gemd_plugin.training.logs import Logs
from gemd_plugin.training.objectives import SoftmaxObjective
from tests.training_helpers import flags, logged, same_weights, write_patterns

SETTINGS = flags(steps=4, generations=1, save_every=0, nesterov=True, standardise=True)

# Dies by SIGKILL in the middle of its tenth write of a checkpoint, which is in the second stage.
KILLED_WHILE_SAVING = """
import itertools, os, signal, sys
from gemd_plugin.cli import main
from gemd_plugin.storage import tensor_files
count, write = itertools.count(1), tensor_files.save_file
def write_half(tensors, path, entries):
    write(tensors, path, entries)
    if next(count) == 10:
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
tensor_files.save_file = write_half
main(sys.argv[1:])
"""

# Fabric starts the second process by running this script again.
TWO_PROCESSES = """
import json, sys
from gemd_plugin.cli import main
from gemd_plugin.training.logs import Logs
Logs.plot = lambda *_, **__: None
sys.exit(max(main([*words, "--devices", "2"]) for words in json.loads(sys.argv[1])))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data") / "tiles", count=6)


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(Logs, "plot", lambda *_, **__: None)


@pytest.fixture
def train(gemd, data, tmp_path):
    return lambda name, *more: gemd("pretrain", data, "--out", tmp_path / name, *SETTINGS, *more)


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main(["pretrain", str(data), "--out", str(folder), *SETTINGS]) == 0
    return folder


@pytest.fixture
def assert_resumes(train, unbroken, tmp_path):
    """The same command again says where it resumes, and ends as a run that was never stopped."""

    def check(place):
        status, _, errors = train("run")
        assert status == 0
        assert f"Resuming {tmp_path / 'run'} {place}" in errors
        for name in ("pretrain.safetensors", "model.safetensors", "last.safetensors"):
            assert same_weights(tmp_path / "run" / name, unbroken / name)
        for column in ("loss", "validation_accuracy"):
            assert logged(tmp_path / "run", column) == logged(unbroken, column)

    return check


def before_step(monkeypatch, stage, step, action):
    original = TrainingLoop.step

    def step_after_action(self, batches):
        if (self.name, self.run.position.step + 1) == (stage, step):
            action()
        return original(self, batches)

    monkeypatch.setattr(TrainingLoop, "step", step_after_action)


@pytest.mark.slow
def test_kill_9_loses_nothing(assert_resumes, data, tmp_path):
    words = ["pretrain", data, "--out", tmp_path / "run", *SETTINGS]
    threads = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *words], env=threads).returncode == -9
    assert list((tmp_path / "run").glob(".*.tmp.*"))
    assert_resumes("at step 1 of 4 of distill1")
    assert not list((tmp_path / "run").glob(".*.tmp.*"))


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 1), (signal.SIGINT, 4)])
def test_a_signal_saves_and_stops(number, step, train, assert_resumes, tmp_path):
    handler = signal.getsignal(number)
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, "pretrain", step, lambda: signal.raise_signal(number))
        status, _, errors = train("run", "--save-every", 1000)
    assert status == 128 + number
    assert f"saved at step {step} of 4" in errors
    assert signal.getsignal(number) == handler
    with pytest.warns(UserWarning, match="unfinished"):
        assert gp.load_checkpoint(tmp_path / "run").metadata["step"] == step
    assert_resumes(f"at step {step} of 4 of pretrain")


def test_a_full_disk_keeps_the_last_checkpoint(train, assert_resumes):
    def full(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, "pretrain", 4, lambda: patch.setattr(Path, "write_bytes", full))
        status, _, errors = train("run")
    assert status == 1
    assert "No space left on device. The last good checkpoint" in errors
    assert_resumes("at step 3 of 4")


@pytest.mark.parametrize("fault", ["loss", "gradient", "maps"])
def test_divergence_keeps_the_last_checkpoint(fault, train, tmp_path):
    original = SoftmaxObjective.logits
    faulty = {
        "loss": lambda self, images: original(self, images) * torch.nan,
        "gradient": lambda self, images: (original(self, images) * 0).sqrt(),
        "maps": lambda self, images: original(self, images * torch.inf),
    }
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, "pretrain", 3, lambda: patch.setattr(SoftmaxObjective, "logits", faulty[fault]))
        status, _, errors = train("run")
    assert status == 1
    assert "is not finite at step 3 of pretrain. The last good checkpoint" in errors
    assert gp.load_checkpoint(tmp_path / "run" / "last.safetensors").metadata["step"] == 2


@pytest.mark.parametrize(("image", "mend"), [("tiles1/05.png", "remove"), ("tiles7/02.png", "replace")])
def test_a_run_goes_on_once_a_damaged_image_is_mended(image, mend, gemd, tmp_path):
    data = write_patterns(tmp_path / "tiles", count=6)
    settings = flags(epochs=1, batch_size=1, validations=1, validation_episodes=9, lr=1e-4)
    words, sound = ["pretrain", data, "--out", tmp_path / "run", *settings], (data / image).read_bytes()
    (data / image).write_bytes(sound[:60])
    status, _, errors = gemd(*words)
    assert status == 1 and Path(image).name in errors
    reached = logged(tmp_path / "run", "loss")
    assert reached
    (data / image).unlink() if mend == "remove" else (data / image).write_bytes(sound)
    status, _, errors = gemd(*words)
    assert status == 0 and f"at step {len(reached)} of 30" in errors
    assert {"remove": "had 30 images and has 29, with the change in 'tiles1'", "replace": "replaced"}[mend] in errors
    assert [step for _, step, _ in logged(tmp_path / "run", "loss")] == list(range(1, 31))
    (data / "tiles0" / "00.png").unlink()
    assert "holds a different run" in gemd(*words)[2]


@pytest.mark.parametrize("name", ["log.csv", "curves.png", "run.json", "model.safetensors"])
def test_a_users_own_files_are_not_replaced(name, train, tmp_path):
    (tmp_path / name).write_text("mine")
    status, _, errors = train("")
    assert status == 1 and "Choose another --out" in errors
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_another_run_does_not_overwrite_this_one(train, unbroken, gemd, tmp_path):
    shutil.copytree(unbroken, tmp_path / "run")
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*") if path.name != ".lock"}
    other = write_patterns(tmp_path / "tiles", count=6, seed=1)
    assert "lr was 0.05 and is now 0.1" in train("run", "--lr", 0.1)[2]
    assert "holds a different run: tiles was" in gemd("pretrain", other, "--out", tmp_path / "run", *SETTINGS)[2]
    with FileLock(tmp_path / "run" / ".lock"):
        assert "Another process" in train("run")[2]
    assert "which is complete" in train("run", "--workers", 1)[2]
    assert before == {path: path.read_bytes() for path in before}
    (tmp_path / "run" / "run.json").unlink()
    assert "is not a file of a training run" in train("run")[2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_two_processes_give_one_processs_gradients_and_results(device, gemd, data, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    # After one step without decay, SGD's momentum is the gradient. Odd sizes make the shares unequal.
    common = {"steps": 1, "weight_decay": 0, "dropout": 0, "freeze_batchnorm": True, "precision": "32-true"}
    common |= {"device": device, "validations": 1, "validation_episodes": 3}
    episodes = {"head": "gemd_m:dim=4,refine_steps=0", "episodes_per_step": 3, "ways": 3, "shots": 2, "queries": 2}

    scoring = f"--split valid --head gemd_t:steps=20 protonet --shots 1 --queries 5 --device {device}".split()
    scoring += ["--episodes", "5"]

    def commands(out):
        words = [
            ["pretrain", data, "--out", out / "pre", *flags(batch_size=7, head="frn", **common)],
            ["metatrain", data, "--out", out / "meta", *flags(**episodes, **common)],
            ["eval", data, "--out", out / "results.json", "--checkpoint", tmp_path / "one" / "pre", *scoring],
        ]
        return [[str(word) for word in command] for command in words]

    assert [gemd(*command)[0] for command in commands(tmp_path / "one")] == [0, 0, 0]
    (tmp_path / "two.py").write_text(TWO_PROCESSES)
    subprocess.run(
        [sys.executable, tmp_path / "two.py", json.dumps(commands(tmp_path / "two"))], check=True, timeout=300
    )
    for stage in ("pre", "meta"):
        one, two = (load_file(tmp_path / name / stage / "last.safetensors") for name in ("one", "two"))
        gradients = [name for name in one if name.startswith("momentum.")]
        assert len(gradients) > 20
        for name in gradients:
            assert (two[name] - one[name]).norm() <= (1e-4 if device == "cpu" else 1e-2) * one[name].norm(), name
        scores = [logged(tmp_path / name / stage, "validation_accuracy") for name in ("one", "two")]
        assert scores[0] == scores[1]
    one, two = (json.loads((tmp_path / name / "results.json").read_text())["results"] for name in ("one", "two"))
    assert [row["accuracies"] for row in one] == [row["accuracies"] for row in two]
    assert len(set(one[1]["accuracies"])) > 1
