"""Forward passes for a row of environments, each of which belongs to some member."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl.engine._bucket import Layout
from agilerl.engine._learner import Learner
from agilerl.engine._native.library import CompileError, Job, Library
from agilerl.engine._tracing import leaves, trace

Array = NDArray[Any]
Forward = Callable[[Array, Array], Array]
"""(member of each row, raw observations) to the output of each row's `actor`."""


@torch.no_grad()
def infer(learner: Learner, raw: Tensor) -> Array:
    """One member's output, with dropout and batch statistics switched off."""
    actor = learner.networks["actor"]
    training = [module for module in actor.modules() if module.training]
    try:
        for module in training:
            module.training = False
        return actor(learner.encode(raw.to(learner.device))).cpu().numpy()
    finally:
        for module in training:
            module.training = True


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
        self._by_row: list[Tensor] = []

    def use(self, weights: Tensor, constants: dict[str, Tensor]) -> None:
        """Act from now on with these [members, ...] tensors, which must not change meanwhile."""
        self._weights, self._constants, self._owners = weights, constants, b""

    def __call__(self, owners: Array, obs: Array) -> Array:
        if owners.tobytes() != self._owners:
            self._owners = owners.tobytes()
            rows = torch.from_numpy(owners).to(self._weights.device)
            sources = leaves([self._weights, self._constants])
            if self._by_row and len(self._by_row[0]) == len(rows):
                for source, held in zip(sources, self._by_row, strict=True):
                    torch.index_select(source, 0, rows, out=held)
            else:
                self._by_row = [source[rows] for source in sources]
                self._prepare(torch.tensor(obs, device=rows.device))
        return self._run(obs)

    def _one(self, tensors: list[Tensor], raw: Tensor) -> Tensor:
        weights, *constants = tensors
        named = self._layout.views(weights) | dict(zip(self._constants, constants, strict=True))
        return self._layout.padding(named, self._encode(raw[None]))[0]

    def _prepare(self, raw: Tensor) -> None:
        self._graph = trace(torch.vmap(self._one), self._by_row, raw).forward

    def _run(self, obs: Array) -> Array:
        raw = torch.from_numpy(obs).to(self._weights.device)
        return self._graph(*self._by_row, raw)[0].cpu().numpy()


class NativeAllAtOnce(AllAtOnce):
    """The same, compiled for a CPU. If that fails it calls `on_failure`, and runs uncompiled."""

    def __init__(
        self,
        layout: Layout,
        encode: Callable[[Tensor], Tensor],
        on_failure: Callable[[Exception], None],
    ) -> None:
        super().__init__(layout, encode)
        self._on_failure = on_failure
        self._library: Library | None = None

    def _prepare(self, raw: Tensor) -> None:
        first = [tensor[0] for tensor in self._by_row], raw[0]
        output = self._one(*first)
        try:
            self._library = Library(lambda _, *inputs: self._one(*inputs), output, *first)
        except CompileError as error:
            self._on_failure(error)
            super()._prepare(raw)
        outputs = output.new_empty(len(raw), *output.shape)
        self._job = Job([outputs, *self._by_row, raw], [], [1] * len(raw))
        self._raw, self._outputs = raw.numpy(), outputs.numpy()

    def _run(self, obs: Array) -> Array:
        if self._library is None:
            return super()._run(obs)
        self._raw[:] = obs
        self._job.rewind()
        self._library.run(self._job)
        return self._outputs.copy()
