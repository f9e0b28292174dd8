"""Datasets as environments."""

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agilerl.plugin_api import UsageError, integer
from agilerl_llm.data.chat import Chat
from agilerl_llm.data.columns import MissingColumn
from agilerl_llm.data.dealing import Game, Gym
from agilerl_llm.data.held_out import announce_copies, scattered, without_copies
from agilerl_llm.data.messages import (
    OPTION_COLUMNS,
    SYSTEM,
    messages_in,
    with_system,
    without_other_tools,
    without_padding,
)
from agilerl_llm.data.rewards import Reward, load_reward, reward_of
from agilerl_llm.data.rows import Row, encode, has_answer
from agilerl_llm.data.tables import Table, read_splits
from agilerl_llm.data.transcript import Transcript

_log = logging.getLogger("agilerl")
_CONVERSATIONS = ("messages", "conversations")


class TableGym(Gym):
    """A dataset is a `Dataset`, a list of dicts, a file or a hub id. `columns` maps our names for
    its columns to its own. A row is dropped, and counted in `dropped`, if its prompt leaves less
    than `min_completion_length` (by default 1) of `max_context_length` tokens.
    """

    _prompt: ClassVar[str] = "prompt"
    _responses: ClassVar[tuple[str, ...]] = ()
    _optional: ClassVar[tuple[str, ...]] = ()
    _other_names: ClassVar[tuple[Mapping[str, str], ...]] = ()
    """The `columns` of other usual layouts, which are tried if a column is missing."""

    def __init__(
        self,
        train_dataset: Any,
        test_dataset: Any,
        chat: Chat,
        batch_size: int,
        accelerator: Any,
        limit: int | None,
        seed: int,
        columns: Mapping[str, str] | None,
        room: int | None,
    ) -> None:
        super().__init__(chat, batch_size, accelerator, limit, seed)
        self._room = integer("min_completion_length", room or 1)
        train = self._read(train_dataset, columns, "the training data")[0]
        whole, own = self._read(test_dataset, columns, "the held-out data")
        test, same = own or whole, (own or whole) is train
        if "answer" in train.rows[0] and "answer" not in test.rows[0]:
            raise UsageError(f"{test.name} has no `answer` column, though {train.name} has.")
        if chat.uses("answer") and "answer" not in train.rows[0]:
            raise UsageError(f"The template uses {{answer}}, but {train.name} gives none.")
        given = len(train) + len(test)
        if not isinstance(test_dataset, Table):  # a run has kept its tables apart already
            test = without_copies(train, test, self._prompt)
        elif not same:
            announce_copies(train, test, self._prompt)
        self._answered = chat.version > 1 and any(map(has_answer, train.rows))
        self._train = self._encode(train, "the held-out data" if same else "the training data")
        held_out = self._train if same else self._encode(test, "the held-out data")
        if chat.version > 1:  # conversations with one opening are mixed too
            held_out = [held_out[i] for i in scattered(row.text.encode() for row in held_out)]
        # Mixed, so that the first few of a sorted file stand for all of it.
        self._test = [held_out[i] for i in scattered(row.prompt.tobytes() for row in held_out)]
        self.name = train.name
        self.dropped = given - len(self._train) - len(self._test)

    @classmethod
    def _read(
        cls,
        source: Any,
        columns: Mapping[str, str] | None,
        name: str,
        subset: str | None = None,
        version: int = Chat.version,
    ) -> tuple[Table, Table | None]:
        if isinstance(source, Table):
            return source, None
        read = functools.partial(
            read_splits, source, (cls._prompt, *cls._responses), subset=subset, name=name
        )
        if version == 1:
            return read(cls._optional, columns=columns, every_row=True)
        optional = (*cls._optional, *OPTION_COLUMNS)
        try:
            train, test = read(optional, columns=columns)
        except MissingColumn as missing:
            for names in cls._other_names:
                with contextlib.suppress(MissingColumn):
                    others = {k: (columns or {}).get(v, v) for k, v in names.items()}
                    train, test = read((*optional, SYSTEM), columns=others | dict(columns or {}))
                    said = messages_in(train.rows[0][cls._prompt], "A conversation") or []
                    if any(message["role"] == "user" for message in said):
                        break
            else:
                raise missing from None
            talks = (cls._prompt, *cls._responses)
            train, test = with_system(train, talks), test and with_system(test, talks)
        train = without_other_tools(without_padding(train))
        return train, test and without_other_tools(without_padding(test))

    def _encode(self, table: Table, role: str) -> list[Row]:
        if self._chat.version > 1 and "answer" in table.rows[0]:
            rows = [row if has_answer(row) else row | {"answer": None} for row in table.rows]
            table = replace(table, rows=rows)
        limits = self.max_context_length, self._room
        return encode(
            table, self._chat, self._prompt, self._responses, *limits, role, self._answered
        )

    def reset(self, reset_dataloaders: bool = False) -> Any:
        """The next batch, or with `reset_dataloaders` the very first."""
        if reset_dataloaders:
            self._position = 0
        rows = self._deal(self._ranks)
        self._dealt = rows[self._ranks.span(len(rows))]
        return self._batch(self._dealt)


