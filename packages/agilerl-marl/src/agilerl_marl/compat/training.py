"""The core's `train_*` functions, for teams and an environment that the caller has built."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from pettingzoo import ParallelEnv

from agilerl.algorithms import PPO
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.plugin_api import Array, Evaluator, OffPolicyAlgorithm, UsageError, as_vec_env
from agilerl.training.train_off_policy import train_off_policy
from agilerl.training.train_on_policy import train_on_policy
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm
from agilerl_marl.compat.agents import returns_by_agent, scored_env, warn_of_blank_state
from agilerl_marl.compat.replay import MultiAgentReplayBuffer

__all__ = ["train_multi_agent_off_policy", "train_multi_agent_on_policy"]

_Agent = TypeVar("_Agent", bound=MultiAgentRLAlgorithm)
_Fitnesses = list[list[float]] | list[list[Array]]
_Path = str | os.PathLike[str]


def train_multi_agent_off_policy(
    env: ParallelEnv,
    env_name: str,
    algo: str,
    pop: Sequence[_Agent],
    memory: MultiAgentReplayBuffer,
    INIT_HP: Mapping[str, object] | None = None,
    MUT_P: Mapping[str, object] | None = None,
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
    accelerator: object = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, object] | None = None,
    *,
    engine: str = "auto",
) -> tuple[list[_Agent], _Fitnesses]:
    """As `train_off_policy`, on a parallel environment or a vector of them. A step is the team's.

    A fitness is the sum of the agents' returns. Without `sum_scores` it is an array of them, and
    their mean ranks the members and meets `target`.
    """
    arguments = dict(locals())
    _check_members(pop, OffPolicyAlgorithm, "MADDPG or QMIX")
    if not isinstance(memory, MultiAgentReplayBuffer):
        raise UsageError(f"`memory` must be a MultiAgentReplayBuffer, not {memory!r}.")
    arguments["memory"] = memory.joint_buffer(pop[0].team)
    return _train(train_off_policy, **arguments)


def train_multi_agent_on_policy(
    env: ParallelEnv,
    env_name: str,
    algo: str,
    pop: Sequence[_Agent],
    INIT_HP: Mapping[str, object] | None = None,
    MUT_P: Mapping[str, object] | None = None,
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
    accelerator: object = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, object] | None = None,
    *,
    engine: str = "auto",
) -> tuple[list[_Agent], _Fitnesses]:
    """Like `train_multi_agent_off_policy`, for IPPO and MAPPO."""
    arguments = dict(locals())
    _check_members(pop, PPO, "IPPO or MAPPO")
    return _train(train_on_policy, **arguments)


def _check_members(pop: Sequence[object], kind: type, names: str) -> None:
    teams = (isinstance(agent, MultiAgentRLAlgorithm) and isinstance(agent, kind) for agent in pop)
    if not len(pop) or not all(teams):
        raise UsageError(f"`pop` must be a list of one or more agents such as {names}.")


def _train(
    loop: Callable[..., tuple[list[_Agent], list[list[float]]]],
    env: ParallelEnv,
    pop: Sequence[_Agent],
    sum_scores: bool,
    swap_channels: bool,
    eval_steps: int | None,
    **rest: object,
) -> tuple[list[_Agent], _Fitnesses]:
    first = pop[0]
    joint = scored_env(first, env, sum_scores)
    warn_of_blank_state(first)
    if len(known := {member.side_indices for member in pop} - {None}) > 1:
        raise UsageError("The members have different `sides`, so their scores would not compare.")
    evaluator = Evaluator(as_vec_env(joint, swap_channels), eval_steps)
    sides = next(iter(known), None) or first.detect_sides(evaluator).sides
    first.check_sides(sides)
    for member in pop:
        member.side_indices, member.aggregate = sides, first.aggregate
    members, rows = loop(joint, pop=pop, swap_channels=swap_channels, eval_steps=eval_steps, **rest)
    if sum_scores:
        return members, rows
    return members, [[returns_by_agent(first, score) for score in row] for row in rows]
