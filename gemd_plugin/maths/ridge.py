"""Kernel ridge regression on a weighted sum of P kernels, for GEMD-multi.

`kernels` is [..., P, N, N], each centred on the support, and `weights` is [..., P]. `members` [..., N, ways] holds the
one-hot labels. Episodes of different sizes are padded with zeros, in both `kernels` and `members`.
"""

import torch
from torch import Tensor

from gemd_plugin.maths.roots import trace

_USUAL_SIMILARITY = 0.05  # chosen on validation classes


def centred(kernels: Tensor, present: Tensor) -> Tensor:
    """Turn Gram matrices [..., N, N] into those of the same vectors minus their mean.

    `present` [..., N] is 1 for a real image and 0 for padding.
    """
    shares = present / present.sum(-1, keepdim=True)
    row_means = kernels @ shares[..., None]
    grand_mean = shares[..., None, :] @ row_means
    return (kernels - row_means - row_means.mT + grand_mean) * (present[..., None] * present[..., None, :])


def combined(kernels: Tensor, weights: Tensor) -> Tensor:
    """Return K = sum_p w_p K_p."""
    return (weights[..., None, None] * kernels).sum(-3)


def regularised(kernels: Tensor, weights: Tensor, members: Tensor, penalty: float) -> Tensor:
    """Return K + lambda I, where lambda is `penalty` times the mean of K's diagonal."""
    kernel = combined(kernels, weights)
    count = members.sum((-2, -1))
    # A support of identical images has K = 0 up to rounding. The second term is larger than that rounding.
    ridge = penalty * trace(kernel) / count + 1e-6 * count.sqrt()
    return kernel + torch.diag_embed(ridge[..., None].expand(kernel.shape[:-1]))


def centred_labels(members: Tensor) -> Tensor:
    """Subtract from each class's column its mean over the real images."""
    present = members.sum(-1, keepdim=True)
    shots = members.sum(-2, keepdim=True)
    return members - present * shots / members.sum((-2, -1), keepdim=True)


def evidence_weights(kernels: Tensor, weights: Tensor, members: Tensor, penalty: float, steps: int) -> Tensor:
    """Move `weights` [..., P] towards those under which a Gaussian process finds the labels Y most likely.

    The marginal likelihood is stationary where tr(A'K_p A) / tr(H K_p) is the same for every p, with
    H = (K + lambda I)^-1 and A = HY. Each step multiplies w_p by that ratio. After only a few steps the starting
    weights still count, which helps where there are few images.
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
    """Estimate how alike the images of a class are, [..., 1]: 1 - (distance within classes) / (distance between them).

    Both are mean squared distances. A few images measure this badly, so the result is the geometric mean of the
    measured value and a usual one.
    """
    shots = members.sum(-2)
    count = members.sum((-2, -1))
    classmates = (members * (shots[..., None, :] - 1)).sum(-1)  # for each image
    pairs_within = classmates.sum(-1)
    pairs_between = count * (count - 1) - pairs_within

    # Half the summed squared distances. The total is so simple because a centred kernel sums to zero.
    squared_norms = kernel.diagonal(dim1=-2, dim2=-1)
    within = (squared_norms * (classmates + 1)).sum(-1) - (members * (kernel @ members)).sum((-2, -1))
    between = count * squared_norms.sum(-1) - within
    ratio = within / pairs_within.clamp_min(1) * pairs_between / (between.clamp_min(0) + 1e-6)
    return (_USUAL_SIMILARITY * (1 - ratio).clamp(_USUAL_SIMILARITY, 1)).sqrt()[..., None]


def common_scale(shots: Tensor, similarity: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Return a gain and an offset [..., ways] that put classes with unequal `shots` [..., ways] on one scale.

    They come from a model problem, whose kernel is 1 on the diagonal, s = `similarity` within a class, and 0 elsewhere.
    There, ridge regression with a free intercept gives a new image of class j this score for class k:

        m_k + r_j ([j = k] - m_k),    r_k = s / (s + (1 - s + penalty) / shots_k),    m_k = r_k / sum r

    So a class with few shots scores low even on its true images. After the gain and the offset, all classes score the
    same on their true images, and on average the same on other images. Both apply to a regression on centred labels.
    With equal shots the gain is 1 and the offset is 0.
    """
    present = (shots > 0).to(shots.dtype)
    ways = present.sum(-1, keepdim=True)
    reliability = shots / (shots + (1 - similarity + penalty) / similarity)  # r
    total = reliability.sum(-1, keepdim=True)
    intercept = reliability / total  # m
    true_score = intercept + reliability * (1 - intercept)
    other_score = intercept * (1 - (total - reliability) / (ways - 1).clamp_min(1))
    lead = torch.where(present * ways > 1, true_score - other_score, 1)  # a padded or a single class has no lead
    mean_lead = (lead * present).sum(-1, keepdim=True) / ways
    gain = mean_lead / lead
    offset = gain * (shots / shots.sum(-1, keepdim=True) - other_score) - mean_lead / ways
    return gain, offset * (ways > 1)
