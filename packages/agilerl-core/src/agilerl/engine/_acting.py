"""Forward passes for a row of environments, each of which belongs to some member."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl.engine._bucket import Layout
from agilerl.engine._learner import Learner
from agilerl.engine._tracing import leaves, trace

Array = NDArray[Any]
Forward = Callable[[Array, Array], Array]
"""(member of each row, raw observations) to the output of each row's `actor`."""


@torch.no_grad()
def infer(learner: Learner, raw: Tensor) -> Array:
    """One member's output, with dropout and batch statistics switched off."""
    actor = learner.networks["actor"]
    training = actor.training
    actor.eval()
    try:
        return actor(learner.encode(raw.to(learner.device))).cpu().numpy()
    finally:
        actor.train(training)


def member_by_member(learners: Sequence[Learner]) -> Forward:
    def forward(owners: Array, obs: Array) -> Array:
        order = np.argsort(owners, kind="stable")
        outputs = [
            infer(learners[member], torch.from_numpy(obs[owners == member]))
            for member in np.unique(owners)
        ]
        return np.concatenate(outputs)[np.argsort(order)]

    return forward


class AllAtOnce:
    """One pass for every member: each row brings its own member's weights."""

    def __init__(self, layout: Layout, encode: Callable[[Tensor], Tensor]) -> None:
        self._layout, self._encode = layout, encode
        self._graphs: dict[int, Any] = {}

    def use(self, weights: Tensor, constants: dict[str, Tensor]) -> None:
        """Act from now on with these [members, ...] tensors, which must not change meanwhile."""
        self._weights, self._constants, self._owners = weights, constants, b""

    def __call__(self, owners: Array, obs: Array) -> Array:
        device = self._weights.device
        if owners.tobytes() != self._owners:
            self._owners, rows = owners.tobytes(), torch.from_numpy(owners).to(device)
            self._by_row = self._layout.views(self._weights.index_select(0, rows))
            self._by_row |= {key: value[rows] for key, value in self._constants.items()}
        raw = torch.from_numpy(obs).to(device)
        if len(raw) not in self._graphs:
            self._graphs[len(raw)] = trace(self._pass, self._by_row, raw).forward
        return self._graphs[len(raw)](*leaves(self._by_row), raw)[0].cpu().numpy()

    def _pass(self, tensors: dict[str, Tensor], raw: Tensor) -> Tensor:
        return torch.vmap(self._layout.padding)(tensors, self._encode(raw)[:, None])[:, 0]
