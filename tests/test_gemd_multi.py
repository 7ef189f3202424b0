"""GEMD-multi against SciPy and scikit-learn, and what it gains from its weights and from unlabelled images."""

import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from scipy.spatial.distance import pdist
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity

import gemd_plugin as gp
from gemd_plugin.contract import Support
from gemd_plugin.maths import ridge, self_training
from gemd_plugin.testing import check_head


def task(*counts, noise=2.6):
    """For each list of images per class: (descriptions of three parts, their targets). The classes overlap."""
    centres = torch.randn(max(map(len, counts)), 3, 100)
    for per_class in counts:
        targets = torch.arange(len(per_class)).repeat_interleave(torch.tensor(per_class))
        yield F.normalize(1 + centres[targets] + noise * torch.randn(len(targets), 3, 100), dim=2).flatten(1), targets


def classifier(**options):
    """The head's classifier, for the three parts of `task`."""
    model = gp.create_head("gemd_multi", (8, 8), details=False, **options).classifier
    model.sizes = [100] * 3
    return model


def accuracy(logits, targets):
    return (logits.argmax(1) == targets).float().mean().item()


def test_the_parts_have_the_inner_products_of_scipys_roots_and_of_the_pooled_features():
    early, last = torch.rand(3, 4, 6, 6).double(), torch.rand(3, 5, 3, 3).double()
    head = gp.create_head("gemd_multi", (4, 5), iterations=None)
    parts = head.describe([early, last]).split(head.descriptor.sizes, 1)
    features = last.flatten(2).numpy()
    roots = [scipy.linalg.sqrtm(np.cov(image)).real.ravel() for image in features]
    pooled = cosine_similarity(features.mean(2)) + cosine_similarity(np.sqrt((features**2).mean(2)))
    np.testing.assert_allclose(parts[0].norm(dim=1), 1, atol=1e-4)
    np.testing.assert_allclose(parts[1] @ parts[1].T, cosine_similarity(roots), atol=1e-4)
    np.testing.assert_allclose(parts[2] @ parts[2].T, pooled / 2)


def test_the_earlier_stage_counts_near_the_centre_and_where_the_last_stage_responds():
    head, early = gp.create_head("gemd_multi", (4, 4)), torch.rand(1, 4, 7, 7).double()
    last = torch.ones_like(early)
    last[..., 3, 4] = 0
    early[..., 3, 3] = early[..., 3, 4] = early[..., 0, 0]

    def effect(row, column):
        changed = early.clone()
        changed[:, 0, row, column] += 1
        return (head.describe([changed, last]) - head.describe([early, last])).norm()

    assert effect(3, 4) < 1e-5 < effect(0, 0) < effect(3, 3) / 2


@pytest.mark.parametrize(("penalty", "scale"), [(0.02, 7.0), (0.6, 1.0)])
def test_at_equal_shots_it_is_ridge_regression_on_its_weighted_parts(penalty, scale):
    support, query, targets = torch.rand(8, 10, 3, 3).double(), torch.rand(5, 10, 3, 3).double(), torch.arange(8) % 4
    head = gp.create_head("gemd_multi", (10, 10), penalty=penalty, scale=scale).fit_(
        [support.flip(1), support], targets
    )
    scales = head.state_["part_weights"].sqrt().repeat_interleave(torch.tensor(head.descriptor.sizes))
    x, unseen = (head.describe([maps.flip(1), maps]) * scales for maps in (support, query))
    oracle = Ridge(alpha=penalty * x.var(0, correction=0).sum().item()).fit(x, F.one_hot(targets).double())
    np.testing.assert_allclose(head([query.flip(1), query]), scale * (oracle.predict(unseen) - 1 / 4), atol=1e-3)


def test_evidence_moves_weight_to_the_part_that_knows_the_labels():
    labels = F.one_hot(torch.arange(20) % 4).double()
    parts = [F.normalize(labels + 0.2 * torch.randn(20, 4)), F.normalize(torch.randn(20, 4).double())]
    kernels = ridge.centred(torch.stack([part @ part.T for part in parts]), labels.sum(1))
    assert ridge.evidence_weights(kernels, torch.tensor([0.5, 0.5]).double(), labels, 0.05, 3)[0] > 0.9


