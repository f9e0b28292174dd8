"""The data loaders as gyms, which keep a position and serve padded tensors from `reset`."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import HasAgileRLMembers, Ranks, UsageError, integer, translated
from agilerl_llm.compat.tensors import PaddedBatch, padded_prompt, padded_rows
from agilerl_llm.data.dialogues import DialogueLoader
from agilerl_llm.data.environments import SEEDS_PER_EPOCH, EnvLoader
from agilerl_llm.data.episodes import PromptEpisode
from agilerl_llm.data.formats import ChatFormat, DialogueFormat
from agilerl_llm.data.loaders import (
    DataLoader,
    PreferenceLoader,
    PromptLoader,
    SFTLoader,
)
from agilerl_llm.data.rewards import Response, RewardFn, Rewards
from agilerl_llm.data.rows import Row
from agilerl_llm.data.user_code import brief

if TYPE_CHECKING:
    from accelerate import Accelerator
    from transformers import PreTrainedTokenizerBase

__all__ = ["DialogueGym", "MultiTurnGym", "PreferenceGym", "ReasoningGym", "SFTGym"]

Template = Sequence[Mapping[str, str]] | str


class Gym(HasAgileRLMembers, DataLoader):
    """With an `accelerator`, each process is served its own part of a batch."""

    def _start_serving(self, batch_size: int, accelerator: Accelerator | None) -> None:
        self.data_batch_size_per_gpu = integer("data_batch_size_per_gpu", batch_size)
        self.tokenizer, self._ranks = self.format.tokenizer, Ranks(accelerator)
        self.evaluation_mode = False
        self.seek(0)

    def __len__(self) -> int:
        return len(self.test_rows if self.evaluation_mode else self.train_rows)

    @property
    def num_epochs(self) -> int:
        """Those that were complete when the present batch was served."""
        return self.batch_start // len(self)

    def seek(self, position: int) -> None:
        """The next batch starts at this row, counted over all epochs."""
        self.batch_start = self._position = position
        self._awaiting_step: Sequence[Row] | None = None

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Serve held-out rows, from the first. Afterwards training goes on where it was."""
        before = self.evaluation_mode, self._position, self.batch_start, self._awaiting_step
        self.evaluation_mode = True
        self.seek(0)
        try:
            yield
        finally:
            self.evaluation_mode, self._position, self.batch_start, self._awaiting_step = before

    def next_rows(self, ranks: Ranks) -> Sequence[Row]:
        """The next batch, for all of these processes together."""
        self.seek(start := self._position)
        count = self.data_batch_size_per_gpu * ranks.count
        if self.evaluation_mode:
            rows = self.test_rows[start % len(self) :][:count]
        else:
            rows = self.rows_at(start, count)
        self._position += len(rows)
        return rows

    def _next_local_rows(self, rewind: bool) -> Sequence[Row]:
        if rewind:
            self._position = 0
        rows = self.next_rows(self._ranks)
        self._awaiting_step = rows[self._ranks.span(len(rows))]
        return self._awaiting_step


class ReasoningGym(Gym, PromptLoader):
    """Rows of `question` and `answer`, scored by `reward_fn(completion, answer, question)`.

    Prompts always carry their `text`, which is what `return_raw_completions` asks for.
    """

    def __init__(
        self,
        train_dataset: object,
        test_dataset: object,
        tokenizer: PreTrainedTokenizerBase,
        reward_fn: RewardFn,
        conversation_template: Template | None = None,
        data_batch_size_per_gpu: int = 8,
        accelerator: Accelerator | None = None,
        max_context_length: int | None = None,
        seed: int = 42,
        *,
        columns: Mapping[str, str] | None = None,
        chat: bool = True,
        min_completion_length: int | None = None,
        return_raw_completions: bool = True,
        overlap: bool = False,
    ) -> None:
        rewards = Rewards(reward_fn, overlap=overlap)
        format = ChatFormat(tokenizer, conversation_template, chat)
        options = (max_context_length, seed, columns, min_completion_length)
        super().__init__(train_dataset, test_dataset, format, *options, rewards=rewards)
        self._start_serving(data_batch_size_per_gpu, accelerator)

    def reset(self, reset_dataloaders: bool = False) -> list[PaddedBatch]:
        """The next prompts, or with `reset_dataloaders` the very first."""
        return [padded_prompt(self, row) for row in self._next_local_rows(reset_dataloaders)]

    @translated
    def step(self, completion_ids: Sequence[Tensor]) -> tuple[list[PaddedBatch], Tensor]:
        """Takes what `get_action` gave. Returns the next prompts, and [prompts, group] rewards."""
        if (rows := self._awaiting_step) is None:
            raise UsageError("Call reset() before step().")
        if len(completion_ids) != len(rows):
            counts = f"{len(completion_ids)} of {len(rows)}"
            raise UsageError(f"There are completions for {counts} prompts.")
        groups = list(map(self._responses, rows, completion_ids))
        responses = [response for group in groups for response in group]
        self.rewards.step = self.batch_start // self.data_batch_size_per_gpu
        self.rewards.max_steps = max(
            self.rewards.step, len(self.train_rows) // self.data_batch_size_per_gpu, 1
        )
        judging = self.rewards.judging([one.row for one in responses], not self.evaluation_mode)
        judging.add(dict(enumerate(responses)))
        totals = iter([judgement.total for judgement in judging.results()])
        rewards = [_filled([next(totals) for _ in group]) for group in groups]
        return self.reset(), torch.tensor(rewards, dtype=torch.float64)

    def _responses(self, row: Row, group: Tensor) -> list[Response]:
        tokens, length = np.atleast_2d(torch.as_tensor(group).cpu().numpy()), len(row.prompt)
        if tokens.shape[1] < length or (tokens[:, :length] != row.prompt).any():
            raise UsageError(f"The completions for {row.where} do not begin with its prompt.")
        responses, ends = [], list(self.format.ends | self.format.model_ends)
        for said in tokens[:, length:]:
            said = said[: np.flatnonzero(np.isin(said, ends)).min(initial=len(said)) + 1]
            (episode := PromptEpisode(row, self.format, None)).step(said, 0)
            responses.append(episode.response(said))
        return responses


