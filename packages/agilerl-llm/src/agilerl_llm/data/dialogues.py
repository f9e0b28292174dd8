"""A loader of logged dialogues with their rewards."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_llm.batch import DatasetBatch, RolloutBatch, Sample
from agilerl_llm.data.formats import ChatFormat, DialogueFormat, DialogueText, Values
from agilerl_llm.data.layouts import DIALOGUES
from agilerl_llm.data.loaders import DataLoader, TableLoader
from agilerl_llm.data.messages import Messages, as_messages, parsed
from agilerl_llm.data.rewards import NOT_A_NUMBER, as_reward
from agilerl_llm.data.rows import (
    ENCODED_AT_ONCE,
    Row,
    warn_of_dropped,
)
from agilerl_llm.data.tables import Table
from agilerl_llm.data.transcript import Transcript
from agilerl_llm.data.user_code import brief

_log = logging.getLogger("agilerl")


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
    prompt_column, optional_columns, layouts = "messages", ("reward",), DIALOGUES
    streams = False  # the returns' mean and deviation are over all dialogues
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
