"""The ways to run a block of updates on a stack. Each serves any stack of the same shape.

A block's batches are [updates, members, batch, ...], and member i takes the first `counts[i]`.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from agilerl.cores import cores
from agilerl.engine.codegen.library import CompileError, Job, Library, Stage
from agilerl.engine.learner import Tensors
from agilerl.engine.phase import Phase
from agilerl.engine.stack import Fixed, Stack
from agilerl.engine.trace import leaves, trace, transform


class Runner(Protocol):
    def start(self, stack: Stack, counts: Sequence[int], batches: Tensors) -> None: ...

    def wait(self) -> None:
        """Return once the last block's result is in its stack."""


class StackedRunner:
    """The stacked path: one graph for all members, called once for each update."""

    def __init__(self, stack: Stack, batches: Tensors) -> None:
        on, *_ = next(_each_update(stack, [1] * len(stack.learners), batches))
        first = transform(batches, lambda value: value[0])
        self._graph = trace(stack.step_all, stack.state, stack.fixed, on, first).forward

    def start(self, stack: Stack, counts: Sequence[int], batches: Tensors) -> None:
        state, fixed = leaves(stack.state), leaves(stack.fixed)
        for inputs in _each_update(stack, counts, batches):
            state = self._graph(*state, *fixed, *inputs)
        stack.state = dict(zip(stack.state, state, strict=True))

    def wait(self) -> None:
        """`start` has already finished."""


class CudaGraphRunner(StackedRunner):
    """The compiled path on a GPU: that graph, captured over fixed storage as a CUDA graph."""

    def __init__(self, stack: Stack, batches: Tensors) -> None:
        super().__init__(stack, batches)
        first = next(_each_update(stack, [1] * len(stack.learners), batches))
        self._held = [leaf.clone() for leaf in leaves([stack.state, stack.fixed])]
        self._inputs = [leaf.clone() for leaf in first]
        self._replay = _capture(
            lambda: _copy(self._graph(*self._held, *self._inputs), self._held), first[0].device
        )

    def start(self, stack: Stack, counts: Sequence[int], batches: Tensors) -> None:
        _copy(leaves([stack.state, stack.fixed]), self._held)
        for inputs in _each_update(stack, counts, batches):
            _copy(inputs, self._inputs)
            self._replay()
        _copy(self._held, leaves(stack.state))


class CompiledRunner:
    """The compiled path on a CPU. Other cores start on a block while the caller goes on."""

    def __init__(self, stack: Stack, batches: Tensors) -> None:
        member = transform([stack.state, stack.fixed], lambda value: value[0])
        batch = transform(batches, lambda value: value[0, 0])

        def stage(phase: Phase) -> Stage:
            def step(state: Tensors, fixed: Fixed, batch: Tensors) -> Tensors:
                return state | stack.step(phase, state, fixed, batch)

            due = (member[0]["updates"], member[1]["hp"][phase.every]) if phase.every else None
            return Stage(step, due)

        count = Stage(lambda state, *_: state | {"updates": state["updates"] + 1})
        self._library = Library([count, *map(stage, stack.learners[0].phases)], *member, batch)
        self._helpers = min(cores() - 1, len(stack.learners))
        self._threads = ThreadPoolExecutor(max(self._helpers, 1), "agilerl-updates")
        self._pending: list[Future[None]] = []

    def start(self, stack: Stack, counts: Sequence[int], batches: Tensors) -> None:
        self._job = job = Job(leaves([stack.state, stack.fixed]), leaves(batches), counts)
        self._pending = [self._threads.submit(self._library.run, job) for _ in range(self._helpers)]

    def wait(self) -> None:
        self._library.run(self._job)  # the members that no other thread has taken
        for helper in self._pending:
            helper.result()


def _each_update(
    stack: Stack, counts: Sequence[int], batches: Tensors
) -> Iterator[Sequence[Tensor]]:
    """For each update, which members take it, and then its batch."""
    on = torch.arange(max(counts))[:, None] < torch.tensor(counts)
    return zip(on.to(stack.learners[0].device), *batches.values(), strict=False)


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=False):
        target.copy_(source)


def _capture(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    if device.type != "cuda":
        return function
    with torch.cuda.device(device):
        # Libraries set themselves up on first use, which must not happen during the capture.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                function()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph):
                function()
        except RuntimeError as error:
            raise CompileError("The update could not be captured as a CUDA graph") from error
    return graph.replay
