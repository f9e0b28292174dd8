"""A population whose members fill one replay buffer, and all learn from it.

`OffPolicyPopulation.train_members` alternates between collecting steps and blocks of updates. For
each block, `ReplayUpdater.update` samples from `data/replay.py` and gives the engine the batches.
"""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.data import hindsight
from agilerl.data.replay import ReplayStorage, row_bytes
from agilerl.envs.goals import ACHIEVED, DESIRED, has_goals
from agilerl.envs.spaces import flatten
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.errors import UsageError
from agilerl.limits import memory as total_memory
from agilerl.protocols import Purpose, Setup, State
from agilerl.training.collector import Collector, Explorer, QuotaSchedule, ReplayWriter, example_row
from agilerl.training.evaluation import Watcher
from agilerl.training.offline import create_offline
from agilerl.training.populations import (
    EnginePopulation,
    EpisodicPopulation,
    Quotas,
    Trained,
    build_members,
    run_options,
)
from agilerl.training.replay_updater import ReplayUpdater
from agilerl.training.run_envs import RunEnvs

_log = logging.getLogger("agilerl")
_DEFAULT_ENVS = 16
_FEWEST_ROWS, _MOST_ROWS, _REPLAY_BYTES = 400_000, 2_000_000, 2 * 10**9
"""Bounds of the default replay. Within them, a run that is fitted keeps half its steps."""
_MAX_PAUSE = 512
"""Transitions after which a block of updates starts even if it is not full."""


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
        self._keeps_rankings = True
        if 0 < planned_steps <= learning_delay - memory.counter:
            _log.warning("learning_delay is not below the budget, so no update will be taken.")

    @classmethod
    def create(cls, setup: Setup) -> EnginePopulation[OffPolicyAlgorithm]:
        if not issubclass(setup.algorithm, OffPolicyAlgorithm):
            raise UsageError(
                f"{setup.algorithm.algo} is no OffPolicyAlgorithm, so its AlgorithmEntry needs a "
                "population, such as ON_POLICY."
            )
        if setup.dataset is not None:
            return create_offline(setup)
        if setup.algorithm.needs_dataset:
            raise UsageError(f"{setup.algorithm.algo} learns only from a dataset. Give one.")
        if setup.algorithm.meant_for_datasets:
            _log.warning("%s has no dataset, so it gathers its own.", setup.algorithm.algo)
        with RunEnvs(setup, _DEFAULT_ENVS, beside=True) as envs:
            members = build_members(envs.fitted(setup), envs.spaces)
            room = min(_REPLAY_BYTES, total_memory() // 4)
            fitting = max(1, room // row_bytes(example_row(envs.evaluation)))
            training = setup.manifest["training"]
            wanted = training["steps"] // 2 if envs.choices else 0
            rows = min(max(_FEWEST_ROWS, wanted), _MOST_ROWS)
            size = setup.manifest["replay_buffer"].get("max_size") or min(rows, fitting)
            population = cls(
                members,
                envs.open_training(),
                ReplayStorage(size, members[0].device, may_move=True),
                evaluation_envs=envs.evaluation,
                learning_delay=training["learning_delay"],
                **run_options(setup),
            )
            population._explorer.total_envs = envs.count
            population._is_alone = training["pop_size"] == 1  # a worker has only some of them
            population.pools_experience = setup.pooled
            population._keeps_rankings = not envs.has_eval_task
            population.take_over(envs)._use_hindsight(setup)
            return population

    def _use_hindsight(self, setup: Setup) -> None:
        """A run from a complete manifest has it only if that says so."""
        self.heeds.add("training.hindsight")
        given, envs = setup.manifest["training"].get("hindsight"), self.envs
        is_default = given is None and "hindsight" in setup.defaults
        if not (given or (is_default and has_goals(envs.observation_space))):
            return
        if not has_goals(envs.observation_space):
            raise UsageError(f"hindsight needs observations with an {ACHIEVED} and a {DESIRED}.")
        goals = flatten(envs.obs)[json.dumps([ACHIEVED])][:1].repeat(2, 0)
        if envs.goal_rewards(goals, goals) is None:
            cause = "hindsight needs a compute_reward(achieved, desired, info) that needs no info."
            if given:
                raise UsageError(cause)
            _log.warning("The task has goals, but is learned without hindsight: %s", cause)
            return
        share = given or hindsight.SHARE
        self._updater.hindsight = hindsight.Hindsight(
            self.memory, envs.goal_rewards, share, self.rng
        )
        _log.info("The task has goals, so %.0f%% of each batch get one in hindsight.", 100 * share)

    def resolved(self) -> dict[str, dict[str, object]]:
        resolved = super().resolved()
        resolved["replay_buffer"] = {"max_size": self.memory.max_size}
        if self._updater.hindsight:
            resolved["training"] |= {"hindsight": self._updater.hindsight.share}
        return resolved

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

        It gets only training steps from a single member, with an evaluation task, or if evaluation
        borrows the environments.
        """
        writer = ReplayWriter(self.memory, self.evaluator.envs.num_envs, self.reward_guard)
        borrowed = self.evaluator.envs is self.envs
        self._collector.started &= not borrowed

        def keep(step: Step) -> None:
            if writer.pending < self._generation_steps:
                writer.write(step)
                writer.reset(np.array(self.evaluator.envs.lost, np.int64))

        is_kept = purpose == "select" and self._keeps_rankings and not (borrowed or self._is_alone)
        yield keep if is_kept else None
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
