"""From a row to the tokens of a prompt, and of the responses to it."""

import copy
import logging
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl.protocols import State
from agilerl_llm.data.messages import (
    BEYOND_CONTENT,
    Messages,
    Options,
    as_messages,
    beyond,
    first_difference,
    followed,
    is_blank,
    messages_in,
    options_of,
    text_of,
)
from agilerl_llm.data.rendering import Renderer
from agilerl_llm.data.transcript import NOTHING, Draft, Transcript
from agilerl_llm.data.turns import Turns

_log = logging.getLogger("agilerl")
_FIELDS = re.compile(r"\{(question|answer)\}")
_LIKE_A_FIELD = re.compile(r"(?<![\w{])\{([A-Za-z_]\w*)\}")
Values = Mapping[str, object]
"""A row's, by column."""


@dataclass(frozen=True, eq=False)
class Prompt:
    text: str
    tokens: np.ndarray
    messages: Messages
    """Empty for text that has not been through the chat template."""


@dataclass(frozen=True, eq=False)
class Example:
    text: str
    prompt: np.ndarray
    responses: list[Transcript]
    """Each with its prompt. A blank one has nothing to learn."""


@dataclass(frozen=True)
class _Plain:
    prompt: str
    responses: list[str]


Drafted = Example | _Plain | list[tuple[str, Draft]]
"""An example, or its text: plain, or for each response its first prompt and its sequences."""


