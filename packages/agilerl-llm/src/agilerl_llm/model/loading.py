"""From a name, a folder or an object to a base model that members share, and its tokenizer."""

import contextlib
import copy
import logging
import os
import re
import sys
import warnings
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
import peft
import torch
import transformers
import yaml
from peft import LoraConfig, PeftModel
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from agilerl.plugin_api import NotFoundError, UsageError, import_extra, integer, read_agent
from agilerl.protocols import State
from agilerl_llm.model.backbone import Backbone, Sharder, shallow_copy
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.networks import Adapter
from agilerl_llm.model.origin import LOCATION_KEYS, QUANTISATION, saved_config, settings_to_reopen
from agilerl_llm.model.peft import (
    lora_config_of,
    new_lora,
    peft_config_of,
    same_settings,
    take_lora,
)

_log = logging.getLogger("agilerl")
_MIN_RANK, _MAX_RANK = 4, 64
AGENT_FILE = "agent.safetensors"
PathLike = str | os.PathLike[str]
ModelSource: TypeAlias = PreTrainedModel | PeftModel | PathLike
"""A model, its name on the hub, or its folder."""
_Source = TypeVar("_Source")
_in_use: weakref.WeakValueDictionary[Hashable, Backbone] = weakref.WeakValueDictionary()
_SAMPLE_TEXT = "The 12 foxes\nask: 3+4=?"


@dataclass(frozen=True)
class LoadedModel:
    backbone: Backbone
    lora: Lora | None = None
    """The adapter that came with the model, if any."""
    lora_config: LoraConfig | None = None
    tokenizer: str | None = None
    """That adapter's folder, if it has a tokenizer too."""
    format: State | None = None
    """How prompts were formatted for that adapter, if an agent trained it."""

    def new_adapter(
        self, lora_config: object, net_config: Mapping[str, object] | None, rng: np.random.Generator
    ) -> tuple[Adapter, Lora | None]:
        """A member's adapter, and the frozen weights that it starts as. None is the bare model."""
        settings = dict(net_config or {})
        if lora_config is False or (self.lora and self.lora.is_full):
            return self._full_adapter(settings or lora_config)
        low, high = settings.pop("min_rank", None), settings.pop("max_rank", None)
        if settings and lora_config is not None:
            raise UsageError(f"With a lora_config, set {next(iter(settings))} there.")
        config, lora = lora_config_of(settings or lora_config), self.lora
        if lora is None:
            lora = new_lora(self.backbone.model, config, int(rng.integers(2**63)))
        else:
            if settings and not same_settings(config, self.lora_config):
                raise UsageError(
                    "The model's own adapter goes on training, so LoRA settings cannot apply. "
                    "Leave them out, or start from a merged model."
                )
            if lora_config and not same_settings(config, self.lora_config):
                warnings.warn(
                    "The model's own adapter goes on training, so the LoRA settings are not used. "
                    "For a new adapter, merge that one first.",
                    stacklevel=4,
                )
            config = self.lora_config
        is_new = self.lora is None and config.init_lora_weights
        initial = None if is_new or lora.equals(None) else lora
        if low is None:  # below the rank of its start, a member could not hold its reference
            low = lora.rank if initial else min(_MIN_RANK, lora.rank)
        if high is None:
            high = max(_MAX_RANK, lora.rank)
        bounds = integer("min_rank", low, 1, lora.rank), integer("max_rank", high, lora.rank, 4096)
        return Adapter(lora, config.lora_dropout, *bounds), initial

    def _full_adapter(self, lora_settings: object) -> tuple[Adapter, Lora | None]:
        model, lora = self.backbone.model, self.lora
        if lora and (lora_settings or not lora.is_full):
            raise UsageError(
                "Training cannot go over between LoRA and all weights. Export the merged model, "
                "and start from that."
            )
        if lora_settings:
            raise UsageError("Full fine-tuning has no LoRA, so it takes none of LoRA's settings.")
        if getattr(model, "is_quantized", False):
            raise UsageError("A quantised model's own weights cannot be trained. Use LoRA.")
        if lora is None:
            shards = self.backbone.shards
            weights = shards.base if shards else dict(model.named_parameters())
            lora = Lora([], [], [], 1.0, (), {k: p.detach().float() for k, p in weights.items()})
        return Adapter(lora, 0.0, 0, 0), self.lora


