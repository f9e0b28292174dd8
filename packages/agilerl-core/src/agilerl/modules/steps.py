"""An ordinary sequential network as data: one JSON step for each thing that it calls."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from agilerl.errors import UsageError, unknown
from agilerl.modules.layers import ACTIVATIONS

Step = dict[str, Any]

# A class in torch.nn, and its settings in the order in which its function takes them.
POINTWISE = dict.fromkeys([*ACTIVATIONS, "Hardswish", "ReLU6", "SELU"], "") | {
    "CELU": "alpha",
    "ELU": "alpha",
    "GELU": "approximate",
    "Hardtanh": "min_val max_val",
    "LeakyReLU": "negative_slope",
    "Softplus": "beta threshold",
}
_POOLS = {
    "AdaptiveAvgPool2d": "output_size",
    "AdaptiveMaxPool2d": "output_size",
    "AvgPool2d": "kernel_size stride padding ceil_mode count_include_pad divisor_override",
    "MaxPool2d": "kernel_size stride padding dilation ceil_mode",
}
UNITWISE = POINTWISE | _POOLS | {"Dropout": "p", "Dropout2d": "p", "Flatten": ""}
"""These treat each unit or channel alone, so the layer before them can change its width."""
_CALLS = UNITWISE | {"LogSoftmax": "dim", "Softmax": "dim"}
_SETTINGS = _CALLS | {
    "Conv2d": "in_channels out_channels kernel_size stride padding dilation",
    "LayerNorm": "normalized_shape eps",
    "Linear": "in_features out_features",
    "Unflatten": "dim unflattened_size",
}
_FUNCTIONS = {name.lower(): name for name in _CALLS}
_RESHAPES = {"flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze"}
_NOTHING = {"identity", "contiguous", "float", "clone"}
_AXES = {"Linear": 2, "Conv2d": 4} | dict.fromkeys(_POOLS, 4)


def describe(module: nn.Module) -> Step:
    kind = type(module).__name__
    return _step(kind, {key: getattr(module, key) for key in _SETTINGS[kind].split()})


def build(step: Mapping[str, Any]) -> nn.Module:
    options = dict(step)
    if (kind := options.pop("type")) not in _SETTINGS:
        raise unknown("layer", kind, _SETTINGS)
    return getattr(nn, kind)(**options)


def _step(kind: str, options: Mapping[str, Any]) -> Step:
    return json.loads(json.dumps({"type": kind, **options}, default=lambda n: n.tolist()))


def read(network: nn.Module, x: Tensor) -> list[tuple[Step, nn.Module | None]]:
    """The steps that `network` takes on `x`, each with the module that holds its weights."""
    try:
        root = nn.Sequential(network) if fx.Tracer().is_leaf_module(network, "") else network
        traced = fx.symbolic_trace(root)
    except Exception as error:
        raise UsageError(
            f"MakeEvolvable cannot follow the forward pass of {type(network).__name__}: {error}"
        ) from error
    run = fx.Interpreter(traced, garbage_collect_values=False)
    run.run(x.clone())
    last, *nodes, end = traced.graph.nodes
    steps: list[tuple[Step, nn.Module | None]] = []
    for node in nodes:
        module = traced.get_submodule(node.target) if node.op == "call_module" else None
        if module is None and not isinstance(run.env[node], Tensor):
            continue  # a size, say
        try:
            tensors = [n for n in node.all_input_nodes if isinstance(run.env[n], Tensor)]
            found = _translate(node, module, run.env, tensors == [last])
            weighted = [source for step, source in steps if step["type"] in ("Linear", "Conv2d")]
            if module in weighted:
                raise NotImplementedError("it is called twice")
            if weighted and any(step["type"] == "Unflatten" for step in found):
                raise NotImplementedError(
                    "after the first layer, only flattening may change a shape"
                )
        except NotImplementedError as reason:
            name = f"{node.target} ({type(module).__name__})" if module else node.name
            raise UsageError(
                f"MakeEvolvable cannot represent the layer {name}: {reason}."
            ) from None
        steps += [(step, module) for step in found]
        last = node
    if end.args[0] is not last:
        raise UsageError(
            "MakeEvolvable needs a network that returns its last layer's output alone."
        )
    return steps


def _translate(node: fx.Node, module: Any, values: Mapping[Any, Any], in_line: bool) -> list[Step]:
    target = node.target if module is None else type(module)
    name = getattr(target, "__name__", str(target))
    function = name.replace("_", "").lower()
    kind = _FUNCTIONS.get(function) if module is None else name
    known = kind in _SETTINGS and (module is None or type(module) is getattr(nn, name))
    if not (known or function in _RESHAPES | _NOTHING):
        raise NotImplementedError(
            "it is not a Linear, Conv2d, LayerNorm, activation, pooling, dropout or flattening. "
            "Subclass EvolvableModule instead"
        )
    if not in_line or not isinstance(values[node], Tensor):
        raise NotImplementedError("it must take the output of the layer before it, and no other")
    call: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    (x, *arguments), options = call
    if function in _RESHAPES:
        return _reshape(x.shape, values[node].shape)
    if function in _NOTHING or kind is None:
        return []
    if x.ndim != _AXES.get(kind, x.ndim):
        raise NotImplementedError(f"its input must have {_AXES[kind]} axes, not {x.ndim}")
    if kind == "Conv2d" and (module.groups, module.padding_mode) != (1, "zeros"):
        raise NotImplementedError("it has groups, or pads with something other than zeros")
    if module is not None:
        return [describe(module)]
    names = _SETTINGS[kind].split()
    given = dict(zip(names, arguments, strict=False)) | {
        k: options[k] for k in names if k in options
    }
    return [_step(kind, given)] if options.get("training", True) else []


def _reshape(before: torch.Size, after: torch.Size) -> list[Step]:
    if len(after) < 2 or after[0] != before[0]:
        raise NotImplementedError("it must keep the batch axis and at least one other")
    flatten = [_step("Flatten", {})] * (len(before) > 2)
    unflatten = [_step("Unflatten", {"dim": 1, "unflattened_size": after[1:]})] * (len(after) > 2)
    return [] if before == after else flatten + unflatten
