"""The core's `train_*` functions, for teams and an environment that the caller has built."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agilerl.algorithms import PPO
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.plugin_api import OffPolicyAlgorithm, UsageError, as_vec_env
from agilerl.training.train_off_policy import train_off_policy
from agilerl.training.train_on_policy import train_on_policy
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm
from agilerl_marl.replay import MultiAgentReplayBuffer

__all__ = ["train_multi_agent_off_policy", "train_multi_agent_on_policy"]

_Path = str | os.PathLike[str]


def train_multi_agent_off_policy(
    env: Any,
    env_name: str,
    algo: str,
    pop: Sequence[Any],
    memory: MultiAgentReplayBuffer,
    INIT_HP: Mapping[str, Any] | None = None,
    MUT_P: Mapping[str, Any] | None = None,
    sum_scores: bool = True,
    swap_channels: bool = False,
    max_steps: int = 1_000_000,
    evo_steps: int = 10_000,
    eval_steps: int | None = None,
    eval_loop: int = 1,
    learning_delay: int = 0,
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
) -> tuple[list[Any], list[list[Any]]]:
    """As `train_off_policy`, on a parallel environment or a vector of them. A step is the team's.

    A fitness is the sum of the agents' returns. Without `sum_scores` it is an array of them, and
    their mean ranks the members and meets `target`.
    """
    arguments = dict(locals())
    first = _first(pop, OffPolicyAlgorithm, "MADDPG or MATD3")
    if not isinstance(memory, MultiAgentReplayBuffer):
        raise UsageError(f"`memory` must be a MultiAgentReplayBuffer, not {memory!r}.")
    arguments["memory"] = memory._serve(first._team)
    return _train(train_off_policy, first, **arguments)


def train_multi_agent_on_policy(
    env: Any,
    env_name: str,
    algo: str,
    pop: Sequence[Any],
    INIT_HP: Mapping[str, Any] | None = None,
    MUT_P: Mapping[str, Any] | None = None,
    sum_scores: bool = True,
    swap_channels: bool = False,
    max_steps: int = 1_000_000,
    evo_steps: int = 10_000,
    eval_steps: int | None = None,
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
) -> tuple[list[Any], list[list[Any]]]:
    """Like `train_multi_agent_off_policy`, for IPPO and MAPPO."""
    arguments = dict(locals())
    return _train(train_on_policy, _first(pop, PPO, "IPPO or MAPPO"), **arguments)


def _first(pop: Sequence[Any], kind: type, names: str) -> MultiAgentRLAlgorithm:
    teams = (isinstance(each, MultiAgentRLAlgorithm) and isinstance(each, kind) for each in pop)
    if not len(pop) or not all(teams):
        raise UsageError(f"`pop` must be a list of one or more agents such as {names}.")
    return pop[0]


def _train(
    loop: Callable[..., Any], first: MultiAgentRLAlgorithm, env: Any, sum_scores: bool, **rest: Any
) -> tuple[list[Any], list[list[Any]]]:
    joint, pop = first._joined(env, sum_scores), rest["pop"]
    if len(known := {member._sides for member in pop} - {None}) > 1:
        raise UsageError("The members have different `sides`, so their scores would not compare.")
    lanes = as_vec_env(joint, rest["swap_channels"])
    sides = known.pop() if known else first._find_sides(lanes, rest["eval_steps"]).sides
    for member in pop:
        member._sides, member._aggregate = sides, first._aggregate
    members, rows = loop(joint, **rest)
    return members, rows if sum_scores else [list(map(first._by_agent, row)) for row in rows]
