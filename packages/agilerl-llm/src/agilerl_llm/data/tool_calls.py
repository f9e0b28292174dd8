"""Reading tool calls in a model's own format, which rendering a few of them shows."""

import ast
import contextlib
import copy
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agilerl.plugin_api import UsageError
from agilerl_llm.data.chat_template import CALL_ID, ChatTemplate
from agilerl_llm.data.messages import Message, Messages, TemplateOptions
from agilerl_llm.data.transcript import shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_log = logging.getLogger("agilerl")
_ASKED, _RESULT, _NAME, _LISTED = "probe_question", "probe_result", "probe_tool", "probe_purpose"
_KEYS = ("alpha_key", "omega_key")
_TEXTS, _NUMBERS = ("first_text", "second_text"), (7351, 9173)
_AWKWARD = 'a "quoted" word,\nand more'
_SCHEMA = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": _LISTED,
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "string", "description": "A value."} for key in _KEYS},
            "required": list(_KEYS),
        },
    },
}
_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]")
_WORD = r"[\w.-]+"

# What a template gets in front if it lacks a part of tool use. It is Hermes's format.
_WRITES_CALLS = r"""
{%- set rewritten = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set turn = namespace(text=message.content or '') -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set turn.text = turn.text ~ ('\n' if turn.text else '') ~ '<tool_call>\n'
        ~ {'name': call.function.name, 'arguments': call.function.arguments} | tojson
        ~ '\n</tool_call>' -%}
  {%- endfor -%}
  {%- if message.role == 'tool' -%}
    {%- set text = '<tool_response>\n' ~ turn.text ~ '\n</tool_response>' -%}
    {%- if loop.previtem is defined and loop.previtem.role == 'tool' -%}
      {%- set text = rewritten.messages[-1].content ~ '\n' ~ text -%}
      {%- set rewritten.messages = rewritten.messages[:-1] -%}
    {%- endif -%}
    {%- set message = {'role': 'user', 'content': text} -%}
  {%- elif message.tool_calls -%}
    {%- set message = {'role': message.role, 'content': turn.text} -%}
  {%- endif -%}
  {%- set rewritten.messages = rewritten.messages + [message] -%}
{%- endfor -%}
{%- set messages = rewritten.messages -%}
{%- set how_to_call = '\nTo call one, write:\n<tool_call>\n'
    ~ '{"name": NAME, "arguments": {KEY: VALUE}}\n</tool_call>' -%}
"""
_LISTS_TOOLS = r"""
{%- if tools -%}
  {%- set listing = 'You have these tools:\n'
      ~ tools | map(attribute='function') | map('tojson') | join('\n')
      ~ how_to_call | default('') -%}
  {%- set messages = [{'role': messages[0].role, 'content': listing ~ '\n\n' ~ messages[0].content}]
      + messages[1:] -%}
  {%- set tools = none -%}
{%- endif -%}
"""


def _call(arguments: Mapping[str, object], name: str = _NAME) -> Message:
    return {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}


def _rendered(
    template: ChatTemplate, options: TemplateOptions, *after: Message, **how: bool
) -> str:
    messages = template.adapt_messages([{"role": "user", "content": _ASKED}, *after])
    return template.attempt(messages, options | {"tools": [_SCHEMA]}, **how)


