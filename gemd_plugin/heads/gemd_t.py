"""GEMD-T, from "Towards Faster and Stronger Deep Earth Mover's Distance for Few-Shot Learning" (the GEMD paper).

Below the function `gemd_t`, this file holds the whole method as the paper writes it:

1. An image is a Gaussian, with the mean mu and the covariance C of its local features (Section 4.1).
2. The Newton-Schulz iteration gives the square root S of C (Section 4.4).
3. Class k has the logit tr(S U W_k) + mu'v_k, where U is orthogonal (Eq. 8).
4. SGD on the support's cross-entropy learns W and v, and the landing algorithm learns U (Section 4.4).

`landing_steps=None` runs this code. The default runs gemd_t_fast.py, which gives nearly the same logits much faster.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Literal

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import QuickTraining, Schedule, declares
from gemd_plugin.contract import Head, State, Support
from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.heads.descriptors import Normalised, RootAndMean, root_side
from gemd_plugin.heads.gemd_t_fast import FixedRotation, LandingInBlocks
from gemd_plugin.heads.linear import SoftmaxClassifier, with_gradients_of
from gemd_plugin.heads.options import changed_options, warn_unread
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.maths.moments import one_hot
from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.roots import MAX_FLOAT32_ITERATIONS, matrix_root, safe_divisor, safe_sqrt, trace
from gemd_plugin.maths.span import Sgd
from gemd_plugin.maths.symmetric import from_triangle, to_triangle

MAX_LANDING_STEPS = 1000
_NORMALISED_NORM = 28.0  # chosen on training classes; with a larger norm, SGD oscillates on two classes


@declares(
    local_features=True,
    shared_reduction=True,
    batches=True,
    linear=True,
    finetuning=Schedule(steps=70, lr=0.005, batch_size=None, dropout=0.7),
    tunable={"normalise": (False, True), "lr": (0.003, 0.01, 0.03)},
    shortcuts=("rotation=none",),
    quick_training=QuickTraining("steps=150,lr=0.04,rotation=none", weights=50_000),
)
def gemd_t(
    in_channels: int,
    *,
    dim: int | None = 192,
    iterations: int | None = 5,
    rotation: str | None = "shared",
    landing_steps: int | Literal["auto"] | None = "auto",
    steps: int = 600,
    lr: float = 0.01,
    momentum: float = 0.9,
    weight_decay: float = 5e-4,
    bias: bool = False,
    reduction: ReductionKind = "orthogonal",
    normalise: bool = False,
) -> Head:
    """GEMD-T: a softmax classifier on covariance root and mean, with a learned orthogonal matrix.

    From "Towards Faster and Stronger Deep Earth Mover's Distance for Few-Shot Learning", Eq. 8. For an image with
    the covariance root S and the mean mu, class k has the logit tr(S U W_k) + mu'v_k. U is orthogonal.

    In meta-training, the gradients leave out how U depends on the support set. The fine-tuning strategies `all` and
    `second_conv` train W and v together with the backbone, by their own settings, and U stays I.

    The paper does not say how W, v and U start: here at 0, 0 and I. Its class-wise form applies the true class's U to
    every logit, which a query cannot do. Here "classwise" gives each logit its own U.

    Args:
        dim: The number of channels after the 1x1 reduction. None keeps all channels.
        iterations: The Newton-Schulz iterations for the root, from 1 to 20. None gives the exact root.
        rotation: "shared" learns one U, and "classwise" one for each class. None keeps U = I.
        landing_steps: How many times U is updated. Each update stands for a block of SGD steps. "auto" gives
            each episode as many as keep its logits within about 0.05% of the paper's. None updates U in every step,
            as the paper does, and is many times slower.
        steps: The number of SGD steps. Each uses the whole support set.
        lr: The learning rate of W, v and U.
        momentum: The momentum of W, v and U.
        weight_decay: The weight decay of W, v and the bias.
        bias: Whether to add a learned bias to each logit. The paper has none.
        reduction: "orthogonal" is a fixed random projection, and "groups" sums groups of channels. Both suit a frozen
            backbone, and are left out if the maps have at most `dim` channels. "conv_bn" and "conv_bn_relu" are 1x1
            convolutions that must be trained, as in the paper.
        normalise: Whether to scale each image's whole map to the norm that suits the default steps. Use it on a
            backbone that was not trained for this head, and when you train one from scratch.

    Examples:
        >>> maps = torch.rand(4, 16, 5, 5)
        >>> head = gp.create_head("gemd_t", 16, dim=8).fit_(maps, [0, 1, 2, 3])
        >>> head(maps).argmax(1), head.state_["rotation"].shape
        (tensor([0, 1, 2, 3]), torch.Size([1, 8, 8]))
    """
    check_choice("rotation", rotation, ("shared", "classwise", None))
    check_choice("normalise", normalise, (False, True))
    sgd = Sgd(steps, lr, momentum, weight_decay)
    descriptor: nn.Module
    classifier: SoftmaxClassifier
    if landing_steps is None:
        descriptor, classifier = PlainRootAndMean(iterations), PlainGemdT(sgd, bias, rotation)
    else:
        blocks = None if landing_steps == "auto" else landing_steps
        if blocks is not None:
            check_integer('landing_steps (if not "auto" or None)', blocks, 1, MAX_LANDING_STEPS)
        descriptor = RootAndMean(iterations)
        if rotation is None:
            warn_unread(gemd_t, "with rotation=None", landing_steps=landing_steps)
            classifier = FixedRotation(sgd, bias)
        else:
            classifier = LandingInBlocks(sgd, bias, shared=rotation == "shared", blocks=blocks)
    # Fine-tuning replaces this SGD, and warns of each option that it then ignores. It honours rotation=None.
    ignored_by_finetuning = {"landing_steps": landing_steps, **asdict(sgd)}
    if rotation is not None:
        ignored_by_finetuning = {"rotation": rotation, **ignored_by_finetuning}
    classifier.chosen_options = changed_options(gemd_t, ignored_by_finetuning)
    return Head(
        in_channels,
        Normalised(descriptor, _NORMALISED_NORM) if normalise else descriptor,
        classifier,
        reduction=reduction_for(gemd_t, in_channels, dim, reduction),
        exportable=iterations is not None,
        batches=landing_steps is not None,
    )


# The description of an image.


def gaussian(features: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 2: return the mean [N, p] and the covariance [N, p, p] of each image's n local features [N, n, p]."""
    mean = features.mean(1)
    centred = features - mean[:, None]
    return mean, centred.mT @ centred / features.shape[1]


