"""Populations that learn from a dataset, and are scored in a task or else on held-out episodes."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from agilerl.algorithms.conservative import conservative_phases
from agilerl.algorithms.continuous import ContinuousAlgorithm
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.data.datasets import Context, Dataset, read_dataset, spaces_of
from agilerl.data.replay import ReplayStorage
from agilerl.envs.vec import Array, VecEnv
from agilerl.errors import UsageError, truth
from agilerl.protocols import Purpose, Setup, Share, State
from agilerl.training.fitted_q import HELD_OUT, HeldOut, discount_for, split
from agilerl.training.populations import (
    EnginePopulation,
    EpisodicPopulation,
    Quotas,
    Trained,
    apportion,
    build_members,
    run_options,
)
from agilerl.training.replay_updater import ReplayUpdater
from agilerl.training.run_envs import EVALUATION_ENVS, RunEnvs
from agilerl.training.sizing import Choices, fit_to_problem

_log = logging.getLogger("agilerl")
_GENERATIONS = 10
"""Of a run without a task, in which each ranking fits a network for every member."""


def create_offline(setup: Setup) -> EnginePopulation[OffPolicyAlgorithm]:
    if setup.manifest["training"]["learning_delay"]:
        raise UsageError("learning_delay has no meaning for a dataset.")
    return (HeldOutPopulation if setup.task is None else OfflinePopulation).create(setup)


class _FromDataset(EnginePopulation[OffPolicyAlgorithm]):
    """A step is an update. A checkpoint holds only the data's fingerprint."""

    steps_are_updates = True

    def _learn_from(
        self,
        memory: ReplayStorage,
        fingerprint: str,
        alpha: float | None,
        conservative: bool | None,
    ) -> None:
        """Unless `conservative` is False, members learn by losses that keep them to the data."""
        wanted = None if conservative is None else truth("conservative", conservative)
        self._fingerprint = fingerprint
        self._conservative = _is_conservative(self.members[0], wanted)
        self._updater = ReplayUpdater(memory, self.members, alpha)

    def needs_errors(self) -> bool:
        return self._updater.prioritized is not None

    @contextlib.contextmanager
    def learning(self) -> Iterator[list[dict[str, float]]]:
        """The members get their own phases back, for wherever they learn next."""
        originals = [member.learner.phases for member in self.members]
        try:
            for member in self.members if self._conservative else ():
                member.learner.phases = conservative_phases(member) or member.learner.phases
            with super().learning() as losses:
                yield losses
        finally:
            for member, phases in zip(self.members, originals, strict=True):
                member.learner.phases = phases

    def _update(self, counts: Array) -> None:
        self._updater.begin(self.members, self.engine)
        size = self.engine.block_size
        for done in range(0, counts.max(), size):
            self._updater.update(np.clip(counts - done, 0, size).tolist())
        self._updater.update_priorities()

    def branch(self, key: Sequence[int]) -> None:
        super().branch(key)
        self._updater.forget_members()

    def state_dict(self) -> State:
        return super().state_dict() | {
            "sampler": self._updater.state_dict(),
            "fingerprint": self._fingerprint,
        }

    def load_state_dict(self, state: State) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise UsageError("The dataset has changed since this run was saved.")
        super().load_state_dict(state)
        self._updater.load_state_dict(state["sampler"])


class OfflinePopulation(_FromDataset, EpisodicPopulation[OffPolicyAlgorithm]):
    """`envs` only score the members."""

    def __init__(
        self,
        members: Sequence[OffPolicyAlgorithm],
        envs: VecEnv,
        memory: ReplayStorage,
        *,
        seed: int,
        planned_steps: int,
        fingerprint: str = "",
        alpha: float | None = None,
        conservative: bool | None = None,
        eval_steps: int | None = None,
        engine: str = "auto",
    ) -> None:
        super().__init__(
            members,
            envs,
            seed=seed,
            planned_updates=planned_steps,
            eval_steps=eval_steps,
            engine=engine,
        )
        self._learn_from(memory, fingerprint, alpha, conservative)

    @classmethod
    def create(cls, setup: Setup) -> Self:
        with RunEnvs(setup, EVALUATION_ENVS) as run_envs:
            envs = run_envs.evaluation
            has_recipe = setup.algorithm.meant_for_datasets
            members = build_members(run_envs.fitted(setup) if has_recipe else setup, envs)
            context = Context(envs.time_limit, setup.manifest["format"] == 1)
            data = read_dataset(setup.dataset, envs.observation_space, envs.action_space, context)
            wanted = setup.manifest["training"].get("conservative")
            if wanted is None and context.first_format and not setup.algorithm.meant_for_datasets:
                wanted = False
            population = cls(
                members,
                envs,
                _filled(setup, data, members[0]),
                fingerprint=data.fingerprint,
                conservative=wanted,
                **run_options(setup),
            )
            return population.take_over(run_envs)

    def check_share(self, share: Share) -> None:
        if not np.isclose(share.steps, share.updates):
            raise UsageError(
                f"On a dataset a step is an update, so a member cannot have {share}. Give both "
                "the same weight."
            )

    def train_members(self, quotas: Quotas) -> Trained:
        self._update(quotas.steps)
        return Trained([[] for _ in self.members])


