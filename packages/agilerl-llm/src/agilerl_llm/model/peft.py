"""Between peft's configurations, models and files, and our stacked LoRA weights."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import peft
import safetensors.torch
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from agilerl.plugin_api import UsageError, integer, number, refuse_unknown, truth, write_atomically
from agilerl_llm.model.lora import LINEAR, Lora, init_down, layer_shape, weight_of

_ALL = "all-linear"
_SUPPORTED = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
_DESCRIPTIVE = (
    *("task_type", "peft_type", "peft_version", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "fan_in_fan_out"),
)
_READERS: dict[str, Callable[..., object]] = {
    "lora_alpha": number,
    "lora_dropout": number,
    "use_rslora": truth,
    "use_dora": truth,
    "modules_to_save": lambda name, given: given and list(map(str, np.ravel(given))),
    "layers_to_transform": lambda name, given: [integer(name, n, 0) for n in np.ravel(given)],
}


def lora_config_of(given: object) -> peft.LoraConfig:
    """From peft's own, from a mapping of its keywords, or None for the default."""
    if given is None or isinstance(given, Mapping):
        known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
        refuse_unknown("LoRA setting", set(given or {}) - set(known), _SUPPORTED)
        settings = {key: value for key, value in (given or {}).items() if value != _ALL}
        settings["r"] = integer("LoRA's rank", settings.get("r", 16), 1, 4096)
        for name, read in _READERS.items():
            if name in settings:
                settings[name] = read(name, settings[name])
        try:
            given = peft.LoraConfig(**{"lora_alpha": 2 * settings["r"], **settings})
        except ValueError as error:
            raise UsageError(f"peft refuses the LoRA settings: {error}") from None
    if not isinstance(given, peft.LoraConfig):
        raise UsageError(f"Expected a peft.LoraConfig, not {type(given).__name__}.")
    plain = peft.LoraConfig()
    for field in dataclasses.fields(plain):
        value, usual = getattr(given, field.name), getattr(plain, field.name)
        if field.name not in (*_SUPPORTED, *_DESCRIPTIVE, "init_lora_weights") and (
            (value or usual) and value != usual
        ):
            raise UsageError(f"LoRA with {field.name}={value!r} is not supported. Leave it out.")
    if given.init_lora_weights not in (True, False, "gaussian"):  # the others change the model
        raise UsageError(
            f"LoRA with init_lora_weights={given.init_lora_weights!r} is not supported."
        )
    number("lora_dropout", given.lora_dropout, 0, 0.99)
    return given


def same_settings(one: peft.LoraConfig, other: peft.LoraConfig) -> bool:
    """peft spells out "all-linear" when it builds an adapter, so that matches any targets."""
    names = set(_SUPPORTED) - ({"target_modules"} if one.target_modules in (None, _ALL) else set())
    return all(getattr(one, name) == getattr(other, name) for name in names)


def new_lora(model: PreTrainedModel, config: peft.LoraConfig, seed: int) -> Lora:
    rank = integer("LoRA's rank", config.r, 1, 4096)
    alpha = number("lora_alpha", config.lora_alpha, low=1e-6)
    generator, layers = torch.Generator().manual_seed(seed), {}
    try:
        names = _targets(model, config)
    except (re.error, TypeError, AttributeError) as error:
        raise UsageError(
            f"LoRA's modules are a list of names, or a regular expression: {error}."
        ) from None
    replaced = _parameters_to_save(model, config.modules_to_save or ())
    if not (names := [name for name in names if f"{name}.weight" not in replaced]):
        raise UsageError(
            "modules_to_save leaves LoRA no layer. To train them all, give lora=False."
        )
    for name in names:
        inputs, outputs = layer_shape(model.get_submodule(name))
        down, up = init_down((rank, inputs), generator), torch.zeros(outputs, rank)
        if config.init_lora_weights == "gaussian":
            down.normal_(0, 1 / rank, generator=generator)
        elif not config.init_lora_weights:
            up = init_down(up.shape, generator)
        layers[name] = (down.to(model.device), up.to(model.device))
    lora = Lora.stack(layers, alpha / (rank**0.5 if config.use_rslora else rank))
    if config.use_dora:
        weights = (
            (n, weight_of(model.get_submodule(n)), down, up) for n, down, up in lora.layers()
        )
        lora = lora.with_magnitudes(
            {name: (w + lora.scaling * up @ down).norm(dim=1) for name, w, down, up in weights}
        )
    return dataclasses.replace(lora, replaced=replaced)


