"""The papers' rivals, each against a plain loop over its paper's formula or an independent solver."""

import inspect
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize

import gemd_plugin as gp
from gemd_plugin.baselines.deepemd_nodes import GridCrops, RandomCrops
from gemd_plugin.baselines.plugin import gemd_heads
from gemd_plugin.errors import ModelWarning
from gemd_plugin.plugins import head_abilities, head_options
from gemd_plugin.testing import check_head

TARGETS = torch.tensor([2, 0, 1, 0, 2, 2, 0, 2])
WAYS = 3
BASELINES = gemd_heads()


@pytest.fixture
def maps():
    """Support and query maps of overlapping classes."""
    labels = torch.cat([TARGETS, torch.arange(11) % WAYS])
    values = (torch.rand(WAYS, 6, 1, 1)[labels] + torch.randn(len(labels), 6, 2, 3)).relu().double()
    return values[: len(TARGETS)], values[len(TARGETS) :]


@pytest.fixture
def vectors(maps):
    return [part.mean((2, 3)) for part in maps]


def ours(name, maps, **options):
    return gp.create_head(name, 6, **options).double().fit_(maps[0], TARGETS)(maps[1]).detach()


def table(logit, queries):
    return torch.tensor([[float(logit(query, k)) for k in range(WAYS)] for query in queries], dtype=torch.float64)


def cosine(first, second):
    return first @ second / (first.norm() * second.norm())


def means(vectors):
    return torch.stack([vectors[k == TARGETS].mean(0) for k in range(WAYS)])


@pytest.mark.parametrize("balanced", [False, True])
def test_matchingnet(maps, vectors, balanced):
    support, query = vectors

    def logit(q, k):
        attention = torch.stack([(7 * cosine(q, s)).exp() for s in support])
        shares = attention[k == TARGETS] / attention.sum()
        return (shares.mean() * len(support) / WAYS if balanced else shares.sum()).log()

    torch.testing.assert_close(ours("matchingnet", maps, scale=7, balanced=balanced), table(logit, query))


def test_meta_baseline(maps, vectors):
    support, query = vectors
    torch.testing.assert_close(
        ours("meta_baseline", maps), table(lambda q, k: 10 * cosine(q, means(support)[k]), query)
    )
    assert [value.item() for value in gp.create_head("meta_baseline", 6).parameters()] == [10]


def test_baseline_pp(maps, vectors):
    support, query = map(F.normalize, vectors)
    weight = F.normalize(means(support)).requires_grad_()
    optimiser = torch.optim.SGD([weight], lr=0.01, momentum=0.9, weight_decay=1e-3)
    for _ in range(100):
        optimiser.zero_grad()
        F.cross_entropy(10 * support @ F.normalize(weight).T, TARGETS).backward()
        optimiser.step()
    torch.testing.assert_close(ours("baseline_pp", maps), 10 * query @ F.normalize(weight.detach()).T)


@pytest.mark.parametrize(("size", "c"), [(1, 0.1), (10, 0.1), (3, 10)])
def test_metaoptnet_solves_the_dual_problem(maps, vectors, size, c):
    support, query = (size * part.numpy() for part in vectors)
    labels = np.eye(WAYS)[TARGETS].ravel()
    hessian = np.kron(support @ support.T + np.eye(len(support)), np.eye(WAYS))
    solved = minimize(
        lambda a: (a @ hessian @ a / 2 - labels @ a, hessian @ a - labels),
        np.zeros_like(labels),
        jac=True,
        method="SLSQP",
        bounds=[(None, c * label) for label in labels],
        constraints={"type": "eq", "fun": lambda a: a.reshape(-1, WAYS).sum(1)},
        options={"ftol": 1e-14, "maxiter": 500},
    )
    expected = query @ support.T @ solved.x.reshape(-1, WAYS)
    np.testing.assert_allclose(ours("metaoptnet", [size * part for part in maps], c=c), expected, atol=1e-4)


