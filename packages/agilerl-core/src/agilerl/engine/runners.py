"""The ways to run a block of updates on a stack. Each serves any stack of the same shape.

A block's batches are [updates, members, batch, ...] for the whole population. The stack's member i
takes the first `counts[i]` of its own.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from agilerl.batch import WEIGHT_NOISE
from agilerl.devices import capture, upload
from agilerl.engine.codegen.library import Job, Library, Stage
from agilerl.engine.learner import Tensors
from agilerl.engine.phase import Phase
from agilerl.engine.stack import Fixed, Stack
from agilerl.engine.torch_private import foreach
from agilerl.engine.trace import leaves, trace, transform


class Runner(Protocol):
    def start(self, stack: Stack, counts: Sequence[int], batches: Tensors) -> Job | None:
        """Returns a job for the caller to run, or None if the result is in the stack already."""


class StackedRunner:
    """The stacked path: one graph for all the stack's members, called once for each update."""

    def __init__(self, stack: Stack, batches: Tensors) -> None:
        on, *_ = next(_each_update(stack, [1] * len(stack.learners), batches))
        first = transform(_own_batches(stack, batches), lambda value: value[0])
        self._graph = trace(stack.step_all, stack.state, stack.fixed, on, first).forward

    def start(self, stack: Stack, counts: Sequence[int], batches: Tensors) -> None:
        state, fixed = leaves(stack.state), leaves(stack.fixed)
        for inputs in _each_update(stack, counts, batches):
            state = self._graph(*state, *fixed, *inputs)
        stack.state = dict(zip(stack.state, state, strict=True))


class GraphRunner(StackedRunner):
    """The compiled path on a GPU: that graph, captured over fixed storage as a CUDA graph."""

    def __init__(self, stack: Stack, batches: Tensors) -> None:
        super().__init__(stack, batches)
        first = next(_each_update(stack, [1] * len(stack.learners), batches))
        self._held = [leaf.clone() for leaf in leaves([stack.state, stack.fixed])]
        self._inputs = [leaf.clone() for leaf in first]
        self._replay = capture(
            lambda: _copy(self._graph(*self._held, *self._inputs), self._held), first[0].device
        )

    def start(self, stack: Stack, counts: Sequence[int], batches: Tensors) -> None:
        _copy(leaves([stack.state, stack.fixed]), self._held)
        for inputs in _each_update(stack, counts, batches):
            _copy(inputs, self._inputs)
            self._replay()
        _copy(self._held, leaves(stack.state))


class CompiledRunner:
    """The compiled path on a CPU."""

    def __init__(self, stack: Stack, batches: Tensors, bfloat16: bool) -> None:
        member = transform([stack.state, stack.fixed], lambda value: value[0])
        batch = transform(
            _own_batches(stack, transform(batches, lambda x: x[:1])), lambda x: x[0, 0]
        )

        def stage(phase: Phase) -> Stage:
            def step(state: Tensors, fixed: Fixed, batch: Tensors) -> Tensors:
                return state | stack.step(phase, state, fixed, batch)

            due = (member[0]["updates"], member[1]["hp"][phase.every]) if phase.every else None
            return Stage(step, due)

        count = Stage(lambda state, *_: state | {"updates": state["updates"] + 1})
        stages = [count, *map(stage, stack.learners[0].phases)]
        self._library = Library(stages, *member, batch, bfloat16=bfloat16)

    def start(self, stack: Stack, counts: Sequence[int], batches: Tensors) -> Job:
        rows = leaves([stack.state, stack.fixed])
        return Job(self._library, counts, rows, by_call=leaves(batches), owners=stack.members)


def _own_batches(stack: Stack, batches: Tensors) -> Tensors:
    """The stack's members' part of them, without the padding that only others need."""
    everyone = len(leaves(batches)[0][0]) == len(stack.members)
    device, rows = stack.learners[0].device, slice(stack.bucket.batch_size)
    members = slice(None) if everyone else upload(torch.tensor(stack.members), device)
    return {
        k: v[:, members, slice(None) if k == WEIGHT_NOISE else rows] for k, v in batches.items()
    }


def _each_update(
    stack: Stack, counts: Sequence[int], batches: Tensors
) -> Iterator[Sequence[Tensor]]:
    """For each update, which members take it, and then its batch."""
    on = torch.arange(max(counts))[:, None] < torch.tensor(counts)
    return zip(
        upload(on, stack.learners[0].device), *_own_batches(stack, batches).values(), strict=False
    )


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    count = min(len(sources), len(targets))
    foreach("copy_", targets[:count], sources[:count])
