"""Many turns as one sequence of tokens, which only ever grows at its end.

A chat template may rewrite earlier turns, and text does not always encode to the tokens that it
was decoded from. So the template supplies only what comes between two turns of the model.
"""

import functools
import itertools
import logging
from typing import Any

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl.protocols import State
from agilerl_llm._data._chat import Chat, Messages, Prompt, as_messages

_log = logging.getLogger("agilerl")
_MARK = "\ue000turn\ue000"
_EARLIER = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _MARK}]


class Conversation(Chat):
    """The template, if there is one, wraps only the first message."""

    def __init__(self, tokenizer: Any, template: Any = None, chat: bool | None = None) -> None:
        if chat is None and not (chat := bool(getattr(tokenizer, "chat_template", True))):
            _log.warning("The model has no chat template, so text is used as it is.")
        super().__init__(tokenizer, template, bool(chat))
        if self.uses("answer"):
            raise UsageError("The template uses {answer}, but a conversation has none.")

    def state(self) -> State:
        return super().state() | {"turns": True}

    def prompt(self, question: Any, answer: Any = None) -> Prompt:
        """Messages are laid out as they would have been in play."""
        if not isinstance(question, list | tuple):
            return super().prompt(question)
        first, *rest = exchanges(as_messages(question, "A conversation"))
        if not rest:
            return self.opening(first)
        if len(rest) % 2:
            raise UsageError(
                "The conversation ends with the assistant, so there is no more to say."
            )
        return Prompt("", np.concatenate(self.pieces([first, *rest])), [])

    def opening(self, messages: Messages) -> Prompt:
        if not self.chat or (self.template and len(messages) == 1):
            return super().prompt(_joined(messages))
        return super().prompt(messages)

    def bridge(self, last: int, messages: Messages) -> np.ndarray:
        """From a turn whose `last` token is given, over these messages, to the next turn."""
        text = f"\n{_joined(messages)}"
        if self.chat:
            whole = self._apply([*_EARLIER, *messages], add_generation_prompt=True)
            if _MARK not in whole:
                raise UsageError("The model's chat template leaves out the assistant's turns.")
            text = whole.partition(_MARK)[2]
            end = self.tokenizer.decode([last]) if last in self._special else None
            if end and text.lstrip().startswith(end):
                text = text.lstrip().removeprefix(end)
        # Never nothing, since unscored tokens are what tells two turns apart.
        return tokens if len(tokens := self._encode(text)) else self._end

    def pieces(self, parts: list[Messages]) -> list[np.ndarray]:
        """Tokens for each of `exchanges`."""
        pieces = [self.opening(parts[0]).tokens]
        for i, part in enumerate(parts[1:]):
            if i % 2:
                pieces.append(self.bridge(int(pieces[-1][-1]), part))
            else:
                said = self.response(self._any_prompt, part[0]["content"])
                pieces.append(said if len(said) else self._end)
        return pieces

    @functools.cached_property
    def _any_prompt(self) -> Prompt:
        return Chat(self.tokenizer, None, self.chat).prompt(_EARLIER[0]["content"])

    @property
    def _end(self) -> np.ndarray:
        return np.array([self.tokenizer.eos_token_id], np.int32)


def exchanges(messages: Messages) -> list[Messages]:
    """By turns, what the model is told and the one message that it says. A greeting before anyone
    else has spoken belongs to the prompt.
    """
    opening = list(itertools.takewhile(lambda m: m["role"] in ("system", "assistant"), messages))
    parts = [opening]
    for message in messages[len(opening) :]:
        if message["role"] == "assistant":
            parts += [[message], []]
        else:
            parts[-1].append(message)
    return parts if parts[-1] else parts[:-1]


def _joined(messages: Messages) -> str:
    return "\n".join(message["content"] for message in messages)
