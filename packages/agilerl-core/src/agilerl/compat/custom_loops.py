"""Populations for the `train_*` functions that call each member's `get_action`, `learn` and `test`.

The members take turns, as an algorithm that does not run on the engine needs.
"""

import inspect
import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from agilerl.compat.buffers import PrioritizedReplayBuffer, ReplayBuffer
from agilerl.compat.custom import CustomAlgorithm
from agilerl.compat.networks import DeterministicActor
from agilerl.envs.spaces import Array, empty_actions, vector_value
from agilerl.envs.vec import Step
from agilerl.envs.vectorize import as_vec_env
from agilerl.errors import UsageError, integer, number
from agilerl.protocols import Metrics, Purpose, State


class CustomPopulation(ABC):
    replay: "Replay"
    """Unless it is on-policy."""

    def __init__(
        self,
        env: object,
        swap_channels: bool,
        replay: "Replay | None",
        members: Sequence[CustomAlgorithm],
        *,
        seed: int,
        planned_steps: int,
        eval_steps: int | None,
        engine: str,
    ) -> None:
        if replay:
            self.replay = replay
        if engine not in ("auto", "plain"):
            raise UsageError(f"An algorithm with its own `learn` cannot run on engine={engine!r}.")
        self.members, self._env, self._envs = list(members), env, as_vec_env(env, swap_channels)
        self._envs.check_fits(members[0].observation_space, members[0].action_space)
        self._test_options = {"swap_channels": swap_channels, "max_steps": eval_steps, "loop": 1}
        self._rng = np.random.default_rng(seed)
        self.steps = self.evaluation_steps = self.updates = 0
        for member in members:
            member.networks(), member.search_space()  # each refuses what is not registered

    @abstractmethod
    def learn(self, member: CustomAlgorithm, steps: int) -> Iterator[object]:
        """Train it for this many steps, and yield the result of each call of its `learn`."""

    def train(self, steps: int) -> list[Metrics]:
        metrics: list[Metrics] = []
        each = self._rounded(math.ceil(steps / len(self.members)))
        for member in self.members:
            member.set_training_mode(True)
            self._begin_turn(member)
            known = len(member.scores)
            results = list(self.learn(member, each))
            member.steps.append(member.steps[-1] + each)
            self.steps, self.updates = self.steps + each, self.updates + len(results)
            losses = [result for result in results if isinstance(result, float)]
            columns = {"loss": losses, "training_return": member.scores[known:]}
            metrics.append({name: statistics.fmean(v) for name, v in columns.items() if v})
        return metrics

    def _rounded(self, steps: int) -> int:
        return steps + -steps % self._envs.num_envs

    def _begin_turn(self, member: CustomAlgorithm) -> None:
        self._action_keywords = inspect.signature(member.get_action).parameters
        count = self._envs.num_envs
        self._envs.reset(range(count), self._seeds(count))
        self._returns = np.zeros(count)

    def _seeds(self, count: int) -> list[int]:
        return self._rng.integers(2**31, size=count).tolist()

    def _observed(self, rows: Array | None = None) -> object:
        rows = self._envs.obs.copy() if rows is None else rows
        return vector_value(self._envs.observation_space, rows)

    def _get_action(self, member: CustomAlgorithm, **offers: object) -> object:
        """It is given those of the mask and the `offers` for which it has a keyword."""
        mask, wanted = self._envs.mask, self._action_keywords
        offers |= {} if mask.all() else {"action_mask": mask.astype(np.int8)}
        return member.get_action(self._observed(), **{k: offers[k] for k in offers.keys() & wanted})

    def _step(self, member: CustomAlgorithm, action: object) -> Step:
        envs, space = self._envs, self._envs.action_space
        actions = np.reshape(np.asarray(action), empty_actions(space, envs.num_envs).shape)
        if hasattr(space, "low"):
            actions = actions.clip(space.low, space.high)  # type: ignore[attr-defined]
        step = envs.step(actions, np.ones(envs.num_envs, bool))
        self._returns[step.indices] += step.reward
        if ended := step.indices[step.ended].tolist():
            member.scores += self._returns[ended].tolist()
            self._returns[ended] = 0
            envs.reset_done(ended, self._seeds(len(ended)))
        return step

    def evaluate(
        self, agents: Sequence[CustomAlgorithm], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        """An episode is one call of `test`. The loop keeps `fitness` itself."""
        scores = []
        for member in agents:
            fitness, wanted = list(member.fitness), inspect.signature(member.test).parameters
            options = {name: value for name, value in self._test_options.items() if name in wanted}
            scores.append([float(member.test(self._env, **options)) for _ in range(episodes)])
            member.fitness = fitness
        return scores

    def resolved(self) -> dict[str, dict[str, object]]:
        return {"training": {"threads": torch.get_num_threads()}}

    def state_dict(self) -> State:
        return {"steps": self.steps, "updates": self.updates, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        self.steps, self.updates = state["steps"], state["updates"]
        self._rng.bit_generator.state = state["rng"]

    def close(self) -> None:  # noqa: B027
        """The environment is the caller's."""


def _setting(member: CustomAlgorithm, name: str) -> object:
    if not hasattr(member, name):
        raise UsageError(f"This training function reads `{name}`, which {member.algo} lacks.")
    return getattr(member, name)


@dataclass(frozen=True)
class Replay:
    memory: ReplayBuffer
    learning_delay: int = 0
    epsilon: tuple[float, float, float] = (0, 0, 0)
    """Its first value, its floor, and its factor at each step."""

    def __post_init__(self) -> None:
        if isinstance(self.memory, PrioritizedReplayBuffer):
            raise UsageError("With a `learn` of your own, update priorities in your own loop.")

    def sample(self, member: CustomAlgorithm) -> object:
        return self.memory.sample(integer("batch_size", _setting(member, "batch_size")))


class CustomOffPolicy(CustomPopulation):
    """A `DeterministicActor`'s actions are rescaled to the bounds, and stored like that."""

    def learn(self, member: CustomAlgorithm, steps: int) -> Iterator[object]:
        memory, (first, least, decay) = self.replay.memory, self.replay.epsilon
        count, policy, due = self._envs.num_envs, member.get_policy(), 0.0
        per_step = count / number("learn_step", _setting(member, "learn_step"), low=0.001)
        delay = max(
            self.replay.learning_delay, integer("batch_size", _setting(member, "batch_size"))
        )
        for age in range(member.steps[-1] // count, (member.steps[-1] + steps) // count):
            action = self._get_action(member, epsilon=max(least, first * decay**age))
            if isinstance(policy, DeterministicActor) and hasattr(policy, "action_low"):
                bounds = policy.action_low, policy.action_high, policy.output_activation
                action = policy.rescale_action(torch.as_tensor(action), *bounds)
            step = self._step(member, action)
            if len(step.indices):
                memory.add(
                    {
                        "obs": self._observed(step.obs),
                        "action": step.action,
                        "reward": step.reward,
                        "next_obs": self._observed(step.next_obs),
                        "done": step.terminated.astype(np.float32),
                        "truncated": step.ended & ~step.terminated,
                    }
                )
            updates, due = divmod(due + per_step * (memory.counter >= delay), 1)
            yield from (member.learn(self.replay.sample(member)) for _ in range(int(updates)))


class CustomOffline(CustomPopulation):
    def _rounded(self, steps: int) -> int:
        return steps

    def learn(self, member: CustomAlgorithm, steps: int) -> Iterator[object]:
        return (member.learn(self.replay.sample(member)) for _ in range(steps))


class CustomOnPolicy(CustomPopulation):
    """`get_action` gives actions, log-probabilities, entropies and values. `learn` gets PPO's tuple
    of lists, in which a truncation counts as a termination.
    """

    def learn(self, member: CustomAlgorithm, steps: int) -> Iterator[object]:
        count = self._envs.num_envs
        rollouts = round(steps / integer("learn_step", _setting(member, "learn_step")))
        done = np.zeros(count, np.float32)
        for times in np.array_split(range(steps // count), min(max(rollouts, 1), steps // count)):
            rows = []
            for _ in times:
                obs, result = self._observed(), self._get_action(member)
                if not isinstance(result, tuple) or len(result) != 4:
                    raise UsageError("`get_action` must give action, log_prob, entropy and value.")
                step = self._step(member, result[0])
                if len(step.indices) < count:
                    raise UsageError("Use make_vect_envs, in which every step is a transition.")
                rows.append((obs, *result[:2], step.reward, done, result[3]))
                done = step.ended.astype(np.float32)
            yield member.learn((*map(list, zip(*rows, strict=True)), self._observed(), done))
