"""Chooses the path, and runs one generation's updates on it."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import torch

from agilerl._errors import UsageError, unknown
from agilerl.engine._acting import AllAtOnce, Forward, member_by_member
from agilerl.engine._bucket import Bucket
from agilerl.engine._learner import Learner
from agilerl.engine._native.library import compiler
from agilerl.engine._rounds import NativeRounds, ReplayedRounds, Rounds, TracedRounds
from agilerl.engine._stack import Stack, Tensors

_log = logging.getLogger("agilerl")

PATHS = ("auto", "plain", "stacked", "compiled")
LARGE_NETWORK = 50_000
"""Parameters from which a CPU is kept busy by one member, so that stacking gains nothing."""
_WORTH_COMPILING = 3_000
"""Updates whose plain cost is that of tracing and compiling."""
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
        self._running = rounds
        rounds.start(stack, counts, batches)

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
        bucket = self._bucket(learners) if len(learners) > 1 else None
        return self._all_at_once(learners, bucket) if bucket else member_by_member(learners)

    def _bucket(self, learners: Sequence[Learner]) -> Bucket | None:
        return None if self.path == "plain" else Bucket.around(learners, self.outline)

    def _all_at_once(self, learners: Sequence[Learner], bucket: Bucket) -> AllAtOnce:
        layout, actors = bucket.layouts["actor"], [each.networks["actor"] for each in learners]
        key = json.dumps(layout.padding.outline, sort_keys=True)
        forward = self._forwards.setdefault(key, AllAtOnce(layout, learners[0].encode))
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
            self._wait()
            if self.path == "compiled" and (rounds := self._compile(stack, batches)):
                self._rounds[key] = rounds
            elif self.path == "compiled":
                self.path = "stacked"
                return self._rounds_for(stack, batches)
            else:
                self._rounds[key] = TracedRounds(stack, batches)
        return self._rounds[key]

    def _compile(self, stack: Stack, batches: Tensors) -> Rounds | None:
        on_cpu, command = stack.learners[0].device.type == "cpu", compiler()
        if on_cpu and command is None:
            _log.warning("No C++ compiler was found, so updates run stacked, which is slower.")
            return None
        try:
            if on_cpu and command:
                return NativeRounds(stack, batches, command)
            return ReplayedRounds(stack, batches)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            _log.warning("Compiling failed, so updates run stacked, which is slower. %s", cause)
            _log.debug("The failure in full:", exc_info=True)
            return None
