"""From a row's text to the tokens of a prompt, and of a response to it."""

import copy
import datetime
import logging
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from agilerl.plugin_api import UsageError
from agilerl.protocols import State

_log = logging.getLogger("agilerl")
_FIELDS = re.compile(r"\{(question|answer)\}")
_LIKE_A_FIELD = re.compile(r"(?<![\w{])\{([A-Za-z_]\w*)\}")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime.datetime(2025, 1, 1)
"""For chat templates that print today's, under which no run could be repeated or resumed."""
Messages = list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Prompt:
    text: str
    tokens: np.ndarray
    messages: Messages


class Chat:
    """With `chat`, text goes through the model's chat template. A list of messages always does."""

    def __init__(self, tokenizer: Any, template: Any = None, chat: bool = True) -> None:
        if not callable(getattr(tokenizer, "apply_chat_template", None)):
            raise UsageError(f"Expected a tokenizer of transformers, not {tokenizer!r}.")
        self.tokenizer, self.chat = tokenizer, chat
        self.template = None if template is None else as_messages(template, "The template")
        if self.template and not self.uses("question"):
            raise UsageError("The template never uses {question}, so all prompts would be equal.")
        for message in self.template or ():
            for name in sorted(
                set(_LIKE_A_FIELD.findall(message["content"])) - {"question", "answer"}
            ):
                _log.warning("Only {question} and {answer} are filled in, so {%s} stays.", name)
        if chat:
            self._need_chat_template()
        self._special = {
            *tokenizer.all_special_ids,
            *(i for i, token in tokenizer.added_tokens_decoder.items() if token.special),
        }

    def uses(self, field: str) -> bool:
        return any(f"{{{field}}}" in message["content"] for message in self.template or ())

    def state(self) -> State:
        jinja = copy.copy(self.tokenizer.chat_template)
        return {"template": self.template, "chat": self.chat, "chat_template": jinja}

    def padding(self) -> int:
        """Masks come from lengths, so any token that decoding drops will do."""
        pad, end = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        if end is None:
            also = "" if pad is not None else "no pad token and "
            raise UsageError(f"The tokenizer has {also}no end token. Set its eos_token.")
        if pad is None:
            _log.warning("The tokenizer has no pad token, so its end token pads.")
        return end if pad is None else pad

    def prompt(self, question: Any, answer: Any = None) -> Prompt:
        structured = isinstance(question, list | tuple) and any(
            isinstance(part, Mapping) for part in question
        )
        if not structured and not str(question).strip():
            return Prompt("", np.empty(0, np.int32), [])
        if self.template is None:
            messages = as_messages(question if structured else str(question), "A prompt")
        elif structured:
            raise UsageError("A list of messages is a whole prompt, so it takes no template.")
        else:
            values = {"question": question, "answer": "" if answer is None else answer}
            messages = [m | {"content": _fill(m["content"], values)} for m in self.template]
        if self.chat or structured:
            text = self._render(messages)
            return Prompt(text, self._encode(text), messages)
        text = "\n".join(message["content"] for message in messages)
        return Prompt(text, self._encode(text, add_special_tokens=True), [])

    def response(self, prompt: Prompt, response: Any) -> np.ndarray:
        """Ends with the token that ends a turn. Blank text gives no tokens."""
        text = self._response_text(prompt, response)
        if not text.strip():
            return np.empty(0, np.int32)
        if prompt.messages and prompt.messages[-1]["role"] != "assistant":
            turns = [*prompt.messages, {"role": "assistant", "content": text}]
            whole = self._apply(turns)
            if whole.startswith(prompt.text):
                tokens = self._encode(whole[len(prompt.text) :])
                ends = [i for i, token in enumerate(tokens.tolist()) if token in self._special]
                if ends and not self.decode(tokens[ends[-1] :]).strip():
                    return tokens[: ends[-1] + 1]
        return np.append(self._encode(text), np.int32(self.tokenizer.eos_token_id))

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        """A completion's text, which ends at its first end token."""
        tokens, end = np.asarray(tokens).tolist(), self.tokenizer.eos_token_id
        tokens = tokens[: tokens.index(end)] if end in tokens else tokens
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def _response_text(self, prompt: Prompt, response: Any) -> str:
        if not isinstance(response, list | tuple | Mapping):
            return str(response)
        turns = as_messages([response] if isinstance(response, Mapping) else response, "A response")
        asked = [message["content"].strip() for message in prompt.messages] or [prompt.text.strip()]
        if turns[-1]["role"] != "assistant" or any(
            not any(turn["content"].strip() in text for text in asked) for turn in turns[:-1]
        ):
            raise UsageError("A response is one message of the assistant, after the prompt's.")
        return turns[-1]["content"]

    def _render(self, messages: Messages) -> str:
        if messages[-1]["role"] != "assistant":
            return self._apply(messages, add_generation_prompt=True)
        if not messages[-1]["content"].strip():
            return self._apply(messages[:-1], add_generation_prompt=True)
        return self._apply(messages, continue_final_message=True)

    def _apply(self, messages: Messages, **options: bool) -> str:
        self._need_chat_template()
        try:
            dated = _TODAY.sub(
                lambda m: repr(_DATE.strftime(m[2])), self.tokenizer.get_chat_template()
            )
            return self.tokenizer.apply_chat_template(
                messages, chat_template=dated, tokenize=False, **options
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise UsageError(f"The model's chat template refuses the messages: {error}") from None

    def _need_chat_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "The model's tokenizer has no chat template. Choose a chat model, set its "
                "chat_template, or train on plain text with chat=False (--chat false)."
            )

    def _encode(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        encoded = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return np.array(encoded["input_ids"], np.int32)


def as_messages(given: Any, what: str) -> Messages:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if (
        not isinstance(given, list | tuple)
        or not given
        or not all(isinstance(message, Mapping) for message in given)
        or not all(isinstance(m.get(key), str) for m in given for key in ("role", "content"))
    ):
        raise UsageError(f"{what} must be text, or a list of messages with `role` and `content`.")
    return [dict(message) for message in given]


def _fill(template: str, values: Mapping[str, Any]) -> str:
    """As `str.format` where that would work. Otherwise other braces, as of JSON, are just text."""
    try:
        fields = {field for _, field, _, _ in string.Formatter().parse(template)}
        if fields <= {None, *values} and fields != {None}:
            return template.format(**values)
    except (ValueError, TypeError):
        pass
    return _FIELDS.sub(lambda match: str(values[match[1]]), template)
