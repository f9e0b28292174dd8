"""How an agent puts text to its model: as its training data was put."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from agilerl.plugin_api import EvolvableAlgorithm, UsageError
from agilerl.protocols import State
from agilerl_llm.data.chat import Chat
from agilerl_llm.data.format_1 import chat_class
from agilerl_llm.data.messages import Options
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.loading import Opened, locate
from agilerl_llm.model.origin import without_home
from agilerl_llm.model.tokenizer import as_trained, open_tokenizer, traits

_log = logging.getLogger("agilerl")


class WordedAgent(EvolvableAlgorithm):
    _backbone: Backbone

    def _begin_wording(self, opened: Opened, tokenizer: Any) -> None:
        self._tokenizer = opened.tokenizer if tokenizer is None else locate(tokenizer)
        self._traits = None if isinstance(self._tokenizer, str | None) else traits(self._tokenizer)
        self._format: State = dict.fromkeys(("template", "chat", "chat_template"))
        self._format["version"] = Chat.version
        """How the data that it trained on was put to it, so that `act` does the same."""
        self._usual: Options = {}
        """The tools and keywords of the chat template that all of that data had."""
        self._earlier_format = opened.format

    @property
    def tokenizer(self) -> Any:
        """The one that it was given or trained with, or else the model's."""
        if self._tokenizer is None or isinstance(self._tokenizer, str):
            if not (name := self._tokenizer_name()):
                raise UsageError("The tokenizer is a Python object. Pass it as tokenizer=...")
            settings = self._backbone.settings if name == self._backbone.name else {}
            opened = open_tokenizer(name, settings)
            opened, same = as_trained(opened, self._traits, self._format["chat_template"])
            if not same:
                raise UsageError(
                    f"The tokenizer in {name} gives other tokens than the one that this agent "
                    "trained with. Pass that one from Python, as tokenizer=..."
                )
            self._tokenizer = opened
        return self._tokenizer

    def _tokenizer_name(self) -> str:
        """For one that had no name, the model's will do if it can be shown to be the same."""
        stand_in = self._tokenizer is None or self._traits
        return self._tokenizer or (self._backbone.name if stand_in else "")

    def _chat(self) -> Chat:
        chat = self._format["chat"]
        chat = bool(self.tokenizer.chat_template) if chat is None else chat
        kind = chat_class(self._format.get("turns", False), self._format.get("version", 1))
        return kind(self.tokenizer, self._format["template"], chat)

    def _adopt(self, chat: Chat) -> None:
        """Put questions from now on as this chat does."""
        self._tokenizer, self._format = chat.tokenizer, chat.state()
        self._traits = traits(chat.tokenizer)

    def _note_format(self, batch: object, training: bool = True) -> None:
        """A gym's batch tells how its text was put."""
        if training and isinstance(batch, Mapping) and isinstance(chat := batch.get("chat"), Chat):
            self._adopt(chat)

    def _warn_of_other_wording(self) -> None:
        """Than that of the agent whose adapter this one started from."""
        then, now = self._earlier_format, self._format
        if not then or then["chat"] is None:
            return
        if other := [key for key in ("template", "chat", "chat_template") if then[key] != now[key]]:
            _log.warning(
                "The adapter was trained with another %s than this run has. To keep it, give that "
                "run's template, chat and tokenizer again.",
                " and ".join(other),
            )

    def state_dict(self) -> State:
        backbone, tokenizer = self._backbone, self._tokenizer
        if not isinstance(tokenizer, str | None):
            tokenizer = tokenizer.name_or_path and locate(tokenizer.name_or_path)
        tokenizer = None if tokenizer and tokenizer == backbone.name else tokenizer
        return super().state_dict() | {
            "tokenizer": without_home(tokenizer),
            "traits": copy.deepcopy(self._traits),
            "format": copy.deepcopy(self._format),
            "usual": copy.deepcopy(self._usual),
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._format, self._usual = copy.deepcopy((state["format"], state.get("usual", {})))
        self._traits = copy.deepcopy(state.get("traits"))
        if self._tokenizer is None:
            self._tokenizer = state["tokenizer"] and locate(state["tokenizer"])
        elif not isinstance(self._tokenizer, str):
            jinja = self._format["chat_template"]
            self._tokenizer, same = as_trained(self._tokenizer, self._traits, jinja)
            if not same:
                _log.warning("This tokenizer gives other tokens than the agent trained with.")
