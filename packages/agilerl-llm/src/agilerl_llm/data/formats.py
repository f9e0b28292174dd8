"""How rows, conversations and episodes become the tokens of prompts and responses."""

import copy
import itertools
import logging
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl.protocols import State
from agilerl_llm.data.chat_template import ChatTemplate, TurnSplitter
from agilerl_llm.data.messages import (
    EXTRA_FIELDS,
    Messages,
    TemplateOptions,
    as_messages,
    first_difference,
    is_blank,
    join_response,
    messages_in,
    options_of,
    text_of,
    without_prompt,
)
from agilerl_llm.data.transcript import NO_TOKENS, MarkedText, Span, Transcript, shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_log = logging.getLogger("agilerl")
_FIELDS = re.compile(r"\{(question|answer)\}")
_LIKE_A_FIELD = re.compile(r"(?<![\w{])\{([A-Za-z_]\w*)\}")
Values = Mapping[str, object]
"""A row's, by column."""
JOINED = "joined"
"""Is true among a row's values if a response is encoded together with its prompt, as in TRL."""
_SPACE = re.compile(r"\s*")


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


@dataclass(frozen=True)
class _Joined:
    """All is learned from where the tokens part from the prompt's. Without one, from the second."""

    prompt: str
    wholes: list[str]
    is_plain: bool


ExampleText = Example | _Plain | _Joined | list[tuple[str, MarkedText]]
"""An example, or its text: plain, or for each response its first prompt and its sequences."""
DialogueText = Transcript | MarkedText
"""A dialogue's tokens, or its text."""


