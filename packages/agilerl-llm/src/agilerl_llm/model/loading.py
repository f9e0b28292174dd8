"""From a name, a folder or an object to a base model that members share."""

import contextlib
import logging
import os
import re
import sys
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import yaml
from transformers.utils import find_adapter_config_file

from agilerl.plugin_api import UsageError, read_agent
from agilerl.protocols import State
from agilerl_llm.model.adapter import Adapter
from agilerl_llm.model.backbone import Backbone, Shard, skeleton
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.origin import QUANTISATION, settings_to_reopen
from agilerl_llm.model.peft import describe, take_lora

_log = logging.getLogger("agilerl")
AGENT_FILE = "agent.safetensors"
_in_use: weakref.WeakValueDictionary[Hashable, Backbone] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Opened:
    backbone: Backbone
    lora: Lora | None = None
    """The adapter that came with the model, if any."""
    lora_config: Any = None
    tokenizer: str | None = None
    """That adapter's folder, if it has a tokenizer too."""
    format: State | None = None
    """How text was put to that adapter, if an agent trained it."""


def locate(source: Any) -> Any:
    """A file or folder as an absolute path. A hub id or an object stays as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(source)


def model_settings(given: Any) -> dict[str, Any]:
    """Keywords of `from_pretrained`, from a mapping or its YAML."""
    with contextlib.suppress(yaml.YAMLError):
        given = yaml.safe_load(given) if isinstance(given, str) else given or {}
    if not isinstance(given, Mapping):
        raise UsageError(f"model_config is a mapping, as in {{dtype: bfloat16}}, not {given!r}.")
    return {"dtype" if key == "torch_dtype" else key: value for key, value in given.items()}


def open_model(
    model: Any, settings: Mapping[str, Any], device: torch.device, shard: Shard | None
) -> Opened:
    if isinstance(model, torch.nn.Module):
        if settings:
            raise UsageError("model_config applies to a model that is loaded by name.")
        return _open_object(model, device, shard)
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"Expected a model, its name or its folder, not {model!r}.")
    name = locate(model)
    if not Path(name).is_dir() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise UsageError(f"There is no folder {name}, and that is not a model's name on the hub.")
    try:
        if state := _agent_in(name):
            return _open_agent(name, state, settings, device, shard)
        if (adapter := _adapter_of(name, settings)) is None:
            return Opened(_open_name(name, settings, device, shard))
        described = peft.PeftConfig.from_pretrained(adapter)
        settings = {"revision": described.revision, **settings} if described.revision else settings
        if not (base := described.base_model_name_or_path):
            raise UsageError(f"The adapter {adapter} names no base model. Give a PeftModel.")
        backbone = _open_name(locate(base), settings, device, shard)
        with torch.random.fork_rng([]):  # peft first fills the adapter from the global generator
            wrapped = peft.PeftModel.from_pretrained(backbone.copy(), adapter)
        _, lora, config = take_lora(wrapped)
        return Opened(backbone, lora, config, _with_tokenizer(adapter))
    except UsageError:
        raise
    except Exception as error:  # each format and setting fails in a way of its own
        raise unreadable("causal language model", name, error) from error


def usual_dtype(device: torch.device) -> str:
    half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if half else "float32"


def unreadable(what: str, name: str, error: Exception, remedy: str = "") -> UsageError:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return UsageError(f"Cannot load a {what} from {name!r}: {cause}.{remedy}")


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


def _open_agent(
    name: str, state: State, settings: Mapping[str, Any], device: torch.device, shard: Shard | None
) -> Opened:
    """On the base that it was trained on, in this device's usual type unless that is quantised."""
    stored = state["model"]
    if not (base := stored["name"] and locate(stored["name"])):
        raise UsageError(f"The agent in {name} names no base model. Give a PeftModel.")
    if not Path(base).is_dir() and base.startswith(("~", os.sep)):
        raise UsageError(f"The base model of {name} is no longer in {base}. Give a PeftModel.")
    reopening = settings_to_reopen(base, stored, settings)
    if "dtype" not in settings and not reopening.get(QUANTISATION):
        reopening.pop("dtype", None)
    backbone = _open_name(base, reopening, device, shard)
    adapter = Adapter.from_state(state["adapter"], backbone.device)
    lora = adapter.lora.frozen()
    if backbone.fingerprint != stored["fingerprint"]:
        _log.warning("The adapter in %s was trained on other base weights than %s has.", name, base)
    folder = Path(name, "best" if Path(name, "best").is_dir() else "", "adapter")
    config = describe(backbone.model, lora, adapter.dropout)
    return Opened(backbone, lora, config, _with_tokenizer(folder), state["format"])


def _with_tokenizer(adapter: str | Path) -> str | None:
    return str(adapter) if Path(adapter, "tokenizer_config.json").is_file() else None


def _adapter_of(name: str, settings: Mapping[str, Any]) -> str | None:
    """Where the adapter is, if `name` is one, or a saved agent, or a run."""
    for folder in (Path(name, "best", "adapter"), Path(name, "adapter")):
        if (folder / "adapter_config.json").is_file():
            return str(folder)
    return name if find_adapter_config_file(name, token=settings.get("token")) else None


def _open_name(
    name: str, settings: Mapping[str, Any], device: torch.device, shard: Shard | None
) -> Backbone:
    options = {"dtype": usual_dtype(device), "trust_remote_code": False, **settings}
    files = Path(name).iterdir() if Path(name).is_dir() else ()
    written = max((file.stat().st_mtime_ns for file in files), default=0)
    key = (name, written, repr(sorted(options.items())), device, shard)
    if (backbone := _in_use.get(key)) is None:
        with contextlib.ExitStack() as undo:
            if not sys.stderr.isatty() and transformers.logging.is_progress_bar_enabled():
                transformers.logging.disable_progress_bar()  # it would litter a log file
                undo.callback(transformers.logging.enable_progress_bar)
            model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        backbone = _in_use[key] = Backbone(model, settings, device, shard)
    return backbone


def _open_object(given: Any, device: torch.device, shard: Shard | None) -> Opened:
    """The user's object lends its weights, and is itself left as it is."""
    if any(hasattr(parameter, "ds_id") for parameter in given.parameters()):
        raise UsageError(
            "DeepSpeed divided this model as it was loaded. Give model_name instead, or load it "
            "with zero3_init_flag off."
        )
    model, lora, config = take_lora(skeleton(given))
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
        backbone.lender = given
        backbone.knows_its_files = lora is None or isinstance(given, peft.PeftModel)
    return Opened(backbone, lora and Lora.from_state(lora.state(), device), config)
