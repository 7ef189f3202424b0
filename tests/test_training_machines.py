"""Devices, clusters, loading, and what a run says of itself."""

import os
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file

from gemd_plugin import devices
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import SpeedWarning
from gemd_plugin.evaluation import forecast
from gemd_plugin.evaluation.forecast import Forecast
from gemd_plugin.evaluation.sets import open_sets
from gemd_plugin.training import loader, metatrain, pace, pretrain
from gemd_plugin.training.batches import ClassFeed, TrainingImages
from gemd_plugin.training.logs import Logs
from gemd_plugin.training.recipe import Recipe
from tests.training_helpers import TINY, flags, logged, write_patterns


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data") / "tiles", count=4)


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(Logs, "plot", lambda *_, **__: None)


def test_apples_gpu_is_used_where_it_is_named_and_present(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no Apple GPU"):
        devices.choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.choose_device("mps").type == "mps" != devices.choose_device().type


@pytest.mark.parametrize(
    ("slurm", "nodes", "processes"),
    [
        ({"NTASKS": 1}, 1, "ours"),
        ({"NTASKS": 1, "STEP_NUM_TASKS": 1, "NTASKS_PER_NODE": 1}, 1, "ours"),
        ({"NTASKS": 8}, 1, "ours"),  # a batch script without srun
        ({"NTASKS": 2, "STEP_NUM_TASKS": 2, "NTASKS_PER_NODE": 2}, 1, "srun's"),
        ({"NTASKS": 3, "STEP_NUM_TASKS": 3, "NTASKS_PER_NODE": 3}, 1, None),
        ({"NTASKS": 2, "STEP_NUM_TASKS": 2, "NTASKS_PER_NODE": 1}, 2, None),
    ],
)
def test_a_slurm_job_has_the_processes_that_were_asked_for(slurm, nodes, processes, monkeypatch):
    job = {f"SLURM_{name}": str(value) for name, value in (slurm | {"PROCID": 0, "LOCALID": 0, "NODEID": 0}).items()}
    monkeypatch.setattr(os, "environ", os.environ | job)
    monkeypatch.setattr("lightning.fabric.Fabric.launch", lambda _: None)
    if processes is None:
        with pytest.raises(ValueError, match=f"srun --nodes {nodes} --ntasks-per-node 2"):
            devices.launch("cpu", 2, nodes)
    else:
        strategy = devices.launch("cpu", 2, nodes).strategy
        assert len(strategy.parallel_devices) == 2
        assert strategy.cluster_environment.creates_processes_externally == (processes == "srun's")


@pytest.mark.cuda
def test_tasks_may_be_on_the_gpu(tmp_path):
    class Tasks:
        def sample(self):
            return torch.randn(6, 3, 16, 16).cuda(), (torch.arange(6) % 2).cuda()

    settings = TINY | {"device": "cuda", "head": "protonet", "steps": 2, "shots": 1, "validations": 0, "workers": 2}
    metatrain(Tasks(), None, tmp_path, **settings)
    assert len(logged(tmp_path, "loss")) == 2


@pytest.mark.parametrize(("free", "shared"), [(1 << 30, True), (1 << 10, False)])
@pytest.mark.skipif(not loader._SHARED_MEMORY.is_dir(), reason="no /dev/shm")
def test_batches_avoid_shared_memory_where_it_is_short(free, shared, data, monkeypatch):
    monkeypatch.setattr(loader.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))
    recipe = Recipe(steps=1, batch_size=4)
    feed = ClassFeed(TrainingImages(open_sets(data, "train", None), recipe, Preprocessing(16)), recipe, 0)
    ((batch,),) = loader.loader(feed, [feed.plan(0, 0, 1)], torch.device("cpu"), workers=1)
    assert batch.images.is_shared() == shared
    assert torch.equal(batch.images, feed.load(feed.plan(0, 0, 1))[0].images)


def test_cudnn_searches_in_steps_and_not_in_validation(data, tmp_path):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: (
            (
                isinstance(module, torch.nn.Conv2d)
                and seen.add((torch.is_grad_enabled(), torch.backends.cudnn.benchmark))
            )
            or None
        )
    ):
        pretrain(data, None, tmp_path, **TINY, steps=1)
    assert seen == {(True, True), (False, False)}


@pytest.mark.parametrize("command", [pretrain, metatrain])
def test_a_backbone_may_take_one_channel(command, data, tmp_path):
    grey = {"backbone_options": {"widths": [4], "in_chans": 1}, "head": "protonet", "shots": 1, "queries": 1}
    command(data, None, tmp_path, **TINY | grey, steps=1)
    assert load_file(tmp_path / "last.safetensors")["momentum.model.backbone.network.layer1.0.conv1.weight"].any()


@pytest.mark.parametrize("splits", [("train", "valid", "test"), ("train", "test")])
@pytest.mark.filterwarnings("ignore:No classes are set apart")
def test_splits_may_divide_the_images_of_a_few_classes(splits, gemd, tmp_path):
    for seed, split in enumerate(splits):
        write_patterns(tmp_path / "made" / "pet", 2, 0, 3 + seed, seed).joinpath("splits.json").unlink()
        (tmp_path / "pets").mkdir(exist_ok=True)
        (tmp_path / "made" / "pet").rename(tmp_path / "pets" / split)
    words = flags(steps=1, validation_shots=None, validation_queries=None)
    status, _, said = gemd("pretrain", tmp_path / "pets", "--out", tmp_path / "run", *words)
    assert status == 0 and "train split of the images, 2 classes, 6 images." in said
    assert "Training resnet12 from random weights." in said
    assert len(logged(tmp_path / "run", "validation_accuracy")) == ("valid" in splits)


@pytest.mark.parametrize(("steps", "loading", "count"), [(80, 0.5, 0), (3600, 0.5, 1), (3600, 1.5, 1)])
def test_a_long_run_says_so_once(steps, loading, count, monkeypatch, recwarn):
    monkeypatch.setattr(pace.time, "monotonic", lambda: 2.0)
    timer = pace.StepTimer(Forecast(["lower --steps"], on_cpu=True, resumes=True), steps)
    for _ in range(10):
        timer.record(0.0, loading)
    said = [str(warning.message) for warning in recwarn]
    assert len(said) == count
    assert all("2.0 hours" in line and "lower --steps" in line for line in said)
    assert any("--workers" in line for line in said) == (loading > 1)


def test_the_forecast_names_the_flags_that_shorten_this_run(data, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "_TIMED_SECONDS", 1e-9)
    monkeypatch.setattr(forecast, "LONG_SECONDS", 0)
    with pytest.warns(SpeedWarning) as caught:
        pretrain(data, None, tmp_path, **TINY | {"validations": 0}, steps=2, generations=1, announce=True)
    first, second = (str(warning.message) for warning in caught if warning.category is SpeedWarning)
    assert "--generations" in first and "--generations" not in second and "same command resumes" in second
