"""NeuralUCB (Zhou et al., 2020) and NeuralTS (Zhang et al., 2021).

A network predicts each arm's reward. Both take their confidence from its last layer alone, as
Xu et al. (2022) do.
"""

from __future__ import annotations

import copy
import itertools
import math
import os
import threading
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from agilerl.plugin_api import (
    Array,
    AsTensors,
    Batch,
    EngineAlgorithm,
    Hyperparameter,
    Network,
    Phase,
    Policy,
    RLParameter,
    UsageError,
    integer,
    last_layer,
    number,
    translated,
)
from agilerl.protocols import State
from agilerl_bandits.envs import BanditSpec, EnvRunner
from agilerl_bandits.memory import Confidence, History, HistorySummary
from agilerl_bandits.tables.encoding import TableEncoding

__all__ = ["NeuralTS", "NeuralUCB"]

_FORWARD_ROWS = 2048
"""The most contexts in one forward pass."""
_PRIOR_PULLS = 100
"""Pseudo-observations of a reward variance of 1. Without them, a start in which all arms pay alike
would end exploration before a rare large reward is found.
"""
_REFIT_PULLS, _REFIT_SHARE = 16, 0.25
"""Features drift as a network learns. Confidence is refitted after this many pulls, or after this
share of the history if that is more, so that its cost for each pull stays flat.
"""
_LOCK = threading.RLock()
"""One for all agents, so that they can be copied. Their calls would queue for the GIL anyway."""


class Networks:
    actor: Network
    """Predicted rewards: [batch, arms] with a shared context, or else [batch, 1]."""


class PullBatch(Batch):
    reward: Tensor
    action: Tensor
    """The arm, counted from 0. Present only with a shared context."""


def reward_loss(networks: Networks, batch: PullBatch, hp: Hyperparameters) -> Tensor:
    predicted, _, weight = last_layer(networks.actor, batch.obs)
    if predicted.shape[1] > 1:
        predicted = predicted.gather(1, batch.action.long()[:, None])
    return (predicted[:, 0] - batch.reward) ** 2 + hp.reg * (weight**2).sum()


def rewards_and_features(networks: Networks, batch: Batch) -> Tensor:
    return torch.cat(last_layer(networks.actor, batch.obs)[:2], 1)


def pulls_until_refit(history_length: int) -> int:
    return max(_REFIT_PULLS, int(_REFIT_SHARE * history_length))


class Pull(NamedTuple):
    id: str | int
    arm: str | float


