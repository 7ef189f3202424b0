"""The heads against SciPy, POT, scikit-learn and plain loops."""

from functools import partial

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import gemd_plugin as gp
from benchmarks import plain
from benchmarks.measure import real_episode
from gemd_plugin.heads.reduction import Projection
from gemd_plugin.maths import moments, roots
from gemd_plugin.maths.symmetric import from_triangle, to_triangle
from gemd_plugin.testing import check_head

TARGETS = torch.tensor([0, 1, 2, 3, 0, 1, 2, 0, 0])


def episode(width=10, side=3, scale=1.0):
    mixing = torch.randn(4, width, width, dtype=torch.float64) * 0.2 + torch.eye(width)
    labels = torch.cat([TARGETS, torch.arange(4)])
    maps = (mixing[labels] @ torch.randn(len(labels), width, side * side, dtype=torch.float64)).relu() * scale
    return maps[:9].unflatten(2, (side, side)), TARGETS, maps[9:].unflatten(2, (side, side))


def ours(name, support, targets, query, **options):
    return gp.create_head(name, support.shape[1], **options).fit_(support, targets)(query)


@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize(
    ("name", "options", "oracle"),
    [
        ("protonet", {}, plain.protonet),
        ("covnet", {}, plain.covnet),
        ("deepbdc", {}, plain.deepbdc),
        ("frn", {}, plain.frn),
        ("adm", {}, plain.adm),
        ("gjsd", {}, plain.gjsd),
        ("gjsd", {"dual": True, "alpha": 0.3}, partial(plain.gjsd, dual=True, alpha=0.3)),
        ("gemd_m", {"refine_steps": 0}, plain.gemd_m),
        ("deepemd", {"refine_steps": 0}, plain.deepemd),
        ("gemd_t", {"landing_steps": None, "steps": 50}, partial(plain.gemd_t, steps=50)),
        (
            "gemd_t",
            {"landing_steps": None, "steps": 50, "rotation": "classwise"},
            partial(plain.gemd_t, steps=50, classwise=True),
        ),
    ],
)
def test_equals_the_plain_formula(name, options, oracle, side):
    data = episode(side=side)
    assert_close(ours(name, *data, **options), oracle(*data), rtol=1e-7, atol=1e-7)


def test_the_plain_gemd_t_is_equation_8_under_autograd():
    support, targets, query = episode()
    w, v = torch.zeros(4, 10, 10).double().requires_grad_(), torch.zeros(4, 10).double().requires_grad_()
    u, momentum = torch.eye(10).double().requires_grad_(), 0
    optimizer = torch.optim.SGD([w, v], lr=0.01, momentum=0.9, weight_decay=5e-4)

    def logits(maps):
        means, covariances = plain.gaussians(maps)
        return torch.einsum("nab,bc,kca->nk", plain.newton_schulz(covariances, 5), u, w) + means @ v.T

    for _ in range(30):
        w.grad, v.grad, gradient = torch.autograd.grad(F.cross_entropy(logits(support), targets), [w, v, u])
        with torch.no_grad():
            momentum = 0.9 * momentum + (gradient @ u.T - u @ gradient.T) / 2
            u -= 0.01 * (momentum + u @ u.T - torch.eye(10)) @ u
        optimizer.step()
    assert_close(plain.gemd_t(support, targets, query, steps=30), logits(query))


@pytest.mark.parametrize("rotation", ["shared", "classwise"])
@pytest.mark.parametrize("copies", [1, 8])  # large supports take another route
def test_fast_gemd_t_still_learns_the_rotation(rotation, copies):
    support, targets, query = episode(width=24, side=4)
    support, targets = support.repeat(copies, 1, 1, 1), targets.repeat(copies)
    expected, turned = plain.gemd_t(support, targets, query, classwise=rotation == "classwise", with_rotation=True)
    head = gp.create_head("gemd_t", 24, rotation=rotation, landing_steps=8).fit_(support, targets)
    error = (head(query) - expected).abs().max()
    assert error < 5e-4
    assert error < (ours("gemd_t", support, targets, query, rotation=None) - expected).abs().max() / 5
    found, identity = head.state_["rotation"], torch.eye(24)
    assert (found - turned).norm() < 0.1 * (turned - identity).norm()
    assert (found @ found.mT - identity).abs().max() < 1e-3


