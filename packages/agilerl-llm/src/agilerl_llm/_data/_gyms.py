"""Datasets as environments."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agilerl.plugin_api import UsageError, integer
from agilerl_llm._data._chat import Chat
from agilerl_llm._data._dealing import Game, Gym
from agilerl_llm._data._rewards import Reward, load_reward, reward_of
from agilerl_llm._data._rows import Row, encode, scattered
from agilerl_llm._data._tables import Table, read_splits

_log = logging.getLogger("agilerl")


class TableGym(Gym):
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
        }
        for i, prefix in enumerate(self._prefixes):
            ids = [np.append(row.prompt, row.responses[i]).astype(np.int64) for row in rows]
            batch[f"{prefix}input_ids"] = stacked(ids, self._pad)
            batch[f"{prefix}attention_mask"] = stacked(list(map(np.ones_like, ids)))
        return batch


def stacked(rows: Sequence[np.ndarray], fill: int = 0) -> Tensor:
    """A process may be dealt no rows at the end of a pass."""
    tensors = list(map(torch.from_numpy, rows))
    return pad_sequence(tensors, True, fill) if rows else torch.zeros((0, 1), dtype=torch.int64)


class PreferenceGym(ResponseGym):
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
        accelerator: Any = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool = False,
        conversation_template: Sequence[Mapping[str, str]] | str | None = None,
        min_completion_length: int | None = None,
    ) -> None:
        rest = (data_batch_size_per_gpu, accelerator, max_context_length, seed, columns)
        form = Chat(tokenizer, conversation_template, chat)
        super().__init__(train_dataset, test_dataset, form, *rest, min_completion_length)


class SFTGym(ResponseGym):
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
        form = Chat(tokenizer, conversation_template, chat)
        super().__init__(train_dataset, test_dataset, form, *rest, min_completion_length)
