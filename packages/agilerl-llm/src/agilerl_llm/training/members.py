"""A run's first members, fitted to the memory that there is."""

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
import yaml
from peft import LoraConfig

from agilerl.plugin_api import RLParameter, UsageError, number, range_state, truth
from agilerl.protocols import Setup
from agilerl_llm.algorithms.base import LLMAlgorithm, for_all_weights
from agilerl_llm.backends.backend import BACKEND_KEYWORDS, Backend
from agilerl_llm.model.loading import (
    base_of,
    dtype_for,
    locate,
    model_settings,
    quantisation_bits,
    with_quantisation,
)
from agilerl_llm.model.memory import LEAST_PASS, Footprint, device_memory, pass_bytes
from agilerl_llm.model.origin import QUANTISATION, saved_config
from agilerl_llm.model.peft import lora_config_of

_log = logging.getLogger("agilerl")
Choices = dict[str, dict[str, object]]
"""Entries of a manifest, by section."""
_KEYWORDS = ("tokenizer", "model_config", *BACKEND_KEYWORDS)
_OF_A_RUN = ("model", "lora", "quantization", "memory")
"""Both are under `network`, where the rest describes the adapter."""


def make_members(setup: Setup) -> tuple[list[LLMAlgorithm], Choices]:
    options, own = _constructor_options(setup)
    choices: Choices = {name: {} for name in ("network", "algorithm", "mutation", "training")}
    named = {"model": own.get("model"), "tokenizer": options.get("tokenizer")}
    choices["network"] = {k: locate(v) for k, v in named.items() if isinstance(v, str)}
    backend = Backend(options.get("accelerator"), False, None, False, options.get("fsdp", False))
    is_auto = setup.manifest["training"]["device"] == "auto" and options["device"].type != "cpu"
    device = backend.choose_device("auto" if is_auto else options["device"], None, quiet=False)
    options["device"] = device = torch.device(device)

    base, settings, is_full = options["actor_network"], dict[str, object](), False
    if isinstance(base, str | os.PathLike):
        given = model_settings(options.get("model_config"))
        base, settings, is_full = base_of(os.fspath(base), given)
        dtype = {"dtype": _dtype(setup, base, backend.with_precision(settings), device)}
        given, settings = given | dtype, settings | dtype
        trains_here = setup.share or setup.manifest["training"]["device"] == "cpu"
        if device.type == "cpu" and trains_here and "model_config" not in setup.manifest["objects"]:
            choices["network"]["model_config"] = given  # for a resume on another processor
        if bits := quantisation_bits(own.get("quantization")):
            if QUANTISATION in given:
                raise UsageError(f"Give quantization or model_config's {QUANTISATION}, not both.")
            if not (inherited := settings.get(QUANTISATION)):
                given, settings = (with_quantisation(part, bits) for part in (given, settings))
            elif not (isinstance(inherited, Mapping) and inherited.get(f"load_in_{bits}bit")):
                raise UsageError(
                    "That run's model was quantised otherwise. Leave quantization out."
                )
        options["model_config"] = given
    elif quantisation_bits(own.get("quantization")):
        raise UsageError("quantization applies to a model that is loaded by name.")

    if is_full := is_full or options.get("lora_config") is False:
        _lower_lr(setup, options, choices)
        if backend.fsdp and (setup.manifest["mutation"].get("probabilities") or {}).get(
            "params_mut"
        ):
            raise UsageError("params_mut does not go with full fine-tuning under FSDP.")
    shape = {k: v for k, v in options["net_config"].items() if k not in ("min_rank", "max_rank")}
    adapter = None if is_full else lora_config_of(shape or options.get("lora_config"))
    room = device_memory(device, backend.ranks.count)
    room = int(1e9 * number("memory", own["memory"], 0.001)) if "memory" in own else room
    if setup.share and (need := Footprint.of(base, settings, adapter, device, backend.parts)):
        _fit(setup, need, room, is_full, options, choices)
    return setup.algorithm.population(setup.size, seed=setup.seed, **options), choices


