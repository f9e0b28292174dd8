"""The bases of populations whose members act and update on the engine."""

import contextlib
import dataclasses
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.compat.buffers import ReplayBuffer
from agilerl.data import replay_blocks
from agilerl.data.reward_guard import RewardGuard
from agilerl.engine.engine import Engine, choose_path, choose_threads
from agilerl.envs.make import Task
from agilerl.envs.probe import trial_steps
from agilerl.envs.running_stats import say_what_is_left_out
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.envs.vectorize import choose_vectorization, make_vec_env
from agilerl.errors import RunError, UsageError, integer
from agilerl.protocols import Purpose, Setup, State
from agilerl.reopening import is_reopening, reopening
from agilerl.training.evaluation import (
    SAFETY_LIMIT,
    adopt_statistics,
    bypass_for,
    episode_seeds,
    play_for,
    score_agent,
    vec_env_for,
)
from agilerl.training.sampler import even_rows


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
            for what, value in member.structure().items():
                if value != members[0].structure()[what]:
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
        self._engine = Engine(choose_path(engine, [m.learner for m in members], planned_updates))
        self._learning = False
        self._replay, self._merged, self._renumbered = memory, 0, False
        self.branch_key: list[int] = []
        """What sets its training apart from that of others with its seed."""

    def resolved(self) -> dict[str, dict[str, Any]]:
        threads = self.threads or choose_threads([member.learner for member in self.members])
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
        self._engine.begin([member.learner for member in members], self._keeps_errors())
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
        learners = [agent.learner for agent in agents]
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
        rows, ring.counter = replay_blocks.block(ring, self._merged, ring.counter), self._merged
        return {"rows": rows}

    def merge(self, news: Sequence[State]) -> None:
        if self._replay is not None:
            for rows in (own["rows"] for own in news if "rows" in own):
                replay_blocks.extend(self._replay, rows)
            self._merged = self._replay.counter

    def state_dict(self) -> State:
        return {
            "counts": [self.steps, self.evaluation_steps, self.updates],
            "rng": self._rng.bit_generator.state,
            "branch": list(self.branch_key),
            "engine": {"path": self._engine.path, "outline": self._engine.outline},
            **({} if self._replay is None else {"memory": replay_blocks.in_pieces(self._replay)}),
        }

    def load_state_dict(self, state: State) -> None:
        self.steps, self.evaluation_steps, self.updates = (
            integer("A count", count, low=0) for count in state["counts"]
        )
        self._rng.bit_generator.state, self.branch_key = state["rng"], state.get("branch", [])
        self._engine.path = state["engine"]["path"]
        self._engine.outline = state["engine"]["outline"]
        if self._replay is not None:
            self._renumbered = not replay_blocks.restore(self._replay, state["memory"])
            self._merged = self._replay.counter


_KEPT_SCORES = 10_000
EVALUATION_ENVS = 16