class NeuralBandit(EngineAlgorithm):
    """A subclass gives `explore`.

    Several threads may call `pull`, `report`, `act`, `estimates` and `save_checkpoint`.
    """

    schedule = (40_000, 500)
    phases = (Phase("loss", ("actor",), reward_loss),)
    policy = Policy(rewards_and_features)
    batch_type = PullBatch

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
        self.history = History()
        self.table_encoding: TableEncoding | None = None
        """If it was trained on a table, and so takes raw rows and gives labels."""
        self._confidence: Confidence | None = None
        self._fitted_mutation = None  # the last one before the confidence was fitted
        self._refit_at = 0
        self._reward_moments = np.zeros(3)  # count, mean and sum of squared deviations
        self._pending: dict[str | int, int] = {}  # from an id to the pull's number, oldest first
        self._has_table_rows = False  # in its history, from which they must not reach a saved file
        self._summary: HistorySummary | None = None
        self.infer(self.spec.example)  # so that a network without a last layer is refused now

    def build_networks(self) -> dict[str, nn.Module]:
        self.spec = BanditSpec(self.observation_space, self.action_space, bool(self.shared_context))
        return {"actor": self.make_actor(self.spec.outputs, soft=True)}

    # Choosing an arm. `output` is the policy's for one context, and arms count from 0.

    @abstractmethod
    def explore(self, reward: Array, deviation: Array) -> Array:
        """The score by which arms are ranked, from each one's predicted reward and deviation."""

    def choose(self, output: Array, mask: Array) -> Array:
        # The floor keeps the choice legal even for a network that has diverged.
        return np.where(mask, np.fmax(output, -1e38), -np.inf).argmax(-1)

    def best_arm(self, output: Array, mask: Array) -> int:
        return int(self.choose(self._split(output)[0], mask))

    def greedy_arm(self, rows: Array, mask: Array) -> int:
        return self.best_arm(self.infer(rows), mask)

    def pull_arm(self, output: Array, mask: Array) -> int:
        """Explore, and add the pull to the confidence, which must have been fitted."""
        confidence = self._confidence
        assert confidence
        reward, features = self._split(output)
        gradients = confidence.gradients(features)
        deviation = confidence.deviations(gradients)
        # For an untried arm the network predicts about 0, which may be too low ever to try it. So
        # the prediction moves toward the mean reward, by the share of prior variance that is left.
        untried = min(self.gamma, 1) * deviation**2 / (gradients**2).sum(1)
        reward = reward + untried * (self._reward_moments[1] / self.reward_scale - reward)
        arm = int(self.choose(self.explore(reward, self._reward_std() * deviation), mask))
        row, column = self.spec.locate(arm)
        confidence.add(gradients[row], column)
        return arm

    def _split(self, output: Array) -> tuple[Array, Array]:
        """Rewards, [arms], and features, [rows, width]."""
        return output[:, : self.spec.outputs].ravel(), output[:, self.spec.outputs :]

    def _reward_std(self) -> float:
        """Of rescaled rewards. It is the unit of exploration."""
        count, _, squares = self._reward_moments
        variance = squares / max(count, 1) / self.reward_scale**2
        pulls = min(float(count), self.history.count)  # `learn` sees each reward many times
        return math.sqrt((pulls * variance + _PRIOR_PULLS) / (pulls + _PRIOR_PULLS))

    def observe(self, obs: object, reward: ArrayLike | Tensor) -> None:
        super().observe(obs, reward)
        new = torch.as_tensor(reward).double().numpy(force=True).ravel()
        count, mean, squares = self._reward_moments
        gap, share = new.mean() - mean, len(new) / (count + len(new))
        squares += len(new) * new.var() + count * share * gap**2
        self._reward_moments = np.array([count + len(new), mean + share * gap, squares])

    # Confidence

    def refit_confidence(self) -> Confidence:
        """From the history's contexts, so that it suits the network after learning or mutation."""
        history = self.history
        batches = history["obs"].split(_FORWARD_ROWS) if history else [self.spec.example]
        features = np.concatenate([self._split(self.infer(rows))[1] for rows in batches])
        pulled = np.zeros(len(history), int)
        if history and self.spec.shared:
            pulled = history["action"].numpy()
        self._confidence = Confidence.of(
            features[: len(history)], pulled, self.spec.outputs, self.lamb
        )
        self._fitted_mutation = self.lineage["mutation"]
        self._refit_at = history.count + pulls_until_refit(len(history))
        return self._confidence

    def set_history(self, state: State, from_table: bool = False) -> None:
        """Replace its pulls, as with those of its whole population."""
        self.history, self._confidence = History(), None
        self.history.load_state_dict(state)
        self._has_table_rows = from_table and len(self.history) > 0

    def _valid_confidence(self) -> Confidence | None:
        confidence = self._confidence
        mutated = self._fitted_mutation is not self.lineage["mutation"]
        stale = mutated or self.history.count >= self._refit_at
        return confidence if confidence and confidence.lamb == self.lamb and not stale else None

    def _infer_with_confidence(self, rows: Array) -> tuple[Array, Confidence]:
        output, confidence = self.infer(rows), self._valid_confidence()
        if not confidence or confidence.width != self._split(output)[1].shape[1]:
            confidence = self.refit_confidence()
        return output, confidence

    def _prepare_update(self) -> None:
        """Any refit that is due comes first, so that calls of `estimates` change no result."""
        self._drop_table_rows()
        if not self._valid_confidence():
            self.refit_confidence()

    # Serving: raw rows in, labels out, and rewards that come later

    @property
    def arms(self) -> list[str | float]:
        """What `act` and `pull` call each arm, in the order of masks and estimates."""
        numbers = range(self.first_action, self.first_action + self.spec.arms)
        return list(self.table_encoding.label.arms if self.table_encoding else numbers)

    @property
    def pending(self) -> list[str | int]:
        """The ids whose rewards may still be reported, oldest first."""
        with _LOCK:
            self._expire_pending()
            return list(self._pending)

    def act(
        self, observation: object, action_mask: object = None, *, deterministic: bool = True
    ) -> str | float:
        """The greedy arm. A table's agent takes a raw row, and gives a label."""
        if not deterministic:
            raise UsageError("A bandit explores with `pull`, which expects the reward afterwards.")
        with _LOCK:
            arm = self.greedy_arm(self.encode(observation), self.spec.mask(action_mask))
            return self._label(arm + self.first_action)

    def estimates(self, context: object) -> tuple[Array, Array]:
        """Each arm's predicted reward and its deviation, in the rewards' own units."""
        with _LOCK:
            output, confidence = self._infer_with_confidence(self.encode(context))
            reward, features = self._split(output)
            deviation = self._reward_std() * confidence.deviations(confidence.gradients(features))
            return reward * self.reward_scale, deviation * self.reward_scale

    def pull(
        self, context: object, action_mask: object = None, *, id: str | int | None = None
    ) -> Pull:
        """Choose an arm now, with exploration. Its reward is reported under the `id`."""
        id = uuid.uuid4().hex if id is None else _checked_id(id)
        with _LOCK:
            if not self.training:
                raise UsageError("Out of training mode an agent does not learn. Use `act`.")
            self._expire_pending()
            if id in self._pending:
                raise UsageError(f"A pull with the id {id!r} still awaits its reward.")
            arm = self.get_action(context, action_mask)
            self._pending[id] = self.history.count - 1
        return Pull(id, self._label(arm))

    def report(self, id: str | int | Pull, reward: float) -> float:
        """Learn from a pull's reward, at any later time and in any order. Returns the loss."""
        id = _checked_id(id.id if isinstance(id, Pull) else id)
        reward = number("reward", int(reward) if isinstance(reward, bool) else reward, -1e30, 1e30)
        with _LOCK:
            self._expire_pending()
            if id not in self._pending:
                raise UsageError(
                    f"No pull with the id {id!r} awaits a reward. It was reported before, was made "
                    f"after this agent was saved, or is over history_size={self.history_size:,} "
                    "pulls old."
                )
            self._prepare_update()
            history = self.history
            index = self._pending.pop(id) - history.oldest
            history["reward"][index] = reward
            self.observe(history["obs"][index : index + 1], [reward])
            known = np.flatnonzero(np.isfinite(history["reward"].numpy()))
            drawn = known[self.rng.integers(len(known), size=(self.learn_step, self.batch_size))]
            names = self.spec.names
            batches = ({k: history[k][rows] for k in names} for rows in torch.tensor(drawn))
            return float(np.mean([self.update(batch)["loss"] for batch in batches]))

    def encode(self, context: object) -> Array:
        """The rows that the network reads for one context."""
        if self.table_encoding:
            return self.table_encoding.encode_row(context)
        if isinstance(context, Mapping):
            raise UsageError("Only an agent that was trained on a table takes rows by column.")
        return self.spec.rows(context)

    def _label(self, arm: int) -> str | float:
        return self.table_encoding.label.arms[arm] if self.table_encoding else arm

    def _expire_pending(self) -> None:
        oldest = self.history.oldest
        for id, _ in list(itertools.takewhile(lambda p: p[1] < oldest, self._pending.items())):
            del self._pending[id]

    # Hand-written loops

    @translated
    def get_action(self, context: object, action_mask: object = None) -> int:
        """Pull an arm, which makes the agent surer of it. In the mask, 1 marks a legal one."""
        if self.training:
            self._drop_table_rows()
        rows, mask = self.encode(context), self.spec.mask(action_mask)
        if not self.training:
            return self.greedy_arm(rows, mask) + self.first_action
        arm = self.pull_arm(self._infer_with_confidence(rows)[0], mask)
        self.history.add(self.spec.columns([rows], [arm], [math.nan]), self.history_size)
        return arm + self.first_action

    def learn(self, experiences: Mapping[str, object]) -> float:
        """Take one update on pulled arms' `obs` and `reward`, and return its loss.

        With a shared context, `action` says which arms they were.
        """
        batch = self.spec.batch(experiences)
        self._prepare_update()
        self.observe(batch["obs"], batch["reward"])
        return self.update(batch)["loss"]

    def test(
        self, env: object, swap_channels: bool = False, max_steps: int | None = None, loop: int = 1
    ) -> float:
        """The mean return of `loop` greedy episodes of `max_steps` pulls. Joins `fitness`."""
        runner, seed = EnvRunner(env, swap_channels), int(self.rng.integers(2**31))
        self.spec.check_fits(runner.spec)
        seeds = range(seed, seed + integer("loop", loop))
        self.fitness.append(float(np.mean(runner.score(self.greedy_arm, seeds, max_steps))))
        return self.fitness[-1]

    # Saving

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        with _LOCK:  # two writers of one path would share its temporary file
            super(NeuralBandit, self._without_table_rows()).save_checkpoint(path)

    def _without_table_rows(self) -> Self:
        """A view of it, only to be saved, with a summary in place of its table's rows."""
        if not self._has_table_rows:
            return self
        view = copy.copy(self)
        view._has_table_rows, view._summary = False, HistorySummary.of(self.history, self._predict)
        view._prepare_update()  # so that it keeps the confidence that the real rows give
        view.history = History()
        view.history.count = self.history.count
        return view

    def _drop_table_rows(self) -> None:
        """Before it learns on its own, so that it goes on exactly as its saved file would."""
        if self._has_table_rows:
            self.load_state_dict(self._without_table_rows().state_dict())

    def _predict(self, contexts: Array) -> Array:
        batches = np.array_split(contexts, -(-len(contexts) // _FORWARD_ROWS))
        rewards = [self.infer(rows)[:, : self.spec.arms] for rows in batches]
        return np.concatenate(rewards) * self.reward_scale

    def state_dict(self) -> State:
        with _LOCK:
            state: State = super().state_dict() | {
                "regret": np.array(self.regret, float),
                "history": self.history.state_dict(),
                "confidence": self._valid_confidence() and copy.deepcopy(vars(self._confidence)),
                "stale_at": self._refit_at,
                "rewards": self._reward_moments.copy(),
                "table": self.table_encoding and self.table_encoding.state_dict(),
                "awaited": [list(pair) for pair in self._pending.items()],
                "has_table_rows": self._has_table_rows,
            }
        if self._summary:
            # Adam starts anew: the moments of a unit that few rows excite would reveal those rows.
            for moments in state["moments"].values():
                for tensor in moments.values():
                    tensor.zero_()
            state["adam_steps"] = dict.fromkeys(state["adam_steps"], 0)
            state["outline"] = vars(self._summary)
        return state

    def load_state_dict(self, state: State) -> None:
        shared = bool(state["hyperparameters"].get("shared_context"))
        if state["algo"] == self.algo and shared != self.spec.shared:
            raise UsageError("The saved agent and this one differ in shared_context.")
        with _LOCK:
            super().load_state_dict(state)
            self.set_history(state["history"], state.get("has_table_rows", False))
            self.regret, self._reward_moments = state["regret"].tolist(), state["rewards"].copy()
            if state["confidence"]:
                self._confidence = Confidence(**copy.deepcopy(state["confidence"]))
            self._fitted_mutation, self._refit_at = self.lineage["mutation"], state["stale_at"]
            self.table_encoding = state["table"] and TableEncoding.from_state(state["table"])
            self._pending = dict(state["awaited"])
            if self.table_encoding and "outline" in state:
                summary = HistorySummary(**state["outline"])
                pulls = summary.draw(self.table_encoding.features, self._predict)
                columns = {name: torch.from_numpy(column) for name, column in pulls.items()}
                self.history.load_state_dict({"count": self.history.count, "columns": columns})


class Hyperparameters(AsTensors, NeuralBandit):
    """As the loss reads them."""


class NeuralUCB(NeuralBandit):
    """Pulls the arm whose reward could be highest."""

    algo = "NeuralUCB"

    def explore(self, reward: Array, deviation: Array) -> Array:
        return reward + self.gamma * deviation


class NeuralTS(NeuralBandit):
    """Draws a plausible reward for each arm, and pulls the best."""

    algo = "NeuralTS"

    def explore(self, reward: Array, deviation: Array) -> Array:
        return reward + self.gamma * deviation * self.rng.standard_normal(len(reward))


def _checked_id(id: object) -> str | int:
    """In a form that JSON gives back unchanged."""
    if isinstance(id, int | np.integer):
        return int(id)
    if not isinstance(id, str | uuid.UUID):
        raise UsageError(f"An id is text, a whole number or a UUID, not {id!r}.")
    return str(id)
