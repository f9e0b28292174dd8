"""The generation loop, for agents that learn from a dataset."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agilerl._datasets import Context, read_dataset
from agilerl._errors import UsageError
from agilerl._storage import PathLike
from agilerl.algorithms.core._off_policy import OffPolicyAlgorithm
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training._classic import ClassicCall
from agilerl.training._offline import OfflinePopulation, time_limit_of

__all__ = ["train_offline"]

_Agent = TypeVar("_Agent", bound=OffPolicyAlgorithm)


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
    lanes, alpha = pop[0]._lanes_for(env, swap_channels), getattr(memory, "alpha", 0)
    if (source := minari_dataset_id or dataset) is not None:
        context = Context(time_limit_of(lanes))
        read_dataset(source, pop[0].observation_space, pop[0].action_space, context).fill(memory)
    if not len(memory):
        raise UsageError("There is no data: give dataset or minari_dataset_id.")
    make = functools.partial(
        OfflinePopulation, lanes=lanes, memory=memory, alpha=alpha, conservative=conservative
    )
    return call.run(make, lanes.count)
