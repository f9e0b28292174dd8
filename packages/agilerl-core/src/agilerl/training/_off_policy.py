"""A population whose members share one replay buffer and update together."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from agilerl._errors import UsageError
from agilerl.algorithms.core._off_policy import OffPolicyAlgorithm
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.engine._engine import LARGE_NETWORK, Engine, choose_path
from agilerl.envs._episodes import episode_seeds, play
from agilerl.envs._lanes import Array, EnvLanes, Lanes, Step, as_lanes
from agilerl.protocols import Purpose, Setup, State
from agilerl.training._collector import Collector, Recorder

_log = logging.getLogger("agilerl")
_LONGEST_PAUSE = 512
"""Transitions after which a round of updates starts even if it is not full."""
_KEPT_SCORES = 10_000


class OffPolicyPopulation:
    """Without `evaluation_lanes`, evaluation borrows `lanes` and their episodes start again."""

    def __init__(
        self,
        members: Sequence[OffPolicyAlgorithm],
        lanes: Lanes,
        memory: ReplayBuffer,
        *,
        seed: int,
        planned_steps: int,
        evaluation_lanes: Lanes | None = None,
        eval_steps: int | None = None,
        learning_delay: int = 0,
        engine: str = "auto",
    ) -> None:
        for member in members:
            lanes.check_fits(member.observation_space, member.action_space)
            if (type(member), member.device) != (type(members[0]), members[0].device):
                raise UsageError("The members of a population need one algorithm and one device.")
        if len(set(map(id, members))) < len(members):
            raise UsageError("One agent appears twice in the population. Use `clone` for a copy.")
        self.members, self.memory = list(members), memory
        self.steps = self.evaluation_steps = self.updates = 0
        self._seed, self._eval_steps, self._learning_delay = seed, eval_steps, learning_delay
        self._collector = Collector(lanes, memory, np.random.default_rng([seed, *b"train"]))
        self._evaluation_lanes = evaluation_lanes or lanes
        self._owed = np.zeros(len(members))  # updates that are due but not taken, by place
        self._room = 0  # how many evaluation steps the replay will still take in this generation
        if 0 < planned_steps <= learning_delay - memory.counter:
            _log.warning("learning_delay is not below the budget, so no update will be taken.")
        updates = planned_steps / members[0].learn_step
        self._engine = Engine(choose_path(engine, [m._learner for m in members], updates))

    @classmethod
    def create(cls, setup: Setup) -> Self:
        training, count = setup.manifest["training"], setup.manifest["environment"]["num_envs"]
        with contextlib.ExitStack() as undo:
            envs = [undo.enter_context(setup.task())]
            spaces = envs[0].observation_space, envs[0].action_space
            members = setup.algorithm.population(
                setup.size, *spaces, seed=setup.seed, **setup.agent_options
            )
            envs += [undo.enter_context(setup.task()) for _ in range(2 * count - 1)]
            EnvLanes(envs)  # refuses an environment that appears twice
            population = cls(
                members,
                EnvLanes(envs[:count]),
                ReplayBuffer(setup.manifest["replay_buffer"]["max_size"], members[0].device),
                seed=setup.seed,
                planned_steps=training["steps"],
                evaluation_lanes=EnvLanes(envs[count:]),
                eval_steps=training.get("eval_steps"),
                learning_delay=training["learning_delay"],
                engine=training["engine"],
            )
            undo.pop_all()
        return population

    @staticmethod
    def assess(agent: Any, task: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        with contextlib.ExitStack() as undo:
            if callable(task):
                lanes: Lanes = EnvLanes(
                    [undo.enter_context(task()) for _ in range(min(episodes, 16))]
                )
            else:
                lanes = as_lanes(task)
            return agent._play(lanes, episode_seeds(episodes, seed, *b"assess"), limit).tolist()

    def resolved(self) -> dict[str, dict[str, Any]]:
        # Threads only cost time on small networks, and the engine wants the second core itself.
        large = max(member._learner.size() for member in self.members) >= LARGE_NETWORK
        threads = torch.get_num_threads() if large else 1
        return {"training": {"engine": self._engine.path, "threads": threads}}

    def train(self, steps: int) -> list[dict[str, Any]]:
        members, engine, collector = self.members, self._engine, self._collector
        quotas = steps // len(members) + (np.arange(len(members)) < steps % len(members))
        before = sum(member.updates for member in members)
        engine.begin([member._learner for member in members])
        collector.begin(members, quotas)
        # Dropout in a user's module draws from torch's generator, which is put back afterwards.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(collector.rng.integers(2**63)))
            try:
                self._collect_and_update(steps, quotas / [m.learn_step for m in members] / steps)
            finally:
                losses = engine.end()
        self.steps, self._room = self.steps + steps, steps
        self.updates += sum(member.updates for member in members) - before

        metrics = []
        for member, quota, returns, loss in zip(
            members, quotas, collector.finished, losses, strict=True
        ):
            member.steps.append(member.steps[-1] + int(quota))
            member.scores = (member.scores + returns)[-_KEPT_SCORES:]
            metrics.append(loss | ({"training_return": np.mean(returns)} if returns else {}))
        return metrics

    def _collect_and_update(self, steps: int, rates: Array) -> None:
        """`rates` are each member's updates per transition of the whole population.

        So members stay in step with each other, however the lanes happen to be shared out.
        """
        engine, recorder = self._engine, self._collector.recorder
        self._owed = np.resize(self._owed, len(rates))
        full_round = engine.turns / rates.max()
        while steps:
            gathered = 0
            while gathered < min(full_round, _LONGEST_PAUSE, steps):
                gathered += self._collector.step(engine.forward)
            steps -= gathered
            recorder.flush()
            self._owed += rates * np.clip(self.memory.counter - self._learning_delay, 0, gathered)
            if len(self.memory) < min(engine.batch_size, self.memory.max_size):
                continue
            least = engine.turns if steps and full_round <= _LONGEST_PAUSE else 1
            while (due := (self._owed + 1e-6).astype(np.int64)).max() >= least:
                counts = np.minimum(due, engine.turns)
                engine.update(self._sample(counts), counts.tolist())
                self._owed -= counts

    def _sample(self, counts: Array) -> dict[str, torch.Tensor]:
        """[turns, members, batch, ...]. No member's draws depend on the others or on padding."""
        members, device = self.members, self.memory.device
        rows = np.zeros((counts.max(), len(members), self._engine.batch_size), np.int64)
        for i, (member, count) in enumerate(zip(members, counts, strict=True)):
            size = member.batch_size
            rows[:count, i, :size] = self.memory._draw(member.rng, count, size)
        batches = self.memory._windows(
            torch.from_numpy(rows).to(device),
            torch.tensor([[member.n_step] for member in members], device=device),
            torch.tensor([[member.gamma] for member in members], device=device),
        )
        batches["action"] = members[0]._own_actions(batches["action"], *rows.shape)
        return {name: value.to(members[0].device) for name, value in batches.items()}

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        lanes, recorder = (
            self._evaluation_lanes,
            Recorder(self.memory, self._evaluation_lanes.count),
        )
        borrowed = lanes is self._collector.lanes
        forward = self._engine.forward_for([agent._learner for agent in agents])

        def policy(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
            return agents[0].choose(forward(owners, obs), mask)

        def keep(step: Step) -> None:
            if recorder.pending < self._room:
                recorder.add(step)

        # Ranking episodes are good experience, but a caller's own buffer gets only training steps.
        watch = keep if purpose == "select" and not borrowed else None
        seeds = episode_seeds(episodes, self._seed, *purpose.encode(), *key)
        returns, steps = play(lanes, policy, len(agents), seeds, self._eval_steps, watch)
        recorder.flush()
        self.evaluation_steps += steps
        self._collector.started &= not borrowed
        return returns.tolist()

    def state_dict(self) -> State:
        return {
            "counts": [self.steps, self.evaluation_steps, self.updates],
            "owed": self._owed.copy(),
            "engine": {"path": self._engine.path, "outline": self._engine.outline},
            "memory": self.memory.state_dict(),
            "collector": self._collector.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.steps, self.evaluation_steps, self.updates = state["counts"]
        self._owed = state["owed"].copy()
        self._engine.path, self._engine.outline = (
            state["engine"]["path"],
            state["engine"]["outline"],
        )
        self.memory.load_state_dict(state["memory"])
        self._collector.load_state_dict(state["collector"])

    def close(self) -> None:
        for lanes in {self._collector.lanes, self._evaluation_lanes}:
            lanes.close()