class ChatFormat:
    """With `chat`, text goes through the model's chat template. A list of messages always does."""

    version: ClassVar[int] = 2
    """Of the rules by which rows become tokens. A stored run or agent keeps its own."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template: object = None,
        chat: bool | None = True,
    ) -> None:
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
        self.assistant_only = True
        """Otherwise all of a conversation's tokens are learned, or all after a row's prompt."""
        self.model_ends = set[int]()
        """Further tokens at which a model stops. The agents that generate for it add theirs."""
        self.chat_template = ChatTemplate(tokenizer)
        self.encode = self.chat_template.encode
        self._turns = TurnSplitter(self.chat_template, self.warn_once)
        self._warnings = set[str]()
        if chat:
            self.chat_template.require()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChatFormat) and self.state() == other.state()

    @property
    def ends(self) -> frozenset[int]:
        """The tokens with which training ends a turn."""
        return self.chat_template.ends

    def warn_once(self, notice: str) -> None:
        """Once, however many rows or episodes give cause."""
        if notice not in self._warnings:
            self._warnings.add(notice)
            _log.warning("%s", notice)

    def uses(self, field: str) -> bool:
        return any(f"{{{field}}}" in text_of(message) for message in self.template or ())

    def state(self) -> State:
        jinja = copy.copy(self.tokenizer.chat_template)
        state = {"template": self.template, "chat": self.chat, "chat_template": jinja}
        later = {"version": self.version, "ends": sorted(self.ends)}
        return state | (later if self.version > 1 else {})

    def pad_token_id(self) -> int:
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
            return Prompt("", NO_TOKENS, [])
        messages = self.prompt_messages(question, given, values or {})
        return self._prompt(messages, options, self.chat or given is not None)

    def prompt_of(self, messages: Messages, options: TemplateOptions) -> Prompt:
        """Of messages that have been through `prompt_messages`."""
        return self._prompt(messages, options, True)

    def examples(self, rows: Sequence[ExampleText]) -> list[Example]:
        """Many rows are encoded much faster together than one by one."""
        texts = [marked for row in rows if isinstance(row, list) for _, marked in row]
        transcripts, examples = iter(self.encode.transcripts(texts)), []
        plain = iter(self._plain([row for row in rows if isinstance(row, _Plain)]))
        joined = iter(self._joined([row for row in rows if isinstance(row, _Joined)]))
        for row in rows:
            if isinstance(row, _Joined):
                examples.append(next(joined))
            elif isinstance(row, list):
                responses = [next(transcripts) for _ in row]
                examples.append(Example(row[0][0], responses[0].prompt, responses))
            else:
                examples.append(next(plain) if isinstance(row, _Plain) else row)
        return examples

    def example_text(self, values: Values, prompt: str, responses: Sequence[str]) -> ExampleText:
        """From the columns of those names. Where one holds both, it is a whole conversation."""
        question, options = values[prompt], options_of(values)
        given = messages_in(question, "A prompt")
        if not responses or (given is None and not str(question).strip()):
            alone = self.prompt(question, values)
            return Example(alone.text, alone.tokens, [])
        asked = self.prompt_messages(question, given, values)
        is_whole = len(responses) == 1 and question == values[responses[0]]
        if values.get(JOINED) and given is None and is_whole:
            if self.chat or self.template:
                raise UsageError("A `text` is learned as it is, so it takes no chat or template.")
            return _Joined("", [self._ended(str(question))], True)
        # TRL also counts the white space that the template puts after the last turn.
        trails = bool(values.get(JOINED)) or len(responses) > 1
        if given and any(question == values[column] for column in responses):
            wholes = [messages_in(values[column], "A response") or [] for column in responses]
            if not given[1:] or all(whole[:1] == given[:1] for whole in wholes):
                first = first_difference(wholes)
                if not self.assistant_only:
                    return self._every_token(wholes, 0 if is_whole else first, options)
                return [self._marked_text(whole, first, options, "", trails) for whole in wholes]
            asked = given = given[:-1]
        forms = [asked, given or as_messages(str(question), "A prompt")]
        replies = [_response(values[column], forms) for column in responses]
        if given is None and not self.chat:
            if any(len(reply) > 1 for reply in replies):
                raise _needs_chat("A response of several messages")
            text, texts = plain_text(asked, options), [plain_text(reply, {}) for reply in replies]
            if values.get(JOINED) and all(map(str.strip, texts)):
                return _Joined(text, [self._ended(text + reply) for reply in texts], True)
            return _Plain(text, texts)
        if not self.assistant_only and asked[-1]["role"] != "assistant":
            return self._every_token([[*asked, *reply] for reply in replies], len(asked), options)
        found = []
        for reply in replies:
            whole, begun = join_response(asked, reply)
            found.append(self._marked_text(whole, len(whole) - len(reply), options, begun, trails))
        return found

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        """A completion's text up to the end of its turn, with any tags that are special tokens."""
        text, end = self.until_end(tokens)
        closing = self.chat_template.closing
        if self.chat_template.end is not None:
            closing = closing.partition(self.chat_template.spelling(self.chat_template.end))[0]
        return text.removesuffix(closing.rstrip()) if end is not None else text

    def until_end(self, tokens: Sequence[int] | np.ndarray) -> tuple[str, int | None]:
        tokenizer, ends, kept = self.tokenizer, self.ends | self.model_ends, []
        silent, end = {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id}, None
        for token in np.asarray(tokens).tolist():
            if token in ends:
                end = token
                break
            if token not in silent or token not in self.chat_template.special:
                kept.append(token)
        return tokenizer.decode(kept), end

    def _read_template(self, template: object) -> Messages:
        return as_messages(template, "The template")

    def prompt_messages(self, question: object, given: Messages | None, values: Values) -> Messages:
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

    def _prompt(self, messages: Messages, options: TemplateOptions, templated: bool) -> Prompt:
        if not templated:
            text = plain_text(messages, options)
            return Prompt(text, self.encode.plain([text])[0], [])
        self._refuse_templated(messages[-1:])
        text = self._turns.prompt(messages, options)
        return Prompt(text, self.encode(text), messages)

    def _marked_text(
        self, messages: Messages, first: int, options: TemplateOptions, begun: str, trails: bool
    ) -> tuple[str, MarkedText]:
        replies = (m for m in messages[first:] if m["role"] == "assistant")
        if all(is_blank(m | {"content": text_of(m).removeprefix(begun)}) for m in replies):
            return "", []
        self._refuse_templated(messages[:first][-1:])
        prompt, sequences = self._turns.split(messages, first, options, begun)
        if trails and sequences:
            (text, spans), closing = sequences[-1], self.chat_template.closing
            if text.endswith(closing.rstrip()):
                sequences[-1] = text + closing.removeprefix(closing.rstrip()), spans
        return prompt, sequences

    def _every_token(self, wholes: list[Messages], first: int, options: TemplateOptions) -> _Joined:
        """From message `first` on."""
        prompt = self._turns.prompt(wholes[0][:first], options) if first else ""
        template = self.chat_template
        return _Joined(
            prompt, [template(template.adapt_messages(w), options) for w in wholes], False
        )

    def _ended(self, text: str) -> str:
        return text.removesuffix(self.tokenizer.eos_token) + self.tokenizer.eos_token

    def _joined(self, rows: Sequence[_Joined]) -> Iterator[Example]:
        texts = [text for row in rows for text in (row.prompt, *row.wholes)]
        encoded = zip(texts, self.encode.batch(texts), strict=True)
        for row in rows:
            own = itertools.islice(encoded, 1 + len(row.wholes))
            prompt, *wholes = (
                self.encode.started(*pair) if row.is_plain else pair[1] for pair in own
            )
            start = max(shared_length(prompt.tolist(), *(w.tolist() for w in wholes)), 1)
            responses = [Transcript.alternating(np.split(whole, [start])) for whole in wholes]
            yield Example(row.prompt or row.wholes[0], wholes[0][:start], responses)

    def _refuse_templated(self, messages: Messages) -> None:
        cue = self.chat_template.cue.strip()
        cued = any(text_of(m).rstrip().endswith(cue) for m in messages)
        if cued and self.chat_template.has_special(cue):
            raise UsageError(
                f"The prompt ends with {cue!r}, so it has been through the chat template already. "
                "Give chat=False (--chat false), or the messages themselves."
            )

    def _plain(self, rows: Sequence[_Plain]) -> Iterator[Example]:
        pairs = [(row.prompt, text) for row in rows for text in row.responses if text.strip()]
        turns = iter(self._plain_turns(pairs))
        for row, prompt in zip(rows, self.encode.plain([row.prompt for row in rows]), strict=True):
            reply = [next(turns) if text.strip() else NO_TOKENS for text in row.responses]
            yield Example(row.prompt, prompt, [Transcript.alternating([prompt, s]) for s in reply])

    def _plain_turns(self, pairs: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        """For each text before a turn, and the turn's own."""
        bare = [
            self.chat_template.without_end(self.encode.without_start(text)) for _, text in pairs
        ]
        reply = self.encode.batch_after([(p[0], b[0]) for p, b in zip(pairs, bare, strict=True)])
        usual = self.tokenizer.eos_token_id
        ends = [np.int32(usual if end is None else end) for _, end in bare]
        return list(map(np.append, reply, ends))


def plain_text(messages: Messages, options: TemplateOptions) -> str:
    fields = [*options, *(field for m in messages for field in EXTRA_FIELDS if field in m)]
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
            return without_prompt(prompts, messages)
    except UsageError:
        if not isinstance(value, str):
            raise
    return [{"role": "assistant", "content": str(value)}]


def _fill(template: str, values: Mapping[str, object]) -> str:
    """As `str.format` where that would work. Otherwise other braces, as of JSON, are just text."""
    try:
        fields = {field for _, field, _, _ in string.Formatter().parse(template)}
        if fields <= {None, *values} and fields != {None}:
            return template.format(**values)
    except (ValueError, TypeError):
        pass
    return _FIELDS.sub(lambda match: str(values[match[1]]), template)


@dataclass(frozen=True, eq=False)
class NextPrompt(Prompt):
    """The prompt for a later turn. Its `tokens` go after the turn before, as that was generated."""

    restarts: bool = False
    """The template has rewritten what came before, so `tokens` are the whole prompt."""


class DialogueFormat(ChatFormat):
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
        """The first prompt of an episode, whose text is never taken for messages."""
        if not observation.strip():
            return Prompt("", NO_TOKENS, [])
        return self._prompt(self.prompt_messages(observation, None, {}), {}, self.chat)

    def next_prompt(self, asked: Prompt, completion: np.ndarray, observation: str) -> NextPrompt:
        """Text does not always encode to the tokens that it was decoded from. So the model's own
        stay, as long as the template writes the same text.
        """
        last = self.tokenizer.decode(completion[-1:].tolist())
        if not self.chat:
            return NextPrompt("", self._between(last, f"\n{observation}"), [])
        reply = {"role": "assistant", "content": self._content(completion)}
        observed = {"role": "user", "content": observation}
        messages = join_response(asked.messages, [reply, observed])[0]
        text = self.chat_template(messages, {}, add_generation_prompt=True)
        rest = self._text_after(text, asked.text, completion)
        if rest and len(tokens := self.encode.after(last, rest)):
            return NextPrompt(text, tokens, messages)
        return NextPrompt(text, self.encode(text), messages, restarts=True)

    def dialogues(self, texts: Sequence[DialogueText]) -> list[Transcript]:
        """Many are encoded much faster together than one by one."""
        encoded = iter(self.encode.transcripts([text for text in texts if isinstance(text, list)]))
        return [next(encoded) if isinstance(text, list) else text for text in texts]

    def dialogue_text(self, messages: Messages, values: Values) -> DialogueText:
        """Every turn of the assistant is learned."""
        options = options_of(values)
        if not self.chat:
            return self._by_pieces(messages, options)
        wrapped, first, begun = self._wrapped(messages)
        added = len(wrapped) - len(messages)
        return [
            (text, [Span(span.start, span.stop, span.message - added) for span in spans])
            for text, spans in self._turns.split(wrapped, first, options, begun)[1]
        ]

    def _wrapped(self, messages: Messages) -> tuple[Messages, int, str]:
        """With the position of the first that may be learned, and what the template has of it."""
        if not self.template:
            return messages, 0, ""
        opening = exchanges(messages)[0]
        asked = self.prompt_messages(text_of(opening[0]), opening if len(opening) > 1 else None, {})
        whole, begun = join_response(asked, messages[1:]) if messages[1:] else (asked, "")
        return whole, len(whole) - len(messages[1:]), begun

    def _content(self, completion: np.ndarray) -> str:
        """Where special tokens lead up to a reply's text, as to a channel, that text alone."""
        reply, opening = self.decode(completion), self.chat_template.opening
        if not self.chat_template.has_special(opening):
            return reply
        text = self.encode(reply.rpartition(opening)[2])
        return self.tokenizer.decode(text, skip_special_tokens=True)

    def _text_after(self, text: str, asked: str, completion: np.ndarray) -> str | None:
        """What `text` has after the prompt and completion, if it begins with their text."""
        if not text.startswith(asked):
            return None
        reply, end = self.until_end(completion)
        at = len(asked)
        for word in reply.split() + ([] if end is None else [self.chat_template.spelling(end)]):
            at = space.end() if (space := _SPACE.match(text, at)) else at
            if not text.startswith(word, at):
                return None
            at += len(word)
        return text[at:].removeprefix(reply[len(reply.rstrip()) :] if end is None else "")

    def _by_pieces(self, messages: Messages, options: TemplateOptions) -> Transcript:
        parts = exchanges(messages)
        parts = parts[: len(parts) // 2 * 2]
        starts = list(itertools.accumulate(map(len, parts)))[::2]
        return Transcript.alternating(
            self._pieces(parts, options) if parts else [NO_TOKENS], starts
        )

    def _pieces(self, parts: list[Messages], options: TemplateOptions) -> list[np.ndarray]:
        """Plain text's tokens for each of `exchanges`."""
        before = self.begin(plain_text(parts[0], options))
        text, pieces = before.text, [before.tokens]
        for reply, observed in itertools.zip_longest(parts[1::2], parts[2::2]):
            pieces += self._plain_turns([(text, plain_text(reply, {}))])
            if observed is not None:
                text = f"\n{plain_text(observed, {})}"
                pieces.append(self._between(self.tokenizer.eos_token, text))
        return pieces

    def _between(self, before: str, text: str) -> np.ndarray:
        """Never nothing, since tokens that are not learned are what tells two turns apart."""
        tokens = self.encode.after(before, text)
        return tokens if len(tokens) else np.array([self.tokenizer.eos_token_id], np.int32)


def exchanges(messages: Messages) -> list[Messages]:
    """For each turn, the messages that the model sees and the one that it says. A greeting before
    anyone else has spoken belongs to the first.
    """
    opening = list(itertools.takewhile(lambda m: m["role"] in ("system", "assistant"), messages))
    parts = [opening]
    for message in messages[len(opening) :]:
        if message["role"] == "assistant":
            parts += [[message], []]
        else:
            parts[-1].append(message)
    return parts if parts[-1] else parts[:-1]
