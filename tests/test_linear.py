"""The linear heads: gradients through their fits, ragged batches, and limits."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gemd_plugin as gp
from benchmarks import plain
from gemd_plugin import budgets
from gemd_plugin.contract import Support
from gemd_plugin.heads import gemd_t_fast
from tests.test_heads import episode

LINEAR = [
    ("gemd_t", {"steps": 40}),
    ("gemd_t", {"steps": 40, "rotation": "classwise", "bias": True, "landing_steps": 3}),
    ("gemd_t", {"steps": 40, "rotation": None, "bias": True}),
    ("rfs", {"c": 100.0}),
    ("rfs", {"classifier": "svm"}),
    ("deepbdc_stl", {}),
]


def slope(function, point, direction, *, graph=False):
    return (torch.autograd.grad(function(point), point, create_graph=graph)[0] * direction).sum()


def difference(function, point, direction, step=1e-5):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


@pytest.mark.parametrize(("name", "options"), LINEAR[2:])
def test_first_and_second_derivatives_for_the_support_equal_finite_differences(name, options):
    support, targets, query = episode(width=5)  # more images than RFS has features: a singular Gram matrix
    head = gp.create_head(name, 5, **options).double()
    vectors, unseen = head.describe(support).detach().requires_grad_(), head.describe(query).detach()
    first, second, mix = torch.randn_like(vectors), torch.randn_like(vectors), torch.randn(4, 4)

    def loss(point):
        return (head.score(head.fit(point, targets, 4), unseen).sin() * mix).sum()

    assert_close(slope(loss, vectors, first), difference(loss, vectors, first), rtol=1e-4, atol=1e-5)
    assert_close(
        slope(lambda point: slope(loss, point, first, graph=True), vectors, second),
        difference(lambda point: slope(loss, point, first), vectors, second),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("landing_steps", [8, None])
def test_gemd_ts_gradient_is_close_to_that_of_the_papers_iteration(landing_steps):
    support, targets, query = episode(scale=2)
    head = gp.create_head("gemd_t", 10, steps=60, landing_steps=landing_steps)

    def loss(maps):
        return F.cross_entropy(head.fit_(maps, targets)(query), torch.arange(4))

    def papers_loss(maps):
        return F.cross_entropy(plain.gemd_t(maps, targets, query, steps=60), torch.arange(4))

    (gradient,) = torch.autograd.grad(loss(support.requires_grad_()), support)
    assert loss(support).item() == loss(support.detach()).item()
    for direction in (gradient / gradient.norm(), F.normalize(torch.randn_like(gradient), dim=(0, 1, 2, 3))):
        expected = difference(papers_loss, support.detach(), direction)
        assert abs((gradient * direction).sum() - expected) < 0.02 * gradient.norm()


@pytest.mark.parametrize("scale", [30, 1000])
def test_a_descent_that_oscillates_gives_a_gradient_of_ordinary_size(scale):
    support, query = (scale * (1 + 0.2 * torch.rand(count, 6, 3, 3)) for count in (12, 4))
    head = gp.create_head("gemd_t", 6, steps=200)
    logits = head.fit_(support.requires_grad_(), torch.arange(12) % 4)(query.requires_grad_())
    for_support, for_query = torch.autograd.grad(logits.diagonal().sum(), [support, query])
    assert 0 < for_support.norm() < 1e4 * for_query.norm()


def test_past_the_records_limit_gradients_take_the_coefficients_as_constants(monkeypatch):
    monkeypatch.setattr(budgets, "RECORD_ELEMENTS", 100)
    support, targets, query = episode()
    with pytest.warns(UserWarning, match="too large to differentiate"):
        head = gp.create_head("gemd_t", 10, rotation=None, steps=20).fit_(support.requires_grad_(), targets)
    assert torch.autograd.grad(head(query)[0, 0], support)[0].any()


def ragged(head, device="cpu", shapes=((9, 4), (2, 2), (70, 3), (1, 1), (5, 5))):
    episodes = []
    for count, ways in shapes:
        maps = torch.rand(count, head.in_channels, 3, 3, dtype=torch.float64) ** 3
        targets = (torch.arange(count) % ways)[torch.randperm(count)]
        episodes.append(Support(head.describe(3 * maps.to(device)).detach(), targets.to(device), ways))
    return episodes


@pytest.mark.parametrize(("name", "options"), LINEAR)
def test_ragged_episodes_are_fitted_together_as_they_are_alone(name, options):
    head = gp.create_head(name, 6, **options).double()
    episodes = ragged(head)
    assert_close(head.fit_batch(episodes), [head.fit(*episode) for episode in episodes], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("budget", [1, 30_000, 2**40], ids=["alone", "some together", "all together"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        LINEAR[0],
        LINEAR[3],
        ("gemd_multi", {}),
        ("gemd_m", {"batch_size": 4}),
        ("deepemd", {"refine_steps": 1, "lr": 3}),
    ],
)
def test_no_answer_depends_on_how_episodes_are_grouped(name, options, budget, monkeypatch):
    head = gp.create_head(name, 6, **options).double()
    episodes = ragged(head, shapes=((2, 2), (9, 4), (1, 1), (14, 2), (5, 5)))
    alone = [head.fit(*episode) for episode in episodes]
    for kind in ("CHUNK_ELEMENTS", "DESCENT_ELEMENTS", "LAYER_ELEMENTS"):
        monkeypatch.setattr(budgets, kind, budgets.Budget(budget, budget))
    assert_close(head.fit_batch(episodes), alone, rtol=1e-6, atol=1e-6)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), max_size=20), st.integers(1, 2000))
def test_a_group_that_is_padded_along_two_axes_stays_within_its_budget(shapes, budget):
    def check(group):
        rows, columns = zip(*group, strict=True)
        assert len(group) == 1 or len(group) * max(rows) * max(columns) <= budget
        return group

    assert budgets.in_groups(check, shapes, cost=lambda shape: shape, budget=budget) == shapes


def test_threads_share_the_episodes_without_changing_an_answer(threaded_chunks):
    head = gp.create_head("gemd_t", 6, steps=20)
    episodes = ragged(head)
    with threaded_chunks(), torch.inference_mode():
        found = head.fit_batch(episodes)
    assert_close(found, head.fit_batch(episodes))


def test_an_episode_that_overflows_leaves_its_neighbours_alone():
    head = gp.create_head("gemd_t", 6, steps=20)
    first, *others = ragged(head)
    spoilt = first._replace(descriptions=first.descriptions * 1e200)
    assert_close(head.fit_batch([spoilt, *others])[1:], head.fit_batch(others))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The Triton kernel")
@pytest.mark.parametrize(("name", "options"), LINEAR)
def test_a_gpu_gives_the_cpus_logits_and_gradients(name, options):
    found = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        head = gp.create_head(name, 6, **options).to(device)
        episodes = [Support(vectors.float(), targets, ways) for vectors, targets, ways in ragged(head, device)]
        logits = head.score_batch(head.fit_batch(episodes), [episode.descriptions for episode in episodes])
        vectors, targets, ways = episodes[0]
        state = head.fit(vectors.requires_grad_(), targets, ways)
        gradients = torch.autograd.grad(head.score(state, vectors.detach()).sin().sum(), vectors)
        found.append([value.cpu() for value in (*logits, *gradients)])
    assert_close(*found, rtol=1e-2, atol=5e-3)


def test_normalised_gemd_t_ignores_each_images_size():
    support, targets, query = episode()
    head = gp.create_head("gemd_t", 10, dim=6, steps=30, normalise=True)
    expected = head.fit_(support, targets)(query)
    sizes = 10 ** torch.linspace(-3, 3, 9).double()[:, None, None, None]
    assert_close(head.fit_(support * sizes, targets)(query * sizes[-4:]), expected)
    assert expected.std() > 0.1


def test_fine_tuning_starts_from_the_fit_that_c_gives():
    support, targets, _ = episode()
    head = gp.create_head("rfs", 10, c=100)
    vectors = head.describe(support)
    assert head.score(head.start(vectors, targets, 4), vectors).argmax(1).tolist() == targets.tolist()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"landing_steps": 10**9}, "landing_steps"),
        ({"steps": 10**9, "rotation": None}, "steps"),
        ({"dim": 10**6, "reduction": "conv_bn"}, "dim"),
        ({"normalise": "no"}, "normalise"),
    ],
)
def test_options_past_their_limits_are_refused_when_the_head_is_made(options, named):
    with pytest.raises(ValueError, match=named):
        gp.create_head("gemd_t", 512, **options)


def test_gemd_ts_limit_is_known_without_images():
    gp.create_head("gemd_t", 8).check_support(4400, 100)
    gp.create_head("gemd_t", 8, rotation=None).check_support(4500, 100)
    with pytest.raises(ValueError, match="rotation=None"):
        gp.create_head("gemd_t", 8).check_support(4500, 100)


@pytest.mark.parametrize(
    ("name", "option", "others"),
    [
        ("gemd_t", {"landing_steps": 3}, {"rotation": None}),
        ("gemd_t", {"dim": 16}, {}),
        ("deepbdc", {"reduction": "conv_bn"}, {"dim": None}),
        ("rfs", {"lr": 0.5}, {}),
        ("deepbdc_stl", {"c": 3}, {"classifier": "softmax"}),
    ],
)
def test_an_option_without_effect_is_named(name, option, others):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gp.create_head(name, 8, **others)
    with pytest.warns(UserWarning, match=f"{name}: {next(iter(option))}=.* has no effect"):
        gp.create_head(name, 8, **option, **others)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_trained_reduction_works_in_any_dtype(dtype):
    support, targets, query = (part.float() if part.ndim > 1 else part for part in episode())
    head = gp.create_head("gemd_t", 10, dim=6, reduction="conv_bn", steps=20).eval()
    expected = head.fit_(support, targets)(query)
    found = head.to(dtype).fit_(support.to(dtype), targets)(query.to(dtype))
    assert_close(found.float(), expected, rtol=0.05, atol=0.05)


def turning_episode(ways, shots, rank, seed=0):
    """Features of low rank, as those of drawings are, make U matter more."""
    generator, targets = torch.Generator().manual_seed(seed), torch.arange(ways * shots) % ways
    classes = torch.randn(ways, 24, rank, generator=generator) / 2 + torch.randn(24, rank, generator=generator)
    maps = classes[targets] @ torch.randn(2, len(targets), rank, 25, generator=generator)
    support, query = maps.unflatten(3, (5, 5)) * 2 / rank**0.5
    return support, targets, query


TURNING = [(5, 1, 24), (5, 5, 24), (3, 4, 2), (8, 3, 3), (2, 2, 4), (5, 12, 400)]


@pytest.mark.parametrize("shape", TURNING)
def test_gemd_ts_chosen_blocks_keep_the_relative_error_below_the_tolerance(shape):
    support, targets, query = turning_episode(*shape)
    expected = plain.gemd_t(support, targets, query)
    assert (gp.create_head("gemd_t", 24).fit_(support, targets)(query) - expected).norm() < 5e-4 * expected.norm()


def test_each_episode_of_a_batch_gets_its_own_blocks_and_a_number_stays_as_it_is(monkeypatch):
    head, chosen, blocks_needed = gp.create_head("gemd_t", 24), [], gemd_t_fast.blocks_needed
    monkeypatch.setattr(
        gemd_t_fast,
        "blocks_needed",
        lambda *given, **named: chosen.append(blocks_needed(*given, **named)) or chosen[-1],
    )
    data = [turning_episode(*shape) for shape in TURNING]
    episodes = [Support(head.describe(support), targets, int(targets.max()) + 1) for support, targets, _ in data]
    states = head.fit_batch(episodes)
    for each, state in zip(episodes, states, strict=True):
        head.fit(*each)
        fixed = gp.create_head("gemd_t", 24, landing_steps=chosen[-1][0])
        torch.testing.assert_close(state, fixed.fit(*each), rtol=0, atol=2e-6)
    assert len(chosen) == 1 + len(episodes) and len(set(chosen[0])) > 2
