"""Forward passes for a row of environments, each of which belongs to some member."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl.batch import WEIGHT_NOISE
from agilerl.engine.bucket import Bucket
from agilerl.engine.codegen.library import CompileError, Job, Library
from agilerl.engine.learner import Learner, Tensors
from agilerl.engine.torch_private import foreach
from agilerl.engine.trace import leaves, trace, transform
from agilerl.envs.spaces import flatten

Array = NDArray[Any]
Program = Callable[[Array, dict[str, Array]], Array]


ActionFunction = Callable[[Array, Array, Array, Array], Array]
"""(each environment's agent, observations, masks, which begin an episode) to actions."""


class Forward(Protocol):
    def __call__(self, owners: Array, obs: Array, **inputs: Array) -> Array:
        """The output of each row's policy, from its member, raw observation and other inputs."""


@torch.no_grad()
def infer(learner: Learner, raw: Mapping[str, Array | Tensor]) -> Array:
    """One member's output, with dropout and batch statistics switched off."""
    networks = {name: learner.networks[name] for name in learner.policy.networks}
    training = [part for net in networks.values() for part in net.modules() if part.training]
    table = {name: torch.as_tensor(value, device=learner.device) for name, value in raw.items()}
    try:
        for module in training:
            vars(module)["training"] = False  # a module's own __setattr__ is slow
        return run_policy(learner, networks, table, learner.statistics()).cpu().numpy()
    finally:
        for module in training:
            vars(module)["training"] = True


def run_policy(
    learner: Learner, networks: Mapping[str, object], raw: Tensors, statistics: Tensors
) -> Tensor:
    """The policy's output for a flat table of raw inputs."""
    return learner.policy.function(
        learner.wiring.connect(networks), learner.prepare(raw, statistics)
    )


def member_by_member(
    learners: Sequence[Learner], each: Callable[..., Iterable[Array]] = map
) -> Forward:
    def forward(owners: Array, obs: Array, **inputs: Array) -> Array:
        table = flatten(obs, "obs") | inputs

        def one(member: int) -> Array:
            own = {k: v if k == WEIGHT_NOISE else v[owners == member] for k, v in table.items()}
            return infer(learners[member], own)

        outputs = list(each(one, np.unique(owners)))
        return np.concatenate(outputs)[np.argsort(np.argsort(owners, kind="stable"))]

    return forward


class StackedForward:
    """One pass for every member. With `on_failure` it is compiled, or else that is called."""

    def __init__(
        self, learner: Learner, bucket: Bucket, on_failure: Callable[[Exception], None] | None
    ) -> None:
        self.learner, self._bucket, self._on_failure = learner, bucket, on_failure
        self._held: dict[str, Any] = {}
        self._leaves: list[Tensor] = []
        self._programs: dict[object, Program] = {}
        self._libraries: dict[object, Library] = {}

        self.fall_back: Callable[[Exception], Forward]
        """Gives what acts instead, if the pass cannot be traced."""

    def use(self, weights: Tensors, constants: dict[str, Tensors], scales: Tensor) -> None:
        """Act from now on with copies of these [members, ...] tensors."""
        names = self.learner.policy.networks
        given = {name: [weights[name], constants[name]] for name in names} | {"": scales}
        if self._held and len(self._held[""]) == len(scales):
            foreach("copy_", self._leaves, leaves(given))
        else:
            self._held, self._programs = transform(given, torch.clone), {}
            self._leaves = leaves(self._held)

    def __call__(self, owners: Array, obs: Array, **inputs: Array) -> Array:
        table = flatten(obs, "obs") | inputs
        key = tuple((name, value.shape) for name, value in table.items())
        if key not in self._programs:
            raw = self._tensors(table, len(owners))
            try:
                self._programs[key] = self._compiled(raw) or self._traced(raw)
            except Exception as error:
                return self.fall_back(error)(owners, obs, **inputs)
        return self._programs[key](owners, table)

    def _tensors(self, table: dict[str, Array], rows: int) -> Tensors:
        device = self.learner.device
        return {
            name: torch.tensor(np.array([v] * rows if name == WEIGHT_NOISE else v), device=device)
            for name, v in table.items()
        }

    def _one(self, own: dict[str, Any], raw: Tensors) -> Tensor:
        networks = {n: self._bucket.layouts[n].bind(*own[n]) for n in self.learner.policy.networks}
        raw = {name: v if name == WEIGHT_NOISE else v[None] for name, v in raw.items()}
        return run_policy(self.learner, networks, raw, {"observation_scales": own[""]})[0]

    def _traced(self, raw: Tensors) -> Program:
        def by_row(held: dict[str, Any], owners: Tensor, raw: Tensors) -> Tensor:
            return torch.vmap(self._one)(transform(held, lambda value: value[owners]), raw)

        rows = len(leaves(raw)[0])
        as_tensor = functools.partial(torch.as_tensor, device=self.learner.device)
        graph = trace(by_row, self._held, as_tensor(np.zeros(rows, np.int64)), raw).forward

        def run(owners: Array, table: dict[str, Array]) -> Array:
            inputs = self._tensors(table, rows).values()
            return graph(*self._leaves, as_tensor(owners), *inputs)[0].cpu().numpy()

        return run

    def _compiled(self, raw: Tensors) -> Program | None:
        if self._on_failure is None:
            return None
        first = transform([raw, self._held], lambda value: value[0])
        output = self._one(first[1], first[0])
        key = tuple((name, value.shape[1:]) for name, value in raw.items())
        if key not in self._libraries:
            try:
                self._libraries[key] = Library(
                    lambda _, raw, own: self._one(own, raw), output, *first
                )
            except CompileError as error:
                self._on_failure(error)
                self._on_failure = None
                return None
        library, rows = self._libraries[key], len(leaves(raw)[0])
        outputs = output.new_empty(rows, *output.shape)
        job = Job([outputs, *raw.values()], [], [1] * rows, by_owner=self._leaves)
        buffers, results = {name: value.numpy() for name, value in raw.items()}, outputs.numpy()

        def run(owners: Array, table: dict[str, Array]) -> Array:
            for name, value in table.items():
                buffers[name][:] = value
            job.rewind(owners)
            library.run(job)
            return results.copy()

        return run
