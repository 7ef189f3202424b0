"""The installable peers, called as `plain`'s heads are. Each raises ImportError where it is missing."""

import warnings

import numpy as np
import ot
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

from benchmarks import plain

_THREAD_POOLS = ThreadpoolController()


def pot_bures(support, targets, query):
    """POT's roots fail on singular covariances, so each gains 1e-6 of its trace on the diagonal."""

    def regular(means, covariances):
        ridge = 1e-6 * covariances.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
        return means, covariances + ridge * torch.eye(means.shape[1]).to(means)

    centres, spreads = regular(*(plain.class_means(values, targets) for values in plain.gaussians(support)))
    means, covariances = regular(*plain.gaussians(query))
    rows = [
        ot.gaussian.bures_wasserstein_distance(centres, mean, spreads, covariance).T
        for mean, covariance in zip(means.split(10), covariances.split(10), strict=True)
    ]
    return -torch.cat(rows).square()


def pot_sinkhorn(support, targets, query):
    def solve(cost, a, b):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # 50 iterations are the paper's, converged or not
            return ot.sinkhorn(a, b, cost, 0.03, numItermax=50, stopThr=0)

    return plain.deepemd(support, targets, query, solve)


def pot_batched(support, targets, query):
    prototypes, rows = plain.class_means(plain.positions(support), targets), []
    for nodes in plain.positions(query).split(10):
        problems = plain.emd_problems(nodes, prototypes)
        cosines, a, b = map(torch.stack, zip(*problems, strict=True))
        plan = ot.solve_batch(1 - cosines, reg=0.03, a=a, b=b, max_iter=50, tol=0, method="sinkhorn").plan
        rows.append(12.5 * (plan * cosines).sum((1, 2)).view(len(nodes), -1))
    return torch.cat(rows)


def scikit_fit(vectors, targets, c, tolerance=1e-4):
    units = F.normalize(vectors).cpu().numpy()
    with _THREAD_POOLS.limit(limits=1):  # at these sizes it is several times faster on one thread
        return LogisticRegression(C=c, max_iter=1000, tol=tolerance).fit(units, targets.cpu().numpy())


def scikit_logits(model, vectors):
    return torch.from_numpy(np.asarray(model.decision_function(F.normalize(vectors).cpu().numpy()))).to(vectors)


def scikit_rfs(support, targets, query):
    return scikit_logits(scikit_fit(support.mean((2, 3)), targets, 1.0), query.mean((2, 3)))


def scikit_stl(support, targets, query):
    return scikit_logits(scikit_fit(plain.bdc(support), targets, 2.0), plain.bdc(query))


def easyfsl_protonet(support, targets, query):
    from easyfsl.methods import PrototypicalNetworks

    method = PrototypicalNetworks(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()))
    method.process_support_set(support, targets)
    return -method(query).square()


def learn2learn_protonet(support, targets, query):
    from learn2learn.nn import PrototypicalClassifier

    return PrototypicalClassifier(support.mean((2, 3)), targets)(query.mean((2, 3)))
