"""Prioritised sampling for learners that share one replay but each have their own priorities."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agilerl.data.replay import BatchRequest, Indices, ReplayStorage, refuse_beyond_memory
from agilerl.errors import UsageError, integer
from agilerl.protocols import State

_LEAST, _MOST = 1e-100, 1e100
"""Priorities are kept between these, so that zero means unfilled and every ratio is finite."""


class PrioritizedSampler:
    """Draws each learner's rows from `storage` in proportion to its latest errors on them.

    A learner's draws depend neither on the others nor on padding.
    """

    def __init__(self, storage: ReplayStorage, learners: int) -> None:
        self._storage = storage
        self.priorities = Priorities(learners, storage.max_size)
        self.added = 0
        """The storage's counter when its rows were last given their first priorities."""
        self._last: tuple[Indices, Sequence[BatchRequest]] | None = None

    def sample_indices(
        self, requests: Sequence[BatchRequest], width: int, betas: Sequence[float]
    ) -> tuple[Indices, NDArray[np.float32]]:
        """Stratified draws and their importance weights, both [batches, learners, width]."""
        self.priorities.add(self._storage.indices_since(self.added))
        self.added = self._storage.counter
        batches = max(request.batches for request in requests)
        quantiles = np.zeros((len(requests), batches, width))
        for part, (rng, count, size) in zip(quantiles, requests, strict=True):
            part[:count, :size] = (np.arange(size) + rng.random((count, size))) / size
            part[:, size:] = part[:, :1]  # padding must not change a batch's largest weight
        indices, probabilities = self.priorities.draw(quantiles)
        self._last = indices, requests
        weights = importance(probabilities, np.array(betas)[:, None, None])
        return indices.swapaxes(0, 1).copy(), weights.swapaxes(0, 1).copy()

    @property
    def awaits_errors(self) -> bool:
        return self._last is not None

    def update(self, errors: NDArray[np.float32], alphas: Sequence[float]) -> None:
        """Turn the errors on the last sample into priorities.

        They are [learners, batches, width], and each learner's latest batches come last.
        """
        assert self._last is not None
        (indices, requests), self._last, changes = self._last, None, []
        for i, ((_, count, size), alpha) in enumerate(zip(requests, alphas, strict=True)):
            values = np.maximum(errors[i, errors.shape[1] - count :, :size].ravel(), 1e-8) ** alpha
            changes.append((np.full(len(values), i), indices[i, :count, :size].ravel(), values))
        self.priorities.update(*map(np.concatenate, zip(*changes, strict=True)))


