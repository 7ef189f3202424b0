"""Every installed head, and every variant, keeps the contract; and the check can fail."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gemd_plugin as gp
from gemd_plugin import plugins, testing
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.heads.prototypes import PrototypeClassifier, VectorMetric
from gemd_plugin.specs import parse_spec
from gemd_plugin.testing import check_head

QUICK = {
    "alpha_tim": {"steps": 5},
    "baseline_pp": {"steps": 5},
    "metaoptnet": {"steps": 20},
    "deepemd": {"refine_steps": 2},
    "gemd_m": {"refine_steps": 3},
    "gemd_t": {"steps": 60},
}
VARIANTS = [
    "adm:image_to_class=true",
    "deepbdc:similarity=cosine,dim=8",
    "deepbdc:similarity=inner",
    "deepbdc_stl:classifier=svm",
    "deepemd:solver=exact",
    "deepemd:solver=ipot",
    "deepemd:variant=pyramid",
    "deepemd:variant=grid",
    "deepemd:variant=sampling",
    "gemd_m:iterations=none",
    "gemd_m:normalise=true",
    "gemd_m:shortlist=2,dim=8",
    "gemd_multi:iterations=none,dim=8",
    "gemd_t:rotation=classwise,bias=true",
    "gemd_t:landing_steps=none,steps=10",
    "gemd_t:iterations=none,rotation=none",
    "gjsd:dual=true",
    "rfs:classifier=softmax",
]
METRIC_HEADS = ["adm", "covnet", "deepbdc", "deepemd", "frn", "gemd_m", "gemd_multi", "gjsd", "protonet"]


def quick(spec):
    name, options = parse_spec(spec)
    return name, QUICK.get(name, {}) | options


def make(spec, width=6):
    name, options = quick(spec)
    return gp.create_head(name, width, **options).double()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("spec", gp.list_heads() + VARIANTS)
def test_contract(spec, device):
    name, options = quick(spec)
    check_head(name, device=device, **options)


def test_contract_with_several_stages():
    check_head("gemd_multi", (9, 12))
    check_head("gemd_multi", (12, 12, 12), class_token=True)


class Transductive(PrototypeClassifier):
    def score(self, state, query):
        logits = super().score(state, query)
        return logits - logits.mean(0)


class Deviceless(PrototypeClassifier):
    def score(self, state, query):
        return super().score(state, query) + torch.zeros(len(state["prototypes"]))


class Neighbourly(PrototypeClassifier):
    def fit_batch(self, episodes):
        return [{"prototypes": self.fit(*episode)["prototypes"] * len(episodes)} for episode in episodes]


class Detached(PrototypeClassifier):
    def fit(self, support, targets, ways):
        return super().fit(support.detach(), targets, ways)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [(Transductive, "same alone"), (Deviceless, "input's device"), (Neighbourly, "one batch"), (Detached, "declares")],
)
def test_the_check_names_the_broken_rule(kind, rule, monkeypatch):
    def create(_, width):
        return gp.Head(width, MeanPool(), kind(VectorMetric()), sharpness=10)

    monkeypatch.setattr(testing, "create_head", create)
    with pytest.raises(AssertionError, match=rule):
        check_head("faulty")


@pytest.mark.parametrize(
    "spec", [*METRIC_HEADS, "deepemd:solver=exact", "deepemd:solver=ipot", "gemd_m:iterations=none"]
)
def test_gradients_of_support_and_query_are_right(spec):
    name, options = parse_spec(spec)
    plain = {"refine_steps": 0} if name in ("deepemd", "gemd_m") else {}
    head = gp.create_head(name, 4, **options, **plain).double()
    support, query = (torch.rand(count, 4, 3, 2, dtype=torch.float64, requires_grad=True) for count in (3, 2))
    assert torch.autograd.gradcheck(
        lambda s, q: head.fit_(s, [0, 1, 0])(q), (support, query), atol=1e-4, fast_mode=True
    )


@pytest.mark.parametrize("spec", [*gp.list_heads(), "adm:image_to_class=true", "gemd_m:shortlist=2"])
def test_chunks_and_threads_change_nothing(spec, threaded_chunks):
    support, query, labels = (torch.rand(7, 6, 3, 3).double(), torch.rand(5, 6, 3, 3).double(), [0, 1, 2, 0, 1, 2, 0])
    head = make(spec)
    with torch.inference_mode():
        whole = head.fit_(support, labels)(query)
        with threaded_chunks():
            torch.testing.assert_close(head.fit_(support, labels)(query), whole)
            assert torch.get_num_threads() == 2


@given(st.lists(st.integers(-(2**40), 2**40), min_size=1, max_size=4, unique=True), st.data())
def test_columns_follow_any_labels(names, data):
    labels = data.draw(st.permutations(names + data.draw(st.lists(st.sampled_from(names), max_size=5))))
    maps = torch.eye(4)[[names.index(label) for label in labels]][:, :, None, None]
    head = gp.create_head("protonet", 4).fit_(maps, labels)
    assert head.classes_[head(maps).argmax(1)].tolist() == labels


@pytest.mark.parametrize("name", gp.list_heads())
def test_bad_input_is_explained(name):
    head, maps = make(name).float(), torch.rand(4, 6, 2, 2)
    with pytest.raises(ValueError, match="fit_"):
        head(maps)
    for support, labels, message in [
        (maps * torch.nan, [0, 0, 1, 1], "NaN"),
        (maps[:, :5], [0, 0, 1, 1], r"\[N, 6, H, W\]"),
        (maps[:, :, 0, 0], [0, 0, 1, 1], "flat features"),
        (maps[:0], [], "empty"),
        (maps.long(), [0, 0, 1, 1], "floating-point"),
        (maps, [0, 1], "one per support image"),
        (maps, [0.5, 0, 1, 1], "integers"),
        (maps, ["a", "a", "b", "b"], "integers"),
    ]:
        with pytest.raises(ValueError, match=message):
            head.fit_(support, labels)
    with pytest.raises(ValueError, match="NaN"):
        head.fit_(maps, [0, 0, 1, 1])(maps * torch.inf)


@pytest.mark.parametrize("name", gp.list_heads())
def test_every_option_refuses_nonsense(name):
    ignored_by_default = {"grids", "patches"}
    for option in plugins.head_options(name).keys() - ignored_by_default:
        for value in ("nonsense", -1):
            with pytest.raises(ValueError, match=option):
                gp.create_head(name, 6, **{option: value})


def test_names_and_limits_are_explained():
    with pytest.raises(ValueError, match=r"Did you mean 'gemd_t'.*deepbdc"):
        gp.create_head("gemd-t", 6)
    with pytest.raises(ValueError, match="Did you mean 'iterations'"):
        gp.create_head("gemd_t", 6, iteration=3)
    with pytest.raises(ValueError, match="1 to 20"):
        gp.create_head("gemd_t", 6, iterations=30)
    with pytest.raises(ValueError, match="one stage"):
        gp.create_head("gemd_t", (6, 6))
    with pytest.raises(ValueError, match="20,000"):
        gp.create_head("rfs", 1).fit_(torch.ones(20_001, 1, 1, 1), torch.arange(20_001) % 2)
