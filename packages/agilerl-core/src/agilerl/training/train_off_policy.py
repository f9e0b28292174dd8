"""The generation loop, for agents, an environment and a buffer that the caller has built."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agilerl._errors import UsageError, integer, number, refuse_unbuilt
from agilerl._storage import PathLike
from agilerl.algorithms.core._hyperparameter import declared
from agilerl.algorithms.core._off_policy import OffPolicyAlgorithm
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.envs._lanes import as_lanes
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.plugins._registry import registry
from agilerl.protocols import Reporter
from agilerl.report._console import ConsoleReporter
from agilerl.training._loop import Loop, Plan
from agilerl.training._off_policy import OffPolicyPopulation

__all__ = ["train_off_policy"]

_Agent = TypeVar("_Agent", bound=OffPolicyAlgorithm)


def train_off_policy(
    env: Any,
    env_name: str,
    algo: str,
    pop: Sequence[_Agent],
    memory: ReplayBuffer,
    INIT_HP: Mapping[str, Any] | None = None,
    MUT_P: Mapping[str, Any] | None = None,
    swap_channels: bool = False,
    max_steps: int = 1_000_000,
    evo_steps: int = 10_000,
    eval_steps: int | None = None,
    eval_loop: int = 1,
    learning_delay: int = 0,
    eps_start: float = 1.0,
    eps_end: float = 0.1,
    eps_decay: float = 0.995,
    target: float | None = None,
    n_step: bool = False,
    per: bool = False,
    n_step_memory: None = None,
    tournament: TournamentSelection | None = None,
    mutation: Mutations | None = None,
    checkpoint: int | None = None,
    checkpoint_path: PathLike | None = None,
    overwrite_checkpoints: bool = False,
    save_elite: bool = False,
    elite_path: PathLike | None = None,
    wb: bool = False,
    verbose: bool = True,
    accelerator: None = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, Any] | None = None,
    *,
    engine: str = "auto",
) -> tuple[list[_Agent], list[list[float]]]:
    """Train until each member's `steps[-1]` reaches `max_steps`, or `target` is confirmed.

    Returns the members that the last generation scored, and a row of fitness for each generation.
    `max_steps`, `evo_steps` and `checkpoint` count one member's steps. `env_name`, `algo`,
    `INIT_HP` and `MUT_P` label the logs and files. The `eps_*` schedule is set on every member and
    does not evolve.
    """
    refuse_unbuilt(accelerator=accelerator, per=per, n_step_memory=n_step_memory)
    if n_step:
        raise UsageError("n-step returns need no second buffer here. Set the agents' `n_step`.")
    if not len(pop) or not all(isinstance(member, OffPolicyAlgorithm) for member in pop):
        raise UsageError("`pop` must be a list of one or more off-policy agents.")
    if not isinstance(memory, ReplayBuffer):
        raise UsageError(f"`memory` must be a ReplayBuffer, not {memory!r}.")
    if tournament is not None and tournament.population_size != len(pop):
        raise UsageError(
            f"The tournament's population_size is {tournament.population_size}, but `pop` has "
            f"{len(pop)} members."
        )
    for path, flag, switch in (
        (elite_path, save_elite, "save_elite"),
        (checkpoint_path, checkpoint, "checkpoint"),
    ):
        if path is not None and not flag:
            warnings.warn(f"Nothing is saved to {path} without `{switch}`.", stacklevel=2)
    _warn_of_unused_overrides(type(pop[0]))
    taken = min(member.steps[-1] for member in pop)
    steps = max(0, integer("max_steps", max_steps) - taken) * len(pop)
    if not steps:
        warnings.warn(f"The members have already taken max_steps={max_steps}.", stacklevel=2)
    interval = None if checkpoint is None else integer("checkpoint", checkpoint)

    lanes = as_lanes(env, swap_channels)
    population = OffPolicyPopulation(
        pop,
        lanes,
        memory,
        seed=int(pop[0].rng.integers(2**31)),
        planned_steps=steps,
        eval_steps=None if eval_steps is None else integer("eval_steps", eval_steps),
        learning_delay=integer("learning_delay", learning_delay, low=0),
        engine=engine,
    )
    plan = Plan(
        steps=steps,
        generation_steps=integer("evo_steps", evo_steps) * len(pop),
        episodes=integer("eval_loop", eval_loop) * lanes.count,
        target=None if target is None else number("target", target),
        keep_champion=target is not None,
        threads=population.resolved()["training"]["threads"],
    )
    for member in pop:
        _fix(member, {"eps_start": eps_start, "eps_end": eps_end, "eps_decay": eps_decay})
    if mutation is not None and steps and not taken:
        population.members = mutation.mutation(pop, pre_training_mut=True)

    def evolve(members: list[Any], generation: int) -> list[Any]:
        members = tournament.select(members)[1] if tournament else members
        return mutation.mutation(members) if mutation else members

    def save() -> None:
        members, label = population.members, f"{env_name}-{algo}".replace("/", "-")
        if save_elite:
            elite = max(members, key=lambda member: member.fitness[-1])
            elite.save_checkpoint(f"{_stem(elite_path or f'{label}-elite')}.pt")
        before, now = members[0].steps[-2:]
        if interval and now // interval > before // interval:
            for place, member in enumerate(members):
                suffix = "" if overwrite_checkpoints else f"_{now}"
                member.save_checkpoint(f"{_stem(checkpoint_path or label)}_{place}{suffix}.pt")

    reporters: list[Reporter] = []
    if wb:
        reporters.append(registry().load("reporter", "wandb")(wandb_api_key, **wandb_kwargs or {}))
    if verbose:
        reporters.append(ConsoleReporter())
    loop = Loop(population, evolve, plan, reporters)
    with loop.running():
        loop.announce(env_name, {**(INIT_HP or {}), **(MUT_P or {})})
        loop.run(save)
    return population.members, loop.fitnesses  # type: ignore[return-value]


def _warn_of_unused_overrides(algorithm: type) -> None:
    for method, used in (("learn", "phases"), ("get_action", "explore"), ("test", "choose")):
        nearest = next(base for base in algorithm.__mro__ if {method, used} & set(vars(base)))
        if used not in vars(nearest):
            warnings.warn(
                f"The loop does not call {nearest.__name__}.{method}. Override `{used}` instead.",
                stacklevel=3,
            )


def _fix(member: OffPolicyAlgorithm, values: Mapping[str, float]) -> None:
    fields = {name: field for name, field in declared(type(member)).items() if name in values}
    for name, field in fields.items():
        own_value = getattr(member, name) not in (field.default, values[name])
        if (
            own_value or member.hp_config.get(name) not in (None, field.search)
        ) and not member.steps[-1]:
            warnings.warn(
                f"The agents' own {name} gives way to this function's, {values[name]}.",
                stacklevel=3,
            )
        setattr(member, name, values[name])
    member.hp_config = {k: v for k, v in member.hp_config.items() if k not in fields}


def _stem(path: PathLike) -> str:
    return str(path).removesuffix(".pt")
