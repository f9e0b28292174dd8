"""The bases of populations whose members act and update on the engine."""

import contextlib
import dataclasses
import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypedDict, TypeVar

import numpy as np
import torch

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.data.normalizer import RewardGuard
from agilerl.data.replay import BatchRequest, Indices, ReplayStorage
from agilerl.engine.engine import Engine, choose_path, choose_threads
from agilerl.envs.faults import Faults
from agilerl.envs.make import Task
from agilerl.envs.spaces import HasSpaces
from agilerl.envs.vec import Array, VecEnv
from agilerl.envs.vectorize import make_vec_env
from agilerl.envs.wrappers import warn_bypassed
from agilerl.errors import RunError, UsageError, integer
from agilerl.protocols import OPTIONAL_SETTINGS, Purpose, Setup, Share, State
from agilerl.reopening import is_reopening, reopening
from agilerl.training.evaluation import (
    SAFETY_LIMIT,
    Evaluator,
    Watcher,
    adopt_statistics,
    bypass_for,
    episode_seeds,
    vec_env_for,
)
from agilerl.training.fitness import Fitness
from agilerl.training.run_envs import EVALUATION_ENVS, RunEnvs

_log = logging.getLogger("agilerl")
_KEPT_SCORES = 10_000

Member = TypeVar("Member", bound=RLAlgorithm)


class EnginePopulation(Generic[Member]):
    """A subclass adds `create`, `assess`, `train`, `evaluate` and `close`, and counts the steps.

    `engine` is a path, and `planned_updates` helps `auto` to choose one. A `memory` is part of the
    state, and is what workers share.
    """

    pools_experience = False

    def __init__(
        self,
        members: Sequence[Member],
        *,
        seed: int,
        planned_updates: float,
        engine: str = "auto",
        memory: ReplayStorage | None = None,
    ) -> None:
        _check_members(members)
        self.members = list(members)
        self.steps = self.evaluation_steps = self.updates = 0
        self.threads: int | None = None
        """The number of torch's threads, if the user has chosen it."""
        self.rng = np.random.default_rng([seed, *b"train"])
        updates = np.inf if members[0].always_compiles else planned_updates
        self.engine = Engine(choose_path(engine, [m.learner for m in members], updates))
        """All acting and updates go through it. It may be replaced between generations."""
        self.branch_key: list[int] = []
        """What sets this population's training apart from that of others with its seed."""
        self.replay_renumbered = False
        """Whether the state last loaded had lost a part of the replay, which shifts its rows."""
        self._learning = False
        self._replay = memory
        self._shared_rows = 0  # the replay's counter at the last `merge`

    def resolved(self) -> dict[str, dict[str, object]]:
        learners = [member.learner for member in self.members]
        threads = self.threads or choose_threads(self.engine.path, learners)
        return {"training": {"engine": self.engine.path, "threads": threads}}

    def needs_errors(self) -> bool:
        """Whether training reads `engine.errors()`."""
        return False

    @contextlib.contextmanager
    def learning(self) -> Iterator[list[dict[str, float]]]:
        """Within this, the members' own networks are out of date, and nobody may change them.

        Afterwards the list holds each member's mean loss by phase.
        """
        members, losses = self.members, list[dict[str, float]]()
        before = sum(member.updates for member in members)
        self.engine.begin([member.learner for member in members], self.needs_errors())
        # Dropout in a user's module draws from torch's generator, which is put back afterwards.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self.rng.integers(2**63)))
            self._learning = True
            try:
                yield losses
            finally:
                self._learning = False
                losses += self.engine.end()
        self.updates += sum(member.updates for member in members) - before

    def policies(self, agents: Sequence[Member]) -> Callable[[int, Array], Array]:
        """`infer(i, observations)` for `agents[i]`. While `learning`, they must be the members."""
        learners = [agent.learner for agent in agents]
        forward = self.engine.forward if self._learning else self.engine.forward_for(learners)
        return lambda index, obs: forward(np.full(len(obs), index), obs)

    def update(self, memory: ReplayStorage, counts: Sequence[int]) -> None:
        """While `learning`, give each member its count of updates on uniform draws from `memory`.

        They may go on in the background. Policies have their result after the next call.
        """
        indices = memory.sample_indices(
            batch_requests(self.members, counts), self.engine.batch_size
        )
        device = self.members[0].device
        self.engine.update({k: v.to(device) for k, v in memory.rows(indices).items()}, counts)

    def clear_replay(self) -> None:
        if self._replay is not None:
            self._replay.clear()
        self._shared_rows = 0

    # protocols.Divisible

    @property
    def shared(self) -> Sequence[str]:
        return () if self._replay is None else ("memory",)

    def branch(self, key: Sequence[int]) -> None:
        self.branch_key, seed = list(key), int(self.rng.integers(2**63))
        self.rng.bit_generator.state = np.random.default_rng([seed, *key]).bit_generator.state

    def news(self) -> State:
        """The new rows leave the replay. `merge` writes all workers' over them, in one order."""
        if (replay := self._replay) is None or replay.counter == self._shared_rows:
            return {}
        rows = replay.chunk(self._shared_rows, replay.counter)
        replay.counter = self._shared_rows
        return {"rows": rows}

    def merge(self, news: Sequence[State]) -> None:
        if self._replay is not None:
            for delta in news:
                if "rows" in delta:
                    self._replay.extend(delta["rows"])
            self._shared_rows = self._replay.counter

    def state_dict(self) -> State:
        """Everything but the members, which the loop saves itself."""
        return {
            "counts": [self.steps, self.evaluation_steps, self.updates],
            "rng": self.rng.bit_generator.state,
            "branch": list(self.branch_key),
            "engine": {"path": self.engine.path, "outlines": self.engine.outlines},
            **({} if self._replay is None else {"memory": self._replay.in_pieces()}),
        }

    def load_state_dict(self, state: State) -> None:
        """Take back what `state_dict` gave."""
        self.steps, self.evaluation_steps, self.updates = (
            integer("A count", count, low=0) for count in state["counts"]
        )
        self.rng.bit_generator.state, self.branch_key = state["rng"], state.get("branch", [])
        self.engine.path = state["engine"]["path"]
        self.engine.outlines = list(state["engine"].get("outlines", ()))
        if self._replay is not None:
            self.replay_renumbered = not self._replay.restore(state["memory"])
            self._shared_rows = self._replay.counter