def trained_size(model: PreTrainedModel, config: peft.LoraConfig) -> int:
    """The numbers in `new_lora`'s result, about. The model needs no weights for this."""
    with contextlib.suppress(UsageError, re.error, TypeError, AttributeError):  # as that will say
        layers = (model.get_submodule(name) for name in _targets(model, config))
        whole = _parameters_to_save(model, config.modules_to_save or ()).values()
        return sum(config.r * sum(layer_shape(m)) for m in layers) + sum(map(torch.numel, whole))
    return 0


def _parameters_to_save(model: PreTrainedModel, endings: Sequence[str]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for ending in endings:
        modules = {n: m for n, m in model.named_modules() if f".{n}".endswith(f".{ending}")}
        own = {k: p for n, m in modules.items() for k, p in m.named_parameters(prefix=n)}
        if not own:
            raise UsageError(f"modules_to_save names {ending!r}, but no such module has weights.")
        if any(type(parameter) is not nn.Parameter for parameter in own.values()):
            raise UsageError(f"modules_to_save names {ending!r}, which is quantised.")
        found |= {name: parameter.detach().float() for name, parameter in own.items()}
    return found


def _targets(model: PreTrainedModel, config: peft.LoraConfig) -> list[str]:
    linear = _adaptable(model)
    if config.target_modules in (None, _ALL):
        config = dataclasses.replace(config, target_modules=sorted(_endings(linear)))
        names = [name for name in linear if check_target_module_exists(config, name)]
    else:
        if isinstance(config.target_modules, str) and config.target_modules in _endings(linear):
            config = dataclasses.replace(config, target_modules=[config.target_modules])
        names = [n for n, _ in model.named_modules() if check_target_module_exists(config, n)]
        _refuse_others(names, linear)
    if not names:
        endings = ", ".join(sorted(_endings(linear)))
        raise UsageError(f"LoRA's target_modules match no layer. The model has {endings}.")
    return names


def _adaptable(model: PreTrainedModel) -> list[str]:
    """peft reads the names in a block of experts, or of Mamba's output, as other layers."""
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    modules = dict(model.named_modules())
    linear = [name for name, m in modules.items() if isinstance(m, LINEAR) and m in inside]
    blocks = tuple(f"{name}." for name, module in modules.items() if hasattr(module, "experts"))
    taken = _endings([name for name in linear if name.startswith(blocks)])
    if any("Mamba" in type(module).__name__ for module in inside):
        taken.add("out_proj")
    return [name for name in linear if name.rpartition(".")[2] not in taken]


def _endings(names: list[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}


def _refuse_others(names: list[str], adaptable: list[str]) -> None:
    if others := sorted(set(names) - set(adaptable)):
        raise UsageError(f"LoRA goes on the decoder's plain linear layers, not on {others[0]}.")


def take_lora(
    model: PreTrainedModel | PeftModel,
) -> tuple[PreTrainedModel, Lora | None, peft.LoraConfig | None]:
    """Strip a model of its peft adapter, in place. Returns the bare model, weights and config."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        return model, None, None
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise UsageError(f"The model must have one active adapter, not {len(active)}.")
    config = lora_config_of(configs[active[0]])
    model = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    wrapped = {name: m for name, m in model.named_modules() if isinstance(m, LoraLayer)}
    if any(layer.merged for layer in wrapped.values()):
        raise UsageError("The adapter is merged. Call unmerge_adapter() or merge_and_unload().")
    active_layers = {name: layer for name, layer in wrapped.items() if active[0] in layer.scaling}
    linear = [name for name, layer in active_layers.items() if active[0] in layer.lora_A]
    _refuse_others(list(active_layers), linear)
    weights = {
        n: (m.lora_A[active[0]].weight, m.lora_B[active[0]].weight)
        for n, m in active_layers.items()
    }
    scaling = next(iter(active_layers.values())).scaling[active[0]]
    lora = Lora.stack(weights, scaling)
    if config.use_dora:
        lora = lora.with_magnitudes(
            {n: m.lora_magnitude_vector[active[0]].weight for n, m in active_layers.items()}
        )
    replaced: dict[str, Tensor] = {}
    for name, saved in list(model.named_modules()):
        if isinstance(saved, ModulesToSaveWrapper):
            if active[0] in saved.modules_to_save:
                replaced |= dict(saved.modules_to_save[active[0]].named_parameters(prefix=name))
            model.set_submodule(name, saved.original_module)
    lora = dataclasses.replace(lora, replaced=replaced).map(lambda tensor: tensor.detach().float())
    with contextlib.suppress(ValueError):  # unless transformers itself loaded them
        model.delete_adapter(list(configs))
    for name, layer in wrapped.items():
        model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)
    _refuse_others(list(active_layers), _adaptable(model))
    return model, lora, config


def peft_config_of(model: PreTrainedModel, lora: Lora, dropout: float) -> peft.LoraConfig:
    """The configuration under which peft computes what `lora` does."""
    names = [name for group in lora.groups for name in group]
    endings = _endings(names)
    matched = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in endings}
    alpha = lora.scaling * lora.rank
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=model.name_or_path or None,
        r=lora.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=dropout,
        target_modules=sorted(endings if matched == set(names) else names),
        use_dora=bool(lora.magnitudes),
        modules_to_save=_saved_modules(lora) or None,
        fan_in_fan_out=isinstance(model.get_submodule(names[0]), Conv1D),
    )


def _saved_modules(lora: Lora) -> list[str]:
    """The outermost ones that have a replaced parameter."""
    owners = {name.rpartition(".")[0] for name in lora.replaced}
    return sorted(n for n in owners if not any(n.startswith(f"{other}.") for other in owners))


def as_peft_model(model: PreTrainedModel, lora: Lora, dropout: float) -> peft.PeftModel:
    """Wrap `model`, in place, in layers that share `lora`'s memory."""
    wrapped = peft.get_peft_model(
        model, peft_config_of(model, lora, dropout), low_cpu_mem_usage=lora.is_plain
    )
    for name, magnitude in lora.magnitudes_by_layer().items():
        vector = model.get_submodule(name).lora_magnitude_vector["default"]
        vector.weight = nn.Parameter(magnitude.detach())
    for owner in _saved_modules(lora):
        module = model.get_submodule(owner).modules_to_save["default"]
        own = {
            k: lora.replaced[f"{owner}.{k}"].detach().to(p.dtype)
            for k, p in module.named_parameters()
        }
        module.load_state_dict(own, strict=False, assign=True)
    for name, down, up in lora.layers():
        layer = model.get_submodule(name)
        layer.lora_A["default"].weight = nn.Parameter(down.detach())
        layer.lora_B["default"].weight = nn.Parameter(up.detach())
        layer.merge = functools.partial(_merge_apart, layer)
    return wrapped.eval()


def _merge_apart(layer: LoraLayer, *arguments: object, **options: object) -> None:
    """peft merges in place, and the base weights belong to every member."""
    layer.base_layer.weight.data = layer.base_layer.weight.data.clone()
    type(layer).merge(layer, *arguments, **options)


def is_unmerged(model: nn.Module) -> bool:
    return any(isinstance(layer, LoraLayer) and not layer.merged for layer in model.modules())


def save_adapter(
    folder: Path, lora: Lora, config: peft.LoraConfig, *namings: Callable[[str], str]
) -> None:
    """Each layer is written under every name that `namings` give it."""
    named = {f"{name}.lora_magnitude_vector": m for name, m in lora.magnitudes_by_layer().items()}
    for name, down, up in lora.layers():
        named |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    tensors = {
        f"base_model.model.{alias}": weight.detach().to("cpu", copy=True)
        for name, weight in {**named, **lora.replaced}.items()
        for alias in {naming(name) for naming in namings}
    }
    write = functools.partial(safetensors.torch.save_file, tensors, metadata={"format": "pt"})
    write_atomically(folder / "adapter_model.safetensors", write)
    text = json.dumps(config.to_dict() | {"inference_mode": True}, indent=2, default=sorted)
    write_atomically(folder / "adapter_config.json", text.encode())
