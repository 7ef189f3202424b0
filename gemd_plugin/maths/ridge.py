"""Kernel ridge regression on a weighted sum of kernels [..., P, N, N], each centred on the support.

`members` [..., N, ways] holds one-hot labels. Episodes of different sizes are padded with zeros, in the kernels too.
"""

import torch
from torch import Tensor

from gemd_plugin.maths.roots import trace

_USUAL_SIMILARITY = 0.05  # chosen on validation classes


def centred(kernels: Tensor, present: Tensor) -> Tensor:
    """Gram matrices [..., N, N] of the same vectors less their mean. `present` [..., N] is 0 at padding, else 1."""
    shares = present / present.sum(-1, keepdim=True)
    rows = kernels @ shares[..., None]
    return (kernels - rows - rows.mT + shares[..., None, :] @ rows) * (present[..., None] * present[..., None, :])


def combined(kernels: Tensor, weights: Tensor) -> Tensor:
    """K = sum_p w_p K_p."""
    return (weights[..., None, None] * kernels).sum(-3)


def regularised(kernels: Tensor, weights: Tensor, members: Tensor, penalty: float) -> Tensor:
    """K + lambda I, where lambda is `penalty` times K's mean diagonal."""
    kernel, count = combined(kernels, weights), members.sum((-2, -1))
    # The floor stands above the kernels' rounding, for a support of identical images.
    ridge = penalty * trace(kernel) / count + 1e-6 * count.sqrt()
    return kernel + torch.diag_embed(ridge[..., None].expand(kernel.shape[:-1]))


def centred_labels(members: Tensor) -> Tensor:
    """Each column less its mean over the images."""
    return members - members.sum(-1, keepdim=True) * members.sum(-2, keepdim=True) / members.sum((-2, -1), keepdim=True)


def evidence_weights(kernels: Tensor, weights: Tensor, members: Tensor, penalty: float, steps: int) -> Tensor:
    """Move `weights` [..., P] towards those under which a Gaussian process finds the labels Y most likely.

    The marginal likelihood is stationary where tr(A'K_p A) / tr(H K_p) is the same for every p, with
    H = (K + lambda I)^-1 and A = HY. Each step multiplies w_p by that ratio. A few steps keep
    something of the starting weights, which matters with few images.
    """
    labels = centred_labels(members)
    for _ in range(steps):
        inverse = torch.linalg.inv_ex(regularised(kernels, weights, members, penalty)).inverse
        coefficients = inverse @ labels
        explained = (kernels * (coefficients @ coefficients.mT)[..., None, :, :]).sum((-2, -1)).clamp_min(0)
        expected = (kernels * inverse[..., None, :, :]).sum((-2, -1)).clamp_min(0)
        weights = weights * (explained + 1e-9) / (expected + 1e-6)
        weights = weights / weights.sum(-1, keepdim=True)
    return weights


def class_similarity(kernel: Tensor, members: Tensor) -> Tensor:
    """The share [..., 1] of the squared distance between classes that is absent within them.

    A few images measure it badly, so this is its geometric mean with a usual value.
    """
    shots, count = members.sum(-2), members.sum((-2, -1))
    others = (members * (shots[..., None, :] - 1)).sum(-1)  # each image's classmates
    squares = kernel.diagonal(dim1=-2, dim2=-1)
    within = (squares * (others + 1)).sum(-1) - (members * (kernel @ members)).sum((-2, -1))
    between = count * squares.sum(-1) - within  # the centred kernel sums to zero
    pairs = others.sum(-1)
    ratio = within / pairs.clamp_min(1) * (count * (count - 1) - pairs) / (between.clamp_min(0) + 1e-6)
    return (_USUAL_SIMILARITY * (1 - ratio).clamp(_USUAL_SIMILARITY, 1)).sqrt()[..., None]


def common_scale(shots: Tensor, similarity: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The gain and offset [..., ways] that put the scores of classes with unequal `shots` [..., ways] on one scale.

    Take a model kernel that is 1 on the diagonal, s = `similarity` within a class and 0 elsewhere. Ridge regression
    with a free intercept then gives a new image of class j the score m_k + r_j ([j = k] - m_k) for class k, where
    r_k = s / (s + (1 - s + penalty) / shots_k) and m_k = r_k / sum r. So a class of few images scores low even for
    its own. The gain and offset give every class the same score for its own images, and on average for the others'.
    They apply to scores of centred labels, and are 1 and 0 where the shots are equal.
    """
    present = (shots > 0).to(shots.dtype)
    ways = present.sum(-1, keepdim=True)
    reliability = shots / (shots + (1 - similarity + penalty) / similarity)
    total = reliability.sum(-1, keepdim=True)
    intercept = reliability / total
    others = intercept * (1 - (total - reliability) / (ways - 1).clamp_min(1))
    lead = intercept + reliability * (1 - intercept) - others
    lead = torch.where(present * ways > 1, lead, 1)  # a single class has no lead
    usual = (lead * present).sum(-1, keepdim=True) / ways
    gain = usual / lead
    return gain, (gain * (shots / shots.sum(-1, keepdim=True) - others) - usual / ways) * (ways > 1)
