"""A network that predicts rewards, and the confidence that guides its pulls."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.plugin_api import (
    EngineAlgorithm,
    Hyperparameter,
    Phase,
    Policy,
    RLParameter,
    UsageError,
    integer,
    last_layer,
)
from agilerl.protocols import State
from agilerl_bandits.algorithms.confidence import Confidence
from agilerl_bandits.algorithms.history import History
from agilerl_bandits.form import Array, Form
from agilerl_bandits.stream import Stream

AT_ONCE = 2048
"""Contexts in one forward pass."""
_IMAGINED = 100
"""Rewards of deviation 1 that count beside the real ones. Without them, a start in which all arms
pay alike ends exploration before a rare prize is found.
"""
_SOONEST, _SHARE = 16, 0.25
"""Features drift as a network learns. Confidence is worked out anew after this many pulls, or after
this share of the remembered ones if that is more, so that its cost for each pull stays flat.
"""


def _loss(networks: Any, batch: Any, hp: Any) -> Tensor:
    predicted, _, weight = last_layer(networks.actor, batch.obs)  # [batch, 1 or arms]
    if predicted.shape[1] > 1:
        predicted = predicted.gather(1, batch.action.long()[:, None])
    return (predicted[:, 0] - batch.reward) ** 2 + hp.reg * (weight**2).sum()


def _rewards_and_features(networks: Any, inputs: Any) -> Tensor:
    return torch.cat(last_layer(networks.actor, inputs.obs)[:2], 1)


def pulls_until_stale(remembered: int) -> int:
    return max(_SOONEST, int(_SHARE * remembered))


class NeuralBandit(EngineAlgorithm):
    """A subclass gives `explore`."""

    schedule = (40_000, 500)
    phases = (Phase("loss", ("actor",), _loss),)
    policy = Policy(_rewards_and_features)

    learn_step = Hyperparameter(2, "Updates for each pull.", low=1, high=1_000)
    lr = Hyperparameter(1e-3, "Adam's step size.", above=0, search=RLParameter(3e-4, 5e-3, 0.5, 2))
    reg = Hyperparameter(
        1e-3,
        "The weight of the last layer's squared norm in the loss.",
        low=0,
        search=RLParameter(1e-4, 1e-2, 0.4, 2.5),
    )
    gamma = Hyperparameter(1.0, "The scale of exploration. 0 is greedy.", low=0)
    lamb = Hyperparameter(1.0, "The ridge: how many pulls it takes to become sure.", above=0)
    history_size = Hyperparameter(
        10_000, "The newest pulls that it remembers.", low=1, high=100_000_000
    )
    shared_context = Hyperparameter[bool | None](
        None,
        "Whether all arms have one context, not one each. Unset: as the task has it, or no.",
        kind=bool,
        fixed=True,
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.regret: list[float] = [0.0]
        """Cumulative, after each pull in a training loop."""
        self._history = History()
        self._confidence: Confidence | None = None
        self._mutation = None  # the last one that the confidence has taken in
        self._stale_at = 0
        self._rewards = np.zeros(3)  # their count, mean and sum of squared deviations
        self.infer(self._form.example)  # so that a network without a last layer is refused now

    def build_networks(self) -> dict[str, nn.Module]:
        self._form = Form(self.observation_space, self.action_space, bool(self.shared_context))
        return {"actor": self.make_actor(self._form.outputs, soft=True)}

    @abstractmethod
    def explore(self, reward: Array, deviation: Array) -> Array:
        """Each arm's merit, from its predicted reward and how far that may be off."""

    def choose(self, output: Array, mask: Array) -> Array:
        # The floor keeps the choice legal even for a network that has diverged.
        return np.where(mask, np.fmax(output, -1e38), -np.inf).argmax(-1)

    def estimates(self, context: Any) -> tuple[Array, Array]:
        """Each arm's predicted reward and its deviation, in the rewards' own units."""
        output, confidence = self._look(self._context(context))
        reward, features = self._split(output)
        deviation = self._spread() * confidence.deviations(confidence.gradients(features))
        return reward * self.reward_scale, deviation * self.reward_scale

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        rows, mask = self._context(observation), self._form.mask(action_mask)
        return self._greedy_arm(rows, mask) + self.first_action

    def get_action(self, context: Any, action_mask: Any = None) -> int:
        """Pull an arm, which makes the agent surer of it. In the mask, 1 marks a legal one."""
        rows, mask = self._context(context), self._form.mask(action_mask)
        if not self.training:
            return self._greedy_arm(rows, mask) + self.first_action
        arm = self._pull(self._look(rows)[0], mask)
        self._history.add(self._form.columns([rows], [arm], [math.nan]), self.history_size)
        return arm + self.first_action

    def learn(self, experiences: Mapping[str, Any]) -> float:
        """Take one update on pulled arms' `obs` and `reward`, and return its loss.

        With a shared context, `action` says which arms they were.
        """
        batch = self._form.batch(experiences)
        self._settle()
        self.observe(batch["obs"], batch["reward"])
        return self.update(batch)["loss"]

    def observe(self, obs: Any, reward: Any) -> None:
        super().observe(obs, reward)
        new = torch.as_tensor(reward).double().numpy(force=True).ravel()
        count, mean, squares = self._rewards
        gap, share = new.mean() - mean, len(new) / (count + len(new))
        squares += len(new) * new.var() + count * share * gap**2
        self._rewards = np.array([count + len(new), mean + share * gap, squares])

    def test(
        self, env: Any, swap_channels: bool = False, max_steps: int | None = None, loop: int = 1
    ) -> float:
        """The mean return of `loop` greedy episodes of `max_steps` pulls. Joins `fitness`."""
        stream, seed = Stream(env, swap_channels), int(self.rng.integers(2**31))
        self._form.check_fits(stream.form)
        seeds = range(seed, seed + integer("loop", loop))
        returns = stream.score(self._greedy_arm, seeds, max_steps)
        self.fitness.append(float(np.mean(returns)))
        return self.fitness[-1]

    def _context(self, given: Any) -> Array:
        return self._form.rows(given)

    def _split(self, output: Array) -> tuple[Array, Array]:
        return output[:, : self._form.outputs].ravel(), output[:, self._form.outputs :]

    def _best(self, output: Array, mask: Array) -> int:
        return int(self.choose(self._split(output)[0], mask))

    def _greedy_arm(self, rows: Array, mask: Array) -> int:
        return self._best(self.infer(rows), mask)

    def _spread(self) -> float:
        """The rescaled rewards' deviation, which is the unit of exploration."""
        count, _, squares = self._rewards
        variance = squares / max(count, 1) / self.reward_scale**2
        real = min(float(count), self._history.count)  # `learn` sees each reward many times
        return math.sqrt((real * variance + _IMAGINED) / (real + _IMAGINED))

    def _pull(self, output: Array, mask: Array) -> int:
        confidence = self._confidence
        assert confidence
        reward, features = self._split(output)
        gradients = confidence.gradients(features)
        deviation = confidence.deviations(gradients)
        # Of an untried arm the network says about 0, which may be too low ever to try it. So
        # the mean reward stands in, by the share of the first variance that is left.
        unknown = min(self.gamma, 1) * deviation**2 / (gradients**2).sum(1)
        reward = reward + unknown * (self._rewards[1] / self.reward_scale - reward)
        arm = int(self.choose(self.explore(reward, self._spread() * deviation), mask))
        row, pulled = self._form.place(arm)
        confidence.add(gradients[row], pulled)
        return arm

    def _look(self, rows: Array) -> tuple[Array, Confidence]:
        """The policy's output, and a confidence that suits the network as it is now."""
        output, confidence = self.infer(rows), self._current()
        if not confidence or confidence.width != self._split(output)[1].shape[1]:
            confidence = self._reassess()
        return output, confidence

    def _settle(self) -> None:
        """Called before learning, so that it makes no difference who has asked for estimates."""
        if not self._current():
            self._reassess()

    def _current(self) -> Confidence | None:
        confidence, mutated = self._confidence, self._mutation is not self.lineage["mutation"]
        stale = mutated or self._history.count >= self._stale_at
        return confidence if confidence and confidence.lamb == self.lamb and not stale else None

    def _reassess(self) -> Confidence:
        """From the remembered contexts, so that it holds whatever has become of the network."""
        history = self._history
        known = history["obs"].split(AT_ONCE) if history else [self._form.example]
        features = np.concatenate([self._split(self.infer(rows))[1] for rows in known])
        pulled = np.zeros(len(history), int)
        if history and self._form.shared:
            pulled = history["action"].numpy()
        self._confidence = Confidence.of(
            features[: len(history)], pulled, self._form.outputs, self.lamb
        )
        self._mutation = self.lineage["mutation"]
        self._stale_at = history.count + pulls_until_stale(len(history))
        return self._confidence

    def _adopt(self, history: State) -> None:
        """Take a population's pulls for its own."""
        self._history, self._confidence = History(), None
        self._history.load_state_dict(history)

    def state_dict(self) -> State:
        return super().state_dict() | {
            "regret": np.array(self.regret, float),
            "history": self._history.state_dict(),
            "confidence": self._current() and copy.deepcopy(vars(self._confidence)),
            "stale_at": self._stale_at,
            "rewards": self._rewards.copy(),
        }

    def load_state_dict(self, state: State) -> None:
        shared = bool(state["hyperparameters"].get("shared_context"))
        if state["algo"] == self.algo and shared != self._form.shared:
            raise UsageError("The saved agent and this one differ in shared_context.")
        super().load_state_dict(state)
        self._adopt(state["history"])
        self.regret, self._rewards = state["regret"].tolist(), state["rewards"].copy()
        self._confidence = state["confidence"] and Confidence(**copy.deepcopy(state["confidence"]))
        self._mutation, self._stale_at = self.lineage["mutation"], state["stale_at"]