def test_metaoptnet_has_the_right_gradients(maps):
    head = gp.create_head("metaoptnet", 6, c=0.5, steps=40).double()
    support = maps[0].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda s: head.fit_(s, TARGETS)(maps[1]), support, fast_mode=True)


def test_dn4(maps):
    support, query = (part.flatten(2).mT for part in maps)

    def logit(q, k):
        features = support[k == TARGETS].flatten(0, 1)
        return sum(sum(sorted(F.cosine_similarity(position, features))[-3:]) for position in q)

    torch.testing.assert_close(ours("dn4", maps), table(logit, query))


@pytest.mark.parametrize("rectify", [False, True])
def test_laplacianshot(maps, vectors, rectify):
    support, query = map(F.normalize, vectors)
    prototypes = means(support)
    if rectify:
        members = [list(support[k == TARGETS]) for k in range(WAYS)]
        for q in query + support.mean(0) - query.mean(0):
            members[F.cosine_similarity(q, prototypes).argmax()].append(q)
        classes = [torch.stack(images) for images in members]
        prototypes = [F.cosine_similarity(x, m).softmax(0) @ x for x, m in zip(classes, prototypes, strict=True)]
    logits = unary = table(lambda q, k: -(q - prototypes[k]).square().sum(), query)
    affinity = torch.zeros(len(query), len(query), dtype=torch.float64).scatter(
        1, torch.cdist(query, query).fill_diagonal_(torch.inf).argsort(1)[:, :3], 1
    )
    for _ in range(20):
        logits = unary + 0.7 * affinity @ logits.softmax(1)
    torch.testing.assert_close(ours("laplacianshot", maps, rectify=rectify), logits)


@pytest.mark.parametrize("centre", [False, True])
def test_alpha_tim(maps, vectors, centre):
    support, query = (F.normalize(part - centre * torch.cat(vectors).mean(0)) for part in vectors)
    weight = means(support).requires_grad_()
    optimiser = torch.optim.Adam([weight], lr=1e-3)

    def logits(features):
        return -7.5 * (features[:, None] - weight).square().sum(2)

    def entropy(p):
        return (1 - p.pow(3).sum(-1)) / 2

    for _ in range(60):
        optimiser.zero_grad()
        p = logits(query).softmax(1)
        (F.cross_entropy(logits(support), TARGETS) + entropy(p).mean() - entropy(p.mean(0))).backward()
        optimiser.step()
    found = ours("alpha_tim", maps, alpha=3, steps=60, lr=1e-3, centre=centre)
    torch.testing.assert_close(found.log_softmax(1), logits(query).detach().log_softmax(1))


@pytest.mark.parametrize("alpha", [1.1, 2, 7])
def test_alpha_tims_gradient_is_autograds(alpha):
    """Adam ignores the size of a gradient, so the test above would miss a wrong factor."""
    features = F.normalize(torch.randn(2, 19, 6).double(), dim=2)
    weight = (0.3 * torch.randn(2, WAYS, 6).double()).requires_grad_()

    def entropy(p):
        return (1 - p.pow(alpha).sum(-1)) / (alpha - 1)

    def loss(prototypes, images):
        logits = -7.5 * (images[:, None] - prototypes).square().sum(2)
        p = logits[len(TARGETS) :].softmax(1)
        return F.cross_entropy(logits[: len(TARGETS)], TARGETS) + entropy(p).mean() - entropy(p.mean(0))

    (expected,) = torch.autograd.grad(sum(map(loss, weight, features)), weight)
    labels = F.one_hot(TARGETS).T.double().expand(2, -1, -1)
    classifier = gp.create_head("alpha_tim", 6).classifier
    torch.testing.assert_close(classifier._gradient(weight.detach(), labels, features, alpha), expected)