def square_root(covariance: Tensor, iterations: int) -> Tensor:
    """Section 4.4: from A = C / tr C and B = I, repeat A <- A (3I - BA) / 2 and B <- (3I - BA) B / 2.

    The root of C [N, p, p] is then about A sqrt(tr C).
    """
    identity = _identity_like(covariance)
    scale = trace(covariance)[:, None, None]  # it is 0 for a constant map
    a, b = covariance / safe_divisor(scale), identity
    for _ in range(iterations):
        step = (3 * identity - b @ a) / 2
        a, b = a @ step, step @ b
    return a * safe_sqrt(scale)


class PlainRootAndMean(RootAndMean):
    """Describes an image by one vector: the upper triangle of its symmetric S, followed by mu.

    `to_triangle` multiplies the entries off the diagonal by sqrt(2), so the dot product of two triangles is tr(AB).
    """

    def describe_features(self, features: Tensor) -> Tensor:
        needs_float64 = self.iterations is None or self.iterations > MAX_FLOAT32_ITERATIONS
        mean, covariance = gaussian(in_float64(features) if needs_float64 else features)
        root = matrix_root(covariance, None) if self.iterations is None else square_root(covariance, self.iterations)
        return torch.cat([to_triangle(root), mean], 1).to(features)


# The classifier.


