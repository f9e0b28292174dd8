"""Forward passes for a row of environments, each of which belongs to some member."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl.batch import WEIGHT_NOISE
from agilerl.devices import CaptureError, capture, upload
from agilerl.engine.bucket import Bucket, Group
from agilerl.engine.codegen.library import Job, Library, Threads, Work
from agilerl.engine.codegen.toolchain import CompileError
from agilerl.engine.learner import Learner, Tensors
from agilerl.engine.torch_private import foreach
from agilerl.engine.trace import leaves, trace, transform
from agilerl.envs.spaces import flatten
from agilerl.modules.layers import pad_to
from agilerl.networks.traceable import TraceableLayers

_SHARED_WORK = 10_000_000
"""The multiply-adds in a forward pass from which it pays to wake other threads."""

Array = NDArray[Any]
Program = Callable[[Array, dict[str, Array]], Array]


ActionFunction = Callable[[Array, Array, Array, Array], Array]
"""(each environment's agent, observations, masks, which begin an episode) to actions."""


class Forward(Protocol):
    """Runs the members' policies on a row of environments."""

    def __call__(self, owners: Array, obs: Array, **inputs: Array) -> Array:
        """The output of each row's policy, from its member, raw observation and other inputs."""


@torch.no_grad()
def infer(learner: Learner, raw: Mapping[str, Array | Tensor]) -> Array:
    """One member's output, with dropout and batch statistics switched off."""
    networks = {name: learner.networks[name] for name in learner.policy.networks}
    training = [part for net in networks.values() for part in net.modules() if part.training]
    table = {name: upload(torch.as_tensor(value), learner.device) for name, value in raw.items()}
    try:
        for module in training:
            vars(module)["training"] = False  # a module's own __setattr__ is slow
        return run_policy(learner, networks, table, learner.statistics()).cpu().numpy()
    finally:
        for module in training:
            vars(module)["training"] = True


def run_policy(
    learner: Learner,
    networks: Mapping[str, object],
    raw: Tensors,
    statistics: Tensors,
    traced: bool = False,
) -> Tensor:
    """The policy's output for a flat table of raw inputs."""
    return learner.policy.function(
        learner.wiring.connect(networks), learner.prepare(raw, statistics, traced)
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


class Weights(NamedTuple):
    """What a group acts with. Each tensor has a row for each of its members."""

    networks: dict[str, tuple[Tensor, Tensors]]
    """By name, the flat parameters and the constants."""
    scales: Tensor


@dataclass
class Programs:
    """What an engine's forward passes share."""

    threads: Threads | None
    """Given if they are compiled."""
    stop_compiling: Callable[[Exception], None]
    stop_tracing: Callable[[Exception], None]
    captures: bool = False
    """Whether traced ones are captured, on a GPU."""
    libraries: dict[object, tuple[Library, Tensor]] = field(default_factory=dict)
    """Each with an example of one row's output."""
    graphs: dict[object, Callable[..., Sequence[Tensor]]] = field(default_factory=dict)


class StackedForward:
    """Acts for all members at once, with copies of their `weights`, which are by group.

    An output that is narrower in one group than in another is padded with zeros.
    """

    def __init__(
        self,
        learners: Sequence[Learner],
        groups: Sequence[Group],
        weights: Sequence[Weights],
        programs: Programs,
    ) -> None:
        self._learners, self._groups, self._shared = learners, groups, programs
        self._held = transform(weights, torch.clone)
        self._leaves = leaves(self._held)
        self._programs: dict[object, Program] = {}
        self._group_of, self._row_of = np.zeros((2, len(learners)), np.int64)
        for number, (_, members) in enumerate(groups):
            self._group_of[members], self._row_of[members] = number, range(len(members))

    def use(self, weights: Sequence[Weights]) -> None:
        foreach("copy_", self._leaves, leaves(weights))

    def __call__(self, owners: Array, obs: Array, **inputs: Array) -> Array:
        table = flatten(obs, "obs") | inputs
        key = tuple((name, value.shape) for name, value in table.items())
        if key not in self._programs:
            raw = self._tensors(table, len(owners))
            try:
                self._programs[key] = self._compiled(raw) or self._traced(raw)
            except Exception as error:
                self._shared.stop_tracing(error)
                return member_by_member(self._learners)(owners, obs, **inputs)
        return self._programs[key](owners, table)

    def _tensors(self, table: dict[str, Array], rows: int) -> Tensors:
        device = self._learners[0].device
        return {
            name: upload(np.array([v] * rows if name == WEIGHT_NOISE else v), device)
            for name, v in table.items()
        }

    def _one_row(self, bucket: Bucket, own: Weights, raw: Tensors) -> Tensor:
        tensors, scales = own
        networks = {n: bucket.layouts[n].bind(*tensors[n], acting=True) for n in tensors}
        raw = {name: v if name == WEIGHT_NOISE else v[None] for name, v in raw.items()}
        with TraceableLayers() if bucket.is_custom else contextlib.nullcontext():
            statistics = {"observation_scales": scales}
            return run_policy(self._learners[0], networks, raw, statistics, traced=True)[0]

    def _key(self, bucket: Bucket, inputs: object) -> object:
        outlines = [bucket.outline["networks"][name] for name in self._learners[0].policy.networks]
        return json.dumps(outlines, sort_keys=True), *((x.shape, x.dtype) for x in leaves(inputs))

    def _traced(self, raw: Tensors) -> Program:
        """Each group computes every row, which costs a GPU no more than picking out its own."""

        def by_row(bucket: Bucket, held: Weights, owners: Tensor, raw: Tensors) -> Tensor:
            own = transform(held, lambda value: value[owners])
            return torch.vmap(functools.partial(self._one_row, bucket))(own, raw)

        rows, graphs, device = len(leaves(raw)[0]), [], self._learners[0].device
        places = torch.zeros(len(self._groups), rows, dtype=torch.int64, device=device)
        for (bucket, _), held, own in zip(self._groups, self._held, places, strict=True):
            if (key := (self._key(bucket, [held, raw]), *raw)) not in self._shared.graphs:
                function = functools.partial(by_row, bucket)
                self._shared.graphs[key] = trace(function, held, own, raw).forward
            graphs.append(functools.partial(self._shared.graphs[key], *leaves([held, own, raw])))
        results: list[Tensor] = []

        def compute() -> None:
            outputs = [graph()[0] for graph in graphs]
            widest = max(output.shape[1] for output in outputs)
            results[:] = [torch.stack([pad_to(x, rows, widest, *x.shape[2:]) for x in outputs])]

        replay, numbers = self._captured(compute, device), np.arange(len(graphs))[:, None]

        def run(owners: Array, table: dict[str, Array]) -> Array:
            groups = self._group_of[owners]
            values = self._row_of[owners] * (groups == numbers), *table.values()
            sources = list(map(torch.tensor, values))  # they outlive the wait for the result
            for buffer, source in zip((places, *raw.values()), sources, strict=True):
                buffer.copy_(source, non_blocking=True)
            replay()
            return results[0].cpu().numpy()[groups, np.arange(rows)]

        return run

    def _captured(self, function: Callable[[], None], device: torch.device) -> Callable[[], None]:
        try:
            return capture(function, device) if self._shared.captures else function
        except CaptureError as error:
            self._shared.stop_compiling(error)
            return function

    def _library(self, bucket: Bucket, held: Weights, raw: Tensors) -> tuple[Library, Tensor]:
        row, own = transform([raw, held], lambda value: value[0])
        if (key := (self._key(bucket, [own, row]), *raw)) not in self._shared.libraries:
            output = self._one_row(bucket, own, row)
            library = Library(lambda _, x, own: self._one_row(bucket, own, x), output, row, own)
            self._shared.libraries[key] = library, output
        return self._shared.libraries[key]

    def _compiled(self, raw: Tensors) -> Program | None:
        if (threads := self._shared.threads) is None:
            return None
        pairs = list(zip(self._groups, self._held, strict=True))
        try:
            libraries = [self._library(group.bucket, held, raw) for group, held in pairs]
        except CompileError as error:
            self._shared.stop_compiling(error)
            return None
        rows, example = len(leaves(raw)[0]), max((x for _, x in libraries), key=torch.numel)
        outputs = example.new_empty(rows, *example.shape)
        jobs = [
            Job(library, [1] * rows, [outputs, *raw.values()], by_owner=leaves(held))
            for (library, _), held in zip(libraries, self._held, strict=True)
        ]
        work, is_heavy = Work(*jobs), rows * min(job.library.work for job in jobs) > _SHARED_WORK
        buffers, results = {name: value.numpy() for name, value in raw.items()}, outputs.numpy()

        def run(owners: Array, table: dict[str, Array]) -> Array:
            for name, value in table.items():
                buffers[name][:] = value
            if len(jobs) == 1:
                jobs[0].rewind(owners)
            else:
                groups, own_rows, results[:] = self._group_of[owners], self._row_of[owners], 0
                for number, job in enumerate(jobs):
                    job.rewind(own_rows, groups == number)
            (threads.start(work) if is_heavy else work.run)()
            return results.copy()

        return run
