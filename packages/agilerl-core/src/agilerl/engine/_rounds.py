"""The ways to run a round of updates on a stack.

A round's batches are [turns, members, batch, ...], and member i takes the first `counts[i]`.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from agilerl.engine._native import NativeLoop
from agilerl.engine._stack import Stack, Tensors
from agilerl.engine._tracing import leaves, trace


class TracedRounds:
    """The stacked path: the traced update, called once a turn. It serves any stack of its shape."""

    def __init__(self, stack: Stack, batches: Tensors) -> None:
        def body(turn: Tensor, state: Tensors, fixed: Any, counts: Tensor, batches: Tensors) -> Any:
            batch = {k: v.index_select(0, turn[None])[0] for k, v in batches.items()}
            new = stack.step(state, fixed, batch, turn < counts)
            # A loop's outputs may not be its inputs.
            return turn + 1, {k: v.clone() if v is state[k] else v for k, v in new.items()}

        self._turn = torch.zeros((), dtype=torch.int64, device=stack.state["updates"].device)
        self._body = trace(
            body, self._turn, stack.state, stack.fixed, stack.state["updates"], batches
        )

    def start(self, stack: Stack, counts: Tensor, batches: Tensors) -> None:
        turn, state = self._turn, leaves(stack.state)
        rest = leaves([stack.fixed, counts.to(turn.device), batches])
        for _ in range(int(counts.max())):
            turn, *state = self._body.forward(turn, *state, *rest)
        stack.state = dict(zip(stack.state, state, strict=True))

    def wait(self) -> None:
        """Return once the last round's result is in its stack."""


class NativeRounds(TracedRounds):
    """The compiled path on a CPU. A round runs on a second thread, in place."""

    def __init__(self, stack: Stack, batches: Tensors) -> None:
        super().__init__(stack, batches)
        inputs = leaves([stack.state, stack.fixed, stack.state["updates"].clone(), batches])
        self._loop = NativeLoop(self._body, inputs, carried=len(stack.state))
        self._pending: Future[None] | None = None
        self._thread = ThreadPoolExecutor(
            1, "agilerl-updates", _prepare, (torch.get_num_threads(),)
        )

    def start(self, stack: Stack, counts: Tensor, batches: Tensors) -> None:
        inputs = leaves([stack.state, stack.fixed, counts, batches])
        self._pending = self._thread.submit(self._loop.prepare([*inputs, counts.max()]))

    def wait(self) -> None:
        if self._pending:
            self._pending.result()


class ReplayedRounds(TracedRounds):
    """The compiled path on a GPU. One turn is captured as a CUDA graph over fixed storage."""

    def __init__(self, stack: Stack, batches: Tensors) -> None:
        super().__init__(stack, batches)
        inputs = [self._turn, stack.state, stack.fixed, stack.state["updates"], batches]
        self._storage = [leaf.clone() for leaf in leaves(inputs)]

        def turn() -> None:
            for held, new in zip(self._storage, self._body.forward(*self._storage), strict=False):
                held.copy_(new)

        self._replay = _capture(turn, self._storage[0])

    def start(self, stack: Stack, counts: Tensor, batches: Tensors) -> None:
        inputs = leaves([self._turn, stack.state, stack.fixed, counts, batches])
        for held, value in zip(self._storage, inputs, strict=True):
            held.copy_(value)
        for _ in range(int(counts.max())):
            self._replay()
        for value, held in zip(stack.state.values(), self._storage[1:], strict=False):
            value.copy_(held)


def _capture(function: Callable[[], None], turn: Tensor) -> Callable[[], None]:
    if not turn.is_cuda:
        return function
    with torch.cuda.device(turn.device):
        # Libraries set themselves up on first use, which must not happen during the capture.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                function()
                turn.zero_()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function()
    return graph.replay


def _prepare(threads: int) -> None:
    # The moments of dead units decay into denormal numbers, which are slow on many processors.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
