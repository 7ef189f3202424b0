"""Each paper's formulas, written plainly: the benchmarks' baselines and the tests' oracles.

Nothing here uses gemd_plugin. Every head takes (support maps, targets 0..K-1, query maps) and gives logits.
"""

import math

import torch
import torch.nn.functional as F


def positions(maps):
    return maps.flatten(2).mT


def class_means(values, targets):
    return torch.stack([values[targets == k].mean(0) for k in targets.unique()])


def gaussians(maps):
    features = positions(maps)
    centred = features - features.mean(1, keepdim=True)
    return features.mean(1), centred.mT @ centred / features.shape[1]


def newton_schulz(matrices, iterations):
    identity = torch.eye(matrices.shape[-1]).to(matrices)
    trace = matrices.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    y, z = matrices / trace, identity
    for _ in range(iterations):
        t = (3 * identity - z @ y) / 2
        y, z = y @ t, t @ z
    return y * trace.sqrt()


def gemd_t(support, targets, query, steps=600, lr=0.01, classwise=False, with_rotation=False):
    """Eq. 8 by SGD and landing. U is folded into W once a step, and the gradients are written out."""
    (means, covariances), ways = gaussians(support), len(targets.unique())
    roots, p = newton_schulz(covariances, 5).flatten(1), means.shape[1]
    identity, onehot = torch.eye(p).to(means), F.one_hot(targets).to(means)
    w, v = means.new_zeros(ways, p, p), means.new_zeros(ways, p)
    u = identity.repeat(ways if classwise else 1, 1, 1)
    optimizer, momentum = torch.optim.SGD([w, v], lr=lr, momentum=0.9, weight_decay=5e-4), 0
    for _ in range(steps):
        residual = ((roots @ (u @ w).flatten(1).T + means @ v.T).softmax(1) - onehot) / len(targets)
        pulled = (residual.T @ roots).view(ways, p, p)
        w.grad, v.grad = u.mT @ pulled, residual.T @ means
        for_u = pulled @ w.mT if classwise else (pulled @ w.mT).sum(0)
        momentum = 0.9 * momentum + (for_u @ u.mT - u @ for_u.mT) / 2
        u = u - lr * (momentum + u @ u.mT - identity) @ u
        optimizer.step()
    means, covariances = gaussians(query)
    logits = newton_schulz(covariances, 5).flatten(1) @ (u @ w).flatten(1).T + means @ v.T
    return (logits, u) if with_rotation else logits


def gaussian_emd(query, means, covariances, iterations=10):
    """Eq. 4, [Q, K], with Newton-Schulz on each pair's product."""
    rows = []
    for mean, covariance in zip(*gaussians(query), strict=True):
        matrices = covariance + covariances - 2 * newton_schulz(covariance @ covariances, iterations)
        rows.append(matrices.diagonal(dim1=1, dim2=2).sum(1) + (mean - means).square().sum(1))
    return torch.stack(rows)


def gemd_m(support, targets, query, epochs=0):
    """With `epochs`, the structured layer on a factor of each covariance, in batches of 64 in the given order."""
    means, covariances = (class_means(values, targets) for values in gaussians(support))
    if epochs:
        values, vectors = torch.linalg.eigh(covariances.double())
        factors = (vectors * values.clamp_min(0).sqrt()[:, None] @ vectors.mT).to(means).requires_grad_()
        optimizer = torch.optim.SGD([means.requires_grad_(), factors], lr=1e-3, momentum=0.9, weight_decay=1e-4)
        with torch.enable_grad():
            for _ in range(epochs):
                for images, labels in zip(support.split(64), targets.split(64), strict=True):
                    optimizer.zero_grad()
                    for image, label in zip(images, labels, strict=True):  # one graph at a time fits in memory
                        logits = -gaussian_emd(image[None], means, factors @ factors.mT)
                        (F.cross_entropy(logits, label[None]) / len(images)).backward()
                    optimizer.step()
        means, covariances = means.detach(), (factors @ factors.mT).detach()
    return -gaussian_emd(query, means, covariances)


def nearest_mean(support, targets, query):
    return torch.stack([-(query - mean).square().sum(1) for mean in class_means(support, targets)], 1)


def protonet(support, targets, query):
    return nearest_mean(support.mean((2, 3)), targets, query.mean((2, 3)))


def bdc(maps):
    channels = maps.flatten(2)
    squared = torch.cdist(channels, channels).square() * (1 - torch.eye(maps.shape[1]).to(maps))
    d = (squared / (2 * channels.shape[2]) + 1e-5).sqrt()
    centred = d - d.mean(1, keepdim=True) - d.mean(2, keepdim=True) + d.mean((1, 2), keepdim=True)
    rows, columns = torch.triu_indices(maps.shape[1], maps.shape[1])
    return centred[:, rows, columns]


