"""Conversations of many turns: those that were logged, and those that are being played."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl.protocols import State
from agilerl_llm.data.chat import Chat, Prompt, Values, plain_text
from agilerl_llm.data.messages import (
    Messages,
    Options,
    followed,
    messages_in,
    options_of,
    text_of,
)
from agilerl_llm.data.transcript import NOTHING, Transcript

_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, eq=False)
class Bridge(Prompt):
    """The prompt for a later turn. Its `tokens` go after the turn before, as that was generated."""

    restarts: bool = False
    """The template has rewritten what came before, so `tokens` are the whole prompt."""


class Conversation(Chat):
    """The template, if there is one, wraps only the first message."""

    def __init__(
        self, tokenizer: object, template: object = None, chat: bool | None = None
    ) -> None:
        super().__init__(tokenizer, template, chat)
        if self.uses("answer"):
            raise UsageError("The template uses {answer}, but a conversation has none.")

    def state(self) -> State:
        return super().state() | {"turns": True}

    def prompt(self, question: object, values: Values | None = None) -> Prompt:
        if (messages := messages_in(question, "A conversation")) is None:
            return super().prompt(question, values)
        options, parts = options_of(values or {}), exchanges(messages)
        if len(parts) % 2 == 0:
            raise UsageError(
                "The conversation ends with the assistant, so there is no more to say."
            )
        if not self.chat:
            return Prompt("", np.concatenate(self._pieces(parts, options)), [])
        return self._prompt(self._wrapped(messages)[0], options, True)

    def begin(self, observation: str) -> Prompt:
        """The first prompt of a game, whose text is never taken for messages."""
        if not observation.strip():
            return Prompt("", NOTHING, [])
        return self._prompt(self._asked(observation, None, {}), {}, self.chat)

    def bridge(self, asked: Prompt, completion: np.ndarray, observation: str) -> Bridge:
        """Text does not always encode to the tokens that it was decoded from. So the model's own
        stay, as long as the template writes the same words.
        """
        last = self.tokenizer.decode(completion[-1:].tolist())
        if not self.chat:
            return Bridge("", self._between(last, f"\n{observation}"), [])
        said = {"role": "assistant", "content": self._content(completion)}
        told = {"role": "user", "content": observation}
        messages = followed(asked.messages, [said, told])[0]
        text = self._render(messages, {}, add_generation_prompt=True)
        rest = self._beyond(text, asked.text, completion)
        if rest and len(tokens := self.encode.after(last, rest)):
            return Bridge(text, tokens, messages)
        return Bridge(text, self.encode(text), messages, restarts=True)

    def dialogue(self, messages: Messages, values: Values) -> Transcript:
        """Every turn of the assistant is learned."""
        options = options_of(values)
        if not self.chat:
            return self._by_pieces(messages, options)
        wrapped, first, begun = self._wrapped(messages)
        (found,) = self.encode.transcripts([self._turns.draft(wrapped, first, options, begun)[1]])
        added = len(wrapped) - len(messages)
        return Transcript(found.tokens, found.marks, tuple(turn - added for turn in found.turns))

    def _wrapped(self, messages: Messages) -> tuple[Messages, int, str]:
        """With the position of the first that may be learned, and what the template has of it."""
        if not self.template:
            return messages, 0, ""
        opening = exchanges(messages)[0]
        asked = self._asked(text_of(opening[0]), opening if len(opening) > 1 else None, {})
        whole, begun = followed(asked, messages[1:]) if messages[1:] else (asked, "")
        return whole, len(whole) - len(messages[1:]), begun

    def _content(self, completion: np.ndarray) -> str:
        """Where special tokens lead up to a reply's text, as to a channel, that text alone."""
        said, opening = self.decode(completion), self._render.opening
        if not self._render.has_special(opening):
            return said
        text = self.encode(said.rpartition(opening)[2])
        return self.tokenizer.decode(text, skip_special_tokens=True)

    def _beyond(self, text: str, asked: str, completion: np.ndarray) -> str | None:
        """What `text` has after the prompt and completion, if it begins with their words."""
        if not text.startswith(asked):
            return None
        said, end = self._until_end(completion)
        at = len(asked)
        for word in said.split() + ([] if end is None else [self._render.spelling(end)]):
            at = space.end() if (space := _SPACE.match(text, at)) else at
            if not text.startswith(word, at):
                return None
            at += len(word)
        return text[at:].removeprefix(said[len(said.rstrip()) :] if end is None else "")

    def _by_pieces(self, messages: Messages, options: Options) -> Transcript:
        parts = exchanges(messages)
        parts = parts[: len(parts) // 2 * 2]
        starts = list(itertools.accumulate(map(len, parts)))[::2]
        return Transcript.alternating(self._pieces(parts, options) if parts else [NOTHING], starts)

    def _pieces(self, parts: list[Messages], options: Options) -> list[np.ndarray]:
        """Plain text's tokens for each of `exchanges`."""
        before = self.begin(plain_text(parts[0], options))
        text, pieces = before.text, [before.tokens]
        for said, told in itertools.zip_longest(parts[1::2], parts[2::2]):
            pieces += self._plain_turns([(text, plain_text(said, {}))])
            if told is not None:
                text = f"\n{plain_text(told, {})}"
                pieces.append(self._between(self.tokenizer.eos_token, text))
        return pieces

    def _between(self, before: str, text: str) -> np.ndarray:
        """Never nothing, since tokens that are not learned are what tells two turns apart."""
        tokens = self.encode.after(before, text)
        return tokens if len(tokens) else np.array([self.tokenizer.eos_token_id], np.int32)


def exchanges(messages: Messages) -> list[Messages]:
    """By turns, what the model is told and the one message that it says. A greeting before anyone
    else has spoken belongs to the first.
    """
    opening = list(itertools.takewhile(lambda m: m["role"] in ("system", "assistant"), messages))
    parts = [opening]
    for message in messages[len(opening) :]:
        if message["role"] == "assistant":
            parts += [[message], []]
        else:
            parts[-1].append(message)
    return parts if parts[-1] else parts[:-1]
