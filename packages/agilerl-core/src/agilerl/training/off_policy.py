"""A population whose members share one replay buffer and update together."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.compat.buffers import ReplayBuffer, row_bytes
from agilerl.data import replay_blocks
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.protocols import Purpose, Setup, State
from agilerl.training.collector import Collector, Recorder, example_row
from agilerl.training.offline import OfflinePopulation
from agilerl.training.populations import EpisodicPopulation, opening
from agilerl.training.sampler import Sampler

_log = logging.getLogger("agilerl")
_LONGEST_PAUSE = 512
"""Transitions after which a round of updates starts even if it is not full."""
_LANES = 16
_REPLAY_ROWS, _REPLAY_BYTES = 400_000, 2 * 10**9
"""The default replay has this many transitions, or fewer if they would take more than this."""


class OffPolicyPopulation(EpisodicPopulation):
    """Without `evaluation_envs`, evaluation borrows `lanes` and their episodes start again.

    `alpha` asks for prioritised replay with that exponent.
    """

    def __init__(
        self,
        members: Sequence[OffPolicyAlgorithm],
        lanes: VecEnv,
        memory: ReplayBuffer,
        *,
        planned_steps: int,
        evaluation_envs: VecEnv | None = None,
        learning_delay: int = 0,
        alpha: float | None = None,
        **options: Any,
    ) -> None:
        updates = planned_steps / members[0].learn_step
        options |= {"planned_updates": updates, "memory": memory}
        super().__init__(members, evaluation_envs or lanes, **options)
        memory._reserve(example_row(lanes))
        self.memory, self._learning_delay = memory, learning_delay
        self._training_envs = lanes
        self._collector = Collector(lanes, memory, self._rng, self._guard)
        self._sampler = Sampler(memory, self._engine, members, alpha)
        self._owed = np.zeros(len(members))  # updates that are due but not taken, by place
        self._room = 0  # how many evaluation steps the replay will still take in this generation
        if 0 < planned_steps <= learning_delay - memory.counter:
            _log.warning("learning_delay is not below the budget, so no update will be taken.")

    @classmethod
    def create(cls, setup: Setup) -> Any:
        if setup.dataset is not None:
            return OfflinePopulation.create(setup)
        if setup.algorithm.meant_for_datasets:
            _log.warning("%s has no dataset, so it gathers its own.", setup.algorithm.algo)
        with opening(setup, _LANES) as opened:
            fitting = _REPLAY_BYTES // row_bytes(example_row(opened.evaluation))
            size = setup.manifest["replay_buffer"].get("max_size") or min(_REPLAY_ROWS, fitting)
            population = cls(
                opened.members,
                opened.training(),
                ReplayBuffer(size, opened.members[0].device),
                evaluation_envs=opened.evaluation,
                learning_delay=setup.manifest["training"]["learning_delay"],
                **opened.options,
            )
            population._collector.lanes_in_all = opened.count
            return opened.hand_to(population)

    def resolved(self) -> dict[str, dict[str, Any]]:
        return super().resolved() | {"replay_buffer": {"max_size": self.memory.max_size}}

    def _keeps_errors(self) -> bool:
        return self._sampler.priorities is not None

    def _train(self, quotas: Array) -> list[list[float]]:
        engine, recorder = self._engine, self._collector.recorder
        self._collector.begin(self.members, quotas)
        self._sampler.begin(self.members)
        steps = self._room = int(quotas.sum())
        # Each member's updates per transition of the whole population. So members stay in step with
        # each other, however the lanes happen to be shared out.
        rates = quotas / [member.learn_step for member in self.members] / steps
        self._owed = np.resize(self._owed, len(rates))
        full_round = engine.block_size / rates.max()
        ranks, stored, going_on = self.members[0].learner.ranks, self.memory.counter, True
        while going_on:
            gathered = 0
            while gathered < min(full_round, _LONGEST_PAUSE, steps):
                gathered += self._collector.step(engine.forward)
            steps -= gathered
            recorder.flush()
            self._owed += rates * np.clip(self.memory.counter - self._learning_delay, 0, gathered)
            # Processes that pool their gradients must take the same updates.
            left, filled, owed = zip(
                *ranks.each((steps, len(self.memory), self._owed)), strict=True
            )
            going_on, due = any(left), (np.min(owed, 0) + 1e-6).astype(np.int64)
            if min(filled) < min(engine.batch_size, self.memory.max_size):
                continue
            least = engine.block_size if going_on and full_round <= _LONGEST_PAUSE else 1
            while due.max() >= least:
                counts = np.minimum(due, engine.block_size)
                self._sampler.update(counts)
                self._owed, due = self._owed - counts, due - counts
        self._sampler.settle()
        self._spoiled = self._room - (self.memory.counter - stored)
        return self._collector.finished

    @contextlib.contextmanager
    def _watching(self, purpose: Purpose) -> Iterator[Callable[[Step], None] | None]:
        recorder = Recorder(self.memory, self._evaluation_envs.count, self._guard)
        borrowed = self._evaluation_envs is self._collector.lanes
        self._collector.started &= not borrowed

        def keep(step: Step) -> None:
            if recorder.pending < self._room:
                recorder.add(step)

        # Ranking episodes are good experience, but a caller's own buffer gets only training steps.
        yield keep if purpose == "select" and not borrowed else None
        recorder.flush()

    def branch(self, key: Sequence[int]) -> None:
        super().branch(key)
        self._collector.started, self._owed = False, np.zeros(1)
        self._sampler.forget()

    def news(self) -> State:
        news = super().news()
        self._collector.recorder.tails[:] = -1  # those rows will get other numbers
        self._sampler.rewind()
        return news

    def state_dict(self) -> State:
        return super().state_dict() | {
            "owed": self._owed.copy(),
            "sampler": self._sampler.state_dict(),
            "collector": self._collector.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._owed = state["owed"].copy()
        self._sampler.load_state_dict(state["sampler"])
        self._collector.load_state_dict(state["collector"])
        if self._renumbered:
            self._forget_numbers()

    def forget_experience(self) -> None:
        """The task has changed."""
        replay_blocks.clear(self.memory)
        self._merged, self._collector.started = 0, False
        self._forget_numbers()

    def _forget_numbers(self) -> None:
        self._collector.recorder.tails[:] = -1
        self._sampler.forget()
        self._sampler.rewind()
