"""What all populations have in common that learn on the engine and are scored on episodes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from agilerl._errors import UsageError
from agilerl.engine._engine import Engine, choose_path, choose_threads
from agilerl.envs._episodes import episode_seeds, play
from agilerl.envs._lanes import Array, Lanes, Step, as_lanes
from agilerl.envs._pool import open_lanes
from agilerl.protocols import Purpose, State

_KEPT_SCORES = 10_000
EVALUATION_LANES = 16


class EpisodicPopulation(ABC):
    def __init__(
        self,
        members: Sequence[Any],
        evaluation_lanes: Lanes,
        *,
        seed: int,
        planned_updates: float,
        eval_steps: int | None = None,
        engine: str = "auto",
    ) -> None:
        for member in members:
            evaluation_lanes.check_fits(member.observation_space, member.action_space)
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
        self._seed, self._eval_steps, self._evaluation_lanes = seed, eval_steps, evaluation_lanes
        self._rng = np.random.default_rng([seed, *b"train"])
        self._engine = Engine(choose_path(engine, [m._learner for m in members], planned_updates))
        self.opened: list[Lanes] = []
        """The lanes that are this population's to close."""
        self.threads: int | None = None
        self.environment: dict[str, Any] = {}
        """What `create` chose for that section of the manifest."""

    @staticmethod
    def assess(agent: Any, task: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        with contextlib.ExitStack() as undo:
            if callable(task):
                kind = "envpool" if getattr(task, "vectorization", None) == "envpool" else "sync"
                lanes = open_lanes(task, min(episodes, EVALUATION_LANES), kind, evaluation=True)
                undo.callback(lanes.close)
            else:
                lanes = as_lanes(task)
            return agent._play(lanes, episode_seeds(episodes, seed, *b"assess"), limit)

    def resolved(self) -> dict[str, dict[str, Any]]:
        threads = self.threads or choose_threads([member._learner for member in self.members])
        training = {"engine": self._engine.path, "threads": threads}
        return {"training": training, "environment": self.environment}

    @abstractmethod
    def _train(self, quotas: Array) -> list[list[float]]:
        """Give each member its steps. Returns the scores of the episodes that each finished."""

    def _keeps_errors(self) -> bool:
        return False

    def train(self, steps: int) -> list[dict[str, Any]]:
        members = self.members
        quotas = steps // len(members) + (np.arange(len(members)) < steps % len(members))
        before = sum(member.updates for member in members)
        self._engine.begin([member._learner for member in members], self._keeps_errors())
        # Dropout in a user's module draws from torch's generator, which is put back afterwards.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**63)))
            try:
                finished = self._train(quotas)
            finally:
                losses = self._engine.end()
        self.steps += steps
        self.updates += sum(member.updates for member in members) - before

        metrics = []
        for member, quota, returns, loss in zip(members, quotas, finished, losses, strict=True):
            member.steps.append(member.steps[-1] + int(quota))
            member.scores = (member.scores + returns)[-_KEPT_SCORES:]
            metrics.append(loss | ({"training_return": np.mean(returns)} if returns else {}))
        return metrics

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        forward = self._engine.forward_for([agent._learner for agent in agents])
        seeds = episode_seeds(episodes, self._seed, *purpose.encode(), *key)
        lanes, policy = self._evaluation_lanes, agents[0]._greedy(forward)
        with self._watching(purpose) as watch:
            returns, steps = play(
                lanes, policy, len(agents), seeds, self._eval_steps, watch, agents[0].players
            )
        self.evaluation_steps += steps
        return returns

    @contextlib.contextmanager
    def _watching(self, purpose: Purpose) -> Iterator[Callable[[Step], None] | None]:
        """Surrounds an evaluation, and gives what is to be called with each of its steps."""
        yield None

    def state_dict(self) -> State:
        return {
            "counts": [self.steps, self.evaluation_steps, self.updates],
            "rng": self._rng.bit_generator.state,
            "engine": {"path": self._engine.path, "outline": self._engine.outline},
        }

    def load_state_dict(self, state: State) -> None:
        self.steps, self.evaluation_steps, self.updates = state["counts"]
        self._rng.bit_generator.state = state["rng"]
        self._engine.path = state["engine"]["path"]
        self._engine.outline = state["engine"]["outline"]

    def close(self) -> None:
        for lanes in self.opened:
            lanes.close()