class EpisodicPopulation(EnginePopulation, ABC):
    def __init__(
        self,
        members: Sequence[Any],
        evaluation_envs: VecEnv,
        *,
        seed: int,
        eval_steps: int | None = None,
        **options: Any,
    ) -> None:
        for member in members:
            evaluation_envs.check_fits(member.observation_space, member.action_space)
            adopt_statistics(member, evaluation_envs)
        say_what_is_left_out(evaluation_envs.traits.left_out)
        if is_reopening():  # its scores so far are of episodes that were cut there
            evaluation_envs.known["horizon"] = SAFETY_LIMIT
        super().__init__(members, seed=seed, **options)
        self._seed, self._eval_steps, self._evaluation_envs = seed, eval_steps, evaluation_envs
        self._spoiled = 0
        """Steps of the last `_train` that held NaN or infinity."""
        self._training_envs, self._guard = evaluation_envs, RewardGuard()
        self.opened: list[VecEnv] = []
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
                    task = dataclasses.replace(task, bypass=bypass_for(agent, training=False))
                lanes = make_vec_env(task, min(episodes, EVALUATION_ENVS), kind, evaluation=True)
                undo.callback(lanes.close)
            else:
                lanes = vec_env_for(agent, task, training=False)
            return score_agent(agent, lanes, episode_seeds(episodes, seed, *b"assess"), limit)

    def resolved(self) -> dict[str, dict[str, Any]]:
        return super().resolved() | {"environment": self.environment}

    @abstractmethod
    def _train(self, quotas: Array) -> list[list[float]]:
        """Give each member its steps. Returns the scores of the episodes that each finished."""

    def train(self, steps: int) -> list[dict[str, Any]]:
        members = self.members
        quotas = steps // len(members) + (np.arange(len(members)) < steps % len(members))
        lanes, unreadable = self._training_envs, self._training_envs.unreadable
        with self.learning() as losses:
            finished = self._train(quotas)
        self._spoiled = min(self._spoiled + lanes.unreadable - unreadable, steps)
        note_masks(lanes, members)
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
        forward = self._engine.forward_for([agent.learner for agent in agents])
        seeds = episode_seeds(episodes, self._seed, *purpose.encode(), *key)
        lanes, policy = self._evaluation_envs, agents[0].greedy_policy(forward)
        with self._watching(purpose) as watch:
            returns, steps = play_for(
                agents[0], lanes, policy, len(agents), seeds, self._eval_steps, watch
            )
        self.evaluation_steps += steps
        note_masks(lanes, agents)
        return returns

    @contextlib.contextmanager
    def _watching(self, purpose: Purpose) -> Iterator[Callable[[Step], None] | None]:
        """Surrounds an evaluation, and gives what is to be called with each of its steps."""
        yield None

    def state_dict(self) -> State:
        own = {"known": dict(self._evaluation_envs.known), "rewards": self._guard.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._evaluation_envs.known |= state.get("known", {})
        self._guard.load_state_dict(state.get("rewards") or self._guard.state_dict())

    def close(self) -> None:
        for lanes in self.opened:
            lanes.close()


def note_masks(lanes: VecEnv, agents: Sequence[RLAlgorithm]) -> None:
    for agent in agents:
        agent.note_masks(lanes.restricted)
    lanes.restricted = False


_log = logging.getLogger("agilerl")
_Population = TypeVar("_Population", bound=EpisodicPopulation)


@contextlib.contextmanager
def opening(setup: Setup, default_count: int) -> Iterator["Opened"]:
    """If the block fails, the lanes are closed again."""
    with contextlib.ExitStack() as undo:
        yield Opened(setup, default_count, undo)
        undo.pop_all()


class Opened:
    def __init__(self, setup: Setup, default_count: int, undo: contextlib.ExitStack) -> None:
        environment, training = setup.manifest["environment"], setup.manifest["training"]
        self._task, self._undo, self._wanted = setup.task, undo, environment["vectorization"]
        self._threads = training.get("threads")
        self.count = environment.get("num_envs") or default_count
        self._own = max(1, math.ceil(round(self.count * setup.share, 6)))
        self._kind = choose_vectorization(setup.task, self._wanted, self.count)
        self._lanes: list[VecEnv] = []
        wanted = max(min(self._own, EVALUATION_ENVS), 2 * setup.size) if setup.share else 1
        self.evaluation = self._open(min(self.count, wanted), True)
        spaces = self.evaluation.observation_space, self.evaluation.action_space
        self.members = setup.algorithm.population(
            setup.size, *spaces, seed=setup.seed, **setup.agent_options
        )
        if "learn" in (own := vars(setup.algorithm)) and not {"phases", "build_networks"} & set(
            own
        ):
            name = setup.algorithm.__name__
            _log.warning("A run does not call %s.learn. Declare its loss in `phases`.", name)
        self.options: dict[str, Any] = {
            "seed": setup.seed,
            "planned_steps": training["steps"],
            "eval_steps": training.get("eval_steps"),
            "engine": training["engine"],
        }

    def _open(self, count: int, evaluation: bool) -> VecEnv:
        self._lanes.append(make_vec_env(self._task, count, self._kind, evaluation=evaluation))
        self._undo.callback(self._lanes[-1].close)
        return self._lanes[-1]

    def training(self) -> VecEnv:
        return self._open(self._own, False)

    def hand_to(self, population: _Population) -> _Population:
        population.opened, population.threads = self._lanes, self._threads
        population.environment = {"num_envs": self.count}
        if self._kind == "native":  # the others that `auto` may take give equal results
            population.environment["vectorization"] = self._kind
        elif self._wanted == "auto":
            population.evaluation_steps += trial_steps(self.count)
        return population
