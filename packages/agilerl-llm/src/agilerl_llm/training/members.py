"""A run's first members, fitted to the memory that there is."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
from peft import LoraConfig

from agilerl.plugin_api import RLParameter, UsageError, number, range_state, truth
from agilerl.protocols import Setup
from agilerl_llm.algorithms.base import FULL_LR_SHARE, LLMAlgorithm
from agilerl_llm.backends.backend import BACKEND_KEYWORDS, Backend
from agilerl_llm.model.loading import base_of, dtype_for, locate, model_settings, with_quantisation
from agilerl_llm.model.memory import LEAST_PASS, Footprint, device_memory, pass_bytes
from agilerl_llm.model.origin import saved_config
from agilerl_llm.model.peft import lora_config_of

_log = logging.getLogger("agilerl")
Choices = dict[str, dict[str, object]]
"""Entries of a manifest, by section."""
_KEYWORDS = ("model", "tokenizer", "model_config", *BACKEND_KEYWORDS)
"""Under `network`. But for `lora`, `quantization` and `memory`, the rest is the adapter's."""


def make_members(setup: Setup) -> tuple[list[LLMAlgorithm], Choices]:
    training, options = setup.manifest["training"], dict(setup.agent_options)
    network = options["net_config"] = dict(options.get("net_config") or {})
    options |= {name: network.pop(name) for name in _KEYWORDS if name in network}
    lora, bits, memory = (network.pop(name, None) for name in ("lora", "quantization", "memory"))
    if (model := options.pop("model", None)) is not None:
        if "actor_network" in options:
            raise UsageError("Give model or actor_network, not both.")
        options["actor_network"] = model
    elif "actor_network" not in options:
        raise UsageError(f"{setup.algorithm.algo} needs a model: model=... or --model NAME.")
    options["share_prompts"] &= training["engine"] != "plain"
    if isinstance(lora, Mapping | LoraConfig):
        options["lora_config"] = lora
    elif lora is not None and not truth("lora", lora):
        options["lora_config"] = False
    named = {"model": model, "tokenizer": options.get("tokenizer")}
    choices: Choices = {
        "network": {k: locate(v) for k, v in named.items() if isinstance(v, str)},
        **{section: {} for section in ("algorithm", "mutation", "training")},
    }

    backend = Backend(options.get("accelerator"), False, None, False, options.get("fsdp", False))
    is_auto = training["device"] == "auto" and options["device"].type != "cpu"
    device = backend.choose_device("auto" if is_auto else options["device"], None, quiet=False)
    options["device"] = device = torch.device(device)
    source, settings = options["actor_network"], model_settings(options.get("model_config"))
    base, base_settings, is_full = source, settings, False
    if isinstance(source, str | os.PathLike):
        base, base_settings, is_full = base_of(os.fspath(source), settings)
        base_settings = _with_dtype(setup, base, backend.with_precision(base_settings), device)
        settings |= {"dtype": base_settings["dtype"]}
        if device.type == "cpu" and "model_config" not in setup.manifest["objects"]:
            choices["network"]["model_config"] = dict(
                settings
            )  # or a resume elsewhere would differ
        if bits is not None:
            settings, base_settings = (
                with_quantisation(s, bits) for s in (settings, base_settings)
            )
        options["model_config"] = settings
    elif bits is not None:
        raise UsageError("quantization applies to a model that is loaded by name.")

    is_full |= options.get("lora_config") is False
    if is_full:
        _lower_lr(setup, options, choices)
    shape = {k: v for k, v in network.items() if k not in ("min_rank", "max_rank")}
    adapter = None if is_full else lora_config_of(shape or options.get("lora_config"))
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if backend.ranks.count > 1 else 1
    room = (
        device_memory(device, processes)
        if memory is None
        else int(1e9 * number("memory", memory, 0.001))
    )
    is_known = isinstance(base, str) or hasattr(base, "get_decoder")
    if (
        setup.share
        and is_known
        and (need := Footprint.of(base, base_settings, adapter, device, backend.parts))
    ):
        _fit(setup, need, room, is_full, options, choices)
    return setup.algorithm.population(setup.size, seed=setup.seed, **options), choices


def _with_dtype(
    setup: Setup, base: str, settings: Mapping[str, object], device: torch.device
) -> dict[str, object]:
    if setup.manifest["format"] == 1 and device.type == "cpu":  # as it was then
        settings = {"dtype": "float32", **settings}
    dtype = dtype_for(saved_config(base, settings, offline=False), settings, device)
    return {**settings, "dtype": str(dtype).removeprefix("torch.")}


def _lower_lr(setup: Setup, options: dict[str, Any], choices: Choices) -> None:
    """What the user has left to us was chosen for LoRA."""
    for name in {"lr", "lr_actor"} & setup.defaults & options.keys():
        choices["algorithm"][name] = options[name] = float(f"{options[name] * FULL_LR_SHARE:g}")
        if isinstance(bounds := options["hp_config"].get(name), RLParameter):
            low, high = (float(f"{end * FULL_LR_SHARE:g}") for end in (bounds.min, bounds.max))
            options["hp_config"] = options["hp_config"] | {
                name: dataclasses.replace(bounds, min=low, max=high)
            }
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