class HeldOutPopulation(_FromDataset):
    """Without a task. Half of the held-out episodes rank members, and half score the champion."""

    fixed_episodes = True
    heeds = ("training.start_from", "training.held_out", "environment.actions")
    caveat = ""

    def __init__(
        self, members: Sequence[OffPolicyAlgorithm], data: Dataset, setup: Setup, choices: Choices
    ) -> None:
        """`choices` are those of any recipe."""
        training, engine = setup.manifest["training"], setup.manifest["training"]["engine"]
        super().__init__(members, seed=setup.seed, planned_updates=training["steps"], engine=engine)
        self.threads = training.get("threads")
        train, *held = split(data, training.get("held_out", HELD_OUT), setup.seed)
        _log.info(
            "%s steps train, %s rank the members and %s score the champion.",
            *(f"{len(part):,}" for part in (train, *held)),
        )
        memory = _filled(setup, train, members[0])
        self._learn_from(memory, data.fingerprint, None, training.get("conservative"))
        gamma = discount_for(data)
        self._ranking, self._scoring = (
            HeldOut(part, members[0], gamma, engine, setup.seed) for part in held
        )
        self.measure = f"the return discounted by {gamma:g}, estimated by fitted Q evaluation"
        counts = {"eval_episodes": training.get("eval_episodes", self._ranking.episodes)}
        if "evo_steps" in setup.defaults and "seconds" not in training:
            counts["evo_steps"] = -(-training["steps"] // (_GENERATIONS * training["pop_size"]))
        self._choices = choices | {"training": choices.get("training", {}) | counts}

    @classmethod
    def create(cls, setup: Setup) -> Self:
        _refuse_unused(setup)
        is_continuous = issubclass(setup.algorithm, ContinuousAlgorithm)
        spaces = spaces_of(
            setup.dataset, is_continuous, setup.manifest["environment"].get("actions")
        )
        _log.info("With no task, observations are taken to be %s, and actions %s.", *spaces)
        choices: Choices = {}
        if setup.algorithm.meant_for_datasets:
            setup, choices = fit_to_problem(setup, spaces, 1)
        return cls(
            build_members(setup, spaces), read_dataset(setup.dataset, *spaces), setup, choices
        )

    def resolved(self) -> Choices:
        training = super().resolved()["training"] | self._choices["training"]
        return self._choices | {"training": training}

    def train(self, steps: int) -> list[dict[str, float]]:
        counts = apportion(steps, [1] * len(self.members))
        with self.learning() as losses:
            self._update(counts)
        self.steps += steps
        for member, count in zip(self.members, counts.tolist(), strict=True):
            member.steps.append(member.steps[-1] + count)
        return losses

    def evaluate(
        self,
        agents: Sequence[OffPolicyAlgorithm],
        episodes: int,
        purpose: Purpose,
        key: Sequence[int],
    ) -> list[list[float]]:
        """A score for the start of each held-out episode."""
        if purpose != "score":
            return [values[:episodes] for values in self._ranking.values(agents)]
        scores, self.caveat = self._scoring.final_values(agents[0], episodes)
        return [scores]

    def close(self) -> None:
        """Nothing is held open."""


def _refuse_unused(setup: Setup) -> None:
    environment, training = setup.manifest["environment"], setup.manifest["training"]
    unused = [f"training.{key}" for key in ("eval_steps", "eval_loop") if key in training]
    keys = "config", "wrappers", "entrypoint", "num_envs"
    if unused := unused + [f"environment.{key}" for key in keys if environment.get(key)]:
        raise UsageError(f"{unused[0]} has no meaning without a task.")


def _filled(setup: Setup, data: Dataset, member: OffPolicyAlgorithm) -> ReplayStorage:
    size = setup.manifest["replay_buffer"].get("max_size") or len(data)
    data.fill(memory := ReplayStorage(size, member.device, may_move=True))
    return memory


def _is_conservative(member: OffPolicyAlgorithm, wanted: bool | None) -> bool:
    """Whether it is to learn by `conservative_phases`."""
    if member.meant_for_datasets:
        if wanted is False:
            raise UsageError(
                f"{member.algo} is conservative by its own loss. Train DQN, TD3 or SAC instead."
            )
        return False
    if wanted is not False and conservative_phases(member) is None:
        cause = (
            f"{member.algo} has a loss of its own, so nothing keeps it from actions that the "
            "dataset does not show."
        )
        if wanted:
            raise UsageError(f"{cause} Leave `conservative` out.")
        _log.warning("%s If that loss does so itself, set `conservative` to false.", cause)
        return False
    return wanted is not False
