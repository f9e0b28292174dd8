"""A model's chat template, and the assistant's turns as the model would produce them under it.

A turn is what the template adds to the prompt for it. Turns share a sequence as long as the
template writes the earlier ones unchanged. Where it does not, as when it drops their reasoning,
the earlier ones keep the sequence in which they were the last.
"""

import collections
import contextlib
import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jinja2

from agilerl.plugin_api import UsageError
from agilerl_llm.data.messages import (
    EXTRA_FIELDS,
    USUAL_ROLES,
    Message,
    Messages,
    TemplateOptions,
    is_text_parts,
    text_of,
)
from agilerl_llm.data.transcript import Encoder, MarkedText, Span, shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLACEHOLDER = "\ue000turn\ue000"
_USER_PROBE: Message = {"role": "user", "content": "\ue000asked\ue000"}
_ASSISTANT_PROBE: Message = {"role": "assistant", "content": PLACEHOLDER}
_ARGUMENTS = '{"key":  "value"}'
CALL_ID = "123456789"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime.datetime(2025, 1, 1)
"""For chat templates that print today's, under which no run could be repeated or resumed."""
_CLOSING_TAG = re.compile(r"</[\w:]+>|\[/\w+\]|<\w+\|>")
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_INSTRUCTING = ("system", "developer")
_REOPENED = 64
"""Characters at the end of a prompt that may hold the start of the reply's own text."""


@functools.lru_cache(16)
def _dated(source: str) -> str:
    return _TODAY.sub(lambda match: repr(_DATE.strftime(match[2])), source)