def test_weighting_steps_raise_scipys_marginal_likelihood_to_near_its_best():
    labels, penalty = F.one_hot(torch.arange(24) % 3).double(), 0.01
    signal = F.pad(labels, (0, 27))
    parts = [F.normalize(signal + noise * torch.randn(24, 30)) for noise in (0.3, 0.4)]
    kernels = ridge.centred(torch.stack([part @ part.T for part in parts]), labels.sum(1))
    contrasts = scipy.linalg.helmert(24)  # a free intercept leaves only these directions
    observed = (contrasts @ labels.numpy()).T

    def likelihood(first):
        """Of a Gaussian process that gives the first part this weight, at the amplitude that suits it best."""
        kernel = first * kernels[0].numpy() + (1 - first) * kernels[1].numpy()
        covariance = contrasts @ kernel @ contrasts.T + penalty * kernel.diagonal().mean() * np.eye(23)
        amplitude = (observed.T * np.linalg.solve(covariance, observed.T)).mean()
        return multivariate_normal(cov=amplitude * covariance).logpdf(observed).sum()

    start = torch.tensor([0.1, 0.9]).double()
    reached = [likelihood(ridge.evidence_weights(kernels, start, labels, penalty, n)[0].item()) for n in (0, 1, 3, 100)]
    assert reached == sorted(reached)
    best = max(map(likelihood, np.linspace(0, 1, 101)))
    assert best - reached[-1] < 0.01 * (best - reached[0])


def test_leave_one_out_equals_scikit_learns_fits_without_each_image_and_ignores_padding():
    x, targets, penalty = torch.randn(9, 6).double(), torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2]), 0.3
    members = F.one_hot(targets).double()
    alpha = penalty * x.var(0, correction=0).sum().item()
    fits = [Ridge(alpha=alpha).fit(x[np.arange(9) != out], members[np.arange(9) != out]) for out in range(9)]
    expected = np.concatenate([fit.predict(row[None]) for fit, row in zip(fits, x, strict=True)])
    padded = F.pad(members, (0, 1, 0, 2))
    kernel = ridge.centred(F.pad(x @ x.T, (0, 2, 0, 2)), padded.sum(1))
    found = ridge.leave_one_out_logits(kernel, padded, penalty)
    np.testing.assert_allclose(found, np.pad(expected, ((0, 2), (0, 1))), atol=1e-5)
    loss = ridge.leave_one_out_loss(kernel, padded, penalty)
    torch.testing.assert_close(loss, ridge.leave_one_out_loss(kernel[:9, :9], members, penalty))


@pytest.mark.parametrize("shots", [[5] * 6, [8, 8], [1, 2, 3, 10, 10], [60] * 5])
def test_the_weights_find_the_one_part_that_knows_the_classes(shots):
    """The other parts show a strong pattern that has nothing to do with the classes, such as a background."""

    def descriptions(targets):
        useful = F.one_hot(targets, 100) + 0.12 * torch.randn(len(targets), 100)
        others = F.pad(torch.randn(len(targets), 2, 20), (0, 80))
        return F.normalize(torch.cat([others, 0.25 + useful[:, None]], 1), dim=2).flatten(1)

    targets = torch.arange(len(shots)).repeat_interleave(torch.tensor(shots))
    truth, found = torch.arange(len(shots)).repeat(40), []
    for _ in range(5):
        support, query = descriptions(targets), descriptions(truth)
        models = classifier(weighting_steps=0), classifier()
        states = [model.fit(support, targets, len(shots)) for model in models]
        assert states[1]["part_weights"].argmax() == 2
        found.append([accuracy(model.score(s, query), truth) for model, s in zip(models, states, strict=True)])
    unweighted, weighted = np.mean(found, 0)
    assert weighted >= max(unweighted, 0.95)


def test_leave_one_out_moves_the_weights_further_on_more_evidence():
    reached = []
    for shots in (1, 2, 8):
        members = F.one_hot(torch.arange(4 * shots) % 4).double()
        parts = [F.normalize(members + 0.2 * torch.randn(4 * shots, 4)), F.normalize(torch.randn(4 * shots, 40))]
        kernels = ridge.centred(torch.stack([part.double() @ part.double().T for part in parts]), members.sum(1))
        start = torch.tensor([[0.01, 0.99]]).double()
        reached.append(ridge.leave_one_out_weights(kernels[None], start, members[None], 0.05, 3)[0, 0].item())
    assert reached == sorted(reached) and reached[0] < 0.5 < reached[-1]