class PlainGemdT(SoftmaxClassifier):
    """Learns W, v and U of Eq. 8, step by step. The paper does not say how they start: we take W = 0, v = 0 and U = I.

    The logit tr(S U W_k) + mu'v_k is linear in the description. So the state's `weight` holds U W_k and v_k as one
    row for each class, and scoring is one product. Its `rotation` is U: [1, p, p], or [ways, p, p] if class-wise.
    """

    def __init__(self, sgd: Sgd, bias: bool, rotation: str | None) -> None:
        super().__init__(sgd, bias)
        self.rotation = rotation

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        states = [self.learn(support.detach(), targets, ways) for support, targets, ways in episodes]
        if torch.is_grad_enabled() and episodes[0].descriptions.requires_grad:
            # For meta-training. A graph of all steps would be too large, so take the gradients of SGD with U = I.
            # `SoftmaxClassifier.solve` is that SGD, and it is differentiable. Any other fixed U gives the same logits.
            (with_rotation,) = states  # only `fit` asks for gradients, and it has one episode
            (without_rotation,) = super().solve(episodes)
            return [with_gradients_of(without_rotation, with_rotation)]
        return states

    def learn(self, support: Tensor, targets: Tensor, ways: int) -> State:
        sgd, p = self.sgd, root_side(support)
        roots = from_triangle(support[:, :-p]).flatten(1)  # S, as [N, p * p]
        means = support[:, -p:]  # mu, [N, p]
        one_hot_targets = one_hot(targets, ways, support)  # [ways, N]

        w = support.new_zeros(ways, p, p)
        v = support.new_zeros(ways, p)
        bias = support.new_zeros(ways, 1)
        u = _identity_like(w).repeat(ways if self.rotation == "classwise" else 1, 1, 1)
        w_velocity, v_velocity, bias_velocity, u_velocity = map(torch.zeros_like, (w, v, bias, u))

        for _ in range(sgd.steps):
            # Eq. 8. S is symmetric, so tr(S U W_k) is the dot product of S and U W_k.
            logits = (u @ w).flatten(1) @ roots.T + v @ means.T + bias

            # The gradients of the mean cross-entropy.
            logits_gradient = (logits.softmax(0) - one_hot_targets) / len(support)
            uw_gradient = (logits_gradient @ roots).view_as(w)
            w_gradient = u.mT @ uw_gradient
            v_gradient = logits_gradient @ means

            if self.rotation is not None:
                u_gradient = (uw_gradient @ w.mT).sum_to_size(u.shape)  # a shared U gets the sum over the classes
                u_velocity = sgd.momentum * u_velocity + relative_gradient(u, u_gradient)
                u = landing_step(u, u_velocity, sgd.lr)
            sgd_step_(w, w_velocity, w_gradient, sgd)
            sgd_step_(v, v_velocity, v_gradient, sgd)
            if self.has_bias:
                sgd_step_(bias, bias_velocity, logits_gradient.sum(1, keepdim=True), sgd)

        uw = u @ w
        weight = torch.cat([to_triangle(uw + uw.mT) / 2, v], 1)  # only the symmetric part of U W_k counts
        return self.make_state(weight, bias[:, 0]) | {"rotation": u}


def sgd_step_(weight: Tensor, velocity: Tensor, gradient: Tensor, sgd: Sgd) -> None:
    """Take the step of `torch.optim.SGD`, in place."""
    velocity.mul_(sgd.momentum).add_(gradient).add_(weight, alpha=sgd.weight_decay)
    weight.sub_(velocity, alpha=sgd.lr)


# The landing algorithm (Ablin and Peyré, 2022), which keeps U nearly orthogonal without ever projecting it.

_ATTRACTION = 1.0  # lambda: how strongly U is pulled towards the orthogonal matrices
_SAFE_DISTANCE = 0.5  # epsilon: the largest |UU' - I| that a step may reach


def relative_gradient(u: Tensor, gradient: Tensor) -> Tensor:
    """Return psi = (G U' - U G') / 2, for U and its gradient G, both [..., p, p]."""
    product = gradient @ u.mT
    return (product - product.mT) / 2


def landing_step(u: Tensor, psi: Tensor, lr: float) -> Tensor:
    """Section 4.4: return U - eta F, for the field F = (psi + lambda (UU' - I)) U.

    `psi` is the relative gradient, or its momentum. The step size eta is the smallest of `lr`, 1 / (2 lambda), and
    Ablin and Peyré's safe step size. With the distance d = |UU' - I| and a = lambda d (1 - d), the safe size is

        (a + sqrt(a^2 + |F|^2 max(0, epsilon - d))) / |F|^2.
    """
    deviation = u @ u.mT - _identity_like(u)
    field = (psi + _ATTRACTION * deviation) @ u

    distance = torch.linalg.matrix_norm(deviation, keepdim=True)
    field_squared = torch.linalg.matrix_norm(field, keepdim=True).square()
    a = _ATTRACTION * distance * (1 - distance)
    root = (a.square() + field_squared * (_SAFE_DISTANCE - distance).clamp_min(0)).sqrt()
    safe_eta = (a + root) / (field_squared + 1e-7)
    safe_eta = safe_eta.nan_to_num(0)  # if |F|^2 overflows, take no step
    eta = safe_eta.clamp_max(min(lr, 1 / (2 * _ATTRACTION)))
    return u - eta * field


def _identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