class ChatTemplate:
    """Renders messages. How it opens and ends a turn is found by rendering a few probes."""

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

    def __call__(self, messages: Messages, options: TemplateOptions, **how: bool) -> str:
        self.require()
        try:
            source = _dated(self.tokenizer.get_chat_template(tools=options.get("tools")))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, **options, **how
            )
        except (jinja2.TemplateError, ValueError, TypeError, LookupError) as error:
            raise UsageError(f"The model's chat template refuses the messages: {error}") from None

    def attempt(self, messages: Messages, options: TemplateOptions, **how: bool) -> str:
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
        return self._probe(add_generation_prompt=True)

    @functools.cached_property
    def opening(self) -> str:
        """What the model writes before the text of a reply."""
        before = self._probe(_ASSISTANT_PROBE).partition(PLACEHOLDER)[0]
        return before.removeprefix(self.cue) if before.startswith(self.cue) else ""

    @functools.cached_property
    def closing(self) -> str:
        """What follows the text of a last reply."""
        return self._probe(_ASSISTANT_PROBE).partition(PLACEHOLDER)[2]

    @functools.cached_property
    def end(self) -> int | None:
        """The token in `closing` that ends the turn. What follows it may end the whole text."""
        between = self._probe(_ASSISTANT_PROBE, _USER_PROBE).partition(PLACEHOLDER)[2]
        last, eos = self._added_in(self.closing), self.tokenizer.eos_token_id
        shared = last[: shared_length(last, self._added_in(between))] or last
        if self._probe() == self.cue:  # it may open a further turn, whether asked to or not
            shared = shared if eos in shared else shared[:1]
        return eos if eos in shared else shared[-1] if shared else None

    @functools.cached_property
    def ends(self) -> frozenset[int]:
        """Every token that a turn is taught to end with. A tool call may have its own."""
        ends = {self.tokenizer.eos_token_id, self.end}
        if self.end is not None and self._call_forms:
            text = self._probe_call(*self._call_forms[0]).rstrip()
            last = self._added_in(text)[-1:] if not text.endswith(self.closing.rstrip()) else []
            ends |= {t for t in last if t in self.special and text.endswith(self.spelling(t))}
        return frozenset(end for end in ends if end is not None)

    def defused(self, text: str) -> str:
        """With a space in each special token that it spells."""
        for spelt in self._special_spellings:
            text = text.replace(spelt, f"{spelt[0]} {spelt[1:]}") if spelt in text else text
        return text

    @functools.cached_property
    def _special_spellings(self) -> list[str]:
        return [s for s in map(self.spelling, sorted(self.special)) if s and len(s) > 1]

    def has_special(self, text: str) -> bool:
        return not self.special.isdisjoint(self._added_in(text))

    def without_end(self, text: str) -> tuple[str, int | None]:
        """Data may spell out the token that is about to be put after it."""
        for end, spelt in self._end_spellings.items():
            if text.rstrip().endswith(spelt):
                return self.without_end(text.rstrip().removesuffix(spelt))[0], end
        return text, None

    def adapt_messages(self, messages: Messages) -> Messages:
        """Where the same thing has two usual forms, in the one that this template can write."""
        fitted = list(map(self._adapt_message, messages))
        if isinstance(first := fitted[0]["content"], str):
            fitted[0] = fitted[0] | {"content": self.encode.without_start(first)}
        return fitted

    def _adapt_message(self, message: Message) -> Message:
        content = message["content"]
        if is_text_parts(content) and not self._takes_parts:
            content = text_of(message)
        elif (
            isinstance(content, dict | list) and not is_text_parts(content) and self._drops_objects
        ):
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
        whole = [_USER_PROBE, _ASSISTANT_PROBE]
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in whole]
        return self.attempt(parts, {}) == self.attempt(whole, {})

    @functools.cached_property
    def _drops_objects(self) -> bool:
        """Whether it writes a tool's result only if that is text."""
        form = self._call_forms[0] if self._call_forms else ("", False)
        result = {"role": "tool", "name": "called_tool", "tool_call_id": CALL_ID}
        as_text, as_object = (
            "its_result" in self._probe_call(*form, result | {"content": content})
            for content in ("its_result", {"key": "its_result"})
        )
        return as_text and not as_object

    @functools.cached_property
    def _call_forms(self) -> list[tuple[str | None, bool]]:
        """The content beside a call, and whether its arguments are text, that come out right."""
        return [
            (blank, as_text)
            for blank, as_text in itertools.product(("", None), (False, True))
            if "called_tool" in (text := self._probe_call(blank, as_text))
            and "None" not in text
            and (_ARGUMENTS in text or not as_text)
        ]

    def _probe_call(self, blank: str | None, as_text: bool, *after: Message) -> str:
        arguments = _ARGUMENTS if as_text else json.loads(_ARGUMENTS)
        function = {"name": "called_tool", "arguments": arguments}
        call = {"id": CALL_ID, "type": "function", "function": function}
        parameters = {"type": "object", "properties": {}, "required": []}
        listed = {"name": "listed_tool", "description": "A tool.", "parameters": parameters}
        messages = [
            _USER_PROBE,
            _ASSISTANT_PROBE | {"content": blank, "tool_calls": [call]},
            *after,
        ]
        text = self.attempt(messages, {"tools": [{"type": "function", "function": listed}]})
        return text.partition(_USER_PROBE["content"])[2]

    def _probe(self, *messages: Message, **how: bool) -> str:
        text = self.attempt([_USER_PROBE, *messages], {}, **how)
        return text.partition(_USER_PROBE["content"])[2]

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


@dataclass(frozen=True)
class _Turn:
    text: str
    """Its prompt and itself."""
    span: Span


