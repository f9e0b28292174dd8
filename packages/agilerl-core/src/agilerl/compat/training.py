"""The `train_*` functions: the generation loop, for parts that the caller has built."""

import functools
import warnings
from collections.abc import Mapping, Sequence, Sized
from typing import TypeVar

from agilerl.algorithms.hyperparameter import declared
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.algorithms.on_policy import OnPolicyAlgorithm
from agilerl.compat.buffers import (
    MultiStepReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from agilerl.compat.custom import CustomAlgorithm, is_custom
from agilerl.compat.custom_loops import CustomOffline, CustomOffPolicy, CustomOnPolicy, Replay
from agilerl.compat.evolution import Mutations, TournamentSelection
from agilerl.compat.generations import ClassicCall
from agilerl.data.datasets import Context, read_dataset
from agilerl.envs.vectorize import as_vec_env
from agilerl.errors import UsageError, integer, refuse_unbuilt
from agilerl.plugins.translation import translated
from agilerl.storage import PathLike
from agilerl.training.evaluation import vec_env_for
from agilerl.training.off_policy import OffPolicyPopulation
from agilerl.training.offline import OfflinePopulation
from agilerl.training.on_policy import OnPolicyPopulation

_OffPolicy = TypeVar("_OffPolicy", bound=OffPolicyAlgorithm)
_OnPolicy = TypeVar("_OnPolicy", bound=OnPolicyAlgorithm)


@translated
def train_off_policy(
    env: object,
    env_name: str,
    algo: str,
    pop: Sequence[_OffPolicy],
    memory: ReplayBuffer,
    INIT_HP: Mapping[str, object] | None = None,
    MUT_P: Mapping[str, object] | None = None,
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
    n_step_memory: MultiStepReplayBuffer | None = None,
    tournament: TournamentSelection | None = None,
    mutation: Mutations | None = None,
    checkpoint: int | None = None,
    checkpoint_path: PathLike | None = None,
    overwrite_checkpoints: bool = False,
    save_elite: bool = False,
    elite_path: PathLike | None = None,
    wb: bool = False,
    verbose: bool = True,
    accelerator: object = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, object] | None = None,
    *,
    engine: str = "auto",
) -> tuple[list[_OffPolicy], list[list[float]]]:
    """Train until each member's `steps[-1]` reaches `max_steps`, or `target` is confirmed.

    Returns the members that the last generation scored, and a row of fitness for each generation.
    `max_steps`, `evo_steps` and `checkpoint` count one member's steps. `env_name`, `algo`,
    `INIT_HP` and `MUT_P` label the logs and files. The `eps_*` schedule is set on every member and
    does not evolve.

    Replay is prioritised if `memory` is a PrioritizedReplayBuffer, with priorities for each member.
    n-step windows come from `memory` too: a MultiStepReplayBuffer only sets the members' `n_step`.
    """
    call = ClassicCall(
        env=env,
        env_name=env_name,
        algo=algo,
        pop=pop,
        INIT_HP=INIT_HP,
        MUT_P=MUT_P,
        swap_channels=swap_channels,
        max_steps=max_steps,
        evo_steps=evo_steps,
        eval_steps=eval_steps,
        eval_loop=eval_loop,
        target=target,
        tournament=tournament,
        mutation=mutation,
        checkpoint=checkpoint,
        checkpoint_path=checkpoint_path,
        overwrite_checkpoints=overwrite_checkpoints,
        save_elite=save_elite,
        elite_path=elite_path,
        wb=wb,
        verbose=verbose,
        accelerator=accelerator,
        wandb_api_key=wandb_api_key,
        wandb_kwargs=wandb_kwargs,
        engine=engine,
    )
    call.check(_kind(pop, OffPolicyAlgorithm), "off-policy")
    if not isinstance(memory, ReplayBuffer):
        raise UsageError(f"`memory` must be a ReplayBuffer, not {memory!r}.")
    if per and not isinstance(memory, PrioritizedReplayBuffer):
        raise UsageError("per=True needs a PrioritizedReplayBuffer as `memory`.")
    if not isinstance(n_step_memory, MultiStepReplayBuffer | None):
        raise UsageError(f"n_step_memory must be a MultiStepReplayBuffer, not {n_step_memory!r}.")
    delay = integer("learning_delay", learning_delay, low=0)
    if is_custom(pop[0]):
        if n_step or n_step_memory is not None:
            raise UsageError("For n-step returns, give a MultiStepReplayBuffer as `memory`.")
        replay = Replay(memory, delay, (eps_start, eps_end, eps_decay))
        return call.run(functools.partial(CustomOffPolicy, env, swap_channels, replay))
    fixed = {"eps_start": eps_start, "eps_end": eps_end, "eps_decay": eps_decay}
    for buffer in (memory, n_step_memory):
        fixed |= {"n_step": buffer.n_step} if isinstance(buffer, MultiStepReplayBuffer) else {}
    if n_step and "n_step" not in fixed and all(member.n_step == 1 for member in pop):
        raise UsageError("n_step=True needs an n_step_memory, or the agents' own `n_step` above 1.")
    for member in pop:
        _set_and_freeze(member, fixed)
    envs = vec_env_for(pop[0], env, swap_channels)
    return call.run(
        lambda members, **options: OffPolicyPopulation(
            members, envs, memory, learning_delay=delay, alpha=_alpha(memory), **options
        ),
        envs.num_envs,
    )