def test_leave_one_out_does_not_favour_a_part_of_low_rank():
    """At two shots, the wide part classifies new images far better, although its predictions stay near the mean."""
    torch.manual_seed(0)
    targets, truth = torch.arange(10).repeat(2), torch.arange(10).repeat(20)
    members, losses, hits = F.one_hot(targets).double(), [], []
    for width, noise in ((20, 1.0), (4000, 4.0)):
        centres = torch.randn(10, width).double()
        support, query = (centres[own] + noise * torch.randn(len(own), width) for own in (targets, truth))
        kernel = ridge.centred(support @ support.T, members.sum(1))
        fitted = Ridge(alpha=0.05 * kernel.diagonal().mean().item()).fit(support, members)
        losses.append(ridge.leave_one_out_loss(kernel, members, 0.05))
        hits.append(accuracy(torch.from_numpy(fitted.predict(query)), truth))
    assert hits[1] > hits[0] + 0.1 and losses[1] < losses[0]


def test_episodes_of_unequal_size_get_the_same_fit_in_a_batch_and_alone():
    model = classifier()
    counts = [[1, 1, 1], [2, 5], [1, 3, 3, 4], [90, 90, 90, 1]]  # the last chooses its weights on a sample
    episodes = [Support(*next(task(shots)), len(shots)) for shots in counts]
    for together, episode in zip(model.fit_batch(episodes), episodes, strict=True):
        torch.testing.assert_close(together, model.fit(*episode), atol=1e-4, rtol=1e-3)


def test_gradients_pass_through_the_choice_of_the_weights():
    (support, targets), (query, _) = task([3, 2, 2], [1, 1, 1])
    model, direction = classifier(), torch.randn_like(support).double()

    def logits(step):
        return model.score(model.fit(support.double() + step * direction, targets, 3), query.double())

    assert torch.autograd.gradcheck(logits, torch.zeros((), dtype=torch.float64, requires_grad=True))


def test_the_details_see_the_centre_more_than_the_main_parts_do():
    head, stages = gp.create_head("gemd_multi", (4, 4, 4)), list(torch.rand(3, 1, 4, 9, 9).double())
    changed = [maps.clone() for maps in stages]
    for maps in changed:
        maps[:, 0, :2] += 1  # the two top rows
    effects = [part.norm() for part in (head.describe(changed) - head.describe(stages)).split(head.descriptor.sizes, 1)]
    wide_before_last, whole_last, _, wide_first, *narrow = effects
    assert len(narrow) == 3 and 1.5 * max(narrow) < min(wide_before_last, whole_last, wide_first)


def test_it_leans_on_the_earlier_stage_where_the_last_sees_little():
    early, varied = torch.rand(4, 12, 3, 3) ** 4, torch.rand(4, 12, 1, 1) ** 4 * torch.rand(4, 12, 3, 3)
    head = gp.create_head("gemd_multi", (12, 12))
    usual, flat, flatter = (head.fit_([early, varied + level], range(4)).state_["part_weights"] for level in (0, 5, 50))
    assert usual[0] <= usual[1:].max() and flat[0] > flat[1:].sum()
    assert flatter.min() > 0.01, "no part is ever dropped"


def test_the_common_scale_levels_a_model_problem():
    shots, similarity = torch.tensor([1, 2, 7, 30]), 0.1
    members = F.one_hot(torch.arange(4).repeat_interleave(shots)).double()
    x = torch.cat([similarity**0.5 * members, (1 - similarity) ** 0.5 * torch.eye(40)], 1)
    unseen = F.pad(similarity**0.5 * torch.eye(4), (0, 40)).double()
    scores = torch.from_numpy(Ridge(alpha=0.05).fit(x, members).predict(unseen)) - members.mean(0)
    gain, offset = ridge.common_scale(shots.double(), torch.tensor(similarity).double(), 0.05)
    levelled = scores * gain + offset
    for values in (levelled.diagonal(), levelled.sum(0)):
        torch.testing.assert_close(values, values[:1].expand(4))


def test_class_similarity_follows_the_distances_within_and_between_classes():
    targets = torch.arange(4).repeat_interleave(torch.tensor([1, 2, 7, 30]))
    members, same_class = F.one_hot(targets).double(), pdist(targets[:, None]) == 0
    factors = []
    for noise in (0.1, 0.3, 0.5):
        x = F.pad(members, (0, 6)) + noise * torch.randn(40, 10)
        distances = pdist(x, "sqeuclidean")
        expected = 1 - distances[same_class].mean() / distances[~same_class].mean()
        estimate = ridge.class_similarity(ridge.centred(x @ x.T, members.sum(1)), members).item()
        factors.append(estimate**2 / expected)
    assert factors == pytest.approx([factors[0]] * 3), "a geometric mean of the measured value and a constant"


