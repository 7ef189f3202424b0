"""GEMD-M, DeepEMD and their structured layers against SciPy, POT and plain loops."""

import warnings
from functools import partial

import numpy as np
import ot
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gemd_plugin as gp
from benchmarks import plain
from gemd_plugin import budgets
from gemd_plugin.baselines.deepemd_nodes import GridCrops
from gemd_plugin.baselines.deepemd_solvers import Sinkhorn
from gemd_plugin.contract import Support
from gemd_plugin.heads.structured import Group
from gemd_plugin.maths import transport
from gemd_plugin.maths.gaussians import gaussian_emd
from gemd_plugin.specs import parse_spec
from tests.test_heads import episode, ours

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def make(spec, width=6):
    name, options = parse_spec(spec)
    return gp.create_head(name, width, **options)


@pytest.mark.parametrize("side", [2, 5])
def test_exact_gemd_m_is_the_bures_wasserstein_distance(side):
    support, targets, query = episode(side=side)
    logits = ours("gemd_m", support, targets, query, iterations=None, refine_steps=0)
    means, covariances = (plain.class_means(part, targets).numpy() for part in plain.gaussians(support))
    for row, mean, covariance in zip(logits, *(part.numpy() for part in plain.gaussians(query)), strict=True):
        for logit, centre, spread in zip(row, means, covariances, strict=True):
            cross = np.sqrt(scipy.linalg.eigvals(covariance @ spread).real.clip(0)).sum()
            assert -logit == pytest.approx(np.trace(covariance + spread) - 2 * cross + ((mean - centre) ** 2).sum())
            if side == 5:  # POT needs full rank
                assert -logit == pytest.approx(
                    ot.gaussian.bures_wasserstein_distance(mean, centre, covariance, spread) ** 2
                )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scale", "side"), [(1.0, 3), (2.0, 4), (4.0, 3)])
def test_gemd_m_structured_layer_skips_only_what_is_negligible(scale, side, device):
    data = episode(scale=scale, side=side)
    expected = plain.gemd_m(*data, epochs=5)
    moved = (expected - plain.gemd_m(*data)).abs().max()
    assert (ours("gemd_m", *(part.to(device) for part in data)).cpu() - expected).abs().max() < 1e-2 * moved


def test_gemd_m_shortlist_keeps_listed_distances_and_the_winner():
    data = episode()
    full, listed = ours("gemd_m", *data, refine_steps=0), ours("gemd_m", *data, refine_steps=0, shortlist=3)
    assert torch.isclose(full, listed).sum(1).tolist() == [3] * 4
    assert_close(listed.max(1), full.max(1))


def test_deepemd_structured_layer_equals_plain_sgd():
    support, targets, query = episode()
    head = gp.create_head("deepemd", 10, refine_steps=3, warm_steps=None)
    batches = [
        batch.images[0] for batch in head.classifier.layer.batches(Group([Support(head.describe(support), targets, 4)]))
    ]
    assert [len(batch) for batch in batches] == [4, 4, 1] * 3
    assert_close(head.fit_(support, targets)(query), plain.deepemd(support, targets, query, batches=batches))


def test_deepemd_warm_start_stays_near_the_cold_one():
    run = partial(ours, "deepemd", *episode(scale=10), refine_steps=10)
    cold = run(warm_steps=None)
    assert (run() - cold).abs().max() < 0.1 * (run(refine_steps=0) - cold).abs().max()


@pytest.mark.filterwarnings("ignore:Sinkhorn did not converge")
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.01, 0.03, 0.3]), st.integers(0, 999))
def test_solvers_equal_pot(rows, columns, regularisation, seed):
    generator = torch.Generator().manual_seed(seed)
    cost = 2 * torch.rand(1, rows, columns, generator=generator).double()
    a, b = (F.normalize(torch.rand(1, n, generator=generator).double() + 0.01, p=1) for n in (rows, columns))
    problem = a[0].numpy(), b[0].numpy(), cost[0].numpy()
    expected = ot.sinkhorn(*problem, regularisation, numItermax=50, stopThr=0)
    np.testing.assert_allclose(transport.sinkhorn(cost, a, b, regularisation, 50)[0][0], expected, atol=1e-10)
    found = transport.sinkhorn(cost.float(), a.float(), b.float(), regularisation, 50)[0][0]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert (transport.ipot(cost, a, b, 0.1, 500) * cost).sum() == pytest.approx(ot.emd2(*problem), abs=0.02)


