"""Reading tool calls in a model's own format, which rendering a few of them shows."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence

from agilerl.plugin_api import UsageError
from agilerl_llm.data.chat_template import CALL_ID, ChatTemplate
from agilerl_llm.data.messages import Message, Messages, TemplateOptions
from agilerl_llm.data.tool_template import (
    ASKED,
    KEYS,
    NAME,
    RESULT,
    TEXTS,
    call_of,
    calling,
    rendered,
)
from agilerl_llm.data.transcript import shared_length

Properties = Mapping[str, Mapping[str, object]]
"""The schema of each of a tool's parameters."""
_Reader = Callable[[str, int, Properties], tuple[object, int]]
"""From a text and where a call's arguments begin, to those and where they end; or ValueError."""
_NUMBERS = (7351, 9173)
_TRIALS: Sequence[Mapping[str, object]] = (
    {KEYS[0]: "a b", KEYS[1]: 12},
    {KEYS[0]: "one line,\nand more"},
)
_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]")
_WORD = r"[\w.-]+"
_CONSTANTS = {"true": True, "false": False, "null": None}


class CallParser:
    """`ends` are the spellings of the tokens that end a turn."""

    def __init__(
        self, template: ChatTemplate, options: TemplateOptions, ends: Sequence[str]
    ) -> None:
        self._render, self._ends = functools.partial(rendered, template, options), ends
        self._keys: tuple[str, str] | None = None
        """Of the name and the arguments, if a whole call is a JSON object."""
        try:
            self._learn()
            for call in map(call_of, _TRIALS):
                found = self.parse(self.written(call), {})[0].get("tool_calls", [])
                if [one["function"] for one in found] != [call["function"]]:
                    raise ValueError(call)
            self.after_calls([{"role": "tool", "name": NAME, "content": RESULT}]).index(RESULT)
        except ValueError:
            raise UsageError(
                "The tool calls that the model's chat template writes cannot be read back. Give a "
                "tokenizer with another chat_template."
            ) from None

    def written(self, *calls: Message) -> str:
        """A turn as the model would write it, up to its end token."""
        text = self._render(calling(*calls)).partition(ASKED)[2]
        cue = _shared_start(text, self._render(add_generation_prompt=True).partition(ASKED)[2])
        text = text[len(re.sub(r"[<\[][^<>\[\]\s]*\Z", "", cue)) :]  # not within a tag
        last = text.rfind(calls[-1]["function"]["name"])
        return text[: min((at for e in self._ends if (at := text.find(e, last)) > 0), default=None)]

    def _learn(self) -> None:
        arguments = dict(zip(KEYS, TEXTS, strict=True))
        call = call_of(arguments)
        head, key, tail = self.written(call).partition(KEYS[0])
        *before, after_name = head.split(NAME)  # some name the tool twice
        opening, rest = _END_OF_REASONING.split(_last(before))[-1], after_name + key + tail
        second = self.written(call, call).partition(TEXTS[1])[2].partition(KEYS[0])[0].split(NAME)
        further = _shared_end(opening, second[-2]) if second[1:] else opening
        further = further[found.start() :] if (found := re.search(r"[<\[{]", further)) else further

        self._read: _Reader = _json
        named = rf"\s*(?P<name>{_WORD})\s*"
        if as_json := re.search(_pattern(json.dumps(arguments)), rest):
            named += _pattern(rest[: as_json.start()]) + r"\s*"
            if first_key := re.search(r'\{\s*"(\w+)":\s*"\Z', opening):  # a model may reorder them
                self._keys = first_key[1], _last(re.findall(r"\w+", rest[: as_json.start()]))
                opening, further = (text.removesuffix(first_key[0]) for text in (opening, further))
                named = r'\s*(?=\{\s*"(?:' + "|".join(self._keys) + ')")'
        elif after_name == "(":
            self._read, named = _keywords, named + r"(?=\()"
        elif after_name == "{":
            quote = _between(tail, TEXTS[0])[0].removeprefix(":")
            self._read, named = functools.partial(_bare_keys, quote), named + r"(?=\{)"
        else:
            numbered = self.written(call_of(dict(zip(KEYS, _NUMBERS, strict=True))))
            self._read = _Tags(rest, _between(numbered, KEYS[0], str(_NUMBERS[0]))[1])
        self._first, self._further = (re.compile(_pattern(t) + named) for t in (opening, further))
        # Without a mark of its own, text that fails to be a call is only text.
        self._mark = re.compile(_pattern(opening)) if opening.strip() else self._first

    def parse(self, text: str, tools: Mapping[str, Properties]) -> tuple[Message, bool]:
        """The assistant's message, and whether it began a call that cannot be read."""
        *thoughts, text = _END_OF_REASONING.split(text)
        message: Message = {"role": "assistant", "content": text.lstrip() if thoughts else text}
        if thoughts:
            thought = re.sub(r"\A\s*[<\[]\w+[>\]]", "", "".join(thoughts))
            message["reasoning_content"] = thought.strip()
        calls, first = [], self._first.search(text)
        found = first
        with contextlib.suppress(ValueError, RecursionError):
            while found:
                name = found.groupdict().get("name")
                arguments, end = self._read(text, found.end(), tools.get(name or "", {}))
                if self._keys and isinstance(arguments, dict):
                    name, arguments = arguments.get(self._keys[0]), arguments.get(self._keys[1], {})
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if not isinstance(name, str) or not isinstance(arguments, dict):
                    break
                calls.append(
                    {"type": "function", "function": {"name": name, "arguments": arguments}}
                )
                found = self._further.search(text, end)
        if first and calls:
            return message | {"content": text[: first.start()].strip(), "tool_calls": calls}, bool(
                found and self._mark.match(text, found.start())
            )
        return message, bool(self._mark.search(text))

    def after_calls(self, results: Messages) -> str:
        """What follows the end token of a turn with calls: their results, and the next cue."""
        ids = [str(int(CALL_ID) + i) for i in range(len(results))]
        calls = [call_of({KEYS[0]: TEXTS[0]}, result["name"]) for result in results[:-1]]
        calls.append(call_of({KEYS[0]: TEXTS[1]}, results[-1]["name"]))
        calls = [call | {"id": own} for call, own in zip(calls, ids, strict=True)]
        answers = [result | {"tool_call_id": own} for result, own in zip(results, ids, strict=True)]
        if not (text := self._render(calling(*calls), *answers, add_generation_prompt=True)):
            # It takes one call at a time, so that has all the results.
            joined = results[-1] | {"content": "\n".join(result["content"] for result in results)}
            return self.after_calls([joined]) if results[1:] else ""
        rest, own = (whole.partition(TEXTS[1])[2] for whole in (text, self.written(*calls)))
        rest = rest[len(re.sub(r"<[^<>\s]*\Z", "", _shared_start(rest, own))) :]
        return next((rest.removeprefix(end) for end in self._ends if rest.startswith(end)), rest)


