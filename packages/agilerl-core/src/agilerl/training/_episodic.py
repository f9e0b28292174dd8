"""What all populations have in common that are scored on episodes in lanes."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from agilerl._errors import RunError
from agilerl._reopening import is_reopening, reopening
from agilerl.algorithms.core._agent import RLAlgorithm
from agilerl.components._reward_guard import RewardGuard
from agilerl.envs._episodes import SAFETY_LIMIT, episode_seeds
from agilerl.envs._lanes import Array, Lanes, Step
from agilerl.envs._pool import open_lanes
from agilerl.envs._statistics import say_what_is_left_out
from agilerl.envs._tasks import Task
from agilerl.protocols import Purpose, State
from agilerl.training._engined import EnginePopulation

_KEPT_SCORES = 10_000
EVALUATION_LANES = 16


class EpisodicPopulation(EnginePopulation, ABC):
    def __init__(
        self,
        members: Sequence[Any],
        evaluation_lanes: Lanes,
        *,
        seed: int,
        eval_steps: int | None = None,
        **options: Any,
    ) -> None:
        for member in members:
            evaluation_lanes.check_fits(member.observation_space, member.action_space)
            member._learn_from(evaluation_lanes)
        say_what_is_left_out(evaluation_lanes.traits.left_out)
        if is_reopening():  # its scores so far are of episodes that were cut there
            evaluation_lanes.known["horizon"] = SAFETY_LIMIT
        super().__init__(members, seed=seed, **options)
        self._seed, self._eval_steps, self._evaluation_lanes = seed, eval_steps, evaluation_lanes
        self._spoiled = 0
        """Steps of the last `_train` that held NaN or infinity."""
        self._training_lanes, self._guard = evaluation_lanes, RewardGuard()
        self.opened: list[Lanes] = []
        """The lanes that are this population's to close."""
        self.environment: dict[str, Any] = {}
        """What `create` chose for that section of the manifest."""

    @staticmethod
    def assess(agent: Any, task: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(reopening())  # a stored agent is scored on its task as it always was
            if callable(task):
                kind = "envpool" if getattr(task, "vectorization", None) == "envpool" else "sync"
                if isinstance(task, Task):
                    task = dataclasses.replace(task, bypass=agent._bypass(training=False))
                lanes = open_lanes(task, min(episodes, EVALUATION_LANES), kind, evaluation=True)
                undo.callback(lanes.close)
            else:
                lanes = agent._lanes_for(task, training=False)
            return agent._play(lanes, episode_seeds(episodes, seed, *b"assess"), limit)

    def resolved(self) -> dict[str, dict[str, Any]]:
        return super().resolved() | {"environment": self.environment}

    @abstractmethod
    def _train(self, quotas: Array) -> list[list[float]]:
        """Give each member its steps. Returns the scores of the episodes that each finished."""

    def train(self, steps: int) -> list[dict[str, Any]]:
        members = self.members
        quotas = steps // len(members) + (np.arange(len(members)) < steps % len(members))
        lanes, unreadable = self._training_lanes, self._training_lanes.unreadable
        with self.learning() as losses:
            finished = self._train(quotas)
        self._spoiled = min(self._spoiled + lanes.unreadable - unreadable, steps)
        _note_masks(lanes, members)
        self.steps += steps
        # A few such steps are only left out. A member that has diverged causes them itself.
        if self._spoiled > max(steps / 2, 4) and all(member.is_finite() for member in members):
            raise RunError(
                f"{self._spoiled:,} of a generation's {steps:,} steps held NaN or infinity. Check "
                "the environment's observations and rewards."
            )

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
            returns, steps = agents[0]._play_episodes(
                lanes, policy, len(agents), seeds, self._eval_steps, watch
            )
        self.evaluation_steps += steps
        _note_masks(lanes, agents)
        return returns

    @contextlib.contextmanager
    def _watching(self, purpose: Purpose) -> Iterator[Callable[[Step], None] | None]:
        """Surrounds an evaluation, and gives what is to be called with each of its steps."""
        yield None

    def state_dict(self) -> State:
        own = {"known": dict(self._evaluation_lanes.known), "rewards": self._guard.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._evaluation_lanes.known |= state.get("known", {})
        self._guard.load_state_dict(state.get("rewards") or self._guard.state_dict())

    def close(self) -> None:
        for lanes in self.opened:
            lanes.close()


def _note_masks(lanes: Lanes, agents: Sequence[RLAlgorithm]) -> None:
    for agent in agents:
        agent._note_masks(lanes.restricted)
    lanes.restricted = False
