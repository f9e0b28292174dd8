"""The generation loop, for on-policy agents and an environment that the caller has built."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agilerl._storage import PathLike
from agilerl.algorithms.core._on_policy import OnPolicyAlgorithm
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training._classic import ClassicCall
from agilerl.training._on_policy import OnPolicyPopulation

__all__ = ["train_on_policy"]

_Agent = TypeVar("_Agent", bound=OnPolicyAlgorithm)


def train_on_policy(
    env: Any,
    env_name: str,
    algo: str,
    pop: Sequence[_Agent],
    INIT_HP: Mapping[str, Any] | None = None,
    MUT_P: Mapping[str, Any] | None = None,
    swap_channels: bool = False,
    max_steps: int = 1_000_000,
    evo_steps: int = 10_000,
    eval_steps: int | None = None,
    eval_loop: int = 1,
    target: float | None = None,
    tournament: TournamentSelection | None = None,
    mutation: Mutations | None = None,
    checkpoint: int | None = None,
    checkpoint_path: PathLike | None = None,
    overwrite_checkpoints: bool = False,
    save_elite: bool = False,
    elite_path: PathLike | None = None,
    wb: bool = False,
    verbose: bool = True,
    accelerator: Any = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, Any] | None = None,
    *,
    engine: str = "auto",
) -> tuple[list[_Agent], list[list[float]]]:
    """Like `train_off_policy`. The members divide the sub-environments, or take turns on them.

    A generation is split into equal rollouts, as near to each member's `learn_step` as can be.
    """
    call = ClassicCall.of(locals(), OnPolicyAlgorithm, "on-policy")
    lanes = pop[0]._lanes_for(env, swap_channels)
    return call.run(functools.partial(OnPolicyPopulation, lanes=lanes), lanes.count)