def test_deepemd_variants_have_the_papers_nodes():
    images = torch.rand(2, 3, 24, 24)
    backbone = torch.nn.Conv2d(3, 8, 4, stride=5)
    for variant, nodes in {"fcn": 25, "pyramid": 38, "grid": 13, "sampling": 9}.items():
        model = gp.FewShotModel(backbone, "deepemd", variant=variant).eval()
        assert model.describe(images).shape == (2, nodes, 8)
        assert_close(model.describe(images[1:]), model.describe(images)[1:])
    maps = torch.rand(2, 8, 7, 2)
    levels = [plain.positions(F.adaptive_avg_pool2d(maps, size)) for size in ((7, 2), 2, 3)]
    assert_close(gp.create_head("deepemd", 8, variant="pyramid").describe(maps), torch.cat(levels, 1))
    crops = GridCrops((2,)).eval()(images)
    corner = F.interpolate(images[:, :, :18, 6:], 24, mode="bilinear")  # the top right cell, doubled and clipped
    assert_close(crops[:, 1, :, :-1, 1:], corner[:, :, :-1, 1:])


def test_sinkhorns_gradients_are_autograds_through_the_plain_loop():
    cost = 2 * torch.rand(40, 4, 3)
    a, b = (F.normalize(torch.rand(40, n) ** 8 + 1e-3, p=1) for n in (4, 3))

    def derivatives(solve, dtype):
        inputs = [part.to(dtype, copy=True).requires_grad_() for part in (cost, a, b)]
        first = torch.autograd.grad((solve(*inputs) * inputs[0]).sum(), inputs, create_graph=True)
        return [part.double() for part in (*first, *torch.autograd.grad(first[0].square().sum(), inputs))]

    expected = derivatives(torch.vmap(plain.sinkhorn), torch.float64)
    for dtype, tolerance in ((torch.float64, 1e-8), (torch.float32, 2e-2)):
        found = derivatives(lambda *problem: transport.sinkhorn(*problem, 0.03, 50)[0], dtype)
        assert_close(found, expected, rtol=tolerance, atol=tolerance)


@given(st.integers(2, 12), st.integers(1, 12), st.integers(1, 10), st.integers(0, 999))
def test_the_emd_is_the_same_by_eigenvalues_and_by_matrices(count, width, iterations, seed):
    maps = torch.randn(3, width, count, 1, generator=torch.Generator().manual_seed(seed)).double()
    expected = plain.gaussian_emd(maps[:2], *plain.gaussians(maps), iterations)
    for recorded in (False, True):
        features = plain.positions(maps[:2]).clone().requires_grad_(recorded)
        assert_close(gaussian_emd(features, *plain.gaussians(maps), iterations), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-3)])
@pytest.mark.parametrize("iterations", [3, 10, None])
def test_gemd_m_layer_descends_along_autograds_gradient(iterations, dtype, tolerance):
    support, targets, query = episode(side=4)
    head = gp.create_head("gemd_m", 10, iterations=iterations, refine_steps=1, lr=0.5, weight_decay=0, scale=0.3)
    features = head.describe(support)
    state = {name: value.requires_grad_() for name, value in head.start(features, targets, 4).items()}
    slopes = torch.autograd.grad(F.cross_entropy(head.score(state, features), targets), list(state.values()))
    stepped = {name: state[name] - 0.5 * slope for name, slope in zip(state, slopes, strict=True)}
    found = head.fit_(support.to(dtype), targets)(query.to(dtype))
    assert_close(found.double(), head.score(stepped, head.describe(query)), rtol=0, atol=tolerance)


