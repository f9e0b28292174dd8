"""A model's chat template, and its habits, which are found by trying it on a few messages."""

import contextlib
import datetime
import functools
import itertools
import json
import re
from typing import TYPE_CHECKING

import jinja2

from agilerl.plugin_api import UsageError
from agilerl_llm.data.messages import Message, Messages, Options, is_parts, text_of
from agilerl_llm.data.transcript import Encoder, shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARK = "\ue000turn\ue000"
_ASKED: Message = {"role": "user", "content": "\ue000asked\ue000"}
_SAID: Message = {"role": "assistant", "content": MARK}
_ARGUMENTS = '{"key":  "value"}'
_CALL_ID = "123456789"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime.datetime(2025, 1, 1)
"""For chat templates that print today's, under which no run could be repeated or resumed."""


@functools.lru_cache(16)
def _dated(source: str) -> str:
    return _TODAY.sub(lambda match: repr(_DATE.strftime(match[2])), source)


class Renderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer, self.encode = tokenizer, Encoder(tokenizer)
        added = tokenizer.added_tokens_decoder
        self.special: set[int] = {i for i, token in added.items() if token.special}
        self.special |= set(tokenizer.all_special_ids)
        self._added = (self.special | added.keys()) - {tokenizer.unk_token_id}
        self._added |= {tokenizer.eos_token_id}

    def require(self) -> None:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "The model's tokenizer has no chat template. Choose a chat model, set its "
                "chat_template, or train on plain text with chat=False (--chat false)."
            )

    def __call__(self, messages: Messages, options: Options, **how: bool) -> str:
        self.require()
        try:
            source = _dated(self.tokenizer.get_chat_template(tools=options.get("tools")))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, **options, **how
            )
        except (jinja2.TemplateError, ValueError, TypeError, LookupError) as error:
            raise UsageError(f"The model's chat template refuses the messages: {error}") from None

    def attempt(self, messages: Messages, options: Options, **how: bool) -> str:
        """Empty if they are refused."""
        try:
            return self(messages, options, **how)
        except UsageError:
            return ""

    def spelling(self, token: int) -> str:
        return self.tokenizer.convert_ids_to_tokens(token)

    @functools.cached_property
    def cue(self) -> str:
        """From the end of a user's text to where the model begins."""
        return self._tried(add_generation_prompt=True)

    @functools.cached_property
    def opening(self) -> str:
        """What the model writes before the text of a reply."""
        before = self._tried(_SAID).partition(MARK)[0]
        return before.removeprefix(self.cue) if before.startswith(self.cue) else ""

    @functools.cached_property
    def closing(self) -> str:
        """What follows the text of a last reply."""
        return self._tried(_SAID).partition(MARK)[2]

    @functools.cached_property
    def end(self) -> int | None:
        """The token in `closing` that ends the turn. What follows it may end the whole text."""
        between = self._tried(_SAID, _ASKED).partition(MARK)[2]
        last, eos = self._added_in(self.closing), self.tokenizer.eos_token_id
        shared = last[: shared_length(last, self._added_in(between))] or last
        if self._tried() == self.cue:  # it may open a further turn, whether asked to or not
            shared = shared if eos in shared else shared[:1]
        return eos if eos in shared else shared[-1] if shared else None

    @functools.cached_property
    def ends(self) -> frozenset[int]:
        """Every token that a turn is taught to end with. A tool call may have its own."""
        ends = {self.tokenizer.eos_token_id, self.end}
        if self.end is not None and self._call_forms:
            text = self._tried_call(*self._call_forms[0]).rstrip()
            last = self._added_in(text)[-1:] if not text.endswith(self.closing.rstrip()) else []
            ends |= {t for t in last if t in self.special and text.endswith(self.spelling(t))}
        return frozenset(end for end in ends if end is not None)

    def has_special(self, text: str) -> bool:
        return not self.special.isdisjoint(self._added_in(text))

    def without_end(self, text: str) -> tuple[str, int | None]:
        """Data may spell out the token that is about to be put after it."""
        for end, spelt in self._end_spellings.items():
            if text.rstrip().endswith(spelt):
                return self.without_end(text.rstrip().removesuffix(spelt))[0], end
        return text, None

    def fitted(self, messages: Messages) -> Messages:
        """Where the same thing has two usual forms, in the one that this template can write."""
        fitted = list(map(self._fitted, messages))
        if isinstance(first := fitted[0]["content"], str):
            fitted[0] = fitted[0] | {"content": self.encode.without_start(first)}
        return fitted

    def _fitted(self, message: Message) -> Message:
        content = message["content"]
        if is_parts(content) and not self._takes_parts:
            content = text_of(message)
        elif isinstance(content, dict | list) and not is_parts(content) and self._drops_objects:
            content = json.dumps(content, ensure_ascii=False, default=str)
        if message["role"] == "assistant" and isinstance(content, str):
            content = self.without_end(content)[0]
        if "tool_calls" not in message or not self._call_forms:
            return message | {"content": "" if content is None else content}
        blanks, texts = zip(*self._call_forms, strict=True)
        if not content and content not in blanks:
            content = blanks[0]
        calls = [_with_arguments(call, texts) for call in message["tool_calls"]]
        return message | {"content": content, "tool_calls": calls}

    @functools.cached_property
    def _end_spellings(self) -> dict[int, str]:
        return {end: self.spelling(end) for end in sorted(self.ends)}

    @functools.cached_property
    def _takes_parts(self) -> bool:
        whole = [_ASKED, _SAID]
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in whole]
        return self.attempt(parts, {}) == self.attempt(whole, {})

    @functools.cached_property
    def _drops_objects(self) -> bool:
        """Whether it writes a tool's result only if that is text."""
        form = self._call_forms[0] if self._call_forms else ("", False)
        result = {"role": "tool", "name": "called_tool", "tool_call_id": _CALL_ID}
        as_text, as_object = (
            "its_result" in self._tried_call(*form, result | {"content": content})
            for content in ("its_result", {"key": "its_result"})
        )
        return as_text and not as_object

    @functools.cached_property
    def _call_forms(self) -> list[tuple[str | None, bool]]:
        """The content beside a call, and whether its arguments are text, that come out right."""
        return [
            (blank, as_text)
            for blank, as_text in itertools.product(("", None), (False, True))
            if "called_tool" in (text := self._tried_call(blank, as_text))
            and "None" not in text
            and (_ARGUMENTS in text or not as_text)
        ]

    def _tried_call(self, blank: str | None, as_text: bool, *after: Message) -> str:
        arguments = _ARGUMENTS if as_text else json.loads(_ARGUMENTS)
        function = {"name": "called_tool", "arguments": arguments}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        parameters = {"type": "object", "properties": {}, "required": []}
        listed = {"name": "listed_tool", "description": "A tool.", "parameters": parameters}
        messages = [_ASKED, _SAID | {"content": blank, "tool_calls": [call]}, *after]
        text = self.attempt(messages, {"tools": [{"type": "function", "function": listed}]})
        return text.partition(_ASKED["content"])[2]

    def _tried(self, *messages: Message, **how: bool) -> str:
        return self.attempt([_ASKED, *messages], {}, **how).partition(_ASKED["content"])[2]

    def _added_in(self, text: str) -> list[int]:
        tokens = self.encode(text).tolist()
        return [t for t in tokens if t in self._added and self.spelling(t).strip(" \n\t▁")]


def _with_arguments(call: Message, as_text: tuple[bool, ...]) -> Message:
    """Some templates would quote arguments that are JSON text again, and others take only that."""
    function = call["function"]
    if "arguments" not in function:
        return call
    arguments = function["arguments"]
    if isinstance(arguments, str) and not any(as_text):
        with contextlib.suppress(ValueError):
            arguments = json.loads(arguments.strip() or "{}")
    elif not isinstance(arguments, str) and all(as_text):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": {**function, "arguments": arguments}}
