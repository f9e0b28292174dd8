"""Data loaders: they serve training rows in shuffled epochs, and keep held-out rows apart."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from agilerl.plugin_api import UsageError, integer
from agilerl_llm.batch import DatasetBatch, Sample
from agilerl_llm.data.episodes import Episode, PromptEpisode, ToolUse
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.layouts import EXAMPLES, PREFERENCES, PROMPTS, Layout, read_layout
from agilerl_llm.data.messages import Message
from agilerl_llm.data.rewards import Rewards
from agilerl_llm.data.rows import (
    NoUsableRow,
    Row,
    encode_rows,
    fingerprint,
    has_answer,
    hash_order,
    warn_of_overlap,
    without_copies,
)
from agilerl_llm.data.streams import Records, RowStream, Stream
from agilerl_llm.data.tables import Table, read_splits
from agilerl_llm.data.tools import Toolbox
from agilerl_llm.data.transcript import Transcript

_log = logging.getLogger("agilerl")


class DataLoader:
    """It has no position of its own: a batch depends only on the seed and on where it starts."""

    public_name: ClassVar[str]
    """The class under which the manual shows it."""
    name: str
    train_rows: Sequence[Row]
    test_rows: Sequence[Row]
    stream: RowStream | None = None
    """If there is one, `train_rows` are only its first."""
    rewards: Rewards | None = None
    """What judges its episodes once they have ended, if anything does."""
    instances: int | None = None
    """The most episodes that may be under way at once."""

    def __init__(self, format: ChatFormat, max_context_length: int | None, seed: int) -> None:
        self.format, self.pad_token_id = format, format.pad_token_id()
        self.seed = integer("seed", seed, low=0)
        self.max_context_length = max_context_length
        if max_context_length is not None:
            self.max_context_length = integer("max_context_length", max_context_length, 2)
        self._epoch, self._order = -1, np.empty(0, int)

    @property
    def scoring_env(self) -> "DataLoader | None":
        """Whose episodes score an agent. Without one, the agent scores `test_rows` itself."""
        return None

    def rows_at(self, position: int, count: int) -> list[Row]:
        """`position` counts rows over all epochs. An epoch's last batch may be shorter."""
        if self.stream:
            return self.stream.rows_at(position, count)
        epoch, start = divmod(position, len(self.train_rows))
        if epoch != self._epoch:
            rng = np.random.default_rng([self.seed, epoch])
            self._epoch, self._order = epoch, rng.permutation(len(self.train_rows))
        return [self.train_rows[i] for i in self._order[start : start + count]]

    def epoch_at(self, position: int) -> int:
        if self.stream:
            return self.stream.bookmark(position).epoch
        return position // len(self.train_rows)

    def known_rows(self) -> list[Row]:
        """Those whose tokens can be checked before training."""
        return [*self.train_rows, *self.test_rows]

    def fingerprint(self) -> str:
        return f"{self.seed} {fingerprint([*self.train_rows, *self.test_rows])}"

    def batch(self, rows: Sequence[Row], limit: int | None) -> DatasetBatch:
        """For a loader of responses. `limit` is the most tokens that the model takes."""
        raise NotImplementedError

    def episode(self, row: Row) -> contextlib.AbstractContextManager[Episode]:
        """For a loader of rewards."""
        raise NotImplementedError

    def close(self) -> None:
        """Close the environments that it holds, if any. It makes new ones when it needs them."""