def _calling(*calls: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def with_tool_support(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """It, or a copy whose chat template also lists tools and writes calls and their results."""
    template = ChatTemplate(tokenizer)
    template.require()
    result = {"role": "tool", "name": _NAME, "tool_call_id": CALL_ID, "content": _RESULT}
    text = _rendered(template, {}, _calling(_call({_KEYS[0]: _TEXTS[0]})), result)
    writes_calls = _TEXTS[0] in text and _RESULT in text
    if writes_calls and _LISTED in text:
        return tokenizer
    if not writes_calls:
        _log.warning(
            "The model's chat template has no tool calls, so it gets <tool_call> tags with JSON, "
            "which the export keeps. A model that does not know them needs SFT on some calls first."
        )
    extended = copy.copy(tokenizer)
    own = tokenizer.get_chat_template(tools=[_SCHEMA])
    extended.chat_template = (_WRITES_CALLS * (not writes_calls) + _LISTS_TOOLS).lstrip() + own
    return extended


def _pattern(literal: str) -> str:
    """That text, with any white space where it has some or may have some, and any call's id."""
    pieces = re.findall(r"\w+|[^\w\s]", literal)
    return r"\s*".join(_WORD if piece == CALL_ID else re.escape(piece) for piece in pieces)


def _between(text: str, *marks: object) -> list[str]:
    """What lies before, between and after these marks. ValueError if one is not there."""
    pieces = []
    for mark in map(str, marks):
        pieces.append(text[: text.index(mark)])
        text = text[len(pieces[-1]) + len(mark) :]
    return [*pieces, text]


def _shared_start(one: str, other: str) -> str:
    return one[: shared_length(one, other)]


def _shared_end(one: str, other: str) -> str:
    return _shared_start(one[::-1], other[::-1])[::-1]


@dataclass(frozen=True)
class _Values:
    """What stands around the values of one kind, in a format that writes keys and values itself."""

    before_first: str
    after_key: str
    before_next: str
    after_last: str


class CallParser:
    """`ends` are the spellings of the tokens that end a turn."""

    def __init__(
        self, template: ChatTemplate, options: TemplateOptions, ends: Sequence[str]
    ) -> None:
        self._template, self._options, self._ends = template, options, ends
        try:
            self._learn()
            trials = [_call({_KEYS[0]: "a b", _KEYS[1]: 12}, "f"), _call({_KEYS[0]: _AWKWARD}, "g")]
            for trial in trials:
                found = self.parse(self._turn(trial), {})[0].get("tool_calls", [{}])[0]
                if found.get("function") != trial["function"]:
                    raise ValueError(trial)
            self.after_call([{"role": "tool", "name": _NAME, "content": _RESULT}]).index(_RESULT)
        except ValueError:
            raise UsageError(
                "The tool calls that the model's chat template writes cannot be read back. Give a "
                "tokenizer with another chat_template."
            ) from None

    def _turn(self, *calls: Message) -> str:
        """As the model would write it, up to its end token."""
        text = _rendered(self._template, self._options, _calling(*calls)).partition(_ASKED)[2]
        cue = _rendered(self._template, self._options, add_generation_prompt=True)
        shared = _shared_start(text, cue.partition(_ASKED)[2])
        text = text[len(re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)) :]
        last = max(text.rfind(call["function"]["name"]) for call in calls)
        return text[: min((at for e in self._ends if (at := text.find(e, last)) > 0), default=None)]

    def _learn(self) -> None:
        texts, numbers = (dict(zip(_KEYS, values, strict=True)) for values in (_TEXTS, _NUMBERS))
        turn = self._turn(_call(texts))
        opening, rest = _between(turn, _NAME)
        opening = _END_OF_REASONING.split(opening)[-1]
        _, _, later = self._turn(_call(texts), _call(texts)).partition(_TEXTS[1])
        further = _shared_end(opening, later.partition(_NAME)[0]) if _NAME in later else opening
        if further.strip() and further != opening:  # not from the middle of a tag
            starts = [m.start() for m in re.finditer(r"[<\[{]", opening)]
            further = opening[
                min(
                    (i for i in starts if i >= len(opening) - len(further)),
                    default=len(opening) - len(further),
                ) :
            ]
        self._values: list[_Values] = []
        self._key = None
        as_json = re.search(r"\{\s*" + _pattern(json.dumps(texts)[1:]), rest)
        if as_json and (named := re.search(r'\{\s*"(\w+)":\s*"\Z', opening)):
            # The whole call is an object, whose keys a model may put in any order.
            self._key = named[1], re.findall(r"\w+", rest[: as_json.start()])[-1]
            opening, further = (t[: max(0, len(t) - len(named[0]))] for t in (opening, further))
            start = r'(?=\{\s*"(?:%s|%s)")' % self._key if not opening.strip() else ""  # noqa: UP031
            self._first, self._further = (
                re.compile(_pattern(t) + r"\s*" + (start if t is opening else r"(?=\{)"))
                for t in (opening, further)
            )
            return
        if as_json:
            after_name = _pattern(rest[: as_json.start()]) + r"\s*"
        else:
            for arguments in (texts, numbers):
                marks = [mark for pair in arguments.items() for mark in pair]
                own = self._turn(_call(arguments)).partition(_NAME)[2]
                first, after_key, before_next, _, after_last = _between(own, *marks)
                twice = self._turn(_call(arguments), _call(arguments)).partition(str(marks[-1]))[2]
                after_last = _shared_start(after_last, twice) or after_last
                self._values.append(_Values(first, after_key, before_next, after_last))
            bare = self._turn(_call({})).partition(_NAME)[2]
            self._bare, after_name = _pattern(bare)[:] if bare.strip() else "", ""
            self._escapes = _AWKWARD not in self._turn(_call({_KEYS[0]: _AWKWARD}))
        self._first, self._further = (
            re.compile(rf"{_pattern(text)}\s*(?P<name>{_WORD})\s*{after_name}")
            for text in (opening, further)
        )

    def parse(self, text: str, schemas: Mapping[str, Mapping[str, object]]) -> tuple[Message, bool]:
        """The assistant's message, and whether it has a call that cannot be read.

        `schemas` has each tool's properties, by which a value is known to be text.
        """
        *thoughts, text = _END_OF_REASONING.split(text)
        message: Message = {"role": "assistant", "content": text.lstrip() if thoughts else text}
        if thoughts:
            message["reasoning_content"] = re.sub(
                r"\A\s*[<\[]\w+[>\]]", "", "".join(thoughts)
            ).strip()
        calls, found = [], self._first.search(text)
        start = found.start() if found else 0
        try:
            while found:
                call, end = self._read(text, found, schemas)
                calls.append({"type": "function", "function": call})
                found = self._further.search(text, end)
        except (ValueError, RecursionError):
            if not calls:
                return message, True
        if calls:
            message |= {"content": text[:start].strip(), "tool_calls": calls}
        return message, False

    def _read(
        self, text: str, found: re.Match[str], schemas: Mapping[str, Mapping[str, object]]
    ) -> tuple[Message, int]:
        """One call, and where it ends."""
        if self._values:
            arguments, end = self._pairs(text, found.end(), schemas.get(found["name"], {}))
            return {"name": found["name"], "arguments": arguments}, end
        value, end = json.JSONDecoder(strict=False).raw_decode(text, found.end())
        if self._key and isinstance(value, dict):
            name, value = value.get(self._key[0]), value.get(self._key[1], {})
        else:
            name = found.groupdict().get("name")
        value = json.loads(value) if isinstance(value, str) else value
        if not isinstance(name, str) or not isinstance(value, dict):
            raise ValueError(text)
        return {"name": name, "arguments": value}, end

    def _pairs(self, text: str, at: int, properties: Mapping[str, object]) -> tuple[Message, int]:
        arguments: Message = {}
        keyed = "|".join(_pattern(kind.after_key) for kind in self._values)
        if not (
            opened := re.compile(
                rf"\s*{_pattern(self._values[0].before_first)}\s*(?={_WORD}\s*(?:{keyed}))"
            ).match(text, at)
        ):
            closing = re.compile(rf"\s*{self._bare}").match(text, at)
            if not closing and not re.match(r"\s*(\(\)|\{\})", text[at:]):
                raise ValueError(text)
            return arguments, at
        at = opened.end()
        while True:
            for kind in self._values:
                ending = _pattern(kind.after_last) or r"\Z"
                pair = re.compile(
                    rf"({_WORD})\s*{_pattern(kind.after_key)}(.*?)"
                    rf"(?:(?P<more>{_pattern(kind.before_next)})\s*(?={_WORD}\s*(?:{keyed}))|{ending})",
                    re.DOTALL,
                ).match(text, at)
                if pair:
                    break
            else:
                raise ValueError(text)
            schema = properties.get(pair[1])
            is_text = isinstance(schema, Mapping) and schema.get("type") == "string"
            is_quoted = kind is self._values[0] and kind.after_key != self._values[1].after_key
            arguments[pair[1]] = self._value(pair[2], is_text, is_quoted, kind)
            at = pair.end()
            if pair["more"] is None:
                return arguments, at

    def _value(self, text: str, is_text: bool, is_quoted: bool, kind: _Values) -> object:
        if is_quoted:
            with contextlib.suppress(ValueError, SyntaxError):
                quote = kind.after_key[-1]
                return ast.literal_eval(f"{quote}{text}{quote}") if self._escapes else text
            return text
        text = text.removeprefix("\n").removesuffix("\n")
        for read in () if is_text else (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return read(text.strip())
        return text

    def after_call(self, results: Messages) -> str:
        """What follows the end token of a turn with calls: their results, and the next cue."""
        calls = [_call({_KEYS[0]: _TEXTS[0]}, result["name"]) for result in results]
        calls[-1] = _call({_KEYS[0]: _TEXTS[1]}, results[-1]["name"])
        ids = [str(int(CALL_ID) + i) for i in range(len(results))]
        calls = [call | {"id": id} for call, id in zip(calls, ids, strict=True)]
        results = [result | {"tool_call_id": id} for result, id in zip(results, ids, strict=True)]
        how = {"add_generation_prompt": True}
        text = _rendered(self._template, self._options, _calling(*calls), *results, **how)
        rest = _between(text, _TEXTS[1])[1]
        at, end = min((rest.index(end), end) for end in self._ends if end in rest)
        return rest[at + len(end) :]
