"""Confidence intervals for an accuracy."""

import numpy as np
from scipy.stats import beta


def binomial_interval(share: float, count: float) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval for a `share` of `count` trials. `count` need not be a whole number."""
    right, wrong = share * count, (1 - share) * count
    low = beta.ppf(0.025, right, wrong + 1) if right else 0
    high = beta.ppf(0.975, right + 1, wrong) if wrong else 1
    return float(low), float(high)


def balanced_interval(recalls: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Return a 95% interval for the mean p of K recalls p_k, which were measured on n_k photos each.

    It is the binomial interval at an effective number of photos, the smaller of K^2 / sum(1 / n_k) and
    p (1 - p) / var(p), where var(p) = sum(p_k (1 - p_k) / n_k) / K^2.
    """
    shrunk = (recalls * sizes + 0.5) / (sizes + 1)  # otherwise a small class without a mistake would seem certain
    by_sizes = 1 / (1 / sizes).sum()
    by_variance = shrunk.mean() * (1 - shrunk.mean()) / (shrunk * (1 - shrunk) / sizes).sum()
    return binomial_interval(float(recalls.mean()), len(sizes) ** 2 * min(by_sizes, by_variance))
