"""Logged dialogues, and the rewards that they earned, as a gym."""

import contextlib
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_llm.data.code import brief
from agilerl_llm.data.conversation import Conversation
from agilerl_llm.data.dealing import Gym
from agilerl_llm.data.games import MultiTurnGym
from agilerl_llm.data.gyms import ResponseGym, stacked
from agilerl_llm.data.messages import Messages, as_messages, parsed
from agilerl_llm.data.rewards import NO_NUMBER, as_reward
from agilerl_llm.data.rows import Row, announce_dropped
from agilerl_llm.data.tables import Table
from agilerl_llm.data.transcript import Transcript

_log = logging.getLogger("agilerl")


@dataclass(frozen=True, eq=False)
class Dialogue(Row):
    rewards: np.ndarray
    """One for each turn of the assistant."""


class DialogueGym(ResponseGym):
    """Rows of `messages`. The row's `reward` goes to the assistant's last turn, and a message's own
    `reward` to the latest turn so far. A dialogue over `max_context_length` is dropped.

    An agent's score is its return in `env`, which takes the place of `test_dataset`. Without one,
    it is the agent's log-probability per token of the held-out dialogues that did at least as well
    as their mean.
    """

    _prompt, _optional = "messages", ("reward",)
    _chat: Conversation

    def __init__(
        self,
        train_dataset: Any,
        test_dataset: Any,
        tokenizer: Any,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        *,
        env: MultiTurnGym | None = None,
        accelerator: Any = None,
        seed: int = 42,
        columns: Mapping[str, str] | None = None,
        chat: bool | None = None,
        conversation_template: Sequence[Mapping[str, str]] | str | None = None,
    ) -> None:
        if (test_dataset is None) == (env is None):
            raise UsageError("Give either test_dataset or env, to score the agents by.")
        if not isinstance(env, MultiTurnGym | None):
            raise UsageError(f"env must be a MultiTurnGym, not {brief(env)}.")
        form, self._env = Conversation.of(tokenizer, conversation_template, chat), env
        rest = (data_batch_size_per_gpu, accelerator, max_context_length, seed, columns, None)
        if env is None:
            super().__init__(train_dataset, test_dataset, form, *rest)
            returns = _returns(self._test)
            least = min(returns.mean(), returns.max())  # a mean of equals can round upwards
            self._test = [row for row, own in zip(self._test, returns, strict=True) if own >= least]
        else:
            if env._chat != form:
                raise UsageError("The dialogues and env need the same chat setting and template.")
            table = self._read(train_dataset, columns, "the training data")[0]
            super().__init__(table, table, form, *rest)
            self._test, self.dropped = env._test, len(table) - len(self._train)
        returns = _returns(self._train)
        self._mean = float(returns.mean())
        self._deviation = float((returns - returns[0]).std())  # exactly 0 if they are equal

    @property
    def _referee(self) -> Gym | None:
        return self._env

    def _encode(self, table: Table, role: str) -> list[Row]:
        rows, dropped, limit = list[Row](), {}, self.max_context_length or math.inf
        unscored = []
        for position, values in enumerate(table.rows):
            where = table.where(position)
            try:
                messages = _messages(values["messages"])
                scored = any(own.get("reward") not in (None, "") for own in (values, *messages))
                earned = [_reward(message.pop("reward", None)) for message in messages]
                said = self._chat.dialogue(messages, values) if messages else Transcript.joined([])
                rewards = _by_turn(said.turns, earned, _reward(values.get("reward")))
            except UsageError as error:
                raise UsageError(f"In {where}: {error}") from None
            if not said.turns or not len(said.prompt):
                dropped[where] = "it has no prompt with a reply of the assistant"
            elif said.longest > limit:
                dropped[where] = f"it has {said.longest} tokens, and the limit is {limit}"
            else:
                text = repr([message["content"] for message in messages[: said.turns[-1] + 1]])
                answer = {"answer": rewards.tolist()}  # for the fingerprint
                rows.append(Dialogue(where, answer, text, said.prompt, (said,), rewards))
                unscored += [where] * (not scored)
        announce_dropped(dropped, table, role)
        if 0 < len(unscored) < len(rows):
            notice = "%d dialogues have no reward, so they count as 0. The first is %s."
            _log.warning(notice, len(unscored), unscored[0])
        return rows

    def _known_rows(self) -> list[Row]:
        return [*self._train, *self._env._known_rows()] if self._env else super()._known_rows()

    def _batch(self, rows: Sequence[Any]) -> dict[str, Any]:
        """`action_mask` is one shorter than `input_ids`, and `rewards` are [rows, most turns]."""
        return self._tensors([row.responses[0] for row in rows]) | {
            "chat": self._chat,
            "rewards": stacked([row.rewards for row in rows]),
            "return_mean": self._mean,
            "return_std": self._deviation,
        }

    def close(self) -> None:
        if self._env:
            self._env.close()


def _returns(rows: Sequence[Any]) -> np.ndarray:
    return np.array([row.rewards.sum() for row in rows])


def _messages(given: object) -> Messages:
    listed = parsed(given) if isinstance(given, str) else given  # as in a CSV cell
    if not isinstance(listed, list):
        raise UsageError(f"messages must be a list, or its JSON, not {brief(given)}.")
    return as_messages(listed, "messages") if listed else []


def _by_turn(turns: Sequence[int], earned: Sequence[float], last: float) -> np.ndarray:
    """From the position of each turn among the messages, and from each message's reward."""
    if not turns:
        return np.empty(0)
    edges = [0, *turns[1:], len(earned)]
    rewards = np.array([sum(earned[start:stop]) for start, stop in itertools.pairwise(edges)])
    rewards[-1] += last
    return rewards


def _reward(given: Any) -> float:
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            given = float(given.strip() or 0)
    if (reward := 0.0 if given is None else as_reward(given)) is None:
        raise UsageError(f"The reward {brief(given)} is {NO_NUMBER}.")
    return reward