class TableLoader(DataLoader):
    """A dataset is a `Dataset`, a list of dicts, a file or a hub id. `columns` maps our names for
    its columns to its own. A row is dropped, and counted in `dropped`, if its prompt leaves less
    than `min_completion_length` (by default 1) of `max_context_length` tokens.
    """

    prompt_column: ClassVar[str] = "prompt"
    response_columns: ClassVar[tuple[str, ...]] = ()
    optional_columns: ClassVar[tuple[str, ...]] = ()
    layouts: ClassVar[Sequence[Layout]]
    streams: ClassVar[bool] = True
    """Whether it can do without having all rows at once."""

    def __init__(
        self,
        train_dataset: object,
        test_dataset: object,
        format: ChatFormat,
        max_context_length: int | None,
        seed: int,
        columns: Mapping[str, str] | None = None,
        min_completion_length: int | None = None,
        *,
        tool_schemas: Sequence[Message] = (),
    ) -> None:
        super().__init__(format, max_context_length, seed)
        self.tool_schemas = list(tool_schemas)
        self._min_completion_length = integer("min_completion_length", min_completion_length or 1)
        uses = (
            (self.rewards.read_columns, self.rewards.take_lists) if self.rewards else (False, False)
        )
        read = functools.partial(self.read, every_column=uses[0], prompt_first=uses[1])
        train = read(train_dataset, columns, "the training data")[0]
        whole, test_split = read(test_dataset, columns, "the held-out data")
        test = test_split or whole
        same = test is train
        if "answer" in train.rows[0] and "answer" not in test.rows[0]:
            raise UsageError(f"{test.name} has no `answer` column, though {train.name} has.")
        if format.uses("answer") and "answer" not in train.rows[0]:
            raise UsageError(f"The template uses {{answer}}, but {train.name} gives none.")
        given = len(train) + len(test)
        if not isinstance(test_dataset, Table):  # a run has removed the overlap already
            test = without_copies(train, test, self.prompt_column)
        elif not same:
            warn_of_overlap(train, test, self.prompt_column)
        is_answered = any(map(has_answer, train.rows)) and not (
            self.rewards and self.rewards.need_columns
        )
        self._needs_answer = format.version > 1 and is_answered
        self.train_rows = self._encode(train, "the held-out data" if same else "the training data")
        held_out = self.train_rows if same else self._encode(test, "the held-out data")
        if format.version > 1:  # conversations with one opening are shuffled too
            held_out = [held_out[i] for i in hash_order(row.text.encode() for row in held_out)]
        # Shuffled, so that the first few rows of a sorted file stand for all of it.
        self.test_rows = [held_out[i] for i in hash_order(row.prompt.tobytes() for row in held_out)]
        self.name = train.name
        self.dropped = given - len(self.train_rows) - len(self.test_rows)

    @classmethod
    def read(
        cls,
        source: object,
        columns: Mapping[str, str] | None,
        name: str,
        subset: str | None = None,
        version: int = ChatFormat.version,
        every_column: bool = False,
        prompt_first: bool = False,
    ) -> tuple[Table, Table | None]:
        """The training table, and the held-out one if the source has its own."""
        if isinstance(source, Table):
            return source, None
        optional = cls.optional_columns
        if version > 1:
            return read_layout(
                source, cls.layouts, optional, columns, name, subset, every_column, prompt_first
            )
        required = (cls.prompt_column, *cls.response_columns)
        return read_splits(
            source, required, optional, columns=columns, subset=subset, name=name, every_row=True
        )

    def go_on_with(self, stream: Stream, read: Callable[[Records, int], Table]) -> None:
        """Its training rows came from that stream's first chunk. `read` gives a further one's."""

        def encode(records: Records, start: int) -> list[Row]:
            with contextlib.suppress(NoUsableRow):
                table = read(records, start)
                return self._encode(table, "the training data") if table else []
            _log.warning("None of the rows from %d on in %s fit.", start + 1, stream.name)
            return []

        self.stream = RowStream(stream, encode, list(self.train_rows), self.seed)

    def _encode(self, table: Table, role: str) -> list[Row]:
        if self.tool_schemas:
            table = replace(table, rows=[row | {"tools": self.tool_schemas} for row in table.rows])
        if self.format.version > 1 and "answer" in table.rows[0]:
            rows = [row if has_answer(row) else row | {"answer": None} for row in table.rows]
            table = replace(table, rows=rows)
        columns = self.prompt_column, self.response_columns
        limits = self.max_context_length, self._min_completion_length
        return encode_rows(table, self.format, *columns, *limits, role, self._needs_answer)

    def batch(self, rows: Sequence[Row], limit: int | None) -> DatasetBatch:
        return response_batch([row.responses for row in rows], limit)


def response_batch(rows: Sequence[Sequence[Transcript]], limit: int | None) -> DatasetBatch:
    """Each row's responses in turn, cut at `limit`. Rows that this leaves empty are dropped."""
    samples, dropped, cut = [], 0, 0
    for responses in rows:
        kept = [response.cut(limit) for response in responses]
        if all(response.learned for response in kept):
            samples += [Sample.of_mask(response.tokens, response.marks[1:]) for response in kept]
            cut += any(a is not b for a, b in zip(kept, responses, strict=True))
        else:
            dropped += 1
    if not samples:
        raise UsageError(f"No row of the batch has a response within the limit of {limit} tokens.")
    if dropped:
        _log.warning("Dropped %d rows of a batch: no response within %s tokens.", dropped, limit)
    if cut:
        _log.warning("Cut %d rows of a batch to the limit of %d tokens.", cut, limit)
    return DatasetBatch(samples)


class SFTLoader(TableLoader):
    """Rows of `prompt` and `target`, or of `messages`. The target's tokens are learned, or those of
    every turn of the assistant.
    """

    public_name = "SFTGym"
    response_columns = ("target",)
    layouts = EXAMPLES


class PreferenceLoader(TableLoader):
    """Rows of `prompt`, `chosen` and `rejected`."""

    public_name = "PreferenceGym"
    response_columns = ("chosen", "rejected")
    layouts = PREFERENCES


class PromptLoader(TableLoader):
    """Rows of `question` and `answer`, scored by `reward_fn(completion, answer, question)`."""

    public_name = "ReasoningGym"
    prompt_column, optional_columns, layouts = "question", ("answer",), PROMPTS
    rewards: Rewards

    def __init__(
        self,
        train_dataset: object,
        test_dataset: object,
        format: ChatFormat,
        max_context_length: int | None,
        seed: int,
        columns: Mapping[str, str] | None = None,
        min_completion_length: int | None = None,
        *,
        rewards: Rewards,
        toolbox: Toolbox | None = None,
        max_turns: int | None = None,
    ) -> None:
        self.rewards = rewards
        self._tools = ToolUse(toolbox, format, max_turns) if toolbox else None
        options = (max_context_length, seed, columns, min_completion_length)
        schemas = toolbox.schemas if toolbox else ()
        super().__init__(train_dataset, test_dataset, format, *options, tool_schemas=schemas)
        for row in (self.train_rows[0], self.test_rows[0]):
            rewards.check_columns(row, ["environments"] * bool(toolbox and toolbox.has_environment))
        if not rewards.need_columns and not any(has_answer(row.values) for row in self.train_rows):
            _log.warning(
                "The data has no `answer`, so the reward gets None. If it has another name, "
                'give columns={"answer": "NAME"} or --columns answer=NAME.'
            )

    @property
    def scoring_env(self) -> DataLoader:
        return self

    def check_tools(self) -> None:
        """Once the format knows where the model ends its turns."""
        if self._tools and self.tool_schemas:
            self._tools.parser(self.train_rows[0])

    @contextlib.contextmanager
    def episode(self, row: Row) -> Iterator[PromptEpisode]:
        tools = self._tools
        with tools.toolbox.environment() if tools else contextlib.nullcontext() as environment:
            yield PromptEpisode(row, self.format, tools, environment)

    def close(self) -> None:
        if self._tools:
            self._tools.toolbox.close()
