"""Data loaders: they serve training rows in shuffled epochs, and keep held-out rows apart."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from agilerl.plugin_api import UsageError, integer
from agilerl_llm.batch import DatasetBatch, RolloutBatch, Sample, Tokens
from agilerl_llm.data.formats import ChatFormat, DialogueFormat, DialogueText, NextPrompt, Values
from agilerl_llm.data.messages import (
    OPTION_COLUMNS,
    SYSTEM,
    Messages,
    as_messages,
    messages_in,
    parsed,
    with_system,
    without_other_tools,
    without_padding,
)
from agilerl_llm.data.rewards import NOT_A_NUMBER, RewardFn, as_reward, compute_reward
from agilerl_llm.data.rows import (
    ENCODED_AT_ONCE,
    Row,
    encode_rows,
    fingerprint,
    has_answer,
    hash_order,
    warn_of_dropped,
    warn_of_overlap,
    without_copies,
)
from agilerl_llm.data.tables import MissingColumn, Table, read_splits
from agilerl_llm.data.transcript import Transcript
from agilerl_llm.data.user_code import brief

_log = logging.getLogger("agilerl")


class Episode(Protocol):
    """An environment's episode, in tokens. A prompt with a reward function has one turn."""

    prompt: Tokens
    prompt_text: str
    transcript: str
    """All that came after the prompt, as text."""

    def step(self, completion: Tokens) -> tuple[float, NextPrompt | None]:
        """The reward, and unless that was the last turn, the prompt for the next one."""


class DataLoader:
    """It has no position of its own: a batch depends only on the seed and on where it starts."""

    public_name: ClassVar[str]
    """The class under which the manual shows it."""
    name: str
    train_rows: Sequence[Row]
    test_rows: Sequence[Row]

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
        epoch, start = divmod(position, len(self.train_rows))
        if epoch != self._epoch:
            rng = np.random.default_rng([self.seed, epoch])
            self._epoch, self._order = epoch, rng.permutation(len(self.train_rows))
        return [self.train_rows[i] for i in self._order[start : start + count]]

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
    other_layouts: ClassVar[tuple[Mapping[str, str], ...]] = ()
    """The `columns` of other usual layouts, which are tried if a column is missing."""

    def __init__(
        self,
        train_dataset: object,
        test_dataset: object,
        format: ChatFormat,
        max_context_length: int | None,
        seed: int,
        columns: Mapping[str, str] | None = None,
        min_completion_length: int | None = None,
    ) -> None:
        super().__init__(format, max_context_length, seed)
        self._min_completion_length = integer("min_completion_length", min_completion_length or 1)
        train = self.read(train_dataset, columns, "the training data")[0]
        whole, test_split = self.read(test_dataset, columns, "the held-out data")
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
        self._needs_answer = format.version > 1 and any(map(has_answer, train.rows))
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
    ) -> tuple[Table, Table | None]:
        """The training table, and the held-out one if the source has its own."""
        if isinstance(source, Table):
            return source, None
        read = functools.partial(
            read_splits,
            source,
            (cls.prompt_column, *cls.response_columns),
            subset=subset,
            name=name,
        )
        if version == 1:
            return read(cls.optional_columns, columns=columns, every_row=True)
        optional = (*cls.optional_columns, *OPTION_COLUMNS)
        try:
            train, test = read(optional, columns=columns)
        except MissingColumn as missing:
            for names in cls.other_layouts:
                with contextlib.suppress(MissingColumn):
                    others = {k: (columns or {}).get(v, v) for k, v in names.items()}
                    train, test = read((*optional, SYSTEM), columns=others | dict(columns or {}))
                    messages = messages_in(train.rows[0][cls.prompt_column], "A conversation") or []
                    if any(message["role"] == "user" for message in messages):
                        break
            else:
                raise missing from None
            conversations = (cls.prompt_column, *cls.response_columns)
            train = with_system(train, conversations)
            test = test and with_system(test, conversations)
        train = without_other_tools(without_padding(train))
        return train, test and without_other_tools(without_padding(test))

    def _encode(self, table: Table, role: str) -> list[Row]:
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
    other_layouts = tuple({"prompt": n, "target": n} for n in ("messages", "conversations"))


class PreferenceLoader(TableLoader):
    """Rows of `prompt`, `chosen` and `rejected`."""

    public_name = "PreferenceGym"
    response_columns = ("chosen", "rejected")
    other_layouts = ({"prompt": "chosen", "chosen": "chosen"},)


class PromptLoader(TableLoader):
    """Rows of `question` and `answer`, scored by `reward_fn(completion, answer, question)`."""

    public_name = "ReasoningGym"
    prompt_column, optional_columns = "question", ("answer",)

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
        reward_fn: RewardFn,
    ) -> None:
        self.reward_fn = reward_fn
        options = (max_context_length, seed, columns, min_completion_length)
        super().__init__(train_dataset, test_dataset, format, *options)
        if not any(has_answer(row.values) for row in self.train_rows):
            _log.warning(
                "The data has no `answer`, so the reward gets None. If it has another name, "
                'give columns={"answer": "NAME"} or --columns answer=NAME.'
            )

    @property
    def scoring_env(self) -> DataLoader:
        return self

    def episode(self, row: Row) -> contextlib.AbstractContextManager[Episode]:
        return contextlib.nullcontext(_SingleTurn(self, row))


class _SingleTurn:
    def __init__(self, data: PromptLoader, row: Row) -> None:
        self._data, self._row = data, row
        self.prompt, self.prompt_text, self.transcript = row.prompt, row.text, ""

    def step(self, completion: Tokens) -> tuple[float, None]:
        self.transcript = self._data.format.decode(completion)
        return compute_reward(self._data.reward_fn, self.transcript, self._row), None


