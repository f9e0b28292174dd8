"""Each turn of the assistant as the model would produce it, under the model's chat template.

A turn is what the template adds to the prompt for it. Turns share a sequence as long as the
template writes the earlier ones unchanged. Where it does not, as when it drops their reasoning,
the earlier ones keep the sequence in which they were the last.
"""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from agilerl.plugin_api import UsageError
from agilerl_llm.data.messages import (
    BEYOND_CONTENT,
    USUAL_ROLES,
    Message,
    Messages,
    Options,
    text_of,
)
from agilerl_llm.data.rendering import MARK, Renderer
from agilerl_llm.data.transcript import Draft, Span, shared_length

_CLOSING_TAG = re.compile(r"</[\w:]+>|\[/\w+\]|<\w+\|>")
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_INSTRUCTING = ("system", "developer")
_REOPENED = 64
"""Characters at the end of a prompt that may hold the start of the reply's own text."""


@dataclass(frozen=True)
class _Turn:
    text: str
    """Its prompt and itself."""
    span: Span


class Turns:
    def __init__(self, render: Renderer, tell: Callable[[str], None]) -> None:
        self._render, self._tell = render, tell
        self._asked: tuple[object, str] = (None, "")
        """The latest prompt of a turn, which a second response to it needs again."""
        self._written = set[tuple[str, bool]]()
        """The roles, as the first message or a later one, whose text the template has written."""

    def prompt(self, messages: Messages, options: Options) -> str:
        """A last message of the assistant is continued."""
        messages = self._render.fitted(messages)
        how = "add_generation_prompt"
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            if text_of(messages[-1]).strip():
                how = "continue_final_message"
            else:
                messages = messages[:-1]
        text = self._render(messages, options, **{how: True})
        self._check_context(messages, 0, options, text, how)
        return text

    def draft(
        self, messages: Messages, first: int, options: Options, begun: str = ""
    ) -> tuple[str, Draft]:
        """The first prompt, and the turns from message `first` on, which has `begun` already."""
        messages, turns, checked = self._render.fitted(messages), list[_Turn](), 0
        roles = [message["role"] for message in messages]
        for role in sorted(set(roles) - set(USUAL_ROLES)):
            self._tell(f"Messages with the role {role!r} are read, but not learned.")
        for i, message in enumerate(messages[first:], first):
            if roles[i] != "assistant" or message.get("weight") == 0:
                continue
            # Some templates write nothing until a user has spoken.
            greets = "user" not in roles[:i] and "assistant" in roles[i + 1 :]
            with contextlib.suppress(*[UsageError] * greets):
                turns.append(self._turn(messages[: i + 1], checked, options, begun * (i == first)))
                checked = i + 1
        sequences, spans = Draft(), list[Span]()
        for turn, following in zip(turns, [*turns[1:], None], strict=False):
            spans.append(turn.span)
            if not following or not following.text[: following.span.start].startswith(
                turn.text[: turn.span.stop]
            ):
                sequences.append((turn.text, spans))
                spans = []
        return turns[0].text[: turns[0].span.start] if turns else "", sequences

    def _turn(self, messages: Messages, checked: int, options: Options, begun: str) -> _Turn:
        render, (*context, said) = self._render, messages
        whole = render(messages, options)
        if begun:
            context, how = [*context, said | {"content": begun}], "continue_final_message"
        else:
            how = "add_generation_prompt"
        if self._asked[0] == (context, options, how):
            asked = self._asked[1]
        elif context:
            asked = render(context, options, **{how: True})
            self._check_context(context, checked, options, asked, how)
            self._asked = ((context, options, how), asked)
        else:
            asked = render([said | {"content": MARK}], options).partition(MARK)[0]
        text, start = whole, len(asked)
        if not whole.startswith(asked):
            text, start = self._realigned(messages, options, asked, whole)
        content = text_of(said)
        if not _holds(text[max(start - len(begun) - _REOPENED, 0) :], content):
            if closing_tag := _CLOSING_TAG.search(content):
                text, start = self._verbatim(said, asked, begun, closing_tag[0]), len(asked)
            elif not self._uses(messages, -1, "content", options, whole):
                if "tool_calls" not in said:
                    raise _left_out("the assistant's turns")
                self._tell("The chat template has no place for the text beside a tool call.")
        for field in BEYOND_CONTENT:
            if field in said and not _shows(text[start:], said[field], content):
                self._need(messages, -1, field, options, whole)
        if not text.startswith(asked) and not begun:
            self._tell(
                f"The chat template's prompt ends with {asked[start:][-40:]!r}, but it writes some "
                "replies without that, and they are learned as it writes them. If it has a switch, "
                "such as enable_thinking, give that in a `chat_template_kwargs` column and to act."
            )
        text, stop = self._ended(text, start)
        return _Turn(text, Span(start, stop, len(messages) - 1))

    def _realigned(
        self, messages: Messages, options: Options, asked: str, whole: str
    ) -> tuple[str, int]:
        """A template may move earlier text once a reply follows. The model sees `asked`."""
        (*context, said), same = messages, 0
        if context:
            context[-1] = context[-1] | {"content": MARK}
            cued = self._render.attempt(context, options, add_generation_prompt=True)
            answered = self._render.attempt([*context, said], options)
            cue = cued.rpartition(MARK)[2]
            if MARK in cued and MARK in answered and asked.endswith(cue):
                whole = asked.removesuffix(cue) + answered.rpartition(MARK)[2]
                same = len(asked) - len(cue)
        shared = asked[same : same + shared_length(asked[same:], whole[same:])]
        return whole, same + len(_HALF_A_TAG.sub("", shared))

    def _verbatim(self, said: Message, asked: str, begun: str, closing_tag: str) -> str:
        """For reasoning within the text, which the model writes although its template drops it."""
        content, cue = text_of(said).removeprefix(begun), asked[-len(self._render.cue) :]
        if "tool_calls" in said or closing_tag in cue or not self._render.closing:
            raise UsageError(
                f"The model's chat template drops the reasoning before {closing_tag} from this "
                "reply. Give it as `reasoning_content`, turn thinking on in a "
                "`chat_template_kwargs` column, or remove it."
            )
        opened = re.search(r"(<[\w:|]+>|\[\w+\])\s*\Z", asked[-_REOPENED:])
        if opened and not begun and content.lstrip().startswith(opened[1]):
            content = content.lstrip().removeprefix(opened[1])
            content = content.removeprefix(opened[0].removeprefix(opened[1]))
        return asked + content + self._render.closing

    def _ended(self, text: str, start: int) -> tuple[str, int]:
        """Up to the last token that is learned, and where the turn ends if another follows."""
        render, eos = self._render, self._render.tokenizer.eos_token
        if render.end is not None and text.endswith(render.closing):
            end = render.spelling(render.end)
            rest = render.closing.partition(end)[2]
            stop = len(text) - len(rest)
            return text.rstrip() if rest.strip() == eos else text[:stop], stop
        text = text[:start] + text[start:].rstrip()
        text += eos * (render.without_end(text[start:])[1] is None)
        return text, len(text)

    def _check_context(
        self, messages: Messages, start: int, options: Options, text: str, how: str
    ) -> None:
        """What the assistant is told must be there. Its earlier reasoning need not."""
        for i, message in enumerate(messages[start:], start):
            if message["role"] == "assistant":
                if "tool_calls" in message:
                    self._need(messages, i, "tool_calls", options, text, **{how: True})
            elif told := text_of(message).strip():
                kind = (message["role"], i == 0)
                if kind not in self._written or told not in text:  # short text is there by chance
                    self._need(messages, i, "content", options, text, **{how: True})
                    self._written.add(kind)
        if not start and isinstance(tools := options.get("tools"), list):
            # A system message may list them itself. Elsewhere a name is only a mention.
            talk = " ".join(text_of(m) for m in messages if m["role"] not in _INSTRUCTING)
            if _shows(text, tools, talk):
                return
            if self._render.attempt(messages, options | {"tools": None}, **{how: True}) == text:
                raise _left_out("`tools`")

    def _need(
        self, messages: Messages, i: int, field: str, options: Options, text: str, **how: bool
    ) -> None:
        if not self._uses(messages, i, field, options, text, **how):
            role, value = messages[i]["role"], messages[i][field]
            several = "some of " * (field == "tool_calls" and len(value) > 1)
            raise _left_out(f"{several}the `{field}` of a message with the role {role!r}")

    def _uses(
        self, messages: Messages, i: int, field: str, options: Options, text: str, **how: bool
    ) -> bool:
        """Whether `text`, which the messages give, depends on that field to its end."""
        changed, message = list(messages), dict(messages[i])
        value = message.pop(field)
        if field == "content":
            message[field] = MARK
        elif field == "tool_calls" and len(value) > 1:
            message[field] = value[:-1]
        elif field == "tool_calls":
            message[field] = [value[0] | {"function": {"name": MARK, "arguments": {}}}]
        changed[i] = message
        return self._render.attempt(changed, options, **how) != text


def _holds(text: str, part: str) -> bool:
    """Templates may lay out white space in their own way."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def _shows(text: str, value: object, mentions: str) -> bool:
    """Whether it plainly has this reasoning, or names these tools or calls beyond `mentions`."""
    if not isinstance(value, list):
        return isinstance(value, str) and _holds(text, value)
    names = collections.Counter(_names(value))
    return names.total() == len(value) and all(
        _count(name, text) - _count(name, mentions) >= n for name, n in names.items()
    )


def _count(name: str, text: str) -> int:
    """Of its uses as a word of its own."""
    return len(re.findall(rf"(?<!\w){re.escape(name)}(?!\w)", text)) if name in text else 0


def _names(entries: Iterable[object]) -> Iterable[str]:
    for entry in entries:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            yield function["name"]


def _left_out(what: str) -> UsageError:
    return UsageError(
        f"The model's chat template leaves out {what}. Choose a model or chat_template that "
        "writes it, put it in the text of the messages, or remove it from the data."
    )