def _check_members(members: Sequence[RLAlgorithm]) -> None:
    """They must be able to run one program, and get distinct indices if they have none."""
    expected = members[0].structure()
    for member in members:
        for what, value in member.structure().items():
            if value != expected[what]:
                raise UsageError(f"The members of a population need one {what}.")
    if len(set(map(id, members))) < len(members):
        raise UsageError("One agent appears twice in the population. Use `clone` for a copy.")
    if len({member.index for member in members}) < len(members):  # as when built one by one
        for index, member in enumerate(members):
            member.index = index


def batch_requests(members: Sequence[RLAlgorithm], counts: Sequence[int]) -> list[BatchRequest]:
    return [
        BatchRequest(member.rng, count, member.learner.batch_rows)
        for member, count in zip(members, counts, strict=True)
    ]


class Quotas(NamedTuple):
    """Each member's part of a generation. Both arrays are [members], and sum to its steps."""

    steps: Indices
    update_steps: Indices
    """A member takes as many updates as this many steps would earn it."""


class Trained(NamedTuple):
    """What came of a generation's training."""

    returns: list[list[float]]
    """Of the episodes that each member finished."""
    nonfinite_steps: int = 0
    """Those that held NaN or infinity, and were left out."""


class EpisodicPopulation(EnginePopulation[Member], ABC):
    """Members that are scored on episodes. A subclass adds `create` and `train_members`.

    They train on `training_envs`, which by default are the `evaluation_envs`.
    """

    def __init__(
        self,
        members: Sequence[Member],
        evaluation_envs: VecEnv,
        *,
        seed: int,
        planned_updates: float,
        eval_steps: int | None = None,
        engine: str = "auto",
        memory: ReplayStorage | None = None,
        training_envs: VecEnv | None = None,
    ) -> None:
        for member in members:
            evaluation_envs.check_fits(member.observation_space, member.action_space)
            adopt_statistics(member, training_envs or evaluation_envs)
        warn_bypassed(evaluation_envs.bypassed)
        if is_reopening():  # its scores so far are of episodes that were cut there
            evaluation_envs.horizon = SAFETY_LIMIT
        super().__init__(
            members, seed=seed, planned_updates=planned_updates, engine=engine, memory=memory
        )
        self.evaluator = Evaluator(evaluation_envs, eval_steps)
        self.envs = training_envs or evaluation_envs
        self.reward_guard = RewardGuard()
        self._evaluation_seed = seed
        self._run_envs: RunEnvs | None = None
        self._since_evaluation = np.zeros(2, np.int64)  # training steps, and episodes that ended

    def take_over(self, run_envs: RunEnvs) -> Self:
        """For `create`: the population is now the one to close these environments."""
        self._run_envs, self.threads = run_envs, run_envs.threads
        self.evaluation_steps += run_envs.trial_steps
        self.evaluator.fitness = run_envs.fitness
        self.heeds = {name for name in OPTIONAL_SETTINGS if name.startswith("environment.")}
        self.heeds.remove("environment.actions")
        self.heeds.add("training.start_from")
        if not self.members[0].players:
            self.heeds.add("training.fitness")
        return self

    @property
    def is_mid_episode(self) -> bool:
        """Where evaluation borrows a run's environments. Episodes without an end cannot wait."""
        if self._run_envs is None or self._run_envs.evaluation is not self._run_envs.training:
            return False
        steps, episodes = self._since_evaluation
        return bool(episodes < self.envs.num_envs and steps < self._run_envs.planned_steps / 3)

    @property
    def faults(self) -> int:
        return self.envs.faults.count

    def resolved(self) -> dict[str, dict[str, object]]:
        own, others = super().resolved(), self._run_envs.resolved() if self._run_envs else {}
        return {name: own.get(name, {}) | others.get(name, {}) for name in own | others}

    def close(self) -> None:
        """Close the environments that a run has opened."""
        if self._run_envs:
            self._run_envs.close()

    # Training

    @abstractmethod
    def train_members(self, quotas: Quotas) -> Trained:
        """One generation. It is called while `learning`."""

    def check_share(self, share: Share) -> None:
        """Raise a `UsageError` if a member cannot train by this share."""

    def train(self, steps: int) -> list[dict[str, float]]:
        """Share these steps equally among the members, and return each one's metrics."""
        equal = apportion(steps, [1] * len(self.members))
        return self._train(Quotas(equal, equal))

    def train_shares(self, steps: int, shares: Sequence[Share]) -> list[dict[str, float]]:
        kind = type(self)
        nearest = next(base for base in kind.__mro__ if {"train", "train_shares"} & set(vars(base)))
        if "train_shares" not in vars(nearest):
            raise UsageError(
                f"{nearest.__name__} overrides `train`, which unequal shares do not go through. "
                "Override `train_shares` too, or `train_members` instead."
            )
        for share in shares:
            self.check_share(share)
        by_steps, by_updates = [s.steps for s in shares], [s.updates for s in shares]
        return self._train(Quotas(apportion(steps, by_steps), apportion(steps, by_updates)))

    def _train(self, quotas: Quotas) -> list[dict[str, float]]:
        members, steps, repaired = self.members, int(quotas.steps.sum()), self.envs.nonfinite_steps
        with self.learning() as losses:
            returns, nonfinite = self.train_members(quotas)
        nonfinite = min(nonfinite + self.envs.nonfinite_steps - repaired, steps)
        _note_masks(self.envs, members)
        self.steps += steps
        self._since_evaluation += steps, sum(map(len, returns))
        # A few such steps are only left out. A member that has diverged causes them itself.
        if nonfinite > max(steps / 2, 4) and all(member.is_finite() for member in members):
            raise RunError(
                f"{nonfinite:,} of a generation's {steps:,} steps held NaN or infinity. Check "
                "the environment's observations and rewards."
            )

        metrics = []
        for member, quota, scores, loss in zip(members, quotas.steps, returns, losses, strict=True):
            member.steps.append(member.steps[-1] + int(quota))
            member.scores = (member.scores + scores)[-_KEPT_SCORES:]
            metrics.append(loss | ({"training_return": float(np.mean(scores))} if scores else {}))
        return metrics

    # Evaluation

    def evaluate(
        self, agents: Sequence[Member], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        """Each agent's scores on the same episodes, which depend on `purpose` and `key`."""
        forward = self.engine.forward_for([agent.learner for agent in agents])
        seeds = self.episode_seeds(episodes, purpose, key)
        evaluator, before = self.evaluator, self.evaluator.steps
        with self.evaluating(purpose) as watch:
            scores = evaluator.score(agents, agents[0].greedy_policy(forward), seeds, watch)
        self.evaluation_steps += evaluator.steps - before
        self._since_evaluation[:] = 0
        _note_masks(evaluator.envs, agents)
        return scores

    def episode_seeds(self, episodes: int, purpose: Purpose, key: Sequence[int]) -> list[int]:
        return episode_seeds(episodes, self._evaluation_seed, *purpose.encode(), *key)

    @contextlib.contextmanager
    def evaluating(self, purpose: Purpose) -> Iterator[Watcher | None]:
        """Surrounds an evaluation, and yields what is to be called with each of its steps."""
        yield None

    @staticmethod
    def assess(agent: Any, task: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        return play_episodes(agent, task, episodes, seed, limit)

    def state_dict(self) -> State:
        horizon = self.evaluator.envs.horizon
        return super().state_dict() | {
            "known": {} if horizon is None else {"horizon": horizon},
            "rewards": self.reward_guard.state_dict(),
            **({"faults": self.envs.faults.state_dict()} if self.faults else {}),
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        envs = self.evaluator.envs
        envs.horizon = state.get("known", {}).get("horizon", envs.horizon)
        if "faults" in state:
            self.envs.faults.load_state_dict(state["faults"])
        if state.get("rewards"):
            self.reward_guard.load_state_dict(state["rewards"])


def play_episodes(
    agent: RLAlgorithm,
    task: object,
    episodes: int,
    seed: int,
    limit: int | None,
    fitness: Fitness | None = None,
) -> list[float]:
    """For one agent outside any run."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(reopening())  # a stored agent is scored on its task as it always was
        if callable(task):
            kind = "envpool" if getattr(task, "vectorization", None) == "envpool" else "sync"
            if isinstance(task, Task):
                task = dataclasses.replace(task, bypass=bypass_for(agent, training=False))
            count = min(episodes, getattr(task, "instances", None) or EVALUATION_ENVS)
            envs = make_vec_env(task, count, kind, evaluation=True)
            undo.callback(envs.close)
            envs.faults = Faults(task.handling.fault_rate if isinstance(task, Task) else 0)
        else:
            envs = vec_env_for(agent, task, training=False)
        seeds = episode_seeds(episodes, seed, *b"assess")
        return Evaluator(envs, limit, fitness).score_agent(agent, seeds)


def apportion(total: int, weights: Sequence[float]) -> Indices:
    """Whole parts in proportion to the weights. What is left goes to the largest remainders."""
    parts, remainders = np.divmod(total * np.array(weights, np.float64), sum(weights))
    parts[np.argsort(-remainders, kind="stable")[: total - int(parts.sum())]] += 1
    return parts.astype(np.int64)


def _note_masks(envs: VecEnv, agents: Sequence[RLAlgorithm]) -> None:
    for agent in agents:
        agent.note_masks(envs.masked)
    envs.masked = False


# What `create` needs from a run's `Setup`


class RunOptions(TypedDict):
    """Keywords that the constructors of the core's populations have in common."""

    seed: int
    planned_steps: int
    eval_steps: int | None
    engine: str


def run_options(setup: Setup) -> RunOptions:
    training = setup.manifest["training"]
    return RunOptions(
        seed=setup.seed,
        planned_steps=training["steps"],
        eval_steps=training.get("eval_steps"),
        engine=training["engine"],
    )


def build_members(setup: Setup, envs: HasSpaces) -> list[Any]:
    algorithm, spaces = setup.algorithm, (envs.observation_space, envs.action_space)
    members = algorithm.population(setup.size, *spaces, seed=setup.seed, **setup.agent_options)
    defined = set(vars(algorithm))
    if (
        inspect.isfunction(vars(algorithm).get("learn"))
        and not {"phases", "build_networks"} & defined
    ):
        name = algorithm.__name__
        _log.warning("A run does not call %s.learn. Declare its loss in `phases`.", name)
    return members
