"""What every gym does: it deals training rows in passes, and keeps held-out rows apart."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from agilerl.plugin_api import Ranks, integer
from agilerl_llm.data.chat import Chat
from agilerl_llm.data.conversation import Bridge
from agilerl_llm.data.rows import Row, fingerprint


class Game(Protocol):
    """One episode, in tokens. A question with a reward function is a game of one turn."""

    prompt: np.ndarray
    opening: str
    transcript: str
    """The prompt as text, and all that came after it."""

    def step(self, completion: np.ndarray) -> tuple[float, Bridge | None]:
        """The reward, and unless that was the last turn, what leads to the next one."""


class Gym:
    """With an `accelerator`, each process is dealt its own part of a batch."""

    name: str
    _train: Sequence[Row]
    _test: Sequence[Row]

    def __init__(
        self, chat: Chat, batch_size: int, accelerator: Any, limit: int | None, seed: int
    ) -> None:
        self.tokenizer, self._chat, self._pad = chat.tokenizer, chat, chat.padding()
        self.data_batch_size_per_gpu = integer("data_batch_size_per_gpu", batch_size)
        self.max_context_length = None if limit is None else integer("max_context_length", limit, 2)
        self._ranks, self._seed = Ranks(accelerator), integer("seed", seed, low=0)
        self.evaluation_mode = False
        self._position, self._start = 0, 0
        """Rows dealt so far over all passes, and the same before the batch that is out."""
        self._dealt: Sequence[Row] | None = None
        self._order = (-1, np.empty(0, int))

    def __len__(self) -> int:
        return len(self._test if self.evaluation_mode else self._train)

    @property
    def num_epochs(self) -> int:
        """Passes that were complete when the present batch was dealt."""
        return self._start // len(self)

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Deal held-out rows, from the first. Afterwards training goes on where it was."""
        before = self.evaluation_mode, self._position, self._start, self._dealt
        self.evaluation_mode, self._position, self._start, self._dealt = True, 0, 0, None
        try:
            yield
        finally:
            self.evaluation_mode, self._position, self._start, self._dealt = before

    @property
    def _referee(self) -> "Gym | None":
        """The gym whose games score an agent. Without one, the agent scores held-out rows."""
        return None

    def _deal(self, ranks: Ranks) -> list[Row]:
        """The next batch, for all of these processes together."""
        self._start = self._position
        rows = self._rows_at(self._start, self.data_batch_size_per_gpu * ranks.count)
        self._position = self._start + len(rows)
        return rows

    def _rows_at(self, position: int, count: int) -> list[Row]:
        """Fewer than `count` at the end of a pass. Each pass over training rows has its order."""
        epoch, start = divmod(position, len(self))
        if self.evaluation_mode:
            return list(self._test[start : start + count])
        if self._order[0] != epoch:
            self._order = (epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self)))
        return [self._train[i] for i in self._order[1][start : start + count]]

    def _known_rows(self) -> list[Row]:
        """Those whose tokens can be checked before training."""
        return [*self._train, *self._test]

    def _fingerprint(self) -> str:
        return f"{self._seed} {fingerprint([*self._train, *self._test])}"

    def _batch(self, rows: Sequence[Row]) -> Any:
        raise NotImplementedError

    def _game(self, row: Row) -> contextlib.AbstractContextManager[Game]:
        raise NotImplementedError

    def close(self) -> None:
        """Close the environments that it holds, if any. It makes new ones when it needs them."""