def _constructor_options(setup: Setup) -> tuple[dict[str, Any], dict[str, object]]:
    """And the run's own options from under `network`."""
    options = dict(setup.agent_options)
    network = options["net_config"] = dict(options.get("net_config") or {})
    options |= {name: network.pop(name) for name in _KEYWORDS if name in network}
    own = {name: value for name in _OF_A_RUN if (value := network.pop(name, None)) is not None}
    if "model" in own and "actor_network" in options:
        raise UsageError("Give model or actor_network, not both.")
    if options.setdefault("actor_network", own.get("model")) is None:
        raise UsageError(f"{setup.algorithm.algo} needs a model: model=... or --model NAME.")
    options["share_prompts"] &= setup.manifest["training"]["engine"] != "plain"
    if isinstance(lora := own.get("lora", True), str):
        with contextlib.suppress(yaml.YAMLError):
            lora = yaml.safe_load(lora)
    if isinstance(lora, Mapping | LoraConfig):
        options["lora_config"] = lora
    elif not truth("lora", lora):
        options["lora_config"] = False
    return options, own


def _dtype(setup: Setup, base: str, settings: Mapping[str, object], device: torch.device) -> str:
    if setup.manifest["format"] == 1 and device.type == "cpu":  # as it was then
        settings = {"dtype": "float32", **settings}
    dtype = dtype_for(saved_config(base, settings, offline=False), settings, device)
    return str(dtype).removeprefix("torch.")


def _lower_lr(setup: Setup, options: dict[str, Any], choices: Choices) -> None:
    """What the user has left to us was chosen for LoRA."""
    for name in {"lr", "lr_actor"} & setup.defaults & options.keys():
        choices["algorithm"][name] = options[name] = for_all_weights(options[name])
        if isinstance(bounds := options["hp_config"].get(name), RLParameter):
            options["hp_config"] = options["hp_config"] | {name: for_all_weights(bounds)}
            ranges = {key: range_state(value) for key, value in options["hp_config"].items()}
            choices["mutation"]["rl_hp_selection"] = ranges


def _fit(
    setup: Setup,
    need: Footprint,
    room: int,
    is_full: bool,
    options: dict[str, Any],
    choices: Choices,
) -> None:
    """A leader has fewer challengers if need be, and passes get what is left."""
    members = wanted = setup.places or setup.size
    if setup.is_resumed:  # it has fitted before, and its plan has to stand
        if need.total(members) > room:
            notice = "This run may need %.1f GB of memory, and a process has %.1f."
            _log.warning(notice, need.total(members) / 1e9, room / 1e9)
        return
    while setup.places and members > 1 and need.total(members) > room:
        members -= 1
    if need.total(members) > room:
        remedies = {
            "fewer members": members > 1 and need.total(1) <= room,
            "LoRA in place of full fine-tuning": is_full,
            "quantization=4bit": not is_full
            and "quantization_config" not in (options.get("model_config") or ()),
            "more processes with fsdp=True": True,
        }
        raise UsageError(
            f"This run needs about {need.total(members) / 1e9:,.1f} GB, of which the model and the "
            f"libraries take {need.model / 1e9:,.1f}, but a process has {room / 1e9:,.1f} GB. Try "
            f"{', or '.join(remedy for remedy, helps in remedies.items() if helps)}. If it has "
            "more, say how many GB as memory=."
        )
    if members < wanted:
        choices["training"]["pop_size"] = members
        _log.warning("Memory has room for %d of %d members, so there are no more.", members, wanted)
    left = max(room - need.total(members, 0), LEAST_PASS)
    each_pass = pass_bytes(options.get("pass_memory"), options["device"])
    if left < each_pass and not options.get("pass_memory"):
        choices["algorithm"]["pass_memory"] = options["pass_memory"] = 100 * left // 2**30 / 100
        _log.info("So that the run fits in memory, pass_memory is %s GiB.", options["pass_memory"])
    total = need.total(members, min(left, each_pass))
    _log.info("It may need %.1f GB of memory, out of %.1f.", total / 1e9, room / 1e9)
