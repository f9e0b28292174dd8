"""How a model was made from its files, as data that an agent can store and share.

Of `from_pretrained`'s keywords that is only those which change what the model computes. Others can
hold a secret, or make loading run code.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

from agilerl.plugin_api import UsageError
from agilerl.protocols import State

QUANTISATION = "quantization_config"
LOCATION_KEYS = ("revision", "subfolder", "gguf_file")
"""Keywords that say where a model's files are, as do `token` and `cache_dir`."""
_STORED = (*LOCATION_KEYS, "variant", "dtype")
_REPEATABLE = "bitsandbytes"
"""Other methods quantise with data of their own, or need more than their settings."""
_INERT = (
    *("dtype", QUANTISATION, "architectures", "model_type", "auto_map", "transformers_version"),
    *("transformers_weights", "use_cache", "pad_token_id", "bos_token_id", "id2label", "label2id"),
)


@dataclass(frozen=True)
class Origin:
    settings: State
    """Keywords of `from_pretrained`."""
    changes: State
    """Where the model's configuration differs from its file's."""
    keywords: State
    """The same, as the file's configuration takes them."""
    decoder: tuple[str, str]
    """The decoder's path in this model, and in the class that its files were saved from. Of a
    multimodal model, transformers may load only the text's part, under shorter names.
    """

    @classmethod
    def of(cls, model: PreTrainedModel, given: Mapping[str, object], dtype: torch.dtype) -> Self:
        saved, config = saved_config(model.name_or_path, given), model.config
        settings: State = {key: str(given[key]) for key in _STORED if given.get(key)}
        settings["dtype"] = str(dtype).removeprefix("torch.")
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        if capped and attention_of(config) == "eager":  # some of the others leave the cap out
            settings["attn_implementation"] = "eager"
        if (method := getattr(config, QUANTISATION, None)) and not hasattr(saved, QUANTISATION):
            method = _plain(method if isinstance(method, Mapping) else method.to_dict())
            name = method.get("quant_method")
            settings[QUANTISATION] = method if name == _REPEATABLE else {"quant_method": name}
        loaded = in_files = _decoder_path(model)
        if saved is None:
            return cls(settings, {}, {}, (loaded, loaded))
        before, after = _entries(saved), _entries(config)
        changes = {key: after[key] for key in before if after.get(key, before[key]) != before[key]}
        whole = getattr(transformers, (saved.architectures or [""])[0], None)
        if whole and saved.get_text_config() is not saved and not isinstance(model, whole):
            with contextlib.suppress(ImportError), torch.device("meta"):
                in_files = _decoder_path(whole(saved))
        return cls(settings, changes, _as_keywords(saved, changes), (loaded, in_files))

    def checkpoint_name(self, layer: str) -> str:
        loaded, in_files = self.decoder
        return in_files + layer.removeprefix(loaded) if layer.startswith(loaded) else layer

    def state(self) -> State:
        return _plain({"settings": self.settings, "changes": self.changes})

    def differences(self, stored: State) -> str:
        """In words, or nothing. Format 1 stored too little to tell."""
        if "changes" not in stored:
            return ""
        then, now = ({**state["settings"], **state["changes"]} for state in (stored, vars(self)))
        keys = (then.keys() | now.keys()) - set(LOCATION_KEYS)
        return "; ".join(
            f"{key} was {_shown(then.get(key))}, and is {_shown(now.get(key))}"
            for key in sorted(keys)
            if then.get(key) != now.get(key)
        )


def attention_of(config: PretrainedConfig) -> str:
    """The attribute by which transformers' guide to custom attention chooses the function."""
    return config._attn_implementation


def settings_to_reopen(name: str, stored: State, given: Mapping[str, object]) -> dict[str, object]:
    """Keywords for the model that `stored` describes. Any others in the file are not trusted."""
    settings = {k: v for k, v in stored["settings"].items() if k in (*_STORED, QUANTISATION)}
    if stored["settings"].get("attn_implementation") == "eager":
        settings["attn_implementation"] = "eager"
    method = settings.get(QUANTISATION, {}).get("quant_method", _REPEATABLE)
    if method != _REPEATABLE and QUANTISATION not in given:
        raise UsageError(
            f"This agent's model was quantised with {method}, which is not stored as data. Give "
            f"the same again, as model_config={{'{QUANTISATION}': ...}} or as model=..."
        )
    settings |= given
    if stored.get("changes") and (saved := saved_config(name, settings, offline=False)):
        known = _entries(saved).keys() - given.keys()
        changes = {key: value for key, value in stored["changes"].items() if key in known}
        settings = _as_keywords(saved, changes) | settings
    return settings


def _as_keywords(config: PretrainedConfig, changes: State) -> State:
    """A multimodal configuration keeps the text's entries in a part of their own."""
    text = config.get_text_config()
    part = next((name for name in config.sub_configs if getattr(config, name) is text), None)
    return {part: changes} if part and changes else changes


def without_home(name: str | None) -> str | None:
    """A path in the home folder begins with ~, which `locate` reads."""
    own = Path(os.path.expanduser("~"))  # noqa: PTH111, as Path raises for a user with no home
    for home in {own, own.resolve()} if name else ():
        if home != home.parent and Path(str(name)).is_relative_to(home):
            return Path("~", Path(str(name)).relative_to(home)).as_posix()
    return name


def for_peft(name: str) -> str | None:
    """peft does not read ~, so from within the home folder a path to the model is relative."""
    short, here = without_home(name), str(Path.cwd())
    return os.path.relpath(name) if short != name and without_home(here) != here else short or None


def saved_config(
    name: str, given: Mapping[str, object], offline: bool = True
) -> PretrainedConfig | None:
    """None for a model that has no files."""
    options = {k: given[k] for k in (*LOCATION_KEYS, "token", "cache_dir") if given.get(k)}
    options["trust_remote_code"] = given.get("trust_remote_code", False)
    with contextlib.suppress(Exception):  # an object's name can be anything
        if name:
            return transformers.AutoConfig.from_pretrained(
                name, local_files_only=offline, **options
            )
    return None


def _entries(config: PretrainedConfig) -> State:
    entries = config.get_text_config().to_dict().items()
    return _plain({key: value for key, value in entries if key not in _INERT and key[0] != "_"})


def _decoder_path(model: PreTrainedModel) -> str:
    decoder = model.get_decoder()
    return next(name for name, module in model.named_modules() if module is decoder)


def _plain(value: Mapping[str, object]) -> State:
    return json.loads(json.dumps(value, default=str))


def _shown(value: object) -> str:
    if isinstance(value, Mapping) and value.get("quant_method") == _REPEATABLE:
        kind, dtype = value.get("bnb_4bit_quant_type"), value.get("bnb_4bit_compute_dtype")
        return f"4-bit ({kind}, in {dtype})" if value.get("load_in_4bit") else "8-bit"
    return "not set" if value is None else str(value)
