"""The generation loop, for bandits, an environment and a buffer that the caller has built."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agilerl.components.replay_buffer import (
    MultiStepReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.plugin_api import ClassicCall, UsageError, integer
from agilerl_bandits.algorithms.base import NeuralBandit
from agilerl_bandits.training.population import BanditPopulation
from agilerl_bandits.training.tasks import Simulation

__all__ = ["train_bandits"]

_Agent = TypeVar("_Agent", bound=NeuralBandit)
_Path = str | os.PathLike[str]


def train_bandits(
    env: Any,
    env_name: str,
    algo: str,
    pop: Sequence[_Agent],
    memory: ReplayBuffer,
    INIT_HP: Mapping[str, Any] | None = None,
    MUT_P: Mapping[str, Any] | None = None,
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
    accelerator: Any = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, Any] | None = None,
    *,
    engine: str = "auto",
) -> tuple[list[_Agent], list[list[float]]]:
    """Like `train_off_policy`. A step is a pull, and a fitness the reward of `eval_steps` of them.

    After every `episode_steps` of each member's pulls, their reward joins its `scores`, and the
    environment is reset.
    """
    call = ClassicCall.of(locals(), NeuralBandit, "bandit")
    special = PrioritizedReplayBuffer | MultiStepReplayBuffer
    if not isinstance(memory, ReplayBuffer) or isinstance(memory, special):
        raise UsageError(f"`memory` must be a plain ReplayBuffer, not {memory!r}.")
    make = functools.partial(
        BanditPopulation,
        task=Simulation(env, swap_channels=swap_channels),
        memory=memory,
        episode_steps=integer("episode_steps", episode_steps),
    )
    return call.run(make)