def _filled(group: Sequence[float | None]) -> list[float]:
    """Where no reward applies, the mean of the others."""
    mean = statistics.mean([reward for reward in group if reward is not None] or [0.0])
    return [mean if reward is None else reward for reward in group]


class _DatasetGym(Gym):
    def reset(self, reset_dataloaders: bool = False) -> PaddedBatch:
        """The next batch, or with `reset_dataloaders` the very first."""
        return padded_rows(self, self._next_local_rows(reset_dataloaders))

    def step(self, completions: None = None) -> PaddedBatch:
        """The next batch."""
        return self.reset()


class PreferenceGym(_DatasetGym, PreferenceLoader):
    """Rows of `prompt`, `chosen` and `rejected`. Text is used as it is, unless `chat` is set."""

    def __init__(
        self,
        train_dataset: object,
        test_dataset: object,
        tokenizer: PreTrainedTokenizerBase,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        *,
        accelerator: Accelerator | None = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool = False,
        conversation_template: Template | None = None,
        min_completion_length: int | None = None,
    ) -> None:
        format = ChatFormat(tokenizer, conversation_template, chat)
        options = (max_context_length, seed, columns, min_completion_length)
        super().__init__(train_dataset, test_dataset, format, *options)
        self._start_serving(data_batch_size_per_gpu, accelerator)


class SFTGym(_DatasetGym, SFTLoader):
    """Rows of `prompt` and `target`, or of `messages`. Only `chat` puts text in a template."""

    def __init__(
        self,
        train_dataset: object,
        test_dataset: object,
        tokenizer: PreTrainedTokenizerBase,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        response_column: str = "target",
        *,
        accelerator: Accelerator | None = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool = False,
        conversation_template: Template | None = None,
        min_completion_length: int | None = None,
    ) -> None:
        if response_column != "target":
            columns = {"target": response_column, **(columns or {})}
        format = ChatFormat(tokenizer, conversation_template, chat)
        options = (max_context_length, seed, columns, min_completion_length)
        super().__init__(train_dataset, test_dataset, format, *options)
        self._start_serving(data_batch_size_per_gpu, accelerator)


class MultiTurnGym(Gym, EnvLoader):
    """Episodes of the text environments that `env_factory(**env_config)` makes. Without `chat`, the
    model's chat template is used if it has one.
    """

    def __init__(
        self,
        env_factory: Callable[..., object] | str,
        tokenizer: PreTrainedTokenizerBase,
        max_turns: int | None = None,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        *,
        env_config: Mapping[str, object] | None = None,
        accelerator: Accelerator | None = None,
        seed: int = 42,
        chat: bool | None = None,
        conversation_template: Template | None = None,
        held_out: int = SEEDS_PER_EPOCH,
        overlap: bool = False,
    ) -> None:
        format = DialogueFormat(tokenizer, conversation_template, chat)
        options = (max_turns, max_context_length, seed, env_config, held_out, overlap)
        super().__init__(env_factory, format, *options)
        self._start_serving(data_batch_size_per_gpu, accelerator)


class DialogueGym(_DatasetGym, DialogueLoader):
    """Rows of `messages` and `reward`. Agents are scored in `env`, or else on `test_dataset`."""

    def __init__(
        self,
        train_dataset: object,
        test_dataset: object,
        tokenizer: PreTrainedTokenizerBase,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        *,
        env: MultiTurnGym | None = None,
        accelerator: Accelerator | None = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool | None = None,
        conversation_template: Template | None = None,
    ) -> None:
        if (test_dataset is None) == (env is None):
            raise UsageError("Give either test_dataset or env, to score the agents by.")
        if not isinstance(env, MultiTurnGym | None):
            raise UsageError(f"env must be a MultiTurnGym, not {brief(env)}.")
        format = DialogueFormat(tokenizer, conversation_template, chat)
        options = (max_context_length, seed, columns)
        super().__init__(train_dataset, test_dataset, format, *options, env=env)
        self._start_serving(data_batch_size_per_gpu, accelerator)