class Chat:
    """With `chat`, text goes through the model's chat template. A list of messages always does."""

    version: ClassVar[int] = 2
    """Of the rules by which rows become tokens. A stored run or agent keeps its own."""

    def __init__(self, tokenizer: Any, template: Any = None, chat: bool | None = True) -> None:
        if not callable(getattr(tokenizer, "apply_chat_template", None)):
            raise UsageError(f"Expected a tokenizer of transformers, not {tokenizer!r}.")
        if chat is None and not (chat := bool(tokenizer.chat_template)):
            _log.warning("The model has no chat template, so text is used as it is.")
        self.tokenizer, self.chat = tokenizer, bool(chat)
        self.template = None if template is None else self._read_template(template)
        if self.template and not self.uses("question"):
            raise UsageError("The template never uses {question}, so all prompts would be equal.")
        for message in self.template or ():
            for name in sorted(
                set(_LIKE_A_FIELD.findall(text_of(message))) - {"question", "answer"}
            ):
                _log.warning("Only {question} and {answer} are filled in, so {%s} stays.", name)
        self.model_ends = set[int]()
        """Further tokens at which a model stops. The agents that generate for it add theirs."""
        self._render = Renderer(tokenizer)
        self.encode, self._turns = self._render.encode, Turns(self._render, self.tell)
        self._told = set[str]()
        if chat:
            self._render.require()

    @classmethod
    def of(cls, tokenizer: object, template: object, chat: bool | None) -> Self:
        """A run gives a gym the one that it has made, in place of the tokenizer."""
        return tokenizer if isinstance(tokenizer, cls) else cls(tokenizer, template, chat)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chat) and self.state() == other.state()

    @property
    def ends(self) -> frozenset[int]:
        """The tokens with which training ends a turn."""
        return self._render.ends

    def tell(self, notice: str) -> None:
        """Once, however many rows or episodes give cause."""
        if notice not in self._told:
            self._told.add(notice)
            _log.warning("%s", notice)

    def uses(self, field: str) -> bool:
        return any(f"{{{field}}}" in text_of(message) for message in self.template or ())

    def state(self) -> State:
        jinja = copy.copy(self.tokenizer.chat_template)
        state = {"template": self.template, "chat": self.chat, "chat_template": jinja}
        later = {"version": self.version, "ends": sorted(self.ends)}
        return state | (later if self.version > 1 else {})

    def padding(self) -> int:
        """Masks come from lengths, so any token that decoding drops will do."""
        pad, end = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        if end is None:
            also = "" if pad is not None else "no pad token and "
            raise UsageError(f"The tokenizer has {also}no end token. Set its eos_token.")
        if pad is None:
            _log.warning("The tokenizer has no pad token, so its end token pads.")
        return end if pad is None else pad

    def prompt(self, question: object, values: Values | None = None) -> Prompt:
        given, options = messages_in(question, "A prompt"), options_of(values or {})
        if given is None and not str(question).strip():
            return Prompt("", NOTHING, [])
        messages = self._asked(question, given, values or {})
        return self._prompt(messages, options, self.chat or given is not None)

    def examples(self, rows: Sequence[Drafted]) -> list[Example]:
        """Many rows are encoded much faster together than one by one."""
        drafts = [draft for row in rows if isinstance(row, list) for _, draft in row]
        transcripts, examples = iter(self.encode.transcripts(drafts)), []
        plain = iter(self._plain([row for row in rows if isinstance(row, _Plain)]))
        for row in rows:
            if isinstance(row, list):
                responses = [next(transcripts) for _ in row]
                examples.append(Example(row[0][0], responses[0].prompt, responses))
            else:
                examples.append(next(plain) if isinstance(row, _Plain) else row)
        return examples

    def draft(self, values: Values, prompt: str, responses: Sequence[str]) -> Drafted:
        """From the columns of those names. Where one holds both, it is a whole conversation."""
        question, options = values[prompt], options_of(values)
        given = messages_in(question, "A prompt")
        if not responses or (given is None and not str(question).strip()):
            alone = self.prompt(question, values)
            return Example(alone.text, alone.tokens, [])
        asked = self._asked(question, given, values)
        if given and any(question == values[column] for column in responses):
            wholes = [messages_in(values[column], "A response") or [] for column in responses]
            if not given[1:] or all(whole[:1] == given[:1] for whole in wholes):
                first = first_difference(wholes)
                return [self._draft(whole, first, options) for whole in wholes]
            asked = given = given[:-1]
        forms = [asked, given or as_messages(str(question), "A prompt")]
        replies = [_response(values[column], forms) for column in responses]
        if given is None and not self.chat:
            if any(len(reply) > 1 for reply in replies):
                raise _needs_chat("A response of several messages")
            return _Plain(plain_text(asked, options), [plain_text(reply, {}) for reply in replies])
        found = []
        for reply in replies:
            whole, begun = followed(asked, reply)
            found.append(self._draft(whole, len(whole) - len(reply), options, begun))
        return found

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        """A completion's text up to the end of its turn, with any tags that are special tokens."""
        text, end = self._until_end(tokens)
        closing = self._render.closing
        if self._render.end is not None:
            closing = closing.partition(self._render.spelling(self._render.end))[0]
        return text.removesuffix(closing.rstrip()) if end is not None else text

    def _until_end(self, tokens: Sequence[int] | np.ndarray) -> tuple[str, int | None]:
        words, ends, kept = self.tokenizer, self.ends | self.model_ends, []
        silent, end = {words.pad_token_id, words.bos_token_id, words.unk_token_id}, None
        for token in np.asarray(tokens).tolist():
            if token in ends:
                end = token
                break
            if token not in silent or token not in self._render.special:
                kept.append(token)
        return words.decode(kept), end

    def _read_template(self, template: object) -> Messages:
        return as_messages(template, "The template")

    def _asked(self, question: object, given: Messages | None, values: Values) -> Messages:
        if given and self.template:
            raise UsageError("A list of messages is a whole prompt, so it takes no template.")
        if self.template:
            answer = values.get("answer")
            fields = {"question": question, "answer": "" if answer is None else answer}
            return [
                m | {"content": _fill(text_of(m), fields)} if m["content"] else m
                for m in self.template
            ]
        return given or [{"role": "user", "content": str(question)}]

    def _prompt(self, messages: Messages, options: Options, templated: bool) -> Prompt:
        if not templated:
            text = plain_text(messages, options)
            return Prompt(text, self.encode.plain([text])[0], [])
        self._refuse_templated(messages[-1:])
        text = self._turns.prompt(messages, options)
        return Prompt(text, self.encode(text), messages)

    def _draft(
        self, messages: Messages, first: int, options: Options, begun: str = ""
    ) -> tuple[str, Draft]:
        replies = (m for m in messages[first:] if m["role"] == "assistant")
        if all(is_blank(m | {"content": text_of(m).removeprefix(begun)}) for m in replies):
            return "", []
        self._refuse_templated(messages[:first][-1:])
        return self._turns.draft(messages, first, options, begun)

    def _refuse_templated(self, messages: Messages) -> None:
        cue = self._render.cue.strip()
        if any(text_of(m).rstrip().endswith(cue) for m in messages) and self._render.has_special(
            cue
        ):
            raise UsageError(
                f"The prompt ends with {cue!r}, so it has been through the chat template already. "
                "Give chat=False (--chat false), or the messages themselves."
            )

    def _plain(self, rows: Sequence[_Plain]) -> Iterator[Example]:
        pairs = [(row.prompt, text) for row in rows for text in row.responses if text.strip()]
        turns = iter(self._plain_turns(pairs))
        for row, prompt in zip(rows, self.encode.plain([row.prompt for row in rows]), strict=True):
            said = [next(turns) if text.strip() else NOTHING for text in row.responses]
            yield Example(row.prompt, prompt, [Transcript.alternating([prompt, s]) for s in said])

    def _plain_turns(self, pairs: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        """For each text before a turn, and the turn's own."""
        bare = [self._render.without_end(self.encode.without_start(text)) for _, text in pairs]
        said = self.encode.each_after([(p[0], b[0]) for p, b in zip(pairs, bare, strict=True)])
        usual = self.tokenizer.eos_token_id
        ends = [np.int32(usual if end is None else end) for _, end in bare]
        return list(map(np.append, said, ends))


def plain_text(messages: Messages, options: Options) -> str:
    fields = [*options, *(field for m in messages for field in BEYOND_CONTENT if field in m)]
    if fields:
        raise _needs_chat(f"`{fields[0]}`")
    return "\n".join(map(text_of, messages))


def _needs_chat(what: str) -> UsageError:
    return UsageError(
        f"{what} has no place in plain text. Give chat=True (--chat true) and a model with a chat "
        "template, or remove it from the data."
    )


def _response(value: object, prompts: Sequence[Messages]) -> Messages:
    """Text that only looks like messages, and does not follow the prompt, stays text."""
    try:
        messages = messages_in(value, "A response")
        if messages is None and isinstance(value, list | tuple | Mapping):
            raise UsageError("A response must be text, or messages with `role` and `content`.")
        if messages:
            return beyond(prompts, messages)
    except UsageError:
        if not isinstance(value, str):
            raise
    return [{"role": "assistant", "content": str(value)}]


def _fill(template: str, values: Mapping[str, Any]) -> str:
    """As `str.format` where that would work. Otherwise other braces, as of JSON, are just text."""
    try:
        fields = {field for _, field, _, _ in string.Formatter().parse(template)}
        if fields <= {None, *values} and fields != {None}:
            return template.format(**values)
    except (ValueError, TypeError):
        pass
    return _FIELDS.sub(lambda match: str(values[match[1]]), template)