def locate(source: _Source) -> _Source | str:
    """A file or folder as an absolute path. A hub id or an object stays as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else str(source)


def model_settings(given: object) -> dict[str, object]:
    """Keywords of `from_pretrained`, from a mapping or its YAML."""
    with contextlib.suppress(yaml.YAMLError):
        given = yaml.safe_load(given) if isinstance(given, str) else given or {}
    if not isinstance(given, Mapping):
        raise UsageError(f"model_config is a mapping, as in {{dtype: bfloat16}}, not {given!r}.")
    return {"dtype" if key == "torch_dtype" else key: value for key, value in given.items()}


def load_model(
    model: ModelSource, settings: Mapping[str, object], device: torch.device, shard: Sharder | None
) -> LoadedModel:
    if isinstance(model, torch.nn.Module):
        if settings:
            raise UsageError("model_config applies to a model that is loaded by name.")
        return _wrap_object(model, device, shard)
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"Expected a model, its name or its folder, not {model!r}.")
    name = locate(os.fspath(model))
    if not Path(name).is_dir() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise UsageError(f"There is no folder {name}, and that is not a model's name on the hub.")
    try:
        if state := _agent_in(name):
            return _load_agent(name, state, settings, device, shard)
        if (adapter := _adapter_of(name, settings)) is None:
            return LoadedModel(_load_by_name(name, settings, device, shard))
        described = peft.PeftConfig.from_pretrained(adapter)
        settings = {"revision": described.revision, **settings} if described.revision else settings
        if not (base := described.base_model_name_or_path):
            raise UsageError(f"The adapter {adapter} names no base model. Give a PeftModel.")
        backbone = _load_by_name(locate(base), settings, device, shard)
        with torch.random.fork_rng([]):  # peft first fills the adapter from the global generator
            bare = _mapped(locate(base), settings) if shard else backbone.copy()
            wrapped = peft.PeftModel.from_pretrained(bare, adapter)
        _, lora, config = take_lora(wrapped)
        lora = lora and lora.map(lambda tensor: tensor.to(device))
        return LoadedModel(backbone, lora, config, _with_tokenizer(adapter))
    except UsageError:
        raise
    except Exception as error:  # each format and setting fails in a way of its own
        raise _unreadable("causal language model", name, error) from error


def default_dtype(device: torch.device, stored: object = None) -> str:
    """A CPU takes bfloat16 only for a model that is `stored` so, and loses nothing by it."""
    if device.type == "cpu":
        can = torch.cpu.get_capabilities()
        half = stored == torch.bfloat16 and any(map(can.get, ("avx512_bf16", "amx_bf16", "bf16")))
    else:
        half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if half else "float32"


def dtype_for(
    config: PretrainedConfig | None, settings: Mapping[str, object], device: torch.device
) -> torch.dtype:
    """The one that a model of this configuration is loaded in."""
    stored = getattr(config, "dtype", None)
    given = settings.get("dtype") or default_dtype(device, stored)
    dtype = stored or torch.float32 if given == "auto" else getattr(torch, str(given), given)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"dtype is bfloat16, float16, float32 or auto, not {given!r}.")
    return dtype


def quantisation_bits(given: object) -> int:
    """From 4bit or 8bit; or 0, from nothing or false."""
    word = re.sub(r"[\s_-]|bits?", "", str(given).lower())
    if word not in ("4", "8", "none", "false"):
        raise UsageError(f"quantization is 4bit or 8bit, not {given!r}.")
    return int(word) if word.isdigit() else 0


def with_quantisation(settings: Mapping[str, object], bits: int) -> dict[str, object]:
    """With 4 bits, as in QLoRA."""
    import_extra("bitsandbytes", "quantization", "qlora")
    method = {"quant_method": "bitsandbytes", f"load_in_{bits}bit": True}
    if bits == 4:
        method |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        method["bnb_4bit_compute_dtype"] = str(settings["dtype"]).removeprefix("torch.")
    return {**settings, QUANTISATION: method}


def base_of(name: str, settings: Mapping[str, object]) -> tuple[str, dict[str, object], bool]:
    """The base model's name and settings, and whether `name` is an agent that was trained whole."""
    if state := _agent_in(name := locate(name)):
        base = locate(state["model"]["name"] or "")
        reopening = _settings_to_go_on(base, state["model"], settings)
        return base, reopening, not state["adapter"]["lora"]["groups"]
    with contextlib.suppress(Exception):  # loading says what is wrong
        if adapter := _adapter_of(name, settings):
            name = locate(peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path or "")
    return name, dict(settings), False


