import copy
import pickle
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import gemd_plugin as gp
from gemd_plugin.adapters import learn2learn as adapter
from gemd_plugin.adapters.learn2learn import fast_adapt, split_task

needs_learn2learn = pytest.mark.skipif(not find_spec("learn2learn"), reason="learn2learn is not installed")
QUICK = {"deepemd": {"refine_steps": 1}, "gemd_t": {"steps": 30}, "gemd_m": {"refine_steps": 1}}


def model_with(head):
    return gp.FewShotModel(
        gp.create_backbone("resnet12", widths=(4, 4, 6, 6), image_size=24), head, **QUICK.get(head, {})
    )


def task():
    return torch.rand(12, 3, 24, 24), torch.tensor([9, 2, 5]).repeat_interleave(4)


@pytest.fixture
def taskset():
    data = adapter.import_learn2learn().data
    dataset = data.MetaDataset(torch.utils.data.TensorDataset(torch.rand(36, 3, 24, 24), torch.arange(36) % 6))
    steps = data.transforms
    return data.Taskset(dataset, [steps.NWays(dataset, 3), steps.KShots(dataset, 4), steps.LoadData(dataset)])


def test_tasks_split_in_any_order():
    support, labels, query, query_labels = split_task(torch.arange(7), torch.tensor([5, 1, 5, 5, 1, 1, 5]), 2)
    assert (support.tolist(), labels.tolist()) == ([0, 1, 2, 4], [5, 1, 5, 1])
    assert (query.tolist(), query_labels.tolist()) == ([3, 5, 6], [5, 1, 5])


def test_loss_and_accuracy_follow_the_labels():
    labels = torch.tensor([9, 9, 2, 2, 2])
    maps = torch.tensor([1.0, 1, -1, -1, 1])[:, None, None, None]
    loss, accuracy = fast_adapt(gp.create_head("protonet", 1), (maps[None], labels[None]), shots=1)
    assert accuracy == pytest.approx(2 / 3)
    assert loss == pytest.approx(torch.tensor(-4.0).exp().log1p() + 4 / 3)


@pytest.mark.parametrize("head", gp.list_heads())
def test_gradients_reach_the_backbone(head):
    model = model_with(head)
    fast_adapt(model, task(), shots=2)[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.backbone.network.layer1[0].conv1.weight.grad.any()


@pytest.mark.parametrize(
    ("batch", "shots", "message"),
    [
        (task(), 4, r"shots \+ queries"),
        (task(), None, "Give shots"),
        (task()[:1], 1, "batch must be"),
        ((*task(), task()[0], torch.ones(12).long()), None, "not among"),
    ],
)
def test_bad_batches(batch, shots, message):
    with pytest.raises(ValueError, match=message):
        fast_adapt(model_with("protonet"), batch, shots)


def test_without_learn2learn_the_install_line_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "learn2learn", None)
    adapter._lightning_module.cache_clear()
    with pytest.raises(ImportError, match="pip install --no-deps learn2learn") as caught:
        from gemd_plugin.adapters.learn2learn import LightningPrototypicalNetworks  # noqa: F401
    assert ("build_ext" in str(caught.value)) == (sys.version_info >= (3, 11))


@needs_learn2learn
@pytest.mark.parametrize("head", gp.list_heads())
def test_heads_survive_maml(head, taskset):
    maml = adapter.import_learn2learn().algorithms.MAML(model_with(head), lr=1e-3)
    first, second = maml.clone(), maml.clone()
    first.adapt(fast_adapt(first, taskset.sample(), shots=2)[0])
    fast_adapt(first, taskset.sample(), shots=2)[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in maml.parameters())
    assert not hasattr(maml.module.head, "classes_") and not hasattr(second.module.head, "classes_")


@needs_learn2learn
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("head", ["gemd_t:steps=30", "gemd_m"])
def test_lightning_module(head, taskset):
    lightning = pytest.importorskip("pytorch_lightning")
    counts = {
        f"{stage}_{name}": n for stage in ("train", "test") for name, n in {"ways": 3, "shots": 2, "queries": 2}.items()
    }
    module = adapter.LightningPrototypicalNetworks(model_with("rfs").backbone, head=head, **counts)
    before = copy.deepcopy(module.features.network.layer1[0].conv1.weight)
    tasks = torch.utils.data.DataLoader([taskset.sample() for _ in range(2)])
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, tasks)
    assert not torch.equal(module.features.network.layer1[0].conv1.weight, before)
    assert 0 <= trainer.test(module, tasks, verbose=False)[0]["test_accuracy"] <= 1
    assert module.classifier.name == head.partition(":")[0]
    assert pickle.loads(pickle.dumps(type(module))) is type(module)


@needs_learn2learn
def test_the_example_script_learns(capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples" / "learn2learn_digits.py")["main"]("gemd_t", 11, 3)
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 50
