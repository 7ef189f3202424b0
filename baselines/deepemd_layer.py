"""DeepEMD's structured fully connected layer: SGD moves the prototypes' nodes to lower the support's cross-entropy.

As in the paper's evaluation, each flow F counts as a constant. Let u_i be an image's `directions`, and call
m_j = sum_i F_ij u_i its "match" for a prototype's node v_j, which has lost its mean over the channels. Then

    logit = scale * sum_j m_j . v_j / |v_j|.

The gradient for v_j is the sum over the images of (probability - label) * scale * m_j / |v_j|, less its part along v_j.

Nearly all the work is in finding the matches, and they change only as the prototypes move. So the matches of one epoch
serve for later epochs too, until a prototype has moved too far. Such an epoch takes all its gradients at once.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gemd_plugin import budgets
from gemd_plugin.baselines.deepemd_metric import EarthMover, pair_cosines, pair_weights
from gemd_plugin.baselines.deepemd_solvers import FlowSolver, NetworkSimplex, Sinkhorn
from gemd_plugin.contract import State, Support
from gemd_plugin.heads.prototypes import StructuredClassifier
from gemd_plugin.heads.structured import Batch, Epoch, Group, StructuredLayer
from gemd_plugin.kernels.graphs import Replayed
from gemd_plugin.maths.roots import safe_divisor

MAX_MOVE = 0.04
"""How far a prototype may move, as a share of its norm, before it is matched again. Chosen on training classes."""


class StructuredFc(StructuredClassifier):
    metric: EarthMover

    def keeps_matches(self, episode: Support) -> bool:
        fits = episode.ways * episode.descriptions.numel() <= budgets.MATCHED_ELEMENTS
        return fits and _starts_warm(self.metric.solver)

    def group_key(self, episode: Support) -> Hashable:
        return super().group_key(episode), self.keeps_matches(episode)

    def step_cost(self, episode: Support) -> int:
        count, nodes, width = episode.descriptions.shape
        per_prototype = 4 * nodes * max(width, self.layer.batch_size * nodes)  # its nodes, or its flows to a batch
        kept = count * nodes * width * (episode.ways if self.keeps_matches(episode) else 1)
        return max(episode.ways * per_prototype, kept // 4)

    def train_(self, prototypes: State, group: Group) -> None:
        keeps_matches = self.keeps_matches(group.episodes[0])
        _Training(prototypes["prototypes"], group, self.layer, self.metric, keeps_matches).run()


def _starts_warm(solver: FlowSolver) -> bool:
    return isinstance(solver, Sinkhorn) and solver.warm_steps is not None


class _Training:
    """Trains `prototypes` [E, K, n, C] in place, for a group of E episodes with T images in all."""

    def __init__(
        self, prototypes: Tensor, group: Group, layer: StructuredLayer, metric: EarthMover, keeps_matches: bool
    ) -> None:
        self.prototypes, self.group, self.layer = prototypes, group, layer
        self.solver, self.scale = metric.solver, metric.scale
        self.velocities: State = {}
        images, (_, ways, nodes, width) = len(group.descriptions), prototypes.shape
        self.matches = prototypes.new_empty(images, ways, nodes, width) if keeps_matches else None
        self.scalings = prototypes.new_ones(images, ways, nodes)  # where Sinkhorn has ended, for each pair

        counts = [len(episode.targets) for episode in group.episodes]
        self.rows = [slice(end - count, end) for end, count in zip(accumulate(counts), counts, strict=True)]
        # For each image [T, K]: minus infinity for the classes that its episode lacks.
        present = [classes.expand(count, -1) for classes, count in zip(group.present, counts, strict=True)]
        self.padding = torch.cat(present).to(prototypes).log()
        self.one_over_width = prototypes.new_full((width,), 1 / width)
        self.epsilon = 1e-16 / width  # the floor of `unit_norm`, as a variance
        self._graph: Replayed | None = None

    def run(self) -> None:
        try:
            self._run_epochs()
        finally:
            self._graph = None  # it refers to this object, so the matches would stay until the garbage collector runs

    def _run_epochs(self) -> None:
        is_due = [True] * len(self.prototypes)
        matched_at = self.prototypes.clone()
        for epoch in self.layer.shuffled_epochs(self.group):
            before = self.prototypes.clone()
            due = [index for index, needs_matching in enumerate(is_due) if needs_matching]
            if all(is_due):
                self._match_all(epoch)
            elif due:
                self._match_some(epoch, due)
            for index, needs_matching in enumerate(is_due):
                if needs_matching:
                    matched_at[index] = before[index]
                else:
                    self._reuse_matches(epoch, index)
            if self.matches is not None:
                is_due = self._will_be_far(matched_at, before)

    def _will_be_far(self, matched_at: Tensor, before: Tensor) -> list[bool]:
        """For each episode: whether one more epoch like the last could take a prototype beyond `MAX_MOVE`."""
        now = self.prototypes
        distance = (now - matched_at).norm(dim=(2, 3)) + (now - before).norm(dim=(2, 3))
        share = distance / safe_divisor((now - now.mean(3, keepdim=True)).norm(dim=(2, 3)))
        return [not is_near for is_near in (share <= MAX_MOVE).all(1).cpu()]

    # An epoch that finds the flows in every step, as the paper does.

    def _match_all(self, epoch: Epoch) -> None:
        def take_steps(images: Tensor) -> None:
            batches = epoch._replace(images=images).batches()
            self.layer.take_steps_({"nodes": self.prototypes}, self.velocities, self._step_gradient, batches)

        if epoch.number == 0 or isinstance(self.solver, NetworkSimplex):  # that solver runs on the CPU
            take_steps(epoch.images)
            return
        # From here on, epochs differ only in the order of their images. So a GPU can replay one of them.
        self._graph = self._graph or Replayed(take_steps, [self.prototypes, self.velocities["nodes"], self.scalings])
        self._graph(epoch.images)

    def _match_some(self, epoch: Epoch, due: list[int]) -> None:
        state, velocities = {"nodes": self.prototypes[due]}, {"nodes": self.velocities["nodes"][due]}
        self.layer.take_steps_(state, velocities, self._step_gradient, epoch.only(due).batches())
        self.prototypes[due], self.velocities["nodes"][due] = state["nodes"], velocities["nodes"]

    def _step_gradient(self, state: State, batch: Batch) -> Sequence[Tensor]:
        """The gradient [A, K, n, C] for A episodes, with b images each."""
        prototypes = state["nodes"]
        _, ways, nodes, width = prototypes.shape
        rows = batch.images.flatten()
        images = self.group.descriptions.index_select(0, rows).unflatten(0, batch.images.shape)
        sources, targets = pair_weights(images, prototypes)

        # Layer normalisation gives `directions` in one pass. The images' get the length 1 / sqrt(C) and the
        # prototypes' sqrt(C), so their products are still cosines.
        images = torch.layer_norm(images, [width], self.one_over_width, eps=self.epsilon)
        directions, inverse_spreads = self._directions(prototypes)
        flows = self._flows(pair_cosines(images, directions), sources.flatten(0, -2), targets.flatten(0, -2), batch)

        flows = flows.view(len(rows), ways, nodes, nodes).mT.flatten(1, 2)  # [A b, K n, n]
        matches = torch.bmm(flows, images.flatten(0, 1)).view(len(rows), ways, nodes, width)
        if self.matches is not None:
            self.matches.index_copy_(0, rows, matches)
        matches = matches.unflatten(0, batch.images.shape)
        return [self._gradients(directions, inverse_spreads, matches, batch.images, batch.shares)[:, :, 0]]

    def _flows(self, cosines: Tensor, sources: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        if not _starts_warm(self.solver):
            return self.solver.flow(cosines, sources, targets)
        assert isinstance(self.solver, Sinkhorn)
        start = self.scalings[batch.images]
        flows, end = self.solver.flow_from(start.flatten(0, 2), cosines, sources, targets, is_warm=batch.epoch > 0)
        self.scalings[batch.images] = end.view(start.shape)
        return flows

    # An epoch that keeps the matches.

    def _reuse_matches(self, epoch: Epoch, index: int) -> None:
        """Take all steps of one episode's epoch at once. Momentum is linear, so their sum has a closed form."""
        assert self.matches is not None and not self.layer.weight_decay
        layer, rows, count = self.layer, self.rows[index], epoch.counts[index]
        prototypes, velocity = self.prototypes[index], self.velocities["nodes"][index]
        steps = -(-count // epoch.batch_size)
        coasting = sum(layer.momentum**step for step in range(1, steps + 1))  # how often the velocity is yet added

        # An image's gradient is in all the steps from its own to the last, and a part of it stays in the velocity.
        slots = epoch.images[index, :count].argsort()
        later_steps = (steps - 1 - slots // epoch.batch_size).to(prototypes)
        in_velocity = layer.momentum**later_steps
        in_steps = (1 - layer.momentum * in_velocity) / (1 - layer.momentum)
        weights = torch.stack([in_steps, in_velocity], 1) * epoch.shares[index, slots] * (1 - layer.dampening)

        # The gradients are taken where the velocity will have carried the prototypes by the middle of the epoch.
        halfway = prototypes.add(velocity, alpha=-layer.lr * coasting / 2)
        gradients = self._gradients(*self._directions(halfway[None]), self.matches[None, rows], rows, weights[None])
        for_steps, for_velocity = gradients[0].unbind(1)
        prototypes.sub_(for_steps.add_(velocity, alpha=coasting), alpha=layer.lr)
        velocity.mul_(layer.momentum**steps).add_(for_velocity)

    # The equations at the top of this file.

    def _directions(self, prototypes: Tensor) -> tuple[Tensor, Tensor]:
        """Return sqrt(C) v_j / |v_j| and sqrt(C) / |v_j|, as [A, K, n, C] and [A, K, n, 1]."""
        directions, _, inverse = torch.native_layer_norm(prototypes, prototypes.shape[-1:], None, None, self.epsilon)
        return directions, inverse

    def _gradients(
        self, directions: Tensor, inverse_spreads: Tensor, matches: Tensor, rows: Tensor | slice, weights: Tensor
    ) -> Tensor:
        """Return S weighted sums [A, K, S, n, C] of the gradients of b images.

        Args:
            matches: [A, b, K, n, C].
            rows: The images' rows in the group, [A, b].
            weights: Each image's weight in each sum, [A, b, S].
        """
        nodes, width = directions.shape[2:]
        by_class = matches.flatten(3).transpose(1, 2)  # [A, K, b, n C]
        similarities = (directions.flatten(2)[:, :, None] @ by_class.mT)[:, :, 0].mT  # [A, b, K]
        residuals = (self.scale * similarities + self.padding[rows]).softmax(2) - self.group.onehot[rows]
        factors = self.scale * residuals.mT[:, :, None] * weights.mT[:, None]  # [A, K, S, b]
        pulls = (factors @ by_class).unflatten(3, (nodes, width))
        directions = directions[:, :, None]
        along = (pulls * directions).sum(4, keepdim=True)
        return pulls.addcmul_(directions, along, value=-1 / width).mul_(inverse_spreads[:, :, None])
