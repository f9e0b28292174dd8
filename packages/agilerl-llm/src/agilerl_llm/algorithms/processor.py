"""An agent's tokenizer, and how it formats prompts: as its training data was formatted."""

import copy
import logging
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from transformers import PreTrainedTokenizerBase

from agilerl.plugin_api import UsageError
from agilerl.protocols import State
from agilerl_llm.data.format_1 import format_class
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.messages import TemplateOptions, options_of
from agilerl_llm.data.rows import Row
from agilerl_llm.model.loading import (
    LoadedModel,
    PathLike,
    load_tokenizer,
    locate,
    restore_tokenizer,
    tokenizer_traits,
)
from agilerl_llm.model.origin import without_home

_log = logging.getLogger("agilerl")
TokenizerSource: TypeAlias = PreTrainedTokenizerBase | PathLike


class TextProcessor:
    """The tokenizer is loaded when it is first needed. Attributes are replaced and never written
    to, so a shallow copy is independent.
    """

    def __init__(self, loaded: LoadedModel, tokenizer: TokenizerSource | None) -> None:
        self._backbone, self._earlier_settings = loaded.backbone, loaded.format
        self._tokenizer: PreTrainedTokenizerBase | str | None
        self._tokenizer = loaded.tokenizer if tokenizer is None else locate(tokenizer)
        """The object, or until it is loaded its name. None is the model's."""
        named = isinstance(self._tokenizer, str | None)
        self._traits = None if named else tokenizer_traits(self._tokenizer)
        self.settings: State = dict.fromkeys(("template", "chat", "chat_template"))
        """The `state` of the training data's format."""
        self.settings["version"] = ChatFormat.version
        self.default_options: TemplateOptions = {}
        """The tools and keywords of the chat template that all of that data had."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is None or isinstance(self._tokenizer, str):
            if not (name := self._tokenizer_name()):
                raise UsageError("The tokenizer is a Python object. Pass it as tokenizer=...")
            settings = self._backbone.settings if name == self._backbone.name else {}
            loaded = load_tokenizer(name, settings)
            loaded, same = restore_tokenizer(loaded, self._traits, self.settings["chat_template"])
            if not same:
                raise UsageError(
                    f"The tokenizer in {name} gives other tokens than the one that this agent "
                    "trained with. Pass that one from Python, as tokenizer=..."
                )
            self._tokenizer = loaded
        return self._tokenizer

    def _tokenizer_name(self) -> str:
        """For one that had no name, the model's will do if it can be shown to be the same."""
        may_substitute = self._tokenizer is None or self._traits
        return str(self._tokenizer or (self._backbone.name if may_substitute else ""))

    @property
    def has_tokenizer(self) -> bool:
        return bool(self._tokenizer_name())

    @property
    def wraps_prompts(self) -> bool:
        """Whether the model's chat template alone would format a prompt differently."""
        return bool(self.settings["template"] or self.default_options)

    @property
    def end_tokens(self) -> Collection[int]:
        return self.settings.get("ends", ())

    @property
    def version(self) -> int:
        return self.settings.get("version", 1)

    def format(self) -> ChatFormat:
        chat = self.settings["chat"]
        chat = bool(self.tokenizer.chat_template) if chat is None else chat
        kind = format_class(self.settings.get("turns", False), self.version)
        return kind(self.tokenizer, self.settings["template"], chat)

    def adopt(self, format: ChatFormat) -> None:
        """Format prompts in this way from now on."""
        self._tokenizer, self.settings = format.tokenizer, format.state()
        self._traits = tokenizer_traits(format.tokenizer)

    def rows(
        self, format: ChatFormat, prompts: Sequence[object], tools: object, keywords: object
    ) -> list[Row]:
        """`tools` and the chat template's `keywords` replace the default options."""
        options = self.default_options | options_of({"chat_template_kwargs": keywords})
        default_tools = options.pop("tools", None)
        row = {"tools": default_tools if tools is None else tools, "chat_template_kwargs": options}
        rows = []
        for number, question in enumerate(map(_checked_prompt, prompts), 1):
            prompt, values = format.prompt(question, row), row | {"question": question}
            rows.append(Row(f"prompt {number}", values, prompt.text, prompt.tokens, ()))
        return rows

    def warn_if_changed(self) -> None:
        """Compared with the agent whose adapter this one started from."""
        then, now = self._earlier_settings, self.settings
        if not then or then["chat"] is None:
            return
        if other := [key for key in ("template", "chat", "chat_template") if then[key] != now[key]]:
            _log.warning(
                "The adapter was trained with another %s than this run has. To keep it, give that "
                "run's template, chat and tokenizer again.",
                " and ".join(other),
            )

    def state_dict(self) -> State:
        name = self._tokenizer
        if not isinstance(name, str | None):
            name = name.name_or_path and locate(name.name_or_path)
        return {
            "tokenizer": without_home(None if name and name == self._backbone.name else name),
            "traits": copy.deepcopy(self._traits),
            "format": copy.deepcopy(self.settings),
            "usual": copy.deepcopy(self.default_options),
        }

    def load_state_dict(self, state: State) -> None:
        self.settings = copy.deepcopy(state["format"])
        self.default_options = copy.deepcopy(state.get("usual", {}))
        self._traits = copy.deepcopy(state.get("traits"))
        if self._tokenizer is None:
            self._tokenizer = state["tokenizer"] and locate(state["tokenizer"])
        elif not isinstance(self._tokenizer, str):
            jinja = self.settings["chat_template"]
            self._tokenizer, same = restore_tokenizer(self._tokenizer, self._traits, jinja)
            if not same:
                _log.warning("This tokenizer gives other tokens than the agent trained with.")


def several_prompts(given: object) -> list[object] | None:
    """The items of a list, array or column, unless they are the messages of one conversation."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return None
    if not isinstance(given, list | tuple):
        if getattr(given, "ndim", 1) != 1 or isinstance(given, set | frozenset):
            raise UsageError(f"act takes a list of questions, not a {type(given).__name__}.")
        return list(given)
    return None if any(isinstance(item, Mapping) for item in given) else list(given)


def _checked_prompt(given: object) -> object:
    """Only a number may stand for its text. Another object's `repr` is no prompt."""
    if isinstance(given, Mapping) and "role" in given:
        return [given]
    if isinstance(given, str) or (isinstance(given, numbers.Number) and given == given):
        return given
    if isinstance(given, list | tuple) and any(isinstance(item, Mapping) for item in given):
        return given
    raise UsageError(
        "A question is text, or a list of messages with `role` and `content`, not "
        f"{given!r:.60}. For several, give a list of those."
    )