class TurnSplitter:
    def __init__(self, chat_template: ChatTemplate, warn: Callable[[str], None]) -> None:
        self.chat_template, self._warn = chat_template, warn
        self._last_prompt: tuple[object, str] = (None, "")
        """The latest prompt of a turn, which a second response to it needs again."""
        self._written = set[tuple[str, bool]]()
        """The roles, as the first message or a later one, whose text the template has written."""

    def prompt(self, messages: Messages, options: TemplateOptions) -> str:
        """A last message of the assistant is continued."""
        messages = self.chat_template.adapt_messages(messages)
        how = "add_generation_prompt"
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            if text_of(messages[-1]).strip():
                how = "continue_final_message"
            else:
                messages = messages[:-1]
        text = self.chat_template(messages, options, **{how: True})
        self._check_context(messages, 0, options, text, how)
        return text

    def split(
        self, messages: Messages, first: int, options: TemplateOptions, begun: str = ""
    ) -> tuple[str, MarkedText]:
        """The first prompt, and the turns from message `first` on, which has `begun` already."""
        messages, turns, checked = self.chat_template.adapt_messages(messages), list[_Turn](), 0
        roles = [message["role"] for message in messages]
        for role in sorted(set(roles) - set(USUAL_ROLES)):
            self._warn(f"Messages with the role {role!r} are read, but not learned.")
        for i, message in enumerate(messages[first:], first):
            if roles[i] != "assistant" or message.get("weight") == 0:
                continue
            # Some templates write nothing until a user has spoken.
            greets = "user" not in roles[:i] and "assistant" in roles[i + 1 :]
            with contextlib.suppress(*[UsageError] * greets):
                turns.append(self._turn(messages[: i + 1], checked, options, begun * (i == first)))
                checked = i + 1
        sequences, spans = MarkedText(), list[Span]()
        for turn, following in zip(turns, [*turns[1:], None], strict=False):
            spans.append(turn.span)
            if not following or not following.text[: following.span.start].startswith(
                turn.text[: turn.span.stop]
            ):
                sequences.append((turn.text, spans))
                spans = []
        return turns[0].text[: turns[0].span.start] if turns else "", sequences

    def _turn(
        self, messages: Messages, checked: int, options: TemplateOptions, begun: str
    ) -> _Turn:
        render, (*context, reply) = self.chat_template, messages
        whole = render(messages, options)
        if begun:
            context, how = [*context, reply | {"content": begun}], "continue_final_message"
        else:
            how = "add_generation_prompt"
        if self._last_prompt[0] == (context, options, how):
            prompt_text = self._last_prompt[1]
        elif context:
            prompt_text = render(context, options, **{how: True})
            self._check_context(context, checked, options, prompt_text, how)
            self._last_prompt = ((context, options, how), prompt_text)
        else:
            alone = render([reply | {"content": PLACEHOLDER}], options)
            prompt_text = alone.partition(PLACEHOLDER)[0]
        text, start = whole, len(prompt_text)
        if not whole.startswith(prompt_text):
            text, start = self._realigned(messages, options, prompt_text, whole)
        content = text_of(reply)
        if not _contains(text[max(start - len(begun) - _REOPENED, 0) :], content):
            if closing_tag := _CLOSING_TAG.search(content):
                text = self._verbatim(reply, prompt_text, begun, closing_tag[0])
                start = len(prompt_text)
            elif not self._depends_on(messages, -1, "content", options, whole):
                if "tool_calls" not in reply:
                    raise _left_out("the assistant's turns")
                self._warn("The chat template has no place for the text beside a tool call.")
        for field in EXTRA_FIELDS:
            if field in reply and not _shows(text[start:], reply[field], content):
                self._require_field(messages, -1, field, options, whole)
        if not text.startswith(prompt_text) and not begun:
            self._warn(
                f"The chat template's prompt ends with {prompt_text[start:][-40:]!r}, but it "
                "writes some replies without that, and they are learned as it writes them. If it "
                "has a switch, such as enable_thinking, give that in a `chat_template_kwargs` "
                "column and to act."
            )
        text, stop = self._ended(text, start)
        return _Turn(text, Span(start, stop, len(messages) - 1))

    def _realigned(
        self, messages: Messages, options: TemplateOptions, prompt_text: str, whole: str
    ) -> tuple[str, int]:
        """A template may move earlier text once a reply follows. The model sees `prompt_text`."""
        (*context, reply), same = messages, 0
        if context:
            context[-1] = context[-1] | {"content": PLACEHOLDER}
            cued = self.chat_template.attempt(context, options, add_generation_prompt=True)
            answered = self.chat_template.attempt([*context, reply], options)
            cue = cued.rpartition(PLACEHOLDER)[2]
            if PLACEHOLDER in cued and PLACEHOLDER in answered and prompt_text.endswith(cue):
                whole = prompt_text.removesuffix(cue) + answered.rpartition(PLACEHOLDER)[2]
                same = len(prompt_text) - len(cue)
        shared = prompt_text[same : same + shared_length(prompt_text[same:], whole[same:])]
        return whole, same + len(_HALF_A_TAG.sub("", shared))

    def _verbatim(self, reply: Message, prompt_text: str, begun: str, closing_tag: str) -> str:
        """For reasoning within the text, which the model writes although its template drops it."""
        content = text_of(reply).removeprefix(begun)
        cue = prompt_text[-len(self.chat_template.cue) :]
        if "tool_calls" in reply or closing_tag in cue or not self.chat_template.closing:
            raise UsageError(
                f"The model's chat template drops the reasoning before {closing_tag} from this "
                "reply. Give it as `reasoning_content`, turn thinking on in a "
                "`chat_template_kwargs` column, or remove it."
            )
        opened = re.search(r"(<[\w:|]+>|\[\w+\])\s*\Z", prompt_text[-_REOPENED:])
        if opened and not begun and content.lstrip().startswith(opened[1]):
            content = content.lstrip().removeprefix(opened[1])
            content = content.removeprefix(opened[0].removeprefix(opened[1]))
        return prompt_text + content + self.chat_template.closing

    def _ended(self, text: str, start: int) -> tuple[str, int]:
        """Up to the last token that is learned, and where the turn ends if another follows."""
        render, eos = self.chat_template, self.chat_template.tokenizer.eos_token
        if render.end is not None and text.endswith(render.closing):
            end = render.spelling(render.end)
            rest = render.closing.partition(end)[2]
            stop = len(text) - len(rest)
            return text.rstrip() if rest.strip() == eos else text[:stop], stop
        text = text[:start] + text[start:].rstrip()
        text += eos * (render.without_end(text[start:])[1] is None)
        return text, len(text)

    def _check_context(
        self, messages: Messages, start: int, options: TemplateOptions, text: str, how: str
    ) -> None:
        """What the assistant is told must be there. Its earlier reasoning need not."""
        for i, message in enumerate(messages[start:], start):
            if message["role"] == "assistant":
                if "tool_calls" in message:
                    self._require_field(messages, i, "tool_calls", options, text, **{how: True})
            elif observed := text_of(message).strip():
                kind = (message["role"], i == 0)
                # Short text may be there by chance, so each kind is checked properly once.
                if kind not in self._written or observed not in text:
                    self._require_field(messages, i, "content", options, text, **{how: True})
                    self._written.add(kind)
        if not start and isinstance(tools := options.get("tools"), list):
            # A system message may list them itself. Elsewhere a name is only a mention.
            talk = " ".join(text_of(m) for m in messages if m["role"] not in _INSTRUCTING)
            if _shows(text, tools, talk):
                return
            without = self.chat_template.attempt(messages, options | {"tools": None}, **{how: True})
            if without == text:
                raise _left_out("`tools`")

    def _require_field(
        self,
        messages: Messages,
        i: int,
        field: str,
        options: TemplateOptions,
        text: str,
        **how: bool,
    ) -> None:
        if not self._depends_on(messages, i, field, options, text, **how):
            role, value = messages[i]["role"], messages[i][field]
            several = "some of " * (field == "tool_calls" and len(value) > 1)
            raise _left_out(f"{several}the `{field}` of a message with the role {role!r}")

    def _depends_on(
        self,
        messages: Messages,
        i: int,
        field: str,
        options: TemplateOptions,
        text: str,
        **how: bool,
    ) -> bool:
        """Whether `text`, which the messages give, depends on that field to its end."""
        changed, message = list(messages), dict(messages[i])
        value = message.pop(field)
        if field == "content":
            message[field] = PLACEHOLDER
        elif field == "tool_calls" and len(value) > 1:
            message[field] = value[:-1]
        elif field == "tool_calls":
            message[field] = [value[0] | {"function": {"name": PLACEHOLDER, "arguments": {}}}]
        changed[i] = message
        return self.chat_template.attempt(changed, options, **how) != text


def _contains(text: str, part: str) -> bool:
    """Templates may lay out white space in their own way."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def _shows(text: str, value: object, mentions: str) -> bool:
    """Whether it plainly has this reasoning, or names these tools or calls beyond `mentions`."""
    if not isinstance(value, list):
        return isinstance(value, str) and _contains(text, value)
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
