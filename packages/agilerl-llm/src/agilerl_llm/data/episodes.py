"""An episode as generation sees it, and the one that a row's prompt begins."""

import collections
import zlib
from collections.abc import Mapping
from typing import Protocol, cast

from agilerl_llm.batch import Tokens
from agilerl_llm.data.calls import Pending
from agilerl_llm.data.formats import ChatFormat, NextPrompt, Prompt
from agilerl_llm.data.messages import Message, Messages, messages_in, options_of, text_of
from agilerl_llm.data.rewards import Response, columns_of
from agilerl_llm.data.rows import Row
from agilerl_llm.data.tables import EVERY_COLUMN
from agilerl_llm.data.tool_calls import CallParser
from agilerl_llm.data.tools import Toolbox, ToolResult

TOOL_TURNS = 10
Outcome = tuple[float, NextPrompt | None]
"""A turn's reward, and unless it was the last, the prompt for the next one."""


class Episode(Protocol):
    transcript: str
    """All that came after the prompt, as text."""

    @property
    def counts(self) -> Mapping[str, int]:
        """Of what happened in it, for the journal."""

    def reset(self, seed: int) -> Pending[Prompt]:
        """The seed is its group's. An episode whose row is a seed needs no other."""

    def step(self, completion: Tokens, seed: int) -> Pending[Outcome]:
        """The seed is this turn's own."""


class ToolUse:
    """Tools, with the way in which one format calls them."""

    def __init__(self, toolbox: Toolbox, format: ChatFormat, max_turns: int | None) -> None:
        self.toolbox, self.max_turns, self._format = toolbox, max_turns or TOOL_TURNS, format
        self._parsers: dict[str, CallParser] = {}

    def parser(self, row: Row) -> CallParser:
        options, format = options_of(row.values), self._format
        ends = list(map(format.chat_template.spelling, sorted(format.ends | format.model_ends)))
        if (key := repr((options, ends))) not in self._parsers:
            self._parsers[key] = CallParser(format.chat_template, options, ends)
        return self._parsers[key]


class PromptEpisode:
    """One turn, or with tools as many as end in calls. Its reward comes from its `response`."""

    def __init__(
        self, row: Row, format: ChatFormat, tools: ToolUse | None, environment: object = None
    ) -> None:
        self._row, self._format, self._tools, self._environment = row, format, tools, environment
        question = row.values["question"]
        given = messages_in(question, "A prompt")
        self._asked: str | Messages = given or str(question)
        if tools:
            self._asked = format.prompt_messages(question, given, row.values)
        self._prompt = Prompt(row.text, row.prompt, [])
        self._said, self._text, self._turns = list[Message](), "", 0
        self._seed = zlib.crc32(row.prompt.tobytes() + row.where.partition(" of ")[0].encode())
        self.transcript = ""
        self.counts = collections.Counter(
            dict.fromkeys(("tool_calls", "tool_errors") if tools else (), 0)
        )

    def reset(self, seed: int) -> Pending[Prompt]:
        if not self._tools or self._environment is None:
            return Pending((), lambda: self._prompt)
        every = cast(Mapping[str, object], self._row.values.get(EVERY_COLUMN, {}))
        columns = {**every, **columns_of(self._row)}
        added = self._tools.toolbox.reset(
            self._environment, columns, self._row.where, self._seed + seed
        )

        def prompt() -> Prompt:
            *before, last = cast(Messages, self._asked)
            self._asked = [*before, last | {"content": text_of(last) + added.result()}]
            self._prompt = self._format.prompt_of(self._asked, options_of(self._row.values))
            return self._prompt

        return Pending(added.calls, prompt)

    def step(self, completion: Tokens, seed: int) -> Pending[Outcome]:
        format, tools = self._format, self._tools
        self._text, self._turns = format.decode(completion), self._turns + 1
        self.transcript += self._text
        message, is_malformed = self._message(completion)
        self._said.append(message)
        calls = message.get("tool_calls") or []
        if not tools:
            return Pending((), lambda: (0.0, None))
        end = format.until_end(completion)[1]
        is_cut = bool(calls) and (end is None or self._turns == tools.max_turns)
        self.counts["tool_calls"] += len(calls) + is_malformed
        self.counts["tool_errors"] += len(calls) * is_cut + is_malformed
        if not calls or is_cut:
            return Pending((), lambda: (0.0, None))
        results = tools.toolbox.call(calls, self._environment, self._seed + seed)
        return Pending(
            results.calls, lambda: (0.0, self._next_prompt(completion, results.result()))
        )

    def _message(self, completion: Tokens) -> tuple[Message, bool]:
        """And whether it has a call that cannot be read."""
        tokenizer, tokens, tools = self._format.tokenizer, completion.tolist(), self._tools
        if getattr(tokenizer, "response_template", None) and not isinstance(self._asked, str):
            schemas, prefix = tools and tools.toolbox.schemas, self._prompt.tokens.tolist()
            try:
                message = tokenizer.parse_response(tokens, prefix=prefix, tools=schemas)
                for call in message.get("tool_calls") or ():
                    call["function"]["arguments"] = {**(call["function"].get("arguments") or {})}
                    call["function"]["name"] = str(call["function"]["name"])
                return {"role": "assistant", "content": "", **message}, False
            except (ValueError, TypeError, LookupError, AttributeError):
                return {"role": "assistant", "content": self._text}, True
        if tools and tools.toolbox.schemas:
            text = self._format.until_end(completion)[0]
            message, is_malformed = tools.parser(self._row).parse(text, tools.toolbox.properties)
            if "tool_calls" in message or "reasoning_content" in message or is_malformed:
                return message, is_malformed
        content = tokenizer.decode(tokens, skip_special_tokens=True)
        return {"role": "assistant", "content": content}, False

    def _next_prompt(self, completion: Tokens, results: list[ToolResult]) -> NextPrompt:
        assert self._tools
        messages, format = [result.message for result in results], self._format
        self._said += messages
        self.counts["tool_errors"] += sum(result.failed for result in results)
        self.transcript += "".join(f"\n> {message['content']}" for message in messages) + "\n"
        # A result is data: a special token that it spells must not end or open a turn.
        inert = [m | {"content": format.chat_template.defused(m["content"])} for m in messages]
        text = self._tools.parser(self._row).after_calls(inert)
        last = format.tokenizer.decode(completion[-1:].tolist())
        self._prompt = NextPrompt(text, format.encode.after(last, text), [])
        return self._prompt

    @property
    def answer(self) -> str:
        return self._text

    def response(self, tokens: Tokens) -> Response:
        """`tokens` are all that follow the prompt's."""
        said = list(self._said)
        while said[-1]["role"] == "tool":  # there was no room for it, so the model never saw it
            said.pop()
        completion = said[0]["content"] if isinstance(self._asked, str) else said
        return Response(
            self._row, self._text, tokens.tolist(), self._asked, completion, self._environment
        )
