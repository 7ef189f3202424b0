import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils import parametrize

import gemd_plugin as gp
from gemd_plugin.errors import GemdError, ModelWarning, NonFiniteError
from gemd_plugin.finetuning.settings import FineTuning, parse_finetuning
from gemd_plugin.finetuning.task_adapters import CentreTap, block_convolutions, ensure_alignment
from gemd_plugin.plugins import head_options

LABELS = torch.tensor([7, 3, 7, 9, 3, 9])


def small_model(head="gemd_t:steps=20", **options):
    return gp.FewShotModel(gp.create_backbone("resnet12", widths=(4, 4, 4, 6), image_size=16), head, **options).eval()


def finetuned(model, images, labels, settings):
    return gp.FewShotModel(model.backbone, model.head, finetune=settings).fit_(images, labels).fitted


def changed(before, after):
    old, new = before.backbone.network.state_dict(), after.backbone.network.state_dict()
    assert old.keys() == new.keys()
    return {name for name in old if not torch.equal(old[name], new[name])}


@pytest.fixture
def images():
    return torch.randn(6, 3, 16, 16)


@pytest.mark.parametrize("strategy", ["all", "tsa"])
@pytest.mark.parametrize("head", gp.list_heads())
def test_every_head_fine_tunes_a_copy_and_leaves_the_model_alone(head, strategy, images):
    quick = {option: n for option, n in {"steps": 5, "refine_steps": 1}.items() if option in head_options(head)}
    model = gp.FewShotModel(gp.create_backbone("resnet12", widths=(4, 6), image_size=16), head, **quick).eval()
    before = copy.deepcopy(model)
    with torch.inference_mode():
        tuned = finetuned(model, images.clone(), LABELS.clone(), FineTuning(strategy, steps=2, lr=0.01))
        scores = tuned(images)
    assert scores.shape == (6, 3)
    assert scores.isfinite().all()
    assert tuned.classes_.tolist() == [3, 7, 9]
    assert changed(model, tuned)
    assert not changed(model, before)
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("strategy", ["all", "second_conv", "tsa"])
@pytest.mark.parametrize("head", ["gemd_t:steps=100", "gemd_multi", "rfs:c=100", "protonet"])
@pytest.mark.filterwarnings("ignore:Fine-tuning left")
def test_fine_tuning_on_unequal_shots_does_not_ruin_accuracy(head, strategy):
    digits = load_digits(n_class=3)
    images = torch.tensor(digits.images / 8 - 1).float()[:, None].expand(-1, 3, -1, -1)
    labels = torch.tensor(digits.target)
    support = torch.cat([(labels == label).nonzero()[:shots, 0] for label, shots in enumerate((6, 3, 3))])
    backbone = gp.create_backbone("resnet12", widths=(8, 24), image_size=8)
    for module in backbone.modules():
        module.momentum = 1.0
    backbone(images[:100])  # gives BatchNorm the statistics that training would have left
    for module in backbone.modules():
        module.momentum = 0.1

    def accuracy(finetune):
        model = gp.FewShotModel(backbone, head, finetune=finetune).eval().fit_(images[support], labels[support])
        return (model(images[-150:]).argmax(1) == labels[-150:]).float().mean()

    frozen = accuracy(None)
    assert frozen > 0.7 and accuracy(f"{strategy}:steps=8") > frozen - 0.05


