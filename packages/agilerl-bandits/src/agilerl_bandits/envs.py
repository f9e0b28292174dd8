"""Labelled rows as a bandit problem: a random row is shown, and the arm of its label pays 1."""

from typing import Any

import gymnasium
import numpy as np
import pandas as pd
import torch
from gymnasium import spaces

from agilerl.plugin_api import UsageError
from agilerl_bandits.form import Array
from agilerl_bandits.tables.contexts import Contexts


class BanditEnv:
    """Each arm's context has the row's features in a block of its own, and zeros elsewhere.

    Arms are numbered as their labels first appear, and `labels` lists those.
    """

    best_reward = 1.0

    def __init__(self, features: Any, targets: Any, *, seed: int | None = None) -> None:
        self.features = _numbers(features)
        targets = np.asarray(targets)
        if targets.shape not in ((len(self.features),), (len(self.features), 1)):
            raise UsageError(
                f"targets must hold one label for each of the {len(self.features):,} rows, but "
                f"has shape {targets.shape}."
            )
        self.targets, labels = pd.factorize(targets.ravel())
        if (self.targets < 0).any():
            raise UsageError(f"Row {self.targets.argmin()} of targets has no label.")
        self.labels, self.arms = labels.tolist(), len(labels)
        self.context_dim = (self.arms * self.features.shape[1],)
        # Unseeded, it follows `torch.manual_seed`.
        self._rng = np.random.default_rng(int(torch.randint(2**31, ())) if seed is None else seed)
        self._row: int | None = None

    def reset(self, *, seed: int | None = None) -> Array:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        return self._show()

    def step(self, arm: Any) -> tuple[Array, float]:
        """The next context, and the reward for the last one."""
        if self._row is None:
            raise UsageError("Call `reset` before the first `step`.")
        if np.size(arm) != 1 or (number := np.asarray(arm).item()) not in range(self.arms):
            raise UsageError(f"The arm must be from 0 to {self.arms - 1}, not {arm!r}.")
        reward = float(number == self.targets[self._row])
        return self._show(), reward

    def _show(self) -> Array:
        self._row = int(self._rng.integers(len(self.features)))
        context = np.zeros((self.arms**2, self.features.shape[1]), np.float32)
        context[:: self.arms + 1] = self.features[self._row]
        return context.reshape(self.arms, -1)


def _numbers(features: Any) -> Array:
    advice = "`agilerl.train` takes a table with text and gaps, and encodes it."
    try:
        table = np.array(features, np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"features must be numbers ({error}). {advice}") from None
    if not table.ndim or not table.size:
        raise UsageError(f"features must have rows and columns, not the shape {table.shape}.")
    table = table.reshape(len(table), -1)
    if len(gaps := np.argwhere(~np.isfinite(table))):
        row, column = gaps[0]
        raise UsageError(f"Row {row}, column {column} of features is not finite. {advice}")
    return table


class Rows(gymnasium.Env[Any, Any]):
    """The same with one shared context, for some `rows` of an encoded table. It never ends."""

    def __init__(self, contexts: Contexts, arms: Array, rows: Array, count: int) -> None:
        self._contexts, self._arms, self._rows = contexts, arms, rows
        self.observation_space = spaces.Box(-np.inf, np.inf, (contexts.width,))
        self.action_space = spaces.Discrete(count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(action == self._arms[self._row])
        return self._show(), reward, False, False, {"best_reward": 1.0}

    def _show(self) -> Array:
        self._row = int(self._rows[self.np_random.integers(len(self._rows))])
        return self._contexts[self._row]