def _kind(pop: Sequence[object], built_in: type) -> type:
    return CustomAlgorithm if len(pop) and is_custom(pop[0]) else built_in


def _alpha(memory: ReplayBuffer) -> float:
    return memory.alpha if isinstance(memory, PrioritizedReplayBuffer) else 0


def _set_and_freeze(member: OffPolicyAlgorithm, values: Mapping[str, float]) -> None:
    fields = {name: field for name, field in declared(type(member)).items() if name in values}
    for name, field in fields.items():
        own_value = getattr(member, name) not in (field.default, values[name])
        if (
            own_value or member.hp_config.get(name) not in (None, field.search)
        ) and not member.steps[-1]:
            warnings.warn(
                f"The agents' own {name} gives way to this function's, {values[name]}.",
                stacklevel=4,
            )
        setattr(member, name, values[name])
    member.hp_config = {k: v for k, v in member.hp_config.items() if k not in fields}


@translated
def train_on_policy(
    env: object,
    env_name: str,
    algo: str,
    pop: Sequence[_OnPolicy],
    INIT_HP: Mapping[str, object] | None = None,
    MUT_P: Mapping[str, object] | None = None,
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
    accelerator: object = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, object] | None = None,
    *,
    engine: str = "auto",
) -> tuple[list[_OnPolicy], list[list[float]]]:
    """Like `train_off_policy`. The members divide the sub-environments, or use them in rotation.

    A generation is split into equal rollouts, as near to each member's `learn_step` as can be.
    """
    call = ClassicCall(
        env=env,
        env_name=env_name,
        algo=algo,
        pop=pop,
        INIT_HP=INIT_HP,
        MUT_P=MUT_P,
        swap_channels=swap_channels,
        max_steps=max_steps,
        evo_steps=evo_steps,
        eval_steps=eval_steps,
        eval_loop=eval_loop,
        target=target,
        tournament=tournament,
        mutation=mutation,
        checkpoint=checkpoint,
        checkpoint_path=checkpoint_path,
        overwrite_checkpoints=overwrite_checkpoints,
        save_elite=save_elite,
        elite_path=elite_path,
        wb=wb,
        verbose=verbose,
        accelerator=accelerator,
        wandb_api_key=wandb_api_key,
        wandb_kwargs=wandb_kwargs,
        engine=engine,
    )
    call.check(_kind(pop, OnPolicyAlgorithm), "on-policy")
    if is_custom(pop[0]):
        return call.run(functools.partial(CustomOnPolicy, env, swap_channels, None))
    envs = vec_env_for(pop[0], env, swap_channels)
    return call.run(
        lambda members, **options: OnPolicyPopulation(members, envs, **options), envs.num_envs
    )


@translated
def train_offline(
    env: object,
    env_name: str,
    dataset: object,
    algo: str,
    pop: Sequence[_OffPolicy],
    memory: ReplayBuffer,
    INIT_HP: Mapping[str, object] | None = None,
    MUT_P: Mapping[str, object] | None = None,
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
    accelerator: object = None,
    minari_dataset_id: str | None = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, object] | None = None,
    *,
    engine: str = "auto",
    conservative: bool | None = None,
) -> tuple[list[_OffPolicy], list[list[float]]]:
    """Like `train_off_policy`, but a step is an update, and `env` only scores the members.

    `dataset` or `minari_dataset_id` is added to `memory`. Give neither to use what that holds.
    The members keep to the actions that it shows, unless `conservative` is False.
    """
    call = ClassicCall(
        env=env,
        env_name=env_name,
        algo=algo,
        pop=pop,
        INIT_HP=INIT_HP,
        MUT_P=MUT_P,
        swap_channels=swap_channels,
        max_steps=max_steps,
        evo_steps=evo_steps,
        eval_steps=eval_steps,
        eval_loop=eval_loop,
        target=target,
        tournament=tournament,
        mutation=mutation,
        checkpoint=checkpoint,
        checkpoint_path=checkpoint_path,
        overwrite_checkpoints=overwrite_checkpoints,
        save_elite=save_elite,
        elite_path=elite_path,
        wb=wb,
        verbose=verbose,
        accelerator=accelerator,
        wandb_api_key=wandb_api_key,
        wandb_kwargs=wandb_kwargs,
        engine=engine,
    )
    call.check(_kind(pop, OffPolicyAlgorithm), "off-policy")
    if not isinstance(memory, ReplayBuffer):
        raise UsageError(f"`memory` must be a ReplayBuffer, not {memory!r}.")
    if minari_dataset_id is not None and dataset is not None and not _is_empty(dataset):
        raise UsageError("Give dataset or minari_dataset_id, not both.")
    own_loop = is_custom(pop[0])
    envs = as_vec_env(env, swap_channels) if own_loop else vec_env_for(pop[0], env, swap_channels)
    if (source := minari_dataset_id or dataset) is not None:
        context = Context(envs.time_limit)
        read_dataset(source, pop[0].observation_space, pop[0].action_space, context).fill(memory)
    if not len(memory):
        raise UsageError("There is no data: give dataset or minari_dataset_id.")
    if own_loop:
        refuse_unbuilt(conservative=conservative)
        return call.run(functools.partial(CustomOffline, env, swap_channels, Replay(memory)))
    return call.run(
        lambda members, **options: OfflinePopulation(
            members, envs, memory, alpha=_alpha(memory), conservative=conservative, **options
        ),
        envs.num_envs,
    )


def _is_empty(dataset: object) -> bool:
    return isinstance(dataset, Sized) and not len(dataset)
