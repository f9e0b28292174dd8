"""Datasets as environments: batches of training rows in passes, and held-out rows apart."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agilerl.plugin_api import UsageError, integer, refuse_unbuilt
from agilerl_llm._data._chat import Chat
from agilerl_llm._data._rewards import Reward, load_reward, reward_of
from agilerl_llm._data._rows import Row, encode, scattered
from agilerl_llm._data._tables import Table, read_splits

__all__ = ["PreferenceGym", "ReasoningGym", "SFTGym"]

_log = logging.getLogger("agilerl")


class Gym:
    """A dataset is a `Dataset`, a list of dicts, a file or a hub id. `columns` maps our names for
    its columns to its own. A row is dropped, and counted in `dropped`, if its prompt leaves less
    than `min_completion_length` (by default 1) of `max_context_length` tokens.
    """

    _prompt: ClassVar[str] = "prompt"
    _responses: ClassVar[tuple[str, ...]] = ()
    _optional: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        train_dataset: Any,
        test_dataset: Any,
        chat: Chat,
        batch_size: int,
        accelerator: None,
        limit: int | None,
        seed: int,
        columns: Mapping[str, str] | None,
        room: int | None,
    ) -> None:
        refuse_unbuilt(accelerator=accelerator)
        self.tokenizer, self._chat, self._pad = chat.tokenizer, chat, chat.padding()
        self.data_batch_size_per_gpu = integer("data_batch_size_per_gpu", batch_size)
        self.max_context_length = None if limit is None else integer("max_context_length", limit, 2)
        self._room = integer("min_completion_length", room or 1)
        self._seed = integer("seed", seed, low=0)
        train = self._read(train_dataset, columns, "the training data")[0]
        whole, own = self._read(test_dataset, columns, "the held-out data")
        test = own or whole
        if "answer" in train.rows[0] and "answer" not in test.rows[0]:
            raise UsageError(f"{test.name} has no `answer` column, though {train.name} has.")
        if chat.uses("answer") and "answer" not in train.rows[0]:
            raise UsageError(f"The template uses {{answer}}, but {train.name} gives none.")
        self._train = self._encode(
            train, "the held-out data" if test is train else "the training data"
        )
        held_out = self._train if test is train else self._encode(test, "the held-out data")
        trained = set() if test is train else {row.text for row in self._train}
        if repeated := sum(row.text in trained for row in held_out):
            _log.warning("%d held-out rows have a prompt that is also trained on.", repeated)
        # Mixed, so that the first few of a sorted file stand for all of it.
        self._test = [held_out[i] for i in scattered(row.prompt.tobytes() for row in held_out)]
        self.name = train.name
        self.dropped = len(train) + len(test) - len(self._train) - len(self._test)
        self.evaluation_mode = False
        self._position, self._start = 0, 0
        """Rows dealt so far over all passes, and the same before the batch that is out."""
        self._dealt: Sequence[Row] | None = None
        self._order = (-1, np.empty(0, int))

    @classmethod
    def _read(
        cls, source: Any, columns: Mapping[str, str] | None, name: str, subset: str | None = None
    ) -> tuple[Table, Table | None]:
        if isinstance(source, Table):
            return source, None
        required = (cls._prompt, *cls._responses)
        return read_splits(
            source, required, cls._optional, columns=columns, subset=subset, name=name
        )

    def _encode(self, table: Table, role: str) -> list[Row]:
        columns = self._prompt, self._responses
        return encode(table, self._chat, *columns, self.max_context_length, self._room, role)

    def __len__(self) -> int:
        return len(self._test if self.evaluation_mode else self._train)

    @property
    def num_epochs(self) -> int:
        """Passes that were complete when the present batch was dealt."""
        return self._start // len(self)

    def reset(self, reset_dataloaders: bool = False) -> Any:
        """The next batch, or with `reset_dataloaders` the very first."""
        self._start = 0 if reset_dataloaders else self._position
        self._dealt = self._rows_at(self._start, self.data_batch_size_per_gpu)
        self._position = self._start + len(self._dealt)
        return self._batch(self._dealt)

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Deal held-out rows, from the first. Afterwards training goes on where it was."""
        before = self.evaluation_mode, self._position, self._start, self._dealt
        self.evaluation_mode, self._position, self._start, self._dealt = True, 0, 0, None
        try:
            yield
        finally:
            self.evaluation_mode, self._position, self._start, self._dealt = before

    def _rows_at(self, position: int, count: int) -> list[Row]:
        """Fewer than `count` at the end of a pass. Each pass over training rows has its order."""
        epoch, start = divmod(position, len(self))
        if self.evaluation_mode:
            return self._test[start : start + count]
        if self._order[0] != epoch:
            self._order = (epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self)))
        return [self._train[i] for i in self._order[1][start : start + count]]

    def _batch(self, rows: Sequence[Row]) -> Any:
        raise NotImplementedError