def test_normalised_gemd_m_ignores_each_images_size():
    support, targets, query = episode()
    expected = ours("gemd_m", support, targets, query, normalise=True)
    resized = [maps * torch.logspace(-2, 2, len(maps)).view(-1, 1, 1, 1) for maps in (support, query)]
    assert_close(ours("gemd_m", resized[0], targets, resized[1], normalise=True), expected)
    units = [maps / maps.square().sum(1, keepdim=True).mean((2, 3), keepdim=True).sqrt() for maps in (support, query)]
    found = ours("gemd_m", support, targets, query, normalise=True, refine_steps=0)
    assert_close(found, 20 * plain.gemd_m(units[0], targets, units[1]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "spec",
    [
        "gemd_m:batch_size=4,lr=0.05",
        "gemd_m:batch_size=3,lr=0.01,scale=30",
        "deepemd:refine_steps=3,solver_steps=9,warm_steps=2,lr=3",
        "deepemd:refine_steps=2,solver=ipot,solver_steps=3,lr=3",
    ],
)
def test_ragged_episodes_train_together_as_they_do_alone(spec, device):
    head, episodes = make(spec), []
    for count, ways, side in [(5, 2, 2), (11, 4, 2), (3, 3, 2), (6, 5, 2), (7, 2, 3), (2, 1, 2), (9, 3, 2)]:
        episodes.append(
            Support(head.describe(torch.rand(count, 6, side, 2).double()), torch.arange(count) % ways, ways)
        )
    alone = [head.fit(*each) for each in episodes]
    moved = [Support(support.to(device), targets.to(device), ways) for support, targets, ways in episodes]
    assert_close(head.fit_batch(moved), alone, check_device=False, rtol=0, atol=1e-9 if device == "cpu" else 1e-4)


@pytest.mark.parametrize(
    ("spec", "unread"),
    [
        ("deepemd:grids=[1,2]", "grids"),
        ("deepemd:variant=grid,patches=4", "patches"),
        ("deepemd:solver=exact,regularisation=0.1", "regularisation"),
        ("deepemd:solver=ipot,warm_steps=3", "warm_steps"),
        ("deepemd:refine_steps=0,lr=5", "lr"),
        ("gemd_m:refine_steps=0,batch_size=5", "batch_size"),
    ],
)
def test_an_option_without_effect_is_named(spec, unread):
    with pytest.warns(UserWarning, match=f"{unread}=.* has no effect"):
        make(spec)


def test_options_with_effect_and_stored_defaults_pass_in_silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for spec in (
            "deepemd:grids=[2,3]",
            "deepemd:variant=pyramid,grids=[1,2]",
            "gemd_m:refine_steps=0,normalise=true",
        ):
            make(spec)


def test_work_past_the_limits_is_refused():
    for spec in ("gemd_m:refine_steps", "deepemd:refine_steps", "deepemd:solver_steps", "deepemd:warm_steps"):
        with pytest.raises(ValueError, match=spec.partition(":")[2]):
            make(f"{spec}=1000000000")
    with pytest.raises(ValueError, match="4,096"):
        make("deepemd").describe(torch.ones(1, 6, 146, 146))


def deepemd_episode(seed, ways=3, shots=3):
    """Classes that overlap, at a size of features for which the default rate moves the prototypes well."""
    generator, targets = torch.Generator().manual_seed(seed), torch.arange(ways * shots) % ways
    centres = torch.randn(ways, 32, 1, 1, generator=generator)[targets] / 3
    support, query = 3 * (torch.randn(2, len(targets), 32, 3, 3, generator=generator) + centres).relu()
    return support.double(), targets, query.double()


@pytest.mark.parametrize("seed", range(3))
def test_deepemd_keeps_matches_and_stays_near_matching_in_every_step(seed, monkeypatch):
    solved, flow_from = [], Sinkhorn.flow_from
    monkeypatch.setattr(Sinkhorn, "flow_from", lambda *given, **named: solved.append(1) or flow_from(*given, **named))
    run = partial(ours, "deepemd", *deepemd_episode(seed))
    kept, steps = run(), len(solved)
    monkeypatch.setattr(budgets, "MATCHED_ELEMENTS", 0)
    every_step = run()
    assert len(solved) - steps == 300 and steps < 120
    assert (kept - every_step).norm() < 0.05 * (run(refine_steps=0) - every_step).norm()


def test_deepemd_epoch_with_kept_matches_equals_its_steps_where_nothing_changes(monkeypatch):
    """At a tiny rate the gradients are constant, so only the sums over momentum can differ."""
    support, targets, _ = deepemd_episode(0)
    head = gp.create_head("deepemd", 32, refine_steps=4, lr=1e-5, solver_steps=2000, regularisation=0.3)
    nodes = head.describe(support)
    start, kept = head.fit(nodes, targets, 3, roughly=True)["prototypes"], head.fit(nodes, targets, 3)["prototypes"]
    monkeypatch.setattr(budgets, "MATCHED_ELEMENTS", 0)
    moved = head.fit(nodes, targets, 3)["prototypes"] - start
    assert 0 < (kept - start - moved).norm() < 1e-5 * moved.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_deepemd_episodes_that_match_in_different_epochs_train_together_as_alone(device):
    head, episodes = gp.create_head("deepemd", 32, refine_steps=25), []
    for seed, (ways, shots, size) in enumerate([(3, 3, 1), (2, 2, 4), (4, 3, 0.5), (2, 5, 2)]):
        support, targets, _ = deepemd_episode(seed, ways, shots)
        episodes.append(Support(head.describe(size * support), targets, ways))
    alone = [head.fit(*each) for each in episodes]
    moved = [Support(support.to(device), targets.to(device), ways) for support, targets, ways in episodes]
    assert_close(head.fit_batch(moved), alone, check_device=False, rtol=0, atol=1e-8)
