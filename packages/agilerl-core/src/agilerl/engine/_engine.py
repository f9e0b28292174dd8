"""Chooses the path, and runs one generation's updates on it."""

import json
import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from agilerl._errors import UsageError, unknown
from agilerl.engine._acting import AllAtOnce, Forward, NativeAllAtOnce, member_by_member
from agilerl.engine._bucket import Bucket
from agilerl.engine._learner import Learner
from agilerl.engine._native.library import CompileError
from agilerl.engine._rounds import NativeRounds, ReplayedRounds, Rounds, TracedRounds
from agilerl.engine._stack import Stack, Tensors

_log = logging.getLogger("agilerl")

PATHS = ("auto", "plain", "stacked", "compiled")
LARGE_NETWORK = 300_000
"""Parameters from which one member keeps a CPU busy, and torch's own kernels do as well."""
_WORTH_COMPILING = 3_000
"""Updates whose plain cost is that of tracing and compiling."""
_WASTE = 2.0
"""How many times the work of the tightest bucket is worth doing, to spare a compilation."""
_ROUND = 128
"""Updates in a round, over all members: enough to hide the cost of handing it to a thread."""


def choose_path(wanted: str, learners: Sequence[Learner], updates: float) -> str:
    """The path for a run of about this many updates. It never depends on the clock or a cache."""
    if wanted not in PATHS:
        raise unknown("engine", wanted, PATHS)
    on_cpu = learners[0].device.type == "cpu"
    if Bucket.around(learners) is None:
        if wanted in ("stacked", "compiled"):
            raise UsageError(f"These networks cannot be stacked, so engine={wanted!r} cannot run.")
        return "plain"
    if wanted != "auto":
        return wanted
    if on_cpu and max(learner.size() for learner in learners) >= LARGE_NETWORK:
        return "plain"
    return "compiled" if updates >= _WORTH_COMPILING else "plain"


class Engine:
    """Between `begin` and `end`, the members' own networks may be out of date."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.outline: dict[str, Any] | None = None
        """The bucket in use. With `path`, it is all the state that a checkpoint needs."""
        self._rounds: dict[str, Rounds] = {}
        self._forwards: dict[str, AllAtOnce] = {}
        self._running: Rounds | None = None
        self._stack: Stack | None = None

    def begin(self, learners: Sequence[Learner]) -> None:
        self._learners, self._stack = learners, None
        self._losses: list[dict[str, list[torch.Tensor]]] = [{} for _ in learners]
        if bucket := self._bucket(learners):
            self.outline = bucket.outline
            self._stack = Stack(learners, bucket)
            self.batch_size, self.turns = bucket.batch_size, max(8, _ROUND // len(learners))
            self.forward: Forward = self._all_at_once(learners, bucket)
        else:
            self.batch_size = max(learner.hyperparameters["batch_size"] for learner in learners)
            self.turns, self.forward = 1, member_by_member(learners)

    def update(self, batches: Tensors, counts: Sequence[int]) -> None:
        """Give member i the first `counts[i]` of `batches`: [turns, members, batch_size, ...].

        This may return before they are done. `forward` then uses the weights from before them.
        """
        if self._stack is None:
            for i, learner in enumerate(self._learners):
                size = learner.hyperparameters["batch_size"]
                for turn in range(counts[i]):
                    losses = learner.update({k: v[turn, i, :size] for k, v in batches.items()})
                    for name, loss in losses.items():
                        self._losses[i].setdefault(name, []).append(loss)
            return
        stack = self._stack
        rounds = self._rounds_for(stack, batches)
        self._wait()
        assert isinstance(self.forward, AllAtOnce)
        self.forward.use(stack.state["actor"].clone(), stack.fixed["constants"]["actor"])
        rounds.start(stack, counts, batches)
        self._running = rounds

    def end(self) -> list[dict[str, float]]:
        """Bring the members up to date, and return each one's mean loss by phase."""
        self._wait()
        if self._stack is not None:
            return self._stack.write_back()
        return [
            {name: float(torch.stack(values).mean()) for name, values in losses.items()}
            for losses in self._losses
        ]

    def forward_for(self, learners: Sequence[Learner]) -> Forward:
        """Acting without training, for any learners of this population's kind."""
        bucket = self._bucket(learners, waste=math.inf)
        return self._all_at_once(learners, bucket) if bucket else member_by_member(learners)

    def _bucket(self, learners: Sequence[Learner], waste: float = _WASTE) -> Bucket | None:
        return None if self.path == "plain" else Bucket.around(learners, self.outline, waste)

    def _all_at_once(self, learners: Sequence[Learner], bucket: Bucket) -> AllAtOnce:
        layout, actors = bucket.layouts["actor"], [each.networks["actor"] for each in learners]
        key = json.dumps(layout.padding.outline, sort_keys=True)
        if key not in self._forwards:
            native = self.path == "compiled" and learners[0].device.type == "cpu"
            kind = (
                partial(NativeAllAtOnce, on_failure=self._stop_compiling) if native else AllAtOnce
            )
            self._forwards[key] = kind(layout, learners[0].encode)
        forward = self._forwards[key]
        forward.use(
            layout.pack([dict(actor.named_parameters()) for actor in actors]),
            layout.constants(actors, learners[0].device),
        )
        return forward

    def _wait(self) -> None:
        if self._running:
            self._running.wait()

    def _rounds_for(self, stack: Stack, batches: Tensors) -> Rounds:
        fields = [(name, str(value.dtype), value.shape[1:]) for name, value in batches.items()]
        key = json.dumps([self.path, self.outline, fields], sort_keys=True)
        if key not in self._rounds:
            kind: Any = NativeRounds if stack.learners[0].device.type == "cpu" else ReplayedRounds
            try:
                self._rounds[key] = (kind if self.path == "compiled" else TracedRounds)(
                    stack, batches
                )
            except CompileError as error:
                self._stop_compiling(error)
                return self._rounds_for(stack, batches)
        return self._rounds[key]

    def _stop_compiling(self, error: Exception) -> None:
        _log.warning("%s, so updates run stacked, which is slower.", error)
        _log.debug("The failure in full:", exc_info=error)
        self.path = "stacked"
        self._forwards.clear()