def _json(text: str, at: int, properties: Properties) -> tuple[object, int]:
    return json.JSONDecoder(strict=False).raw_decode(text, at)


def _keywords(text: str, at: int, properties: Properties) -> tuple[object, int]:
    """As in f(city="Oslo", days=3). Nothing is run."""

    class Constants(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node

    for closing in re.compile(r"\)").finditer(text, at):
        with contextlib.suppress(SyntaxError, TypeError, MemoryError):
            source = text[at : closing.end()].replace("\n", "\\n")  # some leave them as they are
            call = ast.parse(f"f{source}", mode="eval").body
            if isinstance(call, ast.Call) and not call.args and all(k.arg for k in call.keywords):
                values = {
                    k.arg: ast.literal_eval(Constants().visit(k.value)) for k in call.keywords
                }
                return values, closing.end()
    raise ValueError(text)


def _bare_keys(quote: str, text: str, at: int, properties: Properties) -> tuple[object, int]:
    """JSON with no quotes around its keys, and with `quote` around texts, which have no escapes."""
    for closing in re.compile(r"\}").finditer(text, at):
        pieces = text[at : closing.end()].split(quote)
        pieces[1::2] = map(json.dumps, pieces[1::2])
        pieces[::2] = [re.sub(rf"([{{,]\s*)({_WORD})\s*:", r'\1"\2":', p) for p in pieces[::2]]
        with contextlib.suppress(ValueError):
            return json.loads("".join(pieces)), closing.end()
    raise ValueError(text)


class _Tags:
    """Each key and value stands between marks, as in <parameter=city>Oslo</parameter>.

    `example` is what follows the name in a call with two texts.
    """

    def __init__(self, example: str, before_number: str) -> None:
        first, before_text, between, _, last = _between(
            example, KEYS[0], TEXTS[0], KEYS[1], TEXTS[1]
        )
        opening = _from_a_tag(_shared_end(first, between))
        closing = between.removesuffix(opening)
        self._start = re.compile(r"\s*" + _pattern(first.removesuffix(opening)))
        self._end = re.compile(
            r"\s*" + _pattern("".join(last.removeprefix(closing.rstrip()).split()[:1]))
        )
        after_key = "|".join(map(_pattern, (before_text, before_number)))
        pair = rf"\s*{_pattern(opening)}\s*({_WORD})\s*(?:{after_key})(.*?){_pattern(closing)}"
        self._pair, self._is_padded = re.compile(pair, re.DOTALL), before_text.endswith("\n")

    def __call__(self, text: str, at: int, properties: Properties) -> tuple[object, int]:
        arguments, start = {}, self._start.match(text, at)
        at = start.end() if start else len(text)
        while pair := self._pair.match(text, at):
            key, value, at = pair[1], pair[2], pair.end()
            arguments[key] = (
                value.removeprefix("\n").removesuffix("\n") if self._is_padded else value
            )
            is_text = properties.get(key, {}).get("type") == "string"
            for read in () if is_text else (ast.literal_eval, json.loads):
                with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
                    arguments[key] = read(value.strip())
        if not (start and self._end.match(text, at)):
            raise ValueError(text)
        return arguments, at


def _pattern(literal: str) -> str:
    """That text, with any white space between its words and marks, and with any call's id."""
    pieces = re.findall(r"\w+|[^\w\s]", literal)
    return r"\s*".join(_WORD if piece == CALL_ID else re.escape(piece) for piece in pieces)


def _between(text: str, *marks: str) -> list[str]:
    """What lies before, between and after these marks. ValueError if one is not there."""
    pieces = []
    for mark in marks:
        pieces.append(text[: text.index(mark)])
        text = text[len(pieces[-1]) + len(mark) :]
    return [*pieces, text]


def _last(items: Sequence[str]) -> str:
    *_, last = items  # ValueError if there is none
    return last


def _from_a_tag(text: str) -> str:
    return text[max(text.find("<"), 0) :]


def _shared_start(one: str, other: str) -> str:
    return one[: shared_length(one, other)]


def _shared_end(one: str, other: str) -> str:
    return _shared_start(one[::-1], other[::-1])[::-1]
