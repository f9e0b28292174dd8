"""What all populations have in common whose members act and update on the engine."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from agilerl._errors import UsageError, integer
from agilerl.components import _blocks
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.engine._engine import Engine, choose_path, choose_threads
from agilerl.envs._lanes import Array
from agilerl.protocols import State
from agilerl.training._sampler import even_rows


class EnginePopulation:
    """A subclass adds `create`, `assess`, `train`, `evaluate` and `close`, and counts the steps.

    `engine` is a path, and `planned_updates` helps `auto` to choose one. A `memory` is part of the
    state, and is what workers share.
    """

    def __init__(
        self,
        members: Sequence[Any],
        *,
        seed: int,
        planned_updates: float,
        engine: str = "auto",
        memory: ReplayBuffer | None = None,
    ) -> None:
        for member in members:
            for what, value in member._structure().items():
                if value != members[0]._structure()[what]:
                    raise UsageError(f"The members of a population need one {what}.")
        if len(set(map(id, members))) < len(members):
            raise UsageError("One agent appears twice in the population. Use `clone` for a copy.")
        if len({member.index for member in members}) < len(members):  # as when built one by one
            for place, member in enumerate(members):
                member.index = place
        self.members = list(members)
        self.steps = self.evaluation_steps = self.updates = 0
        self.threads: int | None = None
        """Torch's own, if the user has chosen."""
        self._rng = np.random.default_rng([seed, *b"train"])
        self._engine = Engine(choose_path(engine, [m._learner for m in members], planned_updates))
        self._learning = False
        self._replay, self._merged, self._renumbered = memory, 0, False
        self.branch_key: list[int] = []
        """What sets its training apart from that of others with its seed."""

    def resolved(self) -> dict[str, dict[str, Any]]:
        threads = self.threads or choose_threads([member._learner for member in self.members])
        return {"training": {"engine": self._engine.path, "threads": threads}}

    def _keeps_errors(self) -> bool:
        return False

    @contextlib.contextmanager
    def learning(self) -> Iterator[list[dict[str, float]]]:
        """Within this, the members' own networks are out of date, and nobody may change them.

        Afterwards the list holds each member's mean loss by phase.
        """
        members, losses = self.members, list[dict[str, float]]()
        before = sum(member.updates for member in members)
        self._engine.begin([member._learner for member in members], self._keeps_errors())
        # Dropout in a user's module draws from torch's generator, which is put back afterwards.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**63)))
            self._learning = True
            try:
                yield losses
            finally:
                self._learning = False
                losses += self._engine.end()
        self.updates += sum(member.updates for member in members) - before

    def policies(self, agents: Sequence[Any]) -> Callable[[int, Array], Array]:
        """`infer(place, observations)` for any agents, or while `learning` for the members."""
        learners = [agent._learner for agent in agents]
        forward = self._engine.forward if self._learning else self._engine.forward_for(learners)
        return lambda place, obs: forward(np.full(len(obs), place), obs)

    def update(self, memory: ReplayBuffer, counts: Sequence[int]) -> None:
        """While `learning`, give each member its count of updates on even draws from `memory`.

        They may go on in the background. Policies have their result after the next call.
        """
        rows = even_rows(memory, self.members, counts, self._engine.batch_size)
        device = self.members[0].device
        self._engine.update({k: v.to(device) for k, v in memory._rows(rows).items()}, counts)

    @property
    def shared(self) -> Sequence[str]:
        return () if self._replay is None else ("memory",)

    def branch(self, key: Sequence[int]) -> None:
        self.branch_key, seed = list(key), int(self._rng.integers(2**63))
        self._rng.bit_generator.state = np.random.default_rng([seed, *key]).bit_generator.state

    def news(self) -> State:
        """The new rows leave the replay. `merge` writes everybody's over them, in one order."""
        if (ring := self._replay) is None or ring.counter == self._merged:
            return {}
        rows, ring.counter = _blocks.block(ring, self._merged, ring.counter), self._merged
        return {"rows": rows}

    def merge(self, news: Sequence[State]) -> None:
        if self._replay is not None:
            for rows in (own["rows"] for own in news if "rows" in own):
                _blocks.extend(self._replay, rows)
            self._merged = self._replay.counter

    def state_dict(self) -> State:
        return {
            "counts": [self.steps, self.evaluation_steps, self.updates],
            "rng": self._rng.bit_generator.state,
            "branch": list(self.branch_key),
            "engine": {"path": self._engine.path, "outline": self._engine.outline},
            **({} if self._replay is None else {"memory": _blocks.in_pieces(self._replay)}),
        }

    def load_state_dict(self, state: State) -> None:
        self.steps, self.evaluation_steps, self.updates = (
            integer("A count", count, low=0) for count in state["counts"]
        )
        self._rng.bit_generator.state, self.branch_key = state["rng"], state.get("branch", [])
        self._engine.path = state["engine"]["path"]
        self._engine.outline = state["engine"]["outline"]
        if self._replay is not None:
            self._renumbered = not _blocks.restore(self._replay, state["memory"])
            self._merged = self._replay.counter