@dataclass(frozen=True)
class _Dialogue:
    where: str
    messages: Messages
    text: DialogueText
    message_rewards: list[float]
    reward: float
    scored: bool
    """Whether any reward was given."""


class DialogueLoader(TableLoader):
    """Rows of `messages`. The row's `reward` goes to the assistant's last turn, and a message's own
    `reward` to the latest turn so far. A dialogue over `max_context_length` is dropped.

    An agent's score is its return in `env`, which replaces `test_dataset`. Without one, it is the
    agent's log-probability per token of the held-out dialogues that did at least as well as their
    mean.
    """

    public_name = "DialogueGym"
    prompt_column, optional_columns = "messages", ("reward",)
    format: DialogueFormat

    def __init__(
        self,
        train_dataset: object,
        test_dataset: object,
        format: ChatFormat,
        max_context_length: int | None,
        seed: int,
        columns: Mapping[str, str] | None = None,
        *,
        env: DataLoader | None = None,
    ) -> None:
        self._env = env
        if env is None:
            super().__init__(train_dataset, test_dataset, format, max_context_length, seed, columns)
            returns = _returns(self.test_rows)
            least = min(returns.mean(), returns.max())  # a mean of equals can round upwards
            self.test_rows = list(itertools.compress(self.test_rows, returns >= least))
        else:
            if env.format != format:
                raise UsageError("The dialogues and env need the same chat setting and template.")
            table = self.read(train_dataset, columns, "the training data")[0]
            super().__init__(table, table, format, max_context_length, seed, columns)
            self.test_rows, self.dropped = env.test_rows, len(table) - len(self.train_rows)
        returns = _returns(self.train_rows)
        self.return_mean = float(returns.mean())
        self.return_std = float((returns - returns[0]).std())  # exactly 0 if they are equal

    @property
    def scoring_env(self) -> DataLoader | None:
        return self._env

    def _encode(self, table: Table, role: str) -> list[Row]:
        rows, dropped, limit = list[Row](), {}, self.max_context_length or math.inf
        unscored = []
        for dialogue, transcript in self._transcripts(table):
            where = dialogue.where
            if not transcript.turns or not len(transcript.prompt):
                dropped[where] = "it has no prompt with a reply of the assistant"
            elif transcript.longest > limit:
                dropped[where] = f"it has {transcript.longest} tokens, and the limit is {limit}"
            else:
                messages = dialogue.messages[: transcript.turns[-1] + 1]
                text = repr([message["content"] for message in messages])
                rewards = _by_turn(transcript.turns, dialogue.message_rewards, dialogue.reward)
                answer = {"answer": rewards.tolist()}  # for the fingerprint
                rows.append(Row(where, answer, text, transcript.prompt, (transcript,), rewards))
                unscored += [where] * (not dialogue.scored)
        warn_of_dropped(dropped, table, role)
        if 0 < len(unscored) < len(rows):
            notice = "%d dialogues have no reward, so they count as 0. The first is %s."
            _log.warning(notice, len(unscored), unscored[0])
        return rows

    def _transcripts(self, table: Table) -> Iterator[tuple[_Dialogue, Transcript]]:
        dialogues = (self._dialogue(row, table.where(i)) for i, row in enumerate(table.rows))
        while part := list(itertools.islice(dialogues, ENCODED_AT_ONCE)):
            transcripts = self.format.dialogues([dialogue.text for dialogue in part])
            yield from zip(part, transcripts, strict=True)

    def _dialogue(self, values: Values, where: str) -> _Dialogue:
        try:
            messages = _messages(values["messages"])
            scored = any(item.get("reward") not in (None, "") for item in (values, *messages))
            earned = [_reward(message.pop("reward", None)) for message in messages]
            text = self.format.dialogue_text(messages, values) if messages else []
            return _Dialogue(where, messages, text, earned, _reward(values.get("reward")), scored)
        except UsageError as error:
            raise UsageError(f"In {where}: {error}") from None

    def known_rows(self) -> list[Row]:
        return [*self.train_rows, *self._env.known_rows()] if self._env else super().known_rows()

    def batch(self, rows: Sequence[Row], limit: int | None) -> DatasetBatch:
        dialogues = (row.responses[0] for row in rows)
        samples = [Sample.of_mask(dialogue.tokens, dialogue.marks[1:]) for dialogue in dialogues]
        rewards = RolloutBatch.of(samples, [row.rewards for row in rows], 1, limit).rewards
        return DatasetBatch(samples, rewards, self.return_mean, self.return_std)

    def close(self) -> None:
        if self._env:
            self._env.close()


def _returns(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.rewards.sum() for row in rows])


def _messages(given: object) -> Messages:
    listed = parsed(given) if isinstance(given, str) else given  # as in a CSV cell
    if not isinstance(listed, list):
        raise UsageError(f"messages must be a list, or its JSON, not {brief(given)}.")
    return as_messages(listed, "messages") if listed else []


def _by_turn(turns: Sequence[int], earned: Sequence[float], last: float) -> np.ndarray:
    """From the position of each turn among the messages, and from each message's reward."""
    edges = [0, *turns[1:], len(earned)]
    rewards = np.array([sum(earned[start:stop]) for start, stop in itertools.pairwise(edges)])
    rewards[-1] += last
    return rewards


def _reward(given: object) -> float:
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            given = float(given.strip() or 0)
    if (reward := 0.0 if given is None else as_reward(given)) is None:
        raise UsageError(f"The reward {brief(given)} is {NOT_A_NUMBER}.")
    return reward
