"""The `train_*` functions: the generation loop, for parts that the caller has built."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agilerl.algorithms.hyperparameter import declared
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.algorithms.on_policy import OnPolicyAlgorithm
from agilerl.compat.buffers import (
    MultiStepReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from agilerl.compat.evolution import Mutations, TournamentSelection
from agilerl.compat.generations import ClassicCall
from agilerl.data.datasets import Context, read_dataset
from agilerl.errors import UsageError, integer
from agilerl.storage import PathLike
from agilerl.training.evaluation import vec_env_for
from agilerl.training.off_policy import OffPolicyPopulation
from agilerl.training.offline import OfflinePopulation, time_limit_of
from agilerl.training.on_policy import OnPolicyPopulation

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
    accelerator: Any = None,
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

    Replay is prioritised if `memory` is a PrioritizedReplayBuffer, with priorities for each member.
    n-step windows come from `memory` too: a MultiStepReplayBuffer only sets the members' `n_step`.
    """
    call = ClassicCall.of(locals(), OffPolicyAlgorithm, "off-policy")
    if not isinstance(memory, ReplayBuffer):
        raise UsageError(f"`memory` must be a ReplayBuffer, not {memory!r}.")
    if per and not isinstance(memory, PrioritizedReplayBuffer):
        raise UsageError("per=True needs a PrioritizedReplayBuffer as `memory`.")
    if not isinstance(n_step_memory, MultiStepReplayBuffer | None):
        raise UsageError(f"n_step_memory must be a MultiStepReplayBuffer, not {n_step_memory!r}.")
    fixed = {"eps_start": eps_start, "eps_end": eps_end, "eps_decay": eps_decay}
    for buffer in (memory, n_step_memory):
        fixed |= {"n_step": buffer.n_step} if isinstance(buffer, MultiStepReplayBuffer) else {}
    if n_step and "n_step" not in fixed and all(member.n_step == 1 for member in pop):
        raise UsageError("n_step=True needs an n_step_memory, or the agents' own `n_step` above 1.")
    delay = integer("learning_delay", learning_delay, low=0)
    for member in pop:
        _fix(member, fixed)
    lanes, alpha = vec_env_for(pop[0], env, swap_channels), getattr(memory, "alpha", 0)
    options: dict[str, Any] = {"memory": memory, "learning_delay": delay, "alpha": alpha}
    return call.run(functools.partial(OffPolicyPopulation, lanes=lanes, **options), lanes.count)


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


_OnPolicy = TypeVar("_OnPolicy", bound=OnPolicyAlgorithm)


def train_on_policy(
    env: Any,
    env_name: str,
    algo: str,
    pop: Sequence[_OnPolicy],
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
) -> tuple[list[_OnPolicy], list[list[float]]]:
    """Like `train_off_policy`. The members divide the sub-environments, or take turns on them.

    A generation is split into equal rollouts, as near to each member's `learn_step` as can be.
    """
    call = ClassicCall.of(locals(), OnPolicyAlgorithm, "on-policy")
    lanes = vec_env_for(pop[0], env, swap_channels)
    return call.run(functools.partial(OnPolicyPopulation, lanes=lanes), lanes.count)


def train_offline(
    env: Any,
    env_name: str,
    dataset: Any,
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
    minari_dataset_id: str | None = None,
    wandb_api_key: str | None = None,
    wandb_kwargs: Mapping[str, Any] | None = None,
    *,
    engine: str = "auto",
    conservative: bool | None = None,
) -> tuple[list[_Agent], list[list[float]]]:
    """Like `train_off_policy`, but a step is an update, and `env` only scores the members.

    `dataset` or `minari_dataset_id` is added to `memory`. Give neither to use what that holds.
    The members keep to the actions that it shows, unless `conservative` is False.
    """
    call = ClassicCall.of(locals(), OffPolicyAlgorithm, "off-policy")
    if not isinstance(memory, ReplayBuffer):
        raise UsageError(f"`memory` must be a ReplayBuffer, not {memory!r}.")
    if minari_dataset_id is not None and dataset is not None and len(dataset):
        raise UsageError("Give dataset or minari_dataset_id, not both.")
    lanes, alpha = vec_env_for(pop[0], env, swap_channels), getattr(memory, "alpha", 0)
    if (source := minari_dataset_id or dataset) is not None:
        context = Context(time_limit_of(lanes))
        read_dataset(source, pop[0].observation_space, pop[0].action_space, context).fill(memory)
    if not len(memory):
        raise UsageError("There is no data: give dataset or minari_dataset_id.")
    make = functools.partial(
        OfflinePopulation, lanes=lanes, memory=memory, alpha=alpha, conservative=conservative
    )
    return call.run(make, lanes.count)