def _unreadable(what: str, name: str, error: Exception, remedy: str = "") -> UsageError:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    kind = UsageError if Path(name).exists() else NotFoundError
    return kind(f"Cannot load a {what} from {name!r}: {cause}.{remedy}")


def _agent_in(name: str) -> State | None:
    """A run's champion or a saved agent. Unlike `adapter/`, its file has a checksum."""
    for file in filter(Path.is_file, (Path(name, "best", AGENT_FILE), Path(name, AGENT_FILE))):
        try:
            state = read_agent(file)
        except UsageError as error:
            if not file.with_name("adapter").is_dir():
                raise
            _log.warning("%s Going on from the adapter/ beside it.", error)
            break
        if "adapter" not in state:
            raise UsageError(f"{name} holds a {state['algo']}, which is not a language agent.")
        return state
    return None


def _load_agent(
    name: str,
    state: State,
    settings: Mapping[str, object],
    device: torch.device,
    shard: Sharder | None,
) -> LoadedModel:
    """On the base that it was trained on, in this device's usual type unless that is quantised."""
    stored = state["model"]
    if not (base := stored["name"] and locate(stored["name"])):
        raise UsageError(f"The agent in {name} names no base model. Give a PeftModel.")
    if not Path(base).is_dir() and base.startswith(("~", os.sep)):
        raise UsageError(f"The base model of {name} is no longer in {base}. Give a PeftModel.")
    if shard and not state["adapter"]["lora"]["groups"]:
        raise UsageError(f"To divide the model that {name} trained, export it and start from that.")
    backbone = _load_by_name(base, _settings_to_go_on(base, stored, settings), device, shard)
    lora = Lora.from_state(state["adapter"]["lora"], backbone.device)
    if backbone.fingerprint != stored["fingerprint"]:
        _log.warning("The adapter in %s was trained on other base weights than %s has.", name, base)
    folder = Path(name, "best" if Path(name, "best").is_dir() else "", "adapter")
    dropout = state["adapter"]["settings"]["dropout"]
    config = None if lora.is_full else peft_config_of(backbone.model, lora, dropout)
    return LoadedModel(backbone, lora, config, _with_tokenizer(folder), state["format"])


def _settings_to_go_on(base: str, stored: State, given: Mapping[str, object]) -> dict[str, object]:
    settings = settings_to_reopen(base, stored, given)
    if "dtype" not in given and not settings.get(QUANTISATION):
        settings.pop("dtype", None)
    return settings


def _with_tokenizer(adapter: str | Path) -> str | None:
    return str(adapter) if Path(adapter, "tokenizer_config.json").is_file() else None


def _adapter_of(name: str, settings: Mapping[str, object]) -> str | None:
    """Where the adapter is, if `name` is one, or a saved agent, or a run."""
    for folder in (Path(name, "best", "adapter"), Path(name, "adapter")):
        if (folder / "adapter_config.json").is_file():
            return str(folder)
    return name if find_adapter_config_file(name, token=settings.get("token")) else None