class ReasoningGym(Gym):
    """Rows of `question` and `answer`, marked by `reward_fn(completion, answer, question)`.

    Prompts always carry their `text`, which is what `return_raw_completions` asks for.
    """

    _prompt, _optional = "question", ("answer",)

    def __init__(
        self,
        train_dataset: Any,
        test_dataset: Any,
        tokenizer: Any,
        reward_fn: Reward,
        conversation_template: Sequence[Mapping[str, str]] | str | None = None,
        data_batch_size_per_gpu: int = 8,
        accelerator: None = None,
        max_context_length: int | None = None,
        seed: int = 42,
        *,
        columns: Mapping[str, str] | None = None,
        chat: bool = True,
        min_completion_length: int | None = None,
        return_raw_completions: bool = True,
    ) -> None:
        self.reward_fn = load_reward(reward_fn)
        rest = (data_batch_size_per_gpu, accelerator, max_context_length, seed, columns)
        form = Chat(tokenizer, conversation_template, chat)
        super().__init__(train_dataset, test_dataset, form, *rest, min_completion_length)
        if "answer" not in self._train[0].values:
            _log.warning(
                "The data has no `answer` column, so the reward gets None. If it has another name, "
                'give columns={"answer": "NAME"} or --columns answer=NAME.'
            )

    def step(self, completion_ids: Sequence[Tensor]) -> tuple[list[dict[str, Any]], Tensor]:
        """Takes what `get_action` gave. Returns the next prompts, and [prompts, group] rewards."""
        if self._dealt is None:
            raise UsageError("Call reset() before step().")
        rewards = self._mark(self._dealt, completion_ids)[1]
        return self.reset(), rewards

    def _batch(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [
            {
                "input_ids": torch.from_numpy(row.prompt).long()[None],
                "attention_mask": torch.ones((1, len(row.prompt)), dtype=torch.int64),
                "text": row.text,
                "eos_token_id": self.tokenizer.eos_token_id,
                "max_context_length": self.max_context_length,
            }
            for row in rows
        ]

    def _mark(
        self, rows: Sequence[Row], groups: Sequence[Tensor]
    ) -> tuple[list[list[str]], Tensor]:
        if len(groups) != len(rows):
            raise UsageError(f"There are completions for {len(groups)} of {len(rows)} prompts.")
        texts = []
        for row, group in zip(rows, groups, strict=True):
            tokens, length = np.atleast_2d(torch.as_tensor(group).cpu().numpy()), len(row.prompt)
            if tokens.shape[1] < length or (tokens[:, :length] != row.prompt).any():
                raise UsageError(f"The completions for {row.where} do not begin with its prompt.")
            texts.append([self._chat.decode(completion) for completion in tokens[:, length:]])
        rewards = [
            [reward_of(self.reward_fn, text, row) for text in group]
            for row, group in zip(rows, texts, strict=True)
        ]
        return texts, torch.tensor(rewards, dtype=torch.float64)


class _ResponseGym(Gym):
    """Text is used as it is, or with `chat` as a user's message and the assistant's reply."""

    _prefixes: ClassVar[tuple[str, ...]]

    def step(self, completions: None = None) -> dict[str, Any]:
        """The next batch."""
        return self.reset()

    def _batch(self, rows: Sequence[Row]) -> dict[str, Any]:
        batch: dict[str, Any] = {
            "prompt": [row.text for row in rows],
            "prompt_lengths": [len(row.prompt) for row in rows],
        }
        for i, prefix in enumerate(self._prefixes):
            ids = [torch.from_numpy(np.append(row.prompt, row.responses[i])).long() for row in rows]
            batch[f"{prefix}input_ids"] = pad_sequence(ids, True, self._pad)
            batch[f"{prefix}attention_mask"] = pad_sequence(list(map(torch.ones_like, ids)), True)
        return batch


class PreferenceGym(_ResponseGym):
    """Rows of `prompt`, `chosen` and `rejected`."""

    _responses, _prefixes = ("chosen", "rejected"), ("chosen_", "rejected_")

    def __init__(
        self,
        train_dataset: Any,
        test_dataset: Any,
        tokenizer: Any,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        *,
        accelerator: None = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool = False,
        conversation_template: Sequence[Mapping[str, str]] | str | None = None,
        min_completion_length: int | None = None,
    ) -> None:
        rest = (data_batch_size_per_gpu, accelerator, max_context_length, seed, columns)
        form = Chat(tokenizer, conversation_template, chat)
        super().__init__(train_dataset, test_dataset, form, *rest, min_completion_length)


class SFTGym(_ResponseGym):
    """Rows of `prompt` and `target`. Only the target's tokens are learned."""

    _responses, _prefixes = ("target",), ("",)

    def __init__(
        self,
        train_dataset: Any,
        test_dataset: Any,
        tokenizer: Any,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        response_column: str = "target",
        *,
        accelerator: None = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool = False,
        conversation_template: Sequence[Mapping[str, str]] | str | None = None,
        min_completion_length: int | None = None,
    ) -> None:
        if response_column != "target":
            columns = {"target": response_column, **(columns or {})}
        rest = (data_batch_size_per_gpu, accelerator, max_context_length, seed, columns)
        form = Chat(tokenizer, conversation_template, chat)
        super().__init__(train_dataset, test_dataset, form, *rest, min_completion_length)