def test_alpha_tim_scores_mixed_episodes_together_as_it_does_alone():
    head, states, queries = gp.create_head("alpha_tim", 6, steps=20, lr=0.01, centre=True), [], []
    for count, ways, query_count in [(6, 3, 4), (5, 2, 5), (6, 3, 4), (6, 2, 4), (6, 3, 5), (5, 2, 5)]:
        states.append(head.fit(torch.rand(count, 6).double(), torch.randperm(count) % ways, ways))
        queries.append(torch.rand(query_count, 6).double())
    torch.testing.assert_close(head.score_batch(states, queries), list(map(head.score, states, queries)))


@pytest.mark.parametrize(("shots", "alpha"), [(1, 2), (3, 4.5), (5, 7), (6, 7)])
def test_alpha_tim_takes_its_papers_alpha(maps, shots, alpha):
    support, labels = torch.rand(2 * shots, 6, 1, 1).double(), [0, 1] * shots
    default, given = (
        gp.create_head("alpha_tim", 6, steps=5, alpha=value).fit_(support, labels)(maps[1]) for value in (None, alpha)
    )
    assert torch.equal(default, given)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("alpha_tim", {"centre": True, "steps": 5}),
        ("laplacianshot", {"centre": True}),
        ("matchingnet", {"balanced": False, "scale": 80}),
        ("metaoptnet", {"normalise": True, "steps": 10}),
    ],
)
def test_variants_keep_the_contract(name, options):
    check_head(name, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("alpha_tim", {"steps": 0}),
        ("alpha_tim", {"steps": 0, "centre": True}),
        ("alpha_tim", {"steps": 50}),
        ("laplacianshot", {"steps": 0, "rectify": False}),
        ("laplacianshot", {"smoothing": 0, "rectify": False}),
        ("laplacianshot", {"steps": 0, "rectify": False, "centre": True}),
        ("laplacianshot", {"steps": 0}),
        ("laplacianshot", {"rectify": False}),
    ],
    ids=str,
)
def test_a_form_is_called_transductive_only_if_other_queries_change_a_logit(maps, name, options):
    support, query = maps
    head = gp.create_head(name, 6, **options).fit_(support, TARGETS)
    assert head.transductive == (not torch.allclose(head(query)[:3], head(query[:3])))


def test_both_transductive_rivals_have_one_inductive_form(maps):
    tim, laplacian = ours("alpha_tim", maps, steps=0, scale=2), ours("laplacianshot", maps, steps=0, rectify=False)
    torch.testing.assert_close(tim.softmax(1), laplacian.softmax(1))


@pytest.mark.parametrize("crops", [GridCrops((2, 3)), RandomCrops(5)], ids=str)
def test_deepemds_crops_are_random_in_training_only(crops):
    twins = torch.rand(1, 3, 12, 10).expand(2, -1, -1, -1)
    assert not torch.equal(*crops.train()(twins))
    assert torch.equal(*crops.eval()(twins))
    assert torch.equal(crops(twins), crops(twins))


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "simplex"},
        {"variant": "crops"},
        {"regularisation": 0},
        {"regularisation": 1e-4, "solver": "ipot"},
        {"solver_steps": 0},
        {"grids": [], "variant": "pyramid"},
        {"grids": [2, 0], "variant": "grid"},
        {"patches": 0, "variant": "sampling"},
    ],
)
def test_deepemd_names_a_bad_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gp.create_head("deepemd", 6, **options)


@pytest.mark.parametrize("name", [name for name in BASELINES if head_abilities(name).shared_reduction])
def test_a_reduction_without_effect_is_named(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gp.create_head(name, 6)
        gp.create_head(name, 6, dim=4)
    with pytest.warns(ModelWarning, match=f"{name}: dim=7 has no effect"):
        gp.create_head(name, 6, dim=7)
    with pytest.warns(ModelWarning, match=f"{name}: reduction='conv_bn' has no effect"):
        gp.create_head(name, 6, dim=None, reduction="conv_bn")


@pytest.mark.parametrize("name", BASELINES)
def test_the_manual_explains_every_option(name):
    explained = {line.partition(":")[0].strip() for line in inspect.getdoc(BASELINES[name]).splitlines()}
    assert head_options(name).keys() <= explained
