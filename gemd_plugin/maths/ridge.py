"""Kernel ridge regression on a weighted sum of P kernels, for GEMD-multi.

`kernels` is [..., P, N, N], each centred on the support, and `weights` is [..., P]. `members` [..., N, ways] holds the
one-hot labels. Episodes of different sizes are padded with zeros, in both `kernels` and `members`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.maths.roots import trace

# Chosen on training and validation classes.
_USUAL_SIMILARITY = 0.05
_LOGIT_DEVIATION = 2.0  # of the leave-one-out logits
_CAUTION = 0.5  # the factor on their loss: the predictions share their images, so they are not independent evidence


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


def spreads(kernels: Tensor) -> Tensor:
    """Return each kernel's trace, [..., P]. It is never zero."""
    return trace(kernels) + 1e-6


def spread_divisors(kernels: Tensor, members: Tensor) -> Tensor:
    """Like `spreads`, but large enough to divide by: a kernel that holds only rounding errors must not be magnified."""
    return trace(kernels) + 0.005 * members.sum((-2, -1))[..., None]


def regularised(kernel: Tensor, members: Tensor, penalty: float) -> Tensor:
    """Return K + lambda I, where lambda is `penalty` times the mean of K's diagonal."""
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
        inverse = torch.linalg.inv_ex(regularised(combined(kernels, weights), members, penalty)).inverse
        coefficients = inverse @ labels
        explained = (kernels * (coefficients @ coefficients.mT)[..., None, :, :]).sum((-2, -1)).clamp_min(0)
        expected = (kernels * inverse[..., None, :, :]).sum((-2, -1)).clamp_min(0)
        weights = weights * (explained + 1e-9) / (expected + 1e-6)
        weights = weights / weights.sum(-1, keepdim=True)
    return weights


def leave_one_out_logits(kernel: Tensor, members: Tensor, penalty: float) -> Tensor:
    """Predict each image's labels [..., N, ways] by ridge regression with a free intercept on all other images.

    That is Y - HY / diag(H), where H is (K + lambda I)^-1, centred. Padding gets zeros.
    """
    present = members.sum(-1)
    precision = centred(torch.linalg.inv_ex(regularised(kernel, members, penalty)).inverse, present)
    diagonal = precision.diagonal(dim1=-2, dim2=-1)[..., None]
    return members - precision @ members / torch.where(diagonal > 1e-12, diagonal, 1)  # 0 for padding or one image


def leave_one_out_loss(kernel: Tensor, members: Tensor, penalty: float) -> Tensor:
    """Return the summed cross-entropy [...] of the `leave_one_out_logits`, scaled to a fixed deviation.

    The other images' mean label is subtracted from the logits. It favours large classes, and it is against the held-out
    image's class, which is one image short. Kernels of low rank would win, since their logits are large beside it.

    A class's only image is not tested, because no other image can predict it. If that leaves one class, none is tested:
    a kernel that always names this class would win.
    """
    shots = members.sum(-2, keepdim=True)
    is_class, has_classmates = shots > 0, shots > 1
    tested = members * has_classmates * (has_classmates.sum(-1, keepdim=True) > 1)
    counted = tested.sum(-1, keepdim=True) * is_class
    mean_of_others = (shots - members) / (shots.sum(-1, keepdim=True) - 1).clamp_min(1)
    logits = leave_one_out_logits(kernel, members, penalty) - mean_of_others
    logits = logits - logits.sum(-1, keepdim=True) / is_class.sum(-1, keepdim=True)
    entries = counted.sum((-2, -1), keepdim=True).clamp_min(1)
    variance = (counted * logits.square()).sum((-2, -1), keepdim=True) / entries
    logits = logits * _LOGIT_DEVIATION * (variance + 1e-12).rsqrt()
    return -(tested * logits.masked_fill(~is_class, -1e9).log_softmax(-1)).sum((-2, -1))


def leave_one_out_weights(kernels: Tensor, weights: Tensor, members: Tensor, penalty: float, steps: int) -> Tensor:
    """Move `weights` [E, P] towards the kernels [E, P, N, N] that predict held-out images best.

    Each step compares P + 1 candidates: the weights as they are, and for each kernel the weights in which it gets half
    of the weighted spread in addition. The new weights are the candidates' posterior mean. The prior gives one half to
    the first candidate, and the likelihood is exp(-loss / 2). So weights move far only on clear evidence, which
    minimising the loss would not ensure at two images a class.
    """
    parts, count = kernels.shape[1:3]
    divisors = spread_divisors(kernels, members)
    one_part = torch.eye(parts, dtype=weights.dtype, device=weights.device)
    log_prior = F.pad(weights.new_full((parts,), -math.log(parts)), (1, 0))
    shares = F.normalize(weights * divisors, p=1)
    for _ in range(steps):
        candidates = torch.cat([shares[:, None], (shares[:, None] + one_part) / 2], 1)  # [E, P + 1, P]
        candidate_weights = F.normalize(candidates / divisors[:, None], p=1, dim=2)
        candidate_kernels = (candidate_weights @ kernels.flatten(2)).unflatten(2, (count, count))
        losses = leave_one_out_loss(candidate_kernels, members[:, None], penalty)
        posterior = (log_prior - _CAUTION * losses).softmax(1)
        shares = (posterior[..., None] * candidates).sum(1)
    return F.normalize(shares / divisors, p=1)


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
