"""Opening a tokenizer again, as it was when an agent trained with it."""

import copy
from collections.abc import Mapping
from typing import Any

import transformers

from agilerl.plugin_api import UsageError
from agilerl.protocols import State
from agilerl_llm.model.loading import unreadable
from agilerl_llm.model.origin import FINDING

_SAMPLE = "The 12 foxes\nask: 3+4=?"


def open_tokenizer(name: str, settings: Mapping[str, Any]) -> Any:
    wanted = {k: v for k, v in settings.items() if k in (*FINDING, "token", "cache_dir")}
    wanted["trust_remote_code"] = settings.get("trust_remote_code", False)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **wanted)
        if not tokenizer("a 1", add_special_tokens=False)["input_ids"]:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise unreadable("tokenizer", name, error, " Give one as tokenizer=...") from error
    return tokenizer


def traits(tokenizer: Any) -> State:
    """What a program may have set on it, and what it makes of a sample."""
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(f"Expected a tokenizer of transformers, not {tokenizer!r}.")
    special = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    return {"special": special, "sample": tokenizer(_SAMPLE, verbose=False)["input_ids"]}


def as_trained(tokenizer: Any, stored: State | None, jinja: Any) -> tuple[Any, bool]:
    """It or a copy, with those special tokens and that chat template; and whether it then encodes
    as the stored one did.
    """
    now = traits(tokenizer)
    stored = stored or now
    special = {k: v for k, v in stored["special"].items() if now["special"].get(k) != v}
    if special or (jinja and jinja != tokenizer.chat_template):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens(special)
        tokenizer.chat_template = jinja or tokenizer.chat_template
        now = traits(tokenizer)
    return tokenizer, now["sample"] == stored["sample"]
