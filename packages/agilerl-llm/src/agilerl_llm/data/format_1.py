"""How runs and agents that were stored in format 1 format their text, and go on formatting it.

Their fitness, their position in the data and their adapters all rest on these tokens.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_llm.data.chat_template import PLACEHOLDER
from agilerl_llm.data.formats import (
    ChatFormat,
    DialogueFormat,
    Example,
    NextPrompt,
    Prompt,
    Values,
    exchanges,
)
from agilerl_llm.data.messages import Messages, TemplateOptions, as_messages, text_of
from agilerl_llm.data.transcript import NO_TOKENS, Transcript

_EARLIER = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": PLACEHOLDER}]


def format_class(turns: bool, version: int) -> type[ChatFormat]:
    if version == 1:
        return _DialogueFormat if turns else _ChatFormat
    return DialogueFormat if turns else ChatFormat


class _ChatFormat(ChatFormat):
    """A response is the text of its last message, encoded apart from the prompt."""

    version = 1

    @property
    def ends(self) -> frozenset[int]:
        return frozenset({self.tokenizer.eos_token_id} - {None})

    def prompt(self, question: object, values: Values | None = None) -> Prompt:
        if any(value for column, value in (values or {}).items() if column != "answer"):
            return ChatFormat.prompt(self, question, values)  # with tools, which it never met
        listed = question if isinstance(question, list | tuple) else ()
        given = self._as_typed(listed) if any(isinstance(m, Mapping) for m in listed) else None
        if given is None and not str(question).strip():
            return Prompt("", NO_TOKENS, [])
        messages = self.prompt_messages(question, given, values or {})
        if not self.chat and given is None:
            text = _joined(messages)
            return Prompt(text, self.encode(text, add_special_tokens=True), [])
        if messages[-1]["role"] == "assistant" and text_of(messages[-1]).strip():
            text = self.chat_template(messages, {}, continue_final_message=True)
        else:
            asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
            text = self.chat_template(asked, {}, add_generation_prompt=True)
        return Prompt(text, self.encode(text), messages)

    def example_text(self, values: Values, prompt: str, responses: Sequence[str]) -> Example:
        question = values[prompt]
        if isinstance(question, list) and any(question == values[column] for column in responses):
            question = question[:-1]
        asked = self.prompt(question, {"answer": values.get("answer")})
        reply = (self._response(asked, values[column]) for column in responses)
        transcripts = [Transcript.alternating([asked.tokens, tokens]) for tokens in reply]
        return Example(asked.text, asked.tokens, transcripts)

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        tokens, end = np.asarray(tokens).tolist(), self.tokenizer.eos_token_id
        tokens = tokens[: tokens.index(end)] if end in tokens else tokens
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def _read_template(self, template: object) -> Messages:
        return self._as_typed(template)

    def _as_typed(self, given: object) -> Messages:
        listed = given if isinstance(given, list | tuple) else []
        if listed and all(isinstance(m, Mapping) and {"role", "content"} <= set(m) for m in listed):
            return list(map(dict, listed))
        return as_messages(given, "A prompt")

    def _response(self, prompt: Prompt, response: object) -> np.ndarray:
        if isinstance(response, list | tuple | Mapping):
            turns = [response] if isinstance(response, Mapping) else response
            response = text_of(self._as_typed(turns)[-1])
        if not (text := str(response)).strip():
            return NO_TOKENS
        if prompt.messages and prompt.messages[-1]["role"] != "assistant":
            whole = self.chat_template(
                [*prompt.messages, {"role": "assistant", "content": text}], {}
            )
            if whole.startswith(prompt.text):
                tokens = self.encode(whole[len(prompt.text) :])
                ends = [i for i, t in enumerate(tokens.tolist()) if t in self.chat_template.special]
                if ends and not self.decode(tokens[ends[-1] :]).strip():
                    return tokens[: ends[-1] + 1]
        return np.append(self.encode(text), np.int32(self.tokenizer.eos_token_id))


class _DialogueFormat(_ChatFormat, DialogueFormat):
    """One sequence, to which the chat template supplies only what comes between two turns."""

    def prompt(self, question: object, values: Values | None = None) -> Prompt:
        if not isinstance(question, list | tuple):
            return super().prompt(question, values)
        parts = exchanges(self._as_typed(question))
        if len(parts) % 2 == 0 or any((values or {}).values()):
            return DialogueFormat.prompt(self, question, values)
        return Prompt("", np.concatenate(self._pieces(parts, {})), [])

    def begin(self, observation: str) -> Prompt:
        return super().prompt(observation)

    def next_prompt(self, asked: Prompt, completion: np.ndarray, observation: str) -> NextPrompt:
        observed = [{"role": "user", "content": observation}]
        return NextPrompt("", self._after_turn(int(completion[-1]), observed), [])

    def dialogue_text(self, messages: Messages, values: Values) -> Transcript:
        return self._by_pieces(messages, {})

    def _pieces(self, parts: list[Messages], options: TemplateOptions) -> list[np.ndarray]:
        as_text = not self.chat or (self.template and len(parts[0]) == 1)
        pieces = [super().prompt(_joined(parts[0]) if as_text else parts[0]).tokens]
        for i, part in enumerate(parts[1:]):
            if i % 2:
                pieces.append(self._after_turn(int(pieces[-1][-1]), part))
            else:
                pieces.append(self._or_end(self._response(self._any_prompt, text_of(part[0]))))
        return pieces

    def _after_turn(self, last: int, messages: Messages) -> np.ndarray:
        text = f"\n{_joined(messages)}"
        if self.chat:
            whole = self.chat_template([*_EARLIER, *messages], {}, add_generation_prompt=True)
            if PLACEHOLDER not in whole:
                raise UsageError("The model's chat template leaves out the assistant's turns.")
            text = whole.partition(PLACEHOLDER)[2]
            end = self.tokenizer.decode([last]) if last in self.chat_template.special else None
            if end and text.lstrip().startswith(end):
                text = text.lstrip().removeprefix(end)
        return self._or_end(self.encode(text))

    def _or_end(self, tokens: np.ndarray) -> np.ndarray:
        return tokens if len(tokens) else np.array([self.tokenizer.eos_token_id], np.int32)

    @functools.cached_property
    def _any_prompt(self) -> Prompt:
        return _ChatFormat(self.tokenizer, None, self.chat).prompt(_EARLIER[0]["content"])


def _joined(messages: Messages) -> str:
    return "\n".join(map(text_of, messages))
