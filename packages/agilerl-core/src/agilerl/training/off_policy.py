"""Populations that learn from one shared replay buffer, filled by themselves or from a dataset.

`OffPolicyPopulation.train_members` alternates between collecting steps and blocks of updates. For
each block, `ReplayUpdater.update` samples from `data/replay.py` and gives the engine the batches.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch

from agilerl.algorithms.conservative import conservative_phases
from agilerl.algorithms.hyperparameter import declared
from agilerl.algorithms.off_policy import OffPolicyAlgorithm, first_steps
from agilerl.batch import WEIGHT_NOISE
from agilerl.data.datasets import Context, read_dataset
from agilerl.data.priorities import PrioritizedSampler
from agilerl.data.replay import ReplayStorage, row_bytes
from agilerl.engine.engine import Engine
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.errors import UsageError, truth
from agilerl.modules.layers import corner
from agilerl.protocols import Purpose, Setup, Share, State
from agilerl.training.collector import Collector, Explorer, QuotaSchedule, ReplayWriter, example_row
from agilerl.training.evaluation import Watcher
from agilerl.training.populations import (
    EpisodicPopulation,
    Quotas,
    RunEnvs,
    Trained,
    batch_requests,
    build_members,
    run_options,
)

_log = logging.getLogger("agilerl")
_DEFAULT_ENVS = 16
_FEWEST_ROWS, _MOST_ROWS, _REPLAY_BYTES = 400_000, 2_000_000, 2 * 10**9
"""Bounds of the default replay. Within them, a run that is fitted keeps half its steps."""
_MAX_PAUSE = 512
"""Transitions after which a block of updates starts even if it is not full."""
_STATISTICS_EVERY = 2048
"""Transitions between updates of the members' running statistics. At first it is fewer."""
_BETA = 0.4
"""The importance exponent, for algorithms that declare none."""