@pytest.mark.parametrize("shots", [[1, 50], [2, 32], [1, 1, 1, 1, 30]])
def test_more_images_of_one_class_do_no_harm(shots):
    gains, model = [], classifier()
    for _ in range(10):
        few, many, (query, truth) = task([shots[0]] * len(shots), shots, [40] * len(shots))
        before, after = (accuracy(model.score(model.fit(*part, len(shots)), query), truth) for part in (few, many))
        gains.append(after - before)
    assert np.mean(gains) > 0


@pytest.mark.parametrize("queries", [[12] * 5, [30, 15, 8, 5, 2]])
def test_transduction_helps(queries):
    gains, plain, model = [], classifier(), classifier(transductive=True)
    for _ in range(6):
        support, (query, truth) = task([1] * 5, queries)
        state = model.fit(*support, 5)
        gains.append(accuracy(model.score(state, query), truth) - accuracy(plain.score(state, query), truth))
        torch.testing.assert_close(model.score(state, query[:1]), plain.score(state, query[:1]))
    assert np.mean(gains) > 0.07


@pytest.mark.parametrize(
    ("pool", "least"), [([20] * 5, 0.07), ([20] * 10, 0.02), ([0] * 5 + [20] * 5, -0.06), ([110] * 5, 0.07)]
)
def test_a_pool_helps_or_does_little_harm(pool, least):
    gains, model = [], classifier()
    for _ in range(4):
        support, (others, _), (query, truth) = task([1] * 5, pool, [30] * 5)
        states = model.fit(*support, 5), model.fit_unlabelled(*support, 5, others)
        assert [{name: value.shape for name, value in state.items()} for state in states[1:]] == [
            {"weight": (5, 300), "bias": (5,), "part_weights": (3,)}
        ]
        before, after = (accuracy(model.score(state, query), truth) for state in states)
        gains.append(after - before)
    assert np.mean(gains) > least


def test_a_pool_from_another_domain_is_ignored():
    (support, targets), model = next(task([2] * 3)), classifier()
    foreign = F.normalize(torch.randn(30, 3, 100) - 1, dim=2).flatten(1)
    torch.testing.assert_close(model.fit_unlabelled(support, targets, 3, foreign), model.fit(support, targets, 3))


def test_self_training_overturns_confident_guesses_that_the_neighbours_contradict():
    (support, targets), (pool, truth) = task([1] * 3, [15] * 3, noise=1.5)
    guesses = truth.clone()
    guesses[::8] = (guesses[::8] + 1) % 3
    images = torch.cat([support, pool]).double()
    members, logits = F.one_hot(targets).double(), 100 * F.one_hot(guesses).double()
    assert accuracy(self_training.self_train(images @ images.T, members, logits, strangers=False).logits, truth) == 1


def test_self_training_scores_each_image_without_its_own_guess(monkeypatch):
    """The closed form equals scikit-learn's fits without each image in turn. The settings are not the shipped ones."""
    settings = {"_ROUNDS": 1, "_ANCHOR": 0, "_CONFIDENCE": 1, "_LABELLED_PENALTY": 0.2, "_GUESSED_PENALTY": 0.5}
    for name, value in settings.items():
        monkeypatch.setattr(self_training, name, value)
    x, members, start = torch.randn(9, 20).double(), torch.eye(3).double(), torch.randn(6, 3).double()
    start = start - start.mean(1, keepdim=True)
    start /= start.std(correction=0)
    targets = torch.cat([members, start.softmax(1)])
    targets /= targets.sum(0).sqrt()
    targets -= targets.mean(0)
    units, trust = F.normalize(x - x.mean(0)), np.array([1 / 0.2] * 3 + [1 / 0.5] * 6)
    fits = [Ridge(fit_intercept=False).fit(units, targets, trust * (np.arange(9) != out)) for out in range(3, 9)]
    held_out = np.concatenate([fit.predict(unit[None]) for fit, unit in zip(fits, units[3:], strict=True)])
    expected = held_out / (held_out - held_out.mean(1, keepdims=True)).std()
    found = self_training.self_train(x @ x.T, members, start, strangers=False).logits
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["one image", "copies of the support", "identical images"])
def test_odd_pools_leave_a_working_classifier(kind):
    (support, targets), (query, truth) = task([2] * 3, [10] * 3, noise=1)
    pool = {"one image": query[:1], "copies of the support": support, "identical images": query[:1].expand(40, -1)}[
        kind
    ]
    model = classifier()
    assert accuracy(model.score(model.fit_unlabelled(support, targets, 3, pool), query), truth) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_transductive_form_keeps_the_contract(device):
    check_head("gemd_multi", (9, 12), device=device, transductive=True)
    for transductive in (False, True):
        assert gp.create_head("gemd_multi", 8, transductive=transductive).transductive is transductive
