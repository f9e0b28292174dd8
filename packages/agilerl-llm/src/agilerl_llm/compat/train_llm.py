"""The generation loop, for language agents and a gym that the caller has built."""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from transformers import PreTrainedTokenizerBase

from agilerl.hpo import Mutations, TournamentSelection
from agilerl.plugin_api import Ranks, UsageError, integer, number, run_generations, translated
from agilerl_llm.algorithms.base import LLMAlgorithm
from agilerl_llm.compat.gyms import (
    DialogueGym,
    Gym,
    MultiTurnGym,
    PreferenceGym,
    ReasoningGym,
    SFTGym,
)
from agilerl_llm.compat.llm_envs import TokenObservationWrapper
from agilerl_llm.model.loading import PathLike
from agilerl_llm.training.population import RANKING_ROWS, LanguagePopulation

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = [
    "finetune_llm_dialogue",
    "finetune_llm_multiturn",
    "finetune_llm_preference",
    "finetune_llm_reasoning",
    "finetune_llm_sft",
]


class _Batched(LanguagePopulation):
    """Members learn the gym's own batches, and stop after any multiple of `intervals` of them."""

    data: Gym
    intervals: Sequence[int] = ()

    @property
    def _size(self) -> int:
        return self.data.data_batch_size_per_gpu * self.members[0].ranks.count

    def batches(self, position: int) -> int:
        """How many of them make up that many rows."""
        size, (epochs, rest) = self._size, divmod(position, len(self.data))
        return epochs * math.ceil(len(self.data) / size) + math.ceil(rest / size)

    def rows_per_batch(self, member: LLMAlgorithm) -> int:
        return self._size

    def train(self, steps: int) -> list[dict[str, object]]:
        rows = 0
        while rows * len(self.members) < steps:
            rows += len(self.data.rows_at(self.position + rows, self._size))
            if any(self.batches(self.position + rows) % every == 0 for every in self.intervals):
                break
        metrics = super().train(min(steps, rows * len(self.members)))
        self.data.seek(self.position)
        return metrics


def _finetuner(name: str, kind: type[Gym]) -> Callable[..., list[LLMAlgorithm]]:
    def finetune(
        pop: Sequence[LLMAlgorithm],
        env: Gym,
        init_hp: Mapping[str, object] | None = None,
        save_elite: bool | None = None,
        elite_path: PathLike | None = None,
        wb: bool = False,
        evo_steps: int | None = None,
        checkpoint_steps: int | None = None,
        tournament: TournamentSelection | None = None,
        mutation: Mutations | None = None,
        wandb_api_key: str | None = None,
        evaluation_interval: int = 10,
        max_reward: float | None = None,
        verbose: bool = True,
        accelerator: "Accelerator | None" = None,
        max_steps: int | None = None,
        num_epochs: int | None = None,
        *,
        evaluation_rows: int = RANKING_ROWS,
        checkpoint_path: PathLike | None = None,
        wandb_kwargs: Mapping[str, object] | None = None,
    ) -> list[LLMAlgorithm]:
        """Train until the population has taken `max_steps` rows in all, or until each member has
        made `num_epochs` passes; by default one. Returns the members, as last scored.

        Members are scored every `evaluation_interval` batches, and evolve every `evo_steps`. When
        they are scored, the best is saved to `elite_path`, and all are saved if another
        `checkpoint_steps` rows have gone by. `max_reward` is what counts as accurate in the logs.
        """
        if not isinstance(env, kind):
            raise UsageError(f"{name} needs a {kind.__name__}, not {type(env).__name__}.")
        if env.evaluation_mode:
            raise UsageError("The gym is in eval_mode(), so it would train on held-out rows.")
        ranks = _ranks_of(pop, accelerator)
        if max_reward is not None and kind not in (ReasoningGym, MultiTurnGym):
            raise UsageError(f"{name} has no rewards, so it takes no max_reward.")
        for path, switch, on in (
            (elite_path, "save_elite", save_elite),
            (checkpoint_path, "checkpoint_steps", checkpoint_steps),
        ):
            if path is not None and not on:
                warnings.warn(f"Nothing is saved to {path} without `{switch}`.", stacklevel=3)
        interval = integer("evaluation_interval", evaluation_interval)
        evolution = interval if evo_steps is None else integer("evo_steps", evo_steps)
        every = None if checkpoint_steps is None else integer("checkpoint_steps", checkpoint_steps)
        steps = _budget(pop, env, max_steps, num_epochs)
        rows = integer("evaluation_rows", evaluation_rows)
        best = None if max_reward is None else number("max_reward", max_reward)
        population = _Batched(pop, env, {"select": env.test_rows[:rows]}, best, env.batch_start)
        population.intervals = (interval, evolution)

        def save() -> None:
            members, label = population.members, pop[0].algo.lower()
            if save_elite:
                healthy = (member for member in members if member.is_finite())
                elite = max(healthy, key=lambda member: member.fitness[-1])
                elite.save_checkpoint(elite_path or f"{label}-elite")
            before, now = (sum(member.steps[i] for member in members) for i in (-2, -1))
            if every and now // every > before // every:
                for index, member in enumerate(members):
                    member.save_checkpoint(
                        Path(checkpoint_path or f"{label}-checkpoint", str(index))
                    )

        run_generations(
            population,
            env.name,
            steps=steps,
            generation_steps=steps,
            episodes=rows,
            tournament=tournament,
            mutation=mutation,
            evolves=lambda: population.batches(population.position) % evolution == 0,
            evolve_first=True,
            settings=init_hp,
            wandb={"api_key": wandb_api_key, **(wandb_kwargs or {})}
            if wb and ranks.is_main
            else None,
            verbose=verbose and ranks.is_main,
            after=lambda: ranks.on_main(save),
        )
        return population.members

    finetune.__name__ = finetune.__qualname__ = name
    return translated(finetune)