class OffPolicyPopulation(EpisodicPopulation[OffPolicyAlgorithm]):
    """Without `evaluation_envs`, evaluation borrows `envs`, whose episodes then start again.

    `alpha` asks for prioritised replay with that exponent.
    """

    def __init__(
        self,
        members: Sequence[OffPolicyAlgorithm],
        envs: VecEnv,
        memory: ReplayStorage,
        *,
        seed: int,
        planned_steps: int,
        evaluation_envs: VecEnv | None = None,
        learning_delay: int = 0,
        alpha: float | None = None,
        eval_steps: int | None = None,
        engine: str = "auto",
    ) -> None:
        super().__init__(
            members,
            evaluation_envs or envs,
            seed=seed,
            planned_updates=planned_steps / members[0].learn_step,
            eval_steps=eval_steps,
            engine=engine,
            memory=memory,
            training_envs=envs,
        )
        memory.fit(example_row(envs))  # so that too large a buffer is refused now
        self.memory, self._learning_delay = memory, learning_delay
        self._explorer = Explorer(envs.num_envs, self.rng)
        self._writer = ReplayWriter(memory, envs.num_envs, self.reward_guard)
        self._collector = Collector(envs, self._explorer, self._writer, self.rng)
        self._updater = ReplayUpdater(memory, members, alpha)
        self._owed = np.zeros(len(members))  # updates that each member has earned but not taken
        self._generation_steps, self._is_alone = 0, len(members) == 1
        if 0 < planned_steps <= learning_delay - memory.counter:
            _log.warning("learning_delay is not below the budget, so no update will be taken.")

    @classmethod
    def create(cls, setup: Setup) -> EpisodicPopulation[OffPolicyAlgorithm]:
        if setup.dataset is not None:
            return OfflinePopulation.create(setup)
        if setup.algorithm.meant_for_datasets:
            _log.warning("%s has no dataset, so it gathers its own.", setup.algorithm.algo)
        with RunEnvs(setup, _DEFAULT_ENVS) as envs:
            members = build_members(envs.fitted(setup), envs.evaluation)
            fitting = _REPLAY_BYTES // row_bytes(example_row(envs.evaluation))
            training = setup.manifest["training"]
            wanted = training["steps"] // 2 if envs.choices else 0
            rows = min(max(_FEWEST_ROWS, wanted), _MOST_ROWS)
            size = setup.manifest["replay_buffer"].get("max_size") or min(rows, fitting)
            population = cls(
                members,
                envs.open_training(beside_updates=True),
                ReplayStorage(size, members[0].device),
                evaluation_envs=envs.evaluation,
                learning_delay=training["learning_delay"],
                **run_options(setup),
            )
            population._explorer.total_envs = envs.count
            population._is_alone = training["pop_size"] == 1  # a worker has only some of them
            population.pools_experience = setup.pooled
            return population.take_over(envs)

    def resolved(self) -> dict[str, dict[str, object]]:
        return super().resolved() | {"replay_buffer": {"max_size": self.memory.max_size}}

    def needs_errors(self) -> bool:
        return self._updater.prioritized is not None

    def train_members(self, quotas: Quotas) -> Trained:
        members, engine, memory = self.members, self.engine, self.memory
        schedule = QuotaSchedule(self.envs.num_envs, quotas.steps)
        self._collector.begin()
        self._explorer.begin(members, engine, schedule)
        self._updater.begin(members, engine)
        left = self._generation_steps = schedule.total
        # Each member's updates per transition of the whole population. This keeps the members in
        # step with each other, however the environments happen to be assigned.
        rates = quotas.update_steps / [member.learn_step for member in members] / left
        rates *= len(members) if self.pools_experience else 1
        self._owed = np.resize(self._owed, len(rates))
        steps_per_block = engine.block_size / rates.max()
        stored_before, going_on = memory.counter, True
        while going_on:
            while left - schedule.total < min(steps_per_block, _MAX_PAUSE, left):
                self._collector.step(schedule)
            collected, left = left - schedule.total, schedule.total
            self._writer.flush()
            self._owed += rates * min(max(memory.counter - self._learning_delay, 0), collected)

            going_on, due = self._agree_on_updates(left)
            smallest_block = engine.block_size if going_on and steps_per_block <= _MAX_PAUSE else 1
            while due.max() >= smallest_block:
                counts = np.minimum(due, engine.block_size)
                self._updater.update(counts.tolist())
                self._owed, due = self._owed - counts, due - counts
        self._updater.update_priorities()
        dropped = self._generation_steps - (memory.counter - stored_before)
        return Trained(self._collector.returns_by_member(len(members)), dropped)

    def _agree_on_updates(self, steps_left: int) -> tuple[bool, Array]:
        """Whether any steps are left, and the whole updates that each member has earned.

        None are due before the replay holds a batch. Processes that pool their gradients must
        take the same updates, so they go by whichever has earned the fewest.
        """
        own = steps_left, len(self.memory), self._owed
        left, stored, owed = zip(*self.members[0].learner.ranks.each(own), strict=True)
        ready = min(stored) >= min(self.engine.batch_size, self.memory.max_size)
        return any(left), (np.minimum.reduce(owed) + 1e-6).astype(np.int64) * ready

    @contextlib.contextmanager
    def evaluating(self, purpose: Purpose) -> Iterator[Watcher | None]:
        """Ranking episodes are good experience, so up to a generation's worth joins the replay.

        A single member, and a caller who lends its environments, get only training steps in it.
        """
        writer = ReplayWriter(self.memory, self.evaluator.envs.num_envs, self.reward_guard)
        borrowed = self.evaluator.envs is self.envs
        self._collector.started &= not borrowed

        def keep(step: Step) -> None:
            if writer.pending < self._generation_steps:
                writer.write(step)

        yield keep if purpose == "select" and not (borrowed or self._is_alone) else None
        writer.flush()

    def branch(self, key: Sequence[int]) -> None:
        super().branch(key)
        self._collector.started, self._owed = False, np.zeros(1)
        self._updater.forget_members()

    def news(self) -> State:
        delta = super().news()
        self._writer.unlink()
        self._updater.rewind()
        return delta

    def forget_experience(self) -> None:
        """The task has changed."""
        self.clear_replay()
        self._collector.started = False
        self._forget_row_numbers()

    def _forget_row_numbers(self) -> None:
        self._writer.unlink()
        self._updater.forget_members()
        self._updater.rewind()

    def state_dict(self) -> State:
        return super().state_dict() | {
            "owed": self._owed.copy(),
            "sampler": self._updater.state_dict(),
            "collector": self._collector.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._owed = state["owed"].copy()
        self._updater.load_state_dict(state["sampler"])
        self._collector.load_state_dict(state["collector"])
        if self.replay_renumbered:
            self._forget_row_numbers()


class ReplayUpdater:
    """Takes blocks of updates on batches from the replay.

    Sampling is prioritised if `alpha` is above 0, or if it is None and the algorithm declares
    `prioritised_replay`.
    """

    def __init__(
        self, memory: ReplayStorage, members: Sequence[OffPolicyAlgorithm], alpha: float | None
    ) -> None:
        self._memory, self._alpha = memory, alpha
        self._exponents = names = members[0].prioritised_replay
        if names and alpha is not None:
            harmless = alpha, declared(type(members[0]))[names.alpha].default
            if any(member.hyperparameters()[names.alpha] not in harmless for member in members):
                _log.warning("The agents' own alpha gives way to their replay buffer's, %g.", alpha)
        wanted = bool(names) if alpha is None else alpha > 0
        self.prioritized = PrioritizedSampler(memory, len(members)) if wanted else None
        self._member_indices: list[int] = []  # `index` of each member of the last generation
        self._measured = 0  # the replay's counter when statistics were last updated

    def begin(self, members: Sequence[OffPolicyAlgorithm], engine: Engine) -> None:
        """The engine has begun with these members. A copy starts with its parent's priorities."""
        if self.prioritized is not None:
            before = {index: position for position, index in enumerate(self._member_indices)}
            self.prioritized.priorities.inherit(
                [before.get(m.index, before.get(m.lineage["parent"], 0)) for m in members]
            )
        self._members, self._engine = members, engine
        self._member_indices = [member.index for member in members]
        self._gamma = np.array([[member.gamma] for member in members], np.float32)
        self._n_step = np.array([[member.n_step] for member in members])

    def update(self, counts: Sequence[int]) -> None:
        """One block, of `counts[i]` updates for member i."""
        members, memory, rows = self._members, self._memory, self._engine.batch_size
        self._update_statistics()
        requests, extras = batch_requests(members, counts), dict[str, Array]()
        if self.prioritized is None:
            indices = memory.sample_indices(requests, rows)  # [updates, members, rows]
        else:
            self.update_priorities()
            names = self._exponents
            betas = [m.learner.hyperparameters[names.beta] if names else _BETA for m in members]
            indices, extras["weight"] = self.prioritized.sample_indices(requests, rows, betas)
        extras |= self._draw_noise(counts, rows)

        batches = memory.windows(indices, self._n_step, self._gamma)
        if any(member.needs_first_steps for member in members):
            batches |= first_steps(memory.windows(indices, 1, self._gamma))
        batches["action"] = members[0].network_actions(batches["action"], *indices.shape)
        batches |= {name: torch.from_numpy(value) for name, value in extras.items()}
        device = members[0].device
        self._engine.update({name: value.to(device) for name, value in batches.items()}, counts)

    def _draw_noise(self, counts: Sequence[int], rows: int) -> dict[str, Array]:
        """The members' `draw_noise`, padded with zeros to [updates, members, rows, ...]."""
        noises = [m.draw_noise(n, m.batch_size) for m, n in zip(self._members, counts, strict=True)]
        padded = {}
        for name in noises[0]:
            size = list(map(max, zip(*(noise[name].shape[1:] for noise in noises), strict=True)))
            size[0] = size[0] if name == WEIGHT_NOISE else rows
            padded[name] = np.zeros((max(counts), len(counts), *size), np.float32)
            for i, noise in enumerate(noises):
                padded[name][:, i][corner(noise[name].shape)] = noise[name]
        return padded

    def update_priorities(self) -> None:
        """From the last block's errors. This waits for it, so it is put off until needed."""
        if self.prioritized is None or not self.prioritized.awaits_errors:
            return
        if self._alpha is not None:
            alphas = [self._alpha] * len(self._members)
        else:
            assert self._exponents
            alphas = [m.learner.hyperparameters[self._exponents.alpha] for m in self._members]
        self.prioritized.update(self._engine.errors(), alphas)

    def _update_statistics(self) -> None:
        """The members' normalizers take in the replay's new transitions, once there are enough."""
        new = self._memory.counter - self._measured
        if not new or new < min(self._measured / 8, _STATISTICS_EVERY):
            return
        indices = self._memory.indices_since(self._measured)
        for part in np.array_split(indices, -(-len(indices) // _STATISTICS_EVERY)):
            observations, rewards = self._members[0].measure(self._memory.windows(part, 1, 1))
            for member in self._members:
                member.learner.normalizer.add(observations, rewards=rewards)
        self._measured = self._memory.counter
        self._engine.catch_up(statistics=True)

    def rewind(self) -> None:
        """The replay has given up its newest rows."""
        self._measured = min(self._measured, self._memory.counter)
        if self.prioritized is not None:
            self.prioritized.added = min(self.prioritized.added, self._memory.counter)

    def forget_members(self) -> None:
        """Any members may come next, and they start with equal priorities."""
        self._member_indices = []
        if self.prioritized is not None:
            self.prioritized = PrioritizedSampler(self._memory, 1)

    def state_dict(self) -> State:
        prioritized = self.prioritized
        return {
            "indices": list(self._member_indices),
            "up_to": [prioritized.added if prioritized else 0, self._measured],
            "priorities": prioritized and prioritized.priorities.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._member_indices, (added, self._measured) = state["indices"], state["up_to"]
        if self.prioritized is not None:
            self.prioritized.added = added
            self.prioritized.priorities.load_state_dict(state["priorities"])


class OfflinePopulation(EpisodicPopulation[OffPolicyAlgorithm]):
    """Learns from a fixed dataset. A step is an update, and `envs` only score the members.

    Unless `conservative` is False, members learn by losses that keep them to the data. A checkpoint
    holds only the data's `fingerprint`.
    """

    steps_are_updates = True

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
        wanted = None if conservative is None else truth("conservative", conservative)
        self._fingerprint, self._conservative = fingerprint, _is_conservative(members[0], wanted)
        self._updater = ReplayUpdater(memory, members, alpha)

    @classmethod
    def create(cls, setup: Setup) -> Self:
        if setup.manifest["training"]["learning_delay"]:
            raise UsageError("learning_delay has no meaning for a dataset.")
        with RunEnvs(setup, _DEFAULT_ENVS) as run_envs:
            envs = run_envs.evaluation
            members = build_members(setup, envs)
            context = Context(envs.time_limit, setup.manifest["format"] == 1)
            data = read_dataset(setup.dataset, envs.observation_space, envs.action_space, context)
            size = setup.manifest["replay_buffer"].get("max_size") or len(data)
            data.fill(memory := ReplayStorage(size, members[0].device))
            wanted = setup.manifest["training"].get("conservative")
            if wanted is None and context.first_format and not setup.algorithm.meant_for_datasets:
                wanted = False
            population = cls(
                members,
                envs,
                memory,
                fingerprint=data.fingerprint,
                conservative=wanted,
                **run_options(setup),
            )
            return population.take_over(run_envs)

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

    def check_share(self, share: Share) -> None:
        if not np.isclose(share.steps, share.updates):
            raise UsageError(
                f"On a dataset a step is an update, so a member cannot have {share}. Give both "
                "the same weight."
            )

    def train_members(self, quotas: Quotas) -> Trained:
        self._updater.begin(self.members, self.engine)
        size = self.engine.block_size
        for done in range(0, quotas.steps.max(), size):
            self._updater.update(np.clip(quotas.steps - done, 0, size).tolist())
        self._updater.update_priorities()
        return Trained([[] for _ in self.members])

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


def _is_conservative(member: OffPolicyAlgorithm, wanted: bool | None) -> bool:
    """Whether it is to learn by `conservative_phases`."""
    if member.meant_for_datasets:
        if wanted is False:
            raise UsageError(f"{member.algo} is conservative by its own loss. Train DQN instead.")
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
