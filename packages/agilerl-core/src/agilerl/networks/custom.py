"""A user's own module: what a state can hold of it, and whether a template computes it."""

import copy
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.envs.spaces import flatten
from agilerl.modules.base import EvolvableModule, Inputs
from agilerl.modules.layers import Activation, Layer
from agilerl.protocols import State

_SCALARS = (bool, int, float, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_BOOKKEEPING = {"training", "listener", "is_template", "example_inputs", "_agilerl_origin"}
_LIBRARIES = {"agilerl", "gymnasium", "numpy", "torch", *sys.stdlib_module_names} - {"__main__"}
_ROWS = 3
"""In a trial batch."""


class NotStackableError(Exception):
    """Why a template might compute something other than the module itself."""


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def architectures(module: nn.Module, path: str = "") -> State:
    """The `init_dict` of each outermost evolvable part, by its path."""
    if isinstance(module, EvolvableModule):
        return {path: module.init_dict}
    children = (architectures(c, f"{path}.{n}".lstrip(".")) for n, c in module.named_children())
    return {key: init for found in children for key, init in found.items()}


def rebuild(present: nn.Module, saved: Mapping[str, State]) -> nn.Module:
    """A new module like `present`, in the `saved` architectures."""
    if "" in saved:
        module = type(present)(**saved[""])
        if isinstance(present, EvolvableModule) and present.example_inputs is not None:
            note_inputs(module, present.example_inputs)
        return module
    module = copy.deepcopy(present)
    for path, init in saved.items():
        module.set_submodule(path, type(present.get_submodule(path))(**init))
    return module


def note_inputs(module: nn.Module, inputs: tuple[Inputs, ...]) -> None:
    """Give an evolvable module `example_inputs` of these shapes. They take no memory."""
    if isinstance(module, EvolvableModule):
        module.example_inputs = _map(lambda x: x.new_zeros(()).expand(x.shape), inputs)


def _map(function: Callable[[Tensor], Tensor], inputs: tuple[Inputs, ...]) -> tuple[Inputs, ...]:
    def visit(x: Inputs) -> Inputs:
        if isinstance(x, Tensor):
            return function(x)
        return {k: visit(v) for k, v in x.items()} if isinstance(x, dict) else tuple(map(visit, x))

    return tuple(map(visit, inputs))


# A trace keeps only tensor operations. Whatever else `forward` reads or does is frozen into it.


def python_state(module: nn.Module) -> object:
    """All of a module but the values of its weights, its buffers and its per-member constants."""
    registered = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    seen: dict[int, int] = {}

    def describe(value: object) -> object:
        if id(value) in seen:  # shared or tied
            return seen[id(value)]
        if isinstance(value, Tensor) and id(value) in registered:
            seen[id(value)] = len(seen)
            return value.shape, value.dtype
        if isinstance(value, nn.Module):
            seen[id(value)] = len(seen)
            skipped = _BOOKKEEPING | ({"eps"} if isinstance(value, Layer) else set())
            return type(value), {k: describe(v) for k, v in vars(value).items() if k not in skipped}
        return Activation if isinstance(value, Activation) else _as_data(value, describe)

    return describe(module)


def outside_state(module: nn.Module) -> str:
    """The class attributes, global variables and closures that its code can read, as text."""
    visited: set[object] = set()

    def describe(value: object) -> object:
        if not isinstance(value, _CODE):
            return _as_data(value, describe)
        if value in visited or isinstance(value, types.ModuleType) or _is_library(value.__module__):
            return None
        visited.add(value)
        return [describe(read) for read in _reads(value)]

    functions = [v for p in module.modules() for v in vars(p).values() if inspect.isfunction(v)]
    return repr([describe(code) for code in (*map(type, module.modules()), *functions)])


def _is_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _LIBRARIES


def _reads(code: object) -> Iterator[object]:
    """The values that a class's methods or a function name, other than their arguments."""
    if isinstance(code, type):
        yield from code.__bases__
        for name, value in vars(code).items():
            is_special = name.startswith(("__", "_abc_")) and name != "__call__"
            if not is_special and not hasattr(value, "mutation_kind"):
                method = value.fget if isinstance(value, property) else value
                yield getattr(method, "__func__", method)
    elif inspect.isfunction(code):
        names = _names(code.__code__)
        found = [cell.cell_contents for cell in code.__closure__ or ()]
        found += [code.__globals__[name] for name in names if name in code.__globals__]
        for value in found:
            if inspect.ismodule(value) and not _is_library(value.__name__):
                yield from (vars(value)[name] for name in names if name in vars(value))
            yield value


def _names(code: types.CodeType) -> list[str]:
    nested = (_names(inner) for inner in code.co_consts if inspect.iscode(inner))
    return sorted(set(code.co_names).union(*nested))


def _as_data(value: object, describe: Callable[[object], object]) -> object:
    """A copy that can be compared with another."""
    if isinstance(value, _SCALARS + _CODE):
        return value
    if isinstance(value, Mapping):
        return {key: describe(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [describe(entry) for entry in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, spaces.Space):
        return repr(value)
    raise NotStackableError(f"it uses a {type(value).__name__} that is no parameter or buffer")


def compare_with_template(
    module: nn.Module, example: tuple[Inputs, ...], stacked: Callable[..., Tensor]
) -> None:
    """Refuse unless `stacked(tensors, *inputs)` has the outputs and gradients of `module`.

    `tensors` are the parameters and buffers. The module runs in training mode, on a batch, and its
    weights are overwritten. `stacked` runs under `vmap`, a row at a time, which fails if it
    branches on a tensor's value.
    """
    parameters = dict(module.train().requires_grad_().named_parameters())
    with torch.no_grad():
        for parameter in parameters.values():  # so that no layer of zeros hides a difference
            parameter.add_(0.1 * torch.randn_like(parameter))
    inputs = _map(lambda x: torch.rand(_ROWS, *x.shape[1:]).to(x.dtype), example)

    before = _side_effects(module, inputs)
    expected = module(*inputs)
    if _side_effects(module, inputs) != before:
        raise NotStackableError("its forward pass draws random numbers or has side effects")

    rows = {k: p.detach().expand(_ROWS, *p.shape).requires_grad_() for k, p in parameters.items()}
    buffers = {name: value.expand(_ROWS, *value.shape) for name, value in module.named_buffers()}
    actual = torch.vmap(stacked)(rows | buffers, *_map(lambda x: x[:, None], inputs))[:, 0]
    direction = torch.randn_like(expected)
    wanted = torch.autograd.grad(
        expected, [*parameters.values()], direction, materialize_grads=True
    )
    by_row = torch.autograd.grad(actual, [*rows.values()], direction, materialize_grads=True)
    gradient = torch.cat([value.sum(0).flatten() for value in by_row])
    for a, b in ((actual, expected), (gradient, torch.cat([value.flatten() for value in wanted]))):
        if not (a - b).norm() <= 1e-4 * b.norm():
            raise NotStackableError(
                "its outputs or gradients depend on padding, on training mode or on other rows"
            )


def _side_effects(module: nn.Module, inputs: Inputs) -> object:
    _, *numpy_state = np.random.get_state()  # noqa: NPY002
    tensors = [torch.get_rng_state(), *module.parameters(), *module.buffers()]
    tensors += flatten(inputs).values()
    values = [np.asarray(x).tobytes() for x in (*numpy_state, *(t.detach() for t in tensors))]
    return python_state(module), outside_state(module), random.getstate(), values