class Priorities:
    """A sum tree for each learner.

    Each level is one flat array, [learners * width], so node i has the children 2i and 2i + 1
    whoever owns it. A sum is always recomputed from its children: it never drifts, and the leaves
    alone are the state.
    """

    _filled: int
    _largest: NDArray[np.float64]

    def __init__(self, learners: int, capacity: int) -> None:
        self.capacity = integer("capacity", capacity)
        self._depth = (self.capacity - 1).bit_length()
        self._clear(integer("learners", learners))

    def add(self, rows: ArrayLike) -> None:
        """Give new rows each learner's largest priority so far, which begins at 1."""
        rows = self._checked("rows", rows, self.capacity)
        if rows.size:
            self._filled = max(self._filled, int(rows.max()) + 1)
            self._leaves[:, rows] = self._largest[:, None]
            # Two sibling leaves share all their sums, so one of each pair is enough.
            pairs = np.unique(rows & ~1)
            self._repair(((np.arange(self.learners)[:, None] << self._depth) + pairs).ravel())

    def draw(self, uniforms: ArrayLike) -> tuple[Indices, NDArray[np.float64]]:
        """The rows at these quantiles, [learners, ..., batch], and the chance of drawing each."""
        uniforms = np.asarray(uniforms)
        if not self._filled:
            raise UsageError("Cannot sample from an empty replay buffer.")
        if uniforms.shape[:1] != (self.learners,):
            raise UsageError(f"Expected draws for {self.learners} learners, not {uniforms.shape}.")
        totals = self._levels[0][:, None]
        mass = (uniforms.reshape(self.learners, -1) * totals).ravel()
        nodes = np.arange(self.learners).repeat(len(mass) // self.learners)
        for level in self._levels[1:]:
            nodes += nodes
            left = level.take(nodes)
            right = mass >= left
            left *= right
            mass -= left
            nodes += right
        values, rows = self._levels[-1].take(nodes), nodes & ((1 << self._depth) - 1)
        if not values.all():  # rounding led past the last filled row of a subtree
            filled, lost = self._leaves[0].nonzero()[0], values == 0
            rows[lost] = filled[filled.searchsorted(rows[lost]) - 1]
            values[lost] = self._leaves[nodes[lost] >> self._depth, rows[lost]]
        probabilities = values.reshape(self.learners, -1) / totals
        return rows.reshape(uniforms.shape), probabilities.reshape(uniforms.shape)

    def update(self, learner_index: ArrayLike, rows: ArrayLike, values: ArrayLike) -> None:
        """Set priorities that are already raised to alpha. Of duplicates the last one wins.

        Values that are not finite, and rows that were never added, are passed over.
        """
        owners = self._checked("learner_index", learner_index, self.learners)
        rows, values = self._checked("rows", rows, self.capacity), np.ravel(values).astype(float)
        if not len(owners) == len(rows) == len(values):
            lengths = f"{len(owners)}, {len(rows)} and {len(values)}"
            raise UsageError(f"learner_index, rows and values need one length, not {lengths}.")
        leaves, nodes = self._levels[-1], (owners << self._depth) + rows
        valid = np.isfinite(values) & (leaves.take(nodes) > 0)
        nodes = nodes[valid]
        leaves[nodes] = values[valid].clip(_LEAST, _MOST)
        np.maximum.at(self._largest, owners[valid], leaves.take(nodes))
        self._repair(nodes)

    def inherit(self, parents: Sequence[int]) -> None:
        """Make learner i a copy of learner `parents[i]`. Their number may change."""
        sources = self._checked("parents", parents, self.learners)
        if len(sources) != self.learners:
            self.load_state_dict({key: value[sources] for key, value in self.state_dict().items()})
            return
        copies = (sources != np.arange(self.learners)).nonzero()[0]
        for table in self._filled_levels():
            table[copies] = table[sources[copies]]
        self._largest = self._largest[sources]

    def state_dict(self) -> State:
        return {"values": self._leaves[:, : self._filled].copy(), "largest": self._largest.copy()}

    def load_state_dict(self, state: State) -> None:
        learners, filled = state["values"].shape
        if filled > self.capacity:
            raise UsageError(f"{filled:,} saved priorities exceed the room for {self.capacity:,}.")
        self._clear(learners)
        self._filled, self._largest = filled, state["largest"].copy()
        self._leaves[:, :filled] = state["values"]
        tables = self._filled_levels()
        for depth in reversed(range(self._depth)):
            below = self._levels[depth + 1].reshape(learners, -1)[:, : 2 * tables[depth].shape[1]]
            tables[depth][:] = below[:, ::2] + below[:, 1::2]

    def _clear(self, learners: int) -> None:
        what = f"Keeping {learners:,} x {self.capacity:,} replay priorities"
        refuse_beyond_memory(what, 16 * learners * self.capacity, "Lower max_size.")
        self.learners, self._filled, self._largest = learners, 0, np.ones(learners)
        self._levels = [np.zeros(learners << depth) for depth in range(self._depth + 1)]

    @property
    def _leaves(self) -> NDArray[np.float64]:
        return self._levels[-1].reshape(self.learners, -1)

    def _filled_levels(self) -> list[NDArray[np.float64]]:
        """Views, [learners, nodes], of the part of each level that lies above filled rows."""
        return [
            level.reshape(self.learners, -1)[:, : -(-self._filled >> (self._depth - depth))]
            for depth, level in enumerate(self._levels)
        ]

    def _repair(self, nodes: Indices) -> None:
        """Recompute the sums above these leaves."""
        for depth in reversed(range(self._depth)):
            level, below = self._levels[depth], self._levels[depth + 1]
            if len(level) <= 4 * len(nodes):  # cheaper than picking them out, from here on up
                np.add(below[::2], below[1::2], out=level)
            else:
                nodes = nodes >> 1
                pairs = below.reshape(-1, 2).take(nodes, axis=0)
                level[nodes] = pairs[:, 0] + pairs[:, 1]

    @staticmethod
    def _checked(name: str, given: ArrayLike, limit: int) -> Indices:
        indices = np.asarray(given, np.int64).ravel()
        if indices.size and not 0 <= indices.min() <= indices.max() < limit:
            raise UsageError(f"`{name}` must lie between 0 and {limit - 1:,}.")
        return indices


def importance(probabilities: ArrayLike, beta: ArrayLike) -> NDArray[np.float32]:
    """Weights that undo the bias of prioritised draws. The largest in each batch is 1."""
    chances = np.asarray(probabilities, np.float64)
    ratios = chances / chances.min(axis=-1, keepdims=True)
    return (ratios ** -np.asarray(beta, np.float64)).astype(np.float32)
