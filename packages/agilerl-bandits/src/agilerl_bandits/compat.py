"""AgileRL's long API for bandits: `BanditEnv` and `train_bandits`."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from agilerl.components.replay_buffer import (
    MultiStepReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.plugin_api import Array, ClassicCall, UsageError, integer, translated
from agilerl_bandits.algorithms import NeuralBandit
from agilerl_bandits.population import BanditPopulation
from agilerl_bandits.tasks import EnvTask

__all__ = ["BanditEnv", "train_bandits"]

_Agent = TypeVar("_Agent", bound=NeuralBandit)
_Path = str | os.PathLike[str]


class BanditEnv:
    """Labelled rows as a bandit problem: a random row is shown, and the arm of its label pays 1.

    Each arm's context has the row's features in a block of its own, and zeros elsewhere.
    Arms are numbered as their labels first appear, and `labels` lists those.
    """

    best_reward = 1.0

    def __init__(self, features: ArrayLike, targets: ArrayLike, *, seed: int | None = None) -> None:
        self.features = _feature_matrix(features)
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
        return self._next_context()

    @translated
    def step(self, arm: ArrayLike) -> tuple[Array, float]:
        """The next context, and the reward for the last one."""
        if self._row is None:
            raise UsageError("Call `reset` before the first `step`.")
        if np.size(arm) != 1 or (number := np.asarray(arm).item()) not in range(self.arms):
            raise UsageError(f"The arm must be from 0 to {self.arms - 1}, not {arm!r}.")
        reward = float(number == self.targets[self._row])
        return self._next_context(), reward

    def _next_context(self) -> Array:
        self._row = int(self._rng.integers(len(self.features)))
        context = np.zeros((self.arms**2, self.features.shape[1]), np.float32)
        context[:: self.arms + 1] = self.features[self._row]
        return context.reshape(self.arms, -1)


def _feature_matrix(features: ArrayLike) -> Array:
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


class _BufferPopulation(BanditPopulation):
    """Pulls go through `add`, which the caller's buffer may override."""

    replay: ReplayBuffer

    def store(self, pulls: Mapping[str, Array]) -> None:
        self.replay.add(pulls)


def train_bandits(
    env: object,
    env_name: str,
    algo: str,
    pop: Sequence[_Agent],
    memory: ReplayBuffer,
    INIT_HP: Mapping[str, object] | None = None,
    MUT_P: Mapping[str, object] | None = None,
    swap_channels: bool = False,
    max_steps: int = 20_000,
    episode_steps: int = 500,
    evo_steps: int = 2_500,
    eval_steps: int | None = 500,
    eval_loop: int = 1,
    target: float | None = None,
    tournament: TournamentSelection | None = None,
    mutation: Mutations | None = None,
    checkpoint: int | None = None,
    checkpoint_path: _Path | None = None,
    overwrite_checkpoints: bool = False,
    save_elite: bool = False,
    elite_path: _Path | None = None,
    wb: bool = False,
    verbose: bool = True,
    accelerator: object = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, object] | None = None,
    *,
    engine: str = "auto",
) -> tuple[list[_Agent], list[list[float]]]:
    """Like `train_off_policy`. A step is a pull, and a fitness the reward of `eval_steps` of them.

    After every `episode_steps` of each member's pulls, their reward joins its `scores`, and the
    environment is reset.
    """
    call: ClassicCall[_Agent] = ClassicCall.of(locals(), NeuralBandit, "bandit")
    special = PrioritizedReplayBuffer | MultiStepReplayBuffer
    if not isinstance(memory, ReplayBuffer) or isinstance(memory, special):
        raise UsageError(f"`memory` must be a plain ReplayBuffer, not {memory!r}.")
    make = functools.partial(
        _BufferPopulation,
        task=EnvTask(env, swap_channels=swap_channels),
        memory=memory,
        episode_steps=integer("episode_steps", episode_steps),
    )
    return call.run(make)