def test_a_fine_tuned_model_follows_a_change_of_type(images):
    model = small_model(finetune="second_conv:steps=1").fit_(images, LABELS)
    logits = model(images)
    torch.testing.assert_close(model.double()(images.double()).float(), logits, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("finetune", [None, "frozen", "second_conv:steps=1,lr=1e-9"])
def test_unlabelled_images_reach_the_head(finetune, images):
    model, pool = small_model("gemd_multi", finetune=finetune), torch.randn(9, 3, 16, 16)
    logits = model.fit_(images, LABELS, unlabelled=pool)(pool)
    head = model.head.fit_(model.features(images), LABELS, unlabelled=model.features(pool))
    torch.testing.assert_close(logits, head(model.features(pool)), rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="no use of unlabelled"):
        small_model("protonet", finetune=finetune).fit_(images, LABELS, unlabelled=pool)


def test_each_strategy_trains_its_own_layers(images):
    model = small_model()
    names = set(model.backbone.network.state_dict())
    moved = {
        strategy: changed(model, finetuned(model, images, LABELS, parse_finetuning(f"{strategy}:steps=3")))
        for strategy in ("all", "second_conv", "tsa")
    }
    assert moved["second_conv"] == {f"layer{stage}.0.conv2.weight" for stage in range(1, 5)}
    assert moved["tsa"] == {name for name in names if ".conv" in name}
    assert moved["all"] == names
    frozen = finetuned(model, images, LABELS, FineTuning("frozen"))
    assert not changed(model, frozen)
    torch.testing.assert_close(frozen(images), model.fit_(images, LABELS)(images))


def test_second_conv_is_plain_sgd_on_the_classifier_and_those_convolutions(images):
    model, targets = small_model(), LABELS.unique(return_inverse=True)[1]
    tuned = finetuned(model, images, LABELS, FineTuning(steps=4, lr=0.05, dropout=0.0))
    weight = torch.zeros(3, model.describe(images).shape[1], requires_grad=True)
    kernels = [getattr(model.backbone.network, f"layer{stage}")[0].conv2.weight for stage in range(1, 5)]
    optimizer = torch.optim.SGD([weight, *kernels], lr=0.05, momentum=0.9, weight_decay=1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(model.describe(images) @ weight.T, targets).backward()
        optimizer.step()
    torch.testing.assert_close(tuned(images), model.describe(images) @ weight.T, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("spec", ["second_conv:steps=3,batch_size=4", "all:steps=3", "tsa:steps=3"])
def test_nothing_carries_over_and_order_does_not_matter(spec, images):
    model, query = small_model(finetune=spec).double(), torch.randn(2, 3, 16, 16).double()
    images = images.double()
    first = model.fit_(images, LABELS)(query)
    model.fit_(torch.randn_like(images), [0, 1, 0, 1, 0, 1])
    assert torch.equal(model.fit_(images, LABELS)(query), first)
    torch.testing.assert_close(model.fit_(images.flip(0), -LABELS.flip(0))(query), first.flip(1))


@pytest.mark.parametrize("stride", [1, 2])
def test_an_adapter_is_a_parallel_pointwise_convolution(stride, images):
    convolution = nn.Conv2d(3, 5, 3, stride, padding=1, bias=False)
    plain, tap = convolution(images), CentreTap(convolution.weight)
    assert torch.equal(tap.weight[:, :, 0, 0], 1e-4 * torch.eye(5, 3))
    nn.init.normal_(tap.weight)
    parametrize.register_parametrization(convolution, "weight", tap)
    torch.testing.assert_close(convolution(images), plain + F.conv2d(images, tap.weight, stride=stride))


def test_resnet18_has_sixteen_adapters():
    with torch.device("meta"):
        assert len(block_convolutions(gp.create_backbone("resnet18_meta_dataset"))) == 16


def test_the_alignment_matches_the_authors(reference):
    support = reference["support"]
    model = gp.FewShotModel(nn.Identity(), gp.create_head("protonet", support.shape[2]))
    labels = torch.arange(len(support)).repeat_interleave(support.shape[1])
    with pytest.warns(ModelWarning, match="alignment only"):
        tuned = finetuned(model, support.flatten(0, 1), labels, FineTuning("tsa", alignment_lr=0.1))
    torch.testing.assert_close(ensure_alignment(tuned.head).matrices[0], reference["pa_matrix"], rtol=0, atol=1e-9)


def test_the_defaults_are_the_papers():
    assert FineTuning().for_head(gp.create_head("gemd_t", 8)) == FineTuning(
        "second_conv", 70, 0.005, 0.9, 1e-4, None, 0.7
    )
    assert FineTuning().for_head(gp.create_head("gemd_m", 8)) == FineTuning("second_conv", 50, 1e-4, 0.9, 1e-4, 32, 0.0)
    seen = parse_finetuning("tsa:lr=0.05").for_head(gp.create_head("rfs", 8))
    assert (seen.steps, seen.lr, seen.alignment_lr) == (40, 0.05, 0.1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("secondconv", "Did you mean 'second_conv'"),
        ("all:step=3", "Did you mean 'steps'"),
        ("all:steps=0", "steps must be"),
        ("all:lr=fast", "lr must be"),
        ("all:dropout=1", "dropout must be"),
        ("tsa:momentum=0.5", "no use for momentum"),
        ("frozen:lr=1", "no use for lr"),
        (True, "finetune must be"),
    ],
)
def test_a_bad_spec_is_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        parse_finetuning(spec)


def test_divergence_names_the_remedy(images):
    with pytest.raises(GemdError, match="Lower it"):
        finetuned(small_model(), images, LABELS, FineTuning(steps=9, lr=1e20))


@pytest.mark.parametrize("strategy", ["frozen", "second_conv", "tsa"])
def test_bad_images_are_not_blamed_on_the_learning_rate(strategy, images):
    images[0, 0, 0, 0] = torch.nan
    with pytest.raises(NonFiniteError, match="feature maps"):
        finetuned(small_model("protonet"), images, LABELS, FineTuning(strategy))


def test_a_backbone_without_second_convolutions_is_refused(images):
    model = gp.FewShotModel(nn.Conv2d(3, 4, 3), "protonet", finetune="second_conv")
    with pytest.raises(ValueError, match="all or tsa"):
        model.fit_(images, LABELS)


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", ["all", "second_conv", "tsa"])
def test_fine_tuning_runs_on_cuda(strategy, images):
    model = small_model(finetune=f"{strategy}:steps=2").cuda()
    assert model.fit_(images.cuda(), LABELS)(images.cuda()).isfinite().all()