def _load_by_name(
    name: str, settings: Mapping[str, object], device: torch.device, shard: Sharder | None
) -> Backbone:
    dtype = dtype_for(saved_config(name, settings, offline=False), settings, device)
    options = {"trust_remote_code": False, **settings, "dtype": dtype}
    files = Path(name).iterdir() if Path(name).is_dir() else ()
    written = max((file.stat().st_mtime_ns for file in files), default=0)
    key = (name, written, repr(sorted(options.items())), device, shard)
    if (backbone := _in_use.get(key)) is None:
        with contextlib.ExitStack() as undo:
            if not sys.stderr.isatty() and transformers.logging.is_progress_bar_enabled():
                transformers.logging.disable_progress_bar()  # it would litter a log file
                undo.callback(transformers.logging.enable_progress_bar)
            if QUANTISATION in options:  # it is quantised as it arrives, and cannot move later
                options.setdefault("device_map", {"": device})
            load = transformers.AutoModelForCausalLM.from_pretrained
            model = _mapped(name, settings) if shard else load(name, **options)
        backbone = _in_use[key] = Backbone(model, settings, device, shard, dtype)
    return backbone


def _mapped(name: str, settings: Mapping[str, object]) -> PreTrainedModel:
    """In the files' own type, a weight takes no memory until it is copied."""
    options = {"trust_remote_code": False, **settings, "dtype": "auto"}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def _wrap_object(given: nn.Module, device: torch.device, shard: Sharder | None) -> LoadedModel:
    """The backbone shares the weights of the user's object, which is left as it is."""
    if any(hasattr(parameter, "ds_id") for parameter in given.parameters()):
        raise UsageError(
            "DeepSpeed divided this model as it was loaded. Give model_name instead, or load it "
            "with zero3_init_flag off."
        )
    model, lora, config = take_lora(shallow_copy(given))
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
        raise UsageError(f"Expected a causal language model, not a {type(model).__name__}.")
    if model.device.type != "cpu" and device.type == "cpu":
        _log.warning(
            "The model is on %s, and is copied to the CPU, as `device` says.", model.device
        )
    model.name_or_path = model.name_or_path and locate(model.name_or_path)
    key = (id(given), tuple(p.data_ptr() for p in model.parameters()), device, shard)
    if (backbone := _in_use.get(key)) is None:
        backbone = _in_use[key] = Backbone(model, {}, device, shard)
        backbone.source_model = given
        backbone.has_original_names = lora is None or isinstance(given, peft.PeftModel)
    return LoadedModel(backbone, lora and Lora.from_state(lora.state(), device), config)


def load_tokenizer(name: str, settings: Mapping[str, object]) -> PreTrainedTokenizerBase:
    wanted = {k: v for k, v in settings.items() if k in (*LOCATION_KEYS, "token", "cache_dir")}
    wanted["trust_remote_code"] = settings.get("trust_remote_code", False)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **wanted)
        if not tokenizer("a 1", add_special_tokens=False)["input_ids"]:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise _unreadable("tokenizer", name, error, " Give one as tokenizer=...") from error
    return tokenizer


def tokenizer_traits(tokenizer: object) -> State:
    """What a program may have set on it, and what it makes of a sample."""
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(f"Expected a tokenizer of transformers, not {tokenizer!r}.")
    special = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    return {"special": special, "sample": tokenizer(_SAMPLE_TEXT, verbose=False)["input_ids"]}


def restore_tokenizer(
    tokenizer: PreTrainedTokenizerBase, stored: State | None, jinja: str | dict[str, str] | None
) -> tuple[PreTrainedTokenizerBase, bool]:
    """It or a copy, with those special tokens and that chat template; and whether it then encodes
    as the stored one did.
    """
    now = tokenizer_traits(tokenizer)
    stored = stored or now
    special = {k: v for k, v in stored["special"].items() if now["special"].get(k) != v}
    if special or (jinja and jinja != tokenizer.chat_template):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens(special)
        tokenizer.chat_template = jinja or tokenizer.chat_template
        now = tokenizer_traits(tokenizer)
    return tokenizer, now["sample"] == stored["sample"]