def _ranks_of(pop: Sequence[LLMAlgorithm], accelerator: object) -> Ranks:
    if not (isinstance(pop, Sequence) and pop and all(isinstance(m, LLMAlgorithm) for m in pop)):
        raise UsageError("`pop` must be a list of one or more language agents.")
    if accelerator is not None and any(member.ranks.accelerator is None for member in pop):
        raise UsageError("Give the accelerator to the agents too, when you build them.")
    return pop[0].ranks


def _budget(
    pop: Sequence[LLMAlgorithm], env: Gym, max_steps: int | None, num_epochs: int | None
) -> int:
    limits = []
    if max_steps is not None:
        limits.append(integer("max_steps", max_steps) - sum(member.steps[-1] for member in pop))
        if limits[0] <= 0:
            warnings.warn(f"The members have already taken max_steps={max_steps}.", stacklevel=4)
    if num_epochs is not None or not limits:
        epochs = 1 if num_epochs is None else integer("num_epochs", num_epochs)
        limits.append(epochs * len(env) * len(pop))
    return max(0, min(limits))


finetune_llm_reasoning = _finetuner("finetune_llm_reasoning", ReasoningGym)
finetune_llm_preference = _finetuner("finetune_llm_preference", PreferenceGym)
finetune_llm_sft = _finetuner("finetune_llm_sft", SFTGym)
finetune_llm_dialogue = _finetuner("finetune_llm_dialogue", DialogueGym)
_finetune_multiturn = _finetuner("finetune_llm_multiturn", MultiTurnGym)


@translated
def finetune_llm_multiturn(
    pop: Sequence[LLMAlgorithm],
    max_turns: int,
    env_factory: Callable[..., object],
    env_config: Mapping[str, object] | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    data_batch_size_per_gpu: int | None = None,
    chat: bool | None = None,
    conversation_template: Sequence[Mapping[str, str]] | str | None = None,
    seed: int = 42,
    **options: object,
) -> list[LLMAlgorithm]:
    """As `finetune_llm_reasoning`, with its `options`, in a `MultiTurnGym`. A row is a seed, which
    a member plays `group_size` times. By default a batch has the rows of one optimiser step.

    If the factory makes a `TokenObservationWrapper`, the environment within it is played, with the
    wrapper's tokenizer and limits.
    """
    count = _ranks_of(pop, options.get("accelerator")).count
    if data_batch_size_per_gpu is None:
        data_batch_size_per_gpu = math.ceil(pop[0].rows_per_step() / count)
    max_length = None
    if callable(env_factory) and (wrapper := _wrapper_from(env_factory, env_config)):
        env_factory = _unwrapping(env_factory)
        tokenizer, chat = tokenizer or wrapper.tokenizer, wrapper.apply_chat_template
        max_turns, max_length = min(max_turns, wrapper.max_turns), wrapper.max_model_len
        for member in pop if wrapper.max_output_tokens else ():
            member.max_output_tokens = member.max_output_tokens or wrapper.max_output_tokens
    gym = MultiTurnGym(
        env_factory,
        pop[0].tokenizer if tokenizer is None else tokenizer,
        max_turns,
        data_batch_size_per_gpu,
        max_length,
        env_config=env_config,
        seed=seed,
        chat=chat,
        conversation_template=conversation_template,
        held_out=integer("evaluation_rows", options.get("evaluation_rows", RANKING_ROWS)),
    )
    with contextlib.closing(gym):
        return _finetune_multiturn(pop, gym, **options)


def _wrapper_from(
    factory: Callable[..., object], config: Mapping[str, object] | None
) -> TokenObservationWrapper | None:
    """What a factory makes, if that is one. The gym reports a factory that fails."""
    make = factory
    if inspect.isclass(factory) and not issubclass(factory, TokenObservationWrapper):
        return None
    with contextlib.suppress(Exception):
        made = make(**config or {})
        getattr(made, "close", lambda: None)()
        return made if isinstance(made, TokenObservationWrapper) else None
    return None


def _unwrapping(factory: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(factory)
    def make(**config: object) -> object:
        return cast(TokenObservationWrapper, factory(**config)).env

    return make