def deepbdc(support, targets, query):
    return nearest_mean(bdc(support), targets, bdc(query))


def covnet(support, targets, query):
    def describe(maps):
        moment = maps.flatten(2) @ positions(maps) / maps[0, 0].numel()
        return (moment.sign() * (moment.abs() + 1e-5).sqrt()).flatten(1)

    return nearest_mean(describe(support), targets, describe(query))


def logistic(support, targets, query, c):
    """L-BFGS on the weights themselves."""
    support, query = F.normalize(support), F.normalize(query)
    layer = torch.nn.Linear(support.shape[1], len(targets.unique())).to(support)
    for parameter in layer.parameters():
        parameter.data.zero_()
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=1000, line_search_fn="strong_wolfe")

    def objective():
        optimizer.zero_grad()
        loss = c * F.cross_entropy(layer(support), targets, reduction="sum") + layer.weight.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(objective)
    return layer(query).detach()


def rfs(support, targets, query):
    return logistic(support.mean((2, 3)), targets, query.mean((2, 3)), 1.0)


def deepbdc_stl(support, targets, query):
    return logistic(bdc(support), targets, bdc(query), 2.0)


def emd_problems(query, prototypes):
    """For nodes [Q, n, C] and [K, m, C]: each pair's cosines and both its weights, query by query."""
    units = F.normalize(prototypes - prototypes.mean(2, keepdim=True), dim=2)
    for nodes in query:
        a = (prototypes.mean(1) @ nodes.T).relu() + 1e-3 + 1e-5
        b = (prototypes @ nodes.mean(0)).relu() + 1e-3 + 1e-5
        cosines = F.normalize(nodes - nodes.mean(1, keepdim=True)) @ units.mT
        yield from zip(cosines, F.normalize(a, p=1).detach(), F.normalize(b, p=1).detach(), strict=True)


def sinkhorn(cost, a, b):
    kernel, u = (-cost / 0.03).exp(), torch.ones_like(a)
    for _ in range(50):
        v = b / (u @ kernel)
        u = a / (kernel @ v)
    return u[:, None] * kernel * v


def emd_logits(prototypes, query, solve=sinkhorn):
    """One pair at a time, for nodes [K, n, C] and [Q, n, C]. The flows are constants."""
    logits = [12.5 * (solve(1 - s.detach(), a, b) * s).sum() for s, a, b in emd_problems(query, prototypes)]
    return torch.stack(logits).view(len(query), -1)


def deepemd(support, targets, query, solve=sinkhorn, batches=()):
    """The structured layer takes one step on each of `batches`."""
    nodes = positions(support)
    prototypes = class_means(nodes, targets).requires_grad_()
    optimizer = torch.optim.SGD([prototypes], lr=100, momentum=0.9, dampening=0.9)
    with torch.enable_grad():
        for batch in batches:
            optimizer.zero_grad()
            F.cross_entropy(emd_logits(prototypes, nodes[batch], solve), targets[batch]).backward()
            optimizer.step()
    return emd_logits(prototypes.detach(), positions(query), solve)


def normal(features):
    features = features.double()
    covariance = features.T.cov() + 0.01 * torch.eye(features.shape[1]).to(features)
    return torch.distributions.MultivariateNormal(features.mean(0), covariance)


def by_divergence(divergence, support, targets, query):
    classes = [normal(positions(support[targets == k]).flatten(0, 1)) for k in targets.unique()]
    rows = [torch.stack([-divergence(x, y) for y in classes]) for x in map(normal, positions(query))]
    return torch.stack(rows).to(query)


def adm(support, targets, query):
    return by_divergence(torch.distributions.kl_divergence, support, targets, query)


def gjsd(support, targets, query, alpha=0.9, dual=False):
    def divergence(x, y):
        precisions = (1 - alpha) * x.precision_matrix, alpha * y.precision_matrix
        covariance = torch.linalg.inv(sum(precisions))
        mean = covariance @ (precisions[0] @ x.mean + precisions[1] @ y.mean)
        middle = torch.distributions.MultivariateNormal(mean, (covariance + covariance.T) / 2)
        to_x, to_y = (torch.distributions.kl_divergence(*((middle, z) if dual else (z, middle))) for z in (x, y))
        return (1 - alpha) * to_x + alpha * to_y

    return by_divergence(divergence, support, targets, query)


def frn(support, targets, query):
    width, columns = support.shape[1], []
    query = positions(query) / math.sqrt(width)
    for k in targets.unique():
        features = positions(support[targets == k]).flatten(0, 1) / math.sqrt(width)
        scatter = features.T @ features
        ridge = (len(features) / width + 1e-6) * torch.eye(width).to(scatter)
        columns.append(-(query @ torch.linalg.solve(scatter + ridge, scatter) - query).square().sum(2).mean(1))
    return torch.stack(columns, 1)