class ReasoningGym(TableGym):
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
        accelerator: Any = None,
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
        form = Chat.of(tokenizer, conversation_template, chat)
        super().__init__(train_dataset, test_dataset, form, *rest, min_completion_length)
        if not any(has_answer(row.values) for row in self._train):
            _log.warning(
                "The data has no `answer`, so the reward gets None. If it has another name, "
                'give columns={"answer": "NAME"} or --columns answer=NAME.'
            )

    def step(self, completion_ids: Sequence[Tensor]) -> tuple[list[dict[str, Any]], Tensor]:
        """Takes what `get_action` gave. Returns the next prompts, and [prompts, group] rewards."""
        if self._dealt is None:
            raise UsageError("Call reset() before step().")
        if len(completion_ids) != len(self._dealt):
            counts = f"{len(completion_ids)} of {len(self._dealt)}"
            raise UsageError(f"There are completions for {counts} prompts.")
        rewards = list(map(self._mark, self._dealt, completion_ids))
        return self.reset(), torch.tensor(rewards, dtype=torch.float64)

    @property
    def _referee(self) -> Gym:
        return self

    def _batch(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [
            {
                "input_ids": torch.from_numpy(row.prompt).long()[None],
                "attention_mask": torch.ones((1, len(row.prompt)), dtype=torch.int64),
                "text": row.text,
                "eos_token_id": self.tokenizer.eos_token_id,
                "max_context_length": self.max_context_length,
                "chat": self._chat,
            }
            for row in rows
        ]

    def _game(self, row: Row) -> contextlib.AbstractContextManager[Game]:
        return contextlib.nullcontext(_Question(self, row))

    def _mark(self, row: Row, group: Tensor) -> list[float]:
        tokens, length = np.atleast_2d(torch.as_tensor(group).cpu().numpy()), len(row.prompt)
        if tokens.shape[1] < length or (tokens[:, :length] != row.prompt).any():
            raise UsageError(f"The completions for {row.where} do not begin with its prompt.")
        return [_Question(self, row).step(completion)[0] for completion in tokens[:, length:]]


class _Question:
    def __init__(self, gym: ReasoningGym, row: Row) -> None:
        self._gym, self._row = gym, row
        self.prompt, self.opening, self.transcript = row.prompt, row.text, ""

    def step(self, completion: np.ndarray) -> tuple[float, None]:
        self.transcript = self._gym._chat.decode(completion)
        return reward_of(self._gym.reward_fn, self.transcript, self._row), None


class ResponseGym(TableGym):
    """Text is used as it is, or with `chat` as a user's message and the assistant's reply."""

    _prefixes: ClassVar[tuple[str, ...]]

    def step(self, completions: None = None) -> dict[str, Any]:
        """The next batch."""
        return self.reset()

    def _batch(self, rows: Sequence[Row]) -> dict[str, Any]:
        batch: dict[str, Any] = {
            "prompt": [row.text for row in rows],
            "prompt_lengths": [len(row.prompt) for row in rows],
            "chat": self._chat,
        }
        for i, prefix in enumerate(self._prefixes):
            tensors = self._tensors([row.responses[i] for row in rows])
            batch |= {prefix + name: tensor for name, tensor in tensors.items()}
        return batch

    def _tensors(self, transcripts: Sequence[Transcript]) -> dict[str, Tensor]:
        ids = [transcript.tokens.astype(np.int64) for transcript in transcripts]
        marks = stacked([transcript.marks[1:] for transcript in transcripts])
        return {
            "input_ids": stacked(ids, self._pad),
            "attention_mask": stacked(list(map(np.ones_like, ids))),
            "action_mask": marks if (marks < 0).any() else marks.bool(),
        }


def stacked(rows: Sequence[np.ndarray], fill: int = 0) -> Tensor:
    """A process may be dealt no rows at the end of a pass."""
    tensors = list(map(torch.from_numpy, rows))
    return pad_sequence(tensors, True, fill) if rows else torch.zeros((0, 1), dtype=torch.int64)


class PreferenceGym(ResponseGym):
    """Rows of `prompt`, `chosen` and `rejected`."""

    _responses, _prefixes = ("chosen", "rejected"), ("chosen_", "rejected_")
    _other_names = ({"prompt": "chosen", "chosen": "chosen"},)

    def __init__(
        self,
        train_dataset: Any,
        test_dataset: Any,
        tokenizer: Any,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        *,
        accelerator: Any = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool = False,
        conversation_template: Sequence[Mapping[str, str]] | str | None = None,
        min_completion_length: int | None = None,
    ) -> None:
        rest = (data_batch_size_per_gpu, accelerator, max_context_length, seed, columns)
        form = Chat.of(tokenizer, conversation_template, chat)
        super().__init__(train_dataset, test_dataset, form, *rest, min_completion_length)


class SFTGym(ResponseGym):
    """Rows of `prompt` and `target`, or of `messages`. The target's tokens are learned, or those of
    every turn of the assistant.
    """

    _responses, _prefixes = ("target",), ("",)
    _other_names = tuple(dict.fromkeys(("prompt", "target"), n) for n in _CONVERSATIONS)

    def __init__(
        self,
        train_dataset: Any,
        test_dataset: Any,
        tokenizer: Any,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        response_column: str = "target",
        *,
        accelerator: Any = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool = False,
        conversation_template: Sequence[Mapping[str, str]] | str | None = None,
        min_completion_length: int | None = None,
    ) -> None:
        if response_column != "target":
            columns = {"target": response_column, **(columns or {})}
        rest = (data_batch_size_per_gpu, accelerator, max_context_length, seed, columns)
        form = Chat.of(tokenizer, conversation_template, chat)
        super().__init__(train_dataset, test_dataset, form, *rest, min_completion_length)