@pytest.mark.parametrize("side", [3, 4])  # fewer positions than channels, and more
@pytest.mark.parametrize("iterations", [1, 5, 20, None])
def test_fast_gemd_t_describes_images_as_the_plain_form_does(iterations, side):
    maps, _, _ = episode(side=side)
    maps[0] = 1  # no covariance at all
    fast, literal = (gp.create_head("gemd_t", 10, iterations=iterations, landing_steps=steps) for steps in (8, None))
    assert_close(fast.describe(maps), literal.describe(maps))
    assert_close(fast.describe(maps.float()), literal.describe(maps.float()), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("rotation", ["shared", "classwise"])
def test_fast_gemd_t_fits_the_state_of_the_plain_form(rotation):
    support, targets, _ = episode()
    make = partial(gp.create_head, "gemd_t", 10, rotation=rotation, bias=True, steps=200)
    fast, literal = (make(landing_steps=steps).fit_(support, targets) for steps in (8, None))
    assert_close(fast.state_, literal.state_, rtol=0, atol=2e-3)


def test_the_plain_form_of_gemd_t_keeps_the_contract():
    check_head("gemd_t", landing_steps=None, steps=20)


@given(st.integers(1, 30), st.integers(0, 999))
def test_the_factor_gives_numpys_covariance(count, seed):
    features = torch.rand(count, 3, generator=torch.Generator().manual_seed(seed)).double()
    factor = moments.mean_and_factor(features)[1]
    np.testing.assert_allclose(factor.T @ factor, np.cov(features.numpy().T, bias=True), atol=1e-12)


@pytest.mark.parametrize("bias", [False, True])
def test_the_span_is_exact_without_a_rotation(bias):
    run = partial(ours, "gemd_t", *episode(), rotation=None, steps=80, bias=bias)
    assert_close(run(), run(landing_steps=None))


@pytest.mark.parametrize("c", [0.05, 1.0, 30.0, 1000.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float32, 2e-3)])
def test_logistic_regression_reaches_scikit_learns_optimum(c, dtype, tolerance):
    labels = torch.arange(60) % 7 % 5
    vectors = (torch.randn(5, 8)[labels] + torch.randn(60, 8) + 1).to(dtype)
    found = ours("rfs", vectors[:50, :, None, None], labels[:50], vectors[50:, :, None, None], c=c).softmax(1)
    units = F.normalize(vectors.double()).numpy()
    oracle = LogisticRegression(C=c, tol=1e-12, solver="newton-cg").fit(units[:50], labels[:50])
    np.testing.assert_allclose(found, oracle.predict_proba(units[50:]), atol=tolerance)


@pytest.mark.parametrize("c", [0.1, 20.0])
def test_svm_reaches_scipys_optimum(c):
    support, targets, query = episode()
    found = ours("rfs", support, targets, query, classifier="svm", c=c)
    x, unseen = (F.normalize(maps.mean((2, 3))).numpy() for maps in (support, query))
    for k in range(4):
        signs = np.where(targets == k, 1, -1)

        def objective(w, signs=signs):
            return c * ((1 - signs * (x @ w[1:] + w[0])).clip(0) ** 2).sum() + w[1:] @ w[1:] / 2

        best = scipy.optimize.minimize(objective, np.zeros(11), tol=1e-12).x
        np.testing.assert_allclose(found[:, k], unseen @ best[1:] + best[0], atol=1e-4)


def test_softmax_classifier_is_sgd_on_a_linear_layer():
    support, targets, query = episode()
    layer = torch.nn.Linear(10, 4).double()
    layer.weight.data.zero_(), layer.bias.data.zero_()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5, momentum=0.9, weight_decay=5e-4)
    for _ in range(600):
        optimizer.zero_grad()
        F.cross_entropy(layer(F.normalize(support.mean((2, 3)))), targets).backward()
        optimizer.step()
    found = ours("rfs", support, targets, query, classifier="softmax", lr=0.5)
    assert_close(found, layer(F.normalize(query.mean((2, 3)))))


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 10), st.integers(0, 999))
def test_roots_agree_on_either_side(count, width, iterations, seed):
    factors = torch.randn(2, count, width, generator=torch.Generator().manual_seed(seed)).double()
    covariances = factors.mT @ factors
    assert_close(roots.covariance_root(factors, iterations), plain.newton_schulz(covariances, iterations))
    exact = roots.covariance_root(factors, None)
    assert_close(exact @ exact, covariances)
    assert_close(from_triangle(to_triangle(exact)), exact)
    assert_close(to_triangle(exact).square().sum(1), roots.trace(covariances))


def test_exact_root_equals_scipys_and_has_the_right_gradient():
    factors = torch.randn(1, 9, 4).double().requires_grad_()
    np.testing.assert_allclose(
        roots.covariance_root(factors, None)[0].detach(), scipy.linalg.sqrtm((factors.mT @ factors)[0].detach().numpy())
    )
    for rows in (9, 2):
        assert torch.autograd.gradcheck(lambda x, rows=rows: roots.covariance_root(x[:, :rows], None), factors)


def test_the_largest_iteration_count_stays_finite_on_singular_float32():
    factors = torch.randn(4, 121, 1) * torch.randn(4, 1, 128)
    for root in (roots.covariance_root(factors, 20), roots.newton_schulz(factors.mT @ factors, 20)):
        assert (root @ root - factors.mT @ factors).norm() < 1e-2 * (factors.mT @ factors).norm()


def test_the_gram_matrix_holds_every_inner_product():
    vectors = torch.randn(2, 5, 7).double()
    assert_close(moments.gram(vectors), (vectors[:, :, None] * vectors[:, None]).sum(3))


def test_the_untrained_reduction_is_fixed_and_keeps_norms():
    projection, maps = Projection(64, 16), torch.randn(50, 64, 5, 4)
    assert_close(projection.weight, Projection(64, 16).weight)
    assert_close(projection.weight @ projection.weight.T, 4 * torch.eye(16))
    for layout in (torch.contiguous_format, torch.channels_last):
        found = projection(maps.contiguous(memory_format=layout))
        assert_close(found, F.conv2d(maps, projection.weight[:, :, None, None]))


def test_fast_gemd_t_follows_the_papers_iteration_on_real_maps(real_images):
    support, targets, query, _ = real_episode(real_images("cub40"), torch.device("cpu"), 5, 5, 2, 112)
    head = gp.create_head("gemd_t", 512, dim=96).fit_(support[-1], targets)
    expected = plain.gemd_t(head.reduction(support[-1]), targets, head.reduction(query[-1]))
    assert (head(query[-1]) - expected).norm() < 5e-4 * expected.norm()
