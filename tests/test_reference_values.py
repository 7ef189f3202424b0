"""The heads against the outputs of their authors' programs."""

import math

import pytest
import torch

import gemd_plugin as gp
from gemd_plugin.baselines import deepemd_metric
from gemd_plugin.baselines.divergences import image_to_class_similarity
from gemd_plugin.heads import gemd_t
from gemd_plugin.heads.structured import Epoch, StructuredLayer
from gemd_plugin.maths import roots, transport
from gemd_plugin.maths.moments import local_features, mean_and_factor
from gemd_plugin.maths.symmetric import from_triangle


def close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected.to(found.dtype), rtol=tolerance, atol=tolerance)


def episode(reference, shots):
    return reference["support"][:, :shots].flatten(0, 1), torch.arange(5).repeat_interleave(shots)


def bdc_head(reference, name, **options):
    head = gp.create_head(name, 10, **options).double().eval()
    head.descriptor.log_temperature_offset.data = reference["bdc_t"] - reference["bdc_t_init"]
    return head


def test_bdc_descriptor_and_gradients(reference):
    assert reference["bdc_t_init"].item() == pytest.approx(-math.log(2 * 16))
    head, query = bdc_head(reference, "deepbdc"), reference["query"].clone().requires_grad_()
    vectors = head.describe(query)
    close(vectors, reference["bdc_vector"])
    vectors.square().sum().backward()
    close(query.grad, reference["bdc_grad_query"])
    close(head.descriptor.log_temperature_offset.grad, reference["bdc_grad_t"])


def test_bdc_reduction(reference):
    head = bdc_head(reference, "deepbdc", dim=6, reduction="conv_bn_relu")
    convolution, norm, _ = head.reduction
    convolution.weight.data = reference["reduce_conv"]
    norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var = reference["reduce_bn"]
    close(head.describe(reference["query"]), reference["reduce_bdc_vector"])


@pytest.mark.parametrize("shots", [1, 5])
def test_logits(reference, shots):
    def logits(head):
        return head.fit_(*episode(reference, shots))(reference["query"])

    close(logits(bdc_head(reference, "deepbdc")), reference[f"meta_bdc_{shots}shot"])
    close(logits(gp.create_head("protonet", 10)), reference[f"protonet_{shots}shot"])
    close(-logits(gp.create_head("adm", 10)), reference[f"adm_kl_{shots}shot"])
    probabilities = logits(bdc_head(reference, "deepbdc_stl")).softmax(1)
    close(probabilities, reference[f"stl_bdc_{shots}shot"], 1e-3)
    close(probabilities, reference[f"stl_bdc_{shots}shot_converged"], 1e-6)
    frn = gp.create_head("frn", 10, normalise=False).double()
    frn.classifier.metric.alpha.data, frn.classifier.metric.beta.data = reference["frn_alpha_beta"]
    close(logits(frn), reference[f"frn_{shots}shot"])
    support, targets = episode(reference, shots)
    similarities = image_to_class_similarity(local_features(reference["query"]), local_features(support), targets, 5)
    close(similarities, reference[f"adm_i2c_{shots}shot"])


def test_covnet(reference):
    vectors = gp.create_head("covnet", 10).describe(reference["query"])
    close(from_triangle(vectors).flatten(1), reference["covnet_vector"])


def test_deepemd_weights_and_similarities(reference):
    support, query = local_features(reference["support"][:, 0]), local_features(reference["query"])
    for found, name in ((query, support), "emd_weight_query"), ((support, query), "emd_weight_support"):
        weights = reference[name] + 1e-5
        close(deepemd_metric.cross_reference(*found), weights / weights.sum(2, keepdim=True))
    cosines = deepemd_metric.directions(query)[:, None] @ deepemd_metric.directions(support).mT
    close(cosines, reference["emd_similarity"])


def test_deepemd_exact_logits_and_gradient(reference):
    query = reference["query"].clone().requires_grad_()
    logits = gp.create_head("deepemd", 10, solver="exact").fit_(*episode(reference, 1))(query)
    close(logits, reference["emd_logits_exact"])
    close(logits, reference["emd_logits_opencv"], 1e-4)
    close(logits, reference["emd_logits_qpth"], 1e-4)
    close(torch.autograd.grad(logits.sum(), query)[0], reference["emd_grad_qpth"], 1e-3)


def test_deepemd_structured_layer(reference, monkeypatch):
    head, targets = gp.create_head("deepemd", 640, solver="exact"), torch.arange(6) % 3
    shares = torch.tensor([1 / 4] * 4 + [1 / 2] * 2).view(1, 6, 1)
    epochs = [Epoch(order[None], shares, [6], 4, number) for number, order in enumerate(reference["sfc_order"])]
    monkeypatch.setattr(StructuredLayer, "shuffled_epochs", lambda *_: epochs)
    trained = head.fit(head.describe(reference["sfc_support"]), targets, 3)
    close(trained["prototypes"], local_features(reference["sfc_prototypes"]), 1e-4)


@pytest.mark.parametrize("iterations", [3, 5, 10])
def test_newton_schulz(reference, iterations):
    expected = reference[f"ns_root_{iterations}"]
    close(roots.newton_schulz(reference["ns_cov"], iterations), expected)
    close(gemd_t.square_root(gemd_t.gaussian(local_features(reference["query"]))[1], iterations), expected)
    close(roots.covariance_root(mean_and_factor(local_features(reference["query"]))[1], iterations), expected)


def test_gemd_m_takes_the_root_of_the_product(reference):
    maps, covariances = reference["query"], reference["ns_cov"]
    close(roots.newton_schulz(covariances[:-1] @ covariances[1:], 10), reference["ns_product_root_10"])
    expected = roots.trace(covariances[:-1] + covariances[1:] - 2 * reference["ns_product_root_10"])
    expected += maps.mean((2, 3)).diff(dim=0).square().sum(1)
    logits = gp.create_head("gemd_m", 10, refine_steps=0).fit_(maps[1:], range(9))(maps[:-1])
    close(-logits.diagonal(), expected)


def test_ipot(reference):
    cost, a, b = (reference[f"ipot_{name}"][None] for name in ("cost", "a", "b"))
    close(transport.ipot(cost, a, b, 0.1, 40)[0], reference["ipot_plan"])


@pytest.mark.parametrize(("name", "lr", "momentum"), [("plain", 0.01, 0), ("clipped", 1, 0), ("momentum", 0.01, 0.9)])
def test_landing(reference, name, lr, momentum):
    matrix, direction = (reference["landing_start"], reference["landing_grads"][0])  # the authors' first momentum
    for gradient, expected in zip(reference["landing_grads"], reference[f"landing_{name}"], strict=True):
        direction = momentum * direction + gemd_t.relative_gradient(matrix, gradient)
        matrix = gemd_t.landing_step(matrix, direction, lr)
        close(matrix, expected)
