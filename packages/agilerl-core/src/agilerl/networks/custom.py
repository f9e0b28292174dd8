"""A user's own module: what a state can hold of it, and whether a template computes it."""

import copy
import functools
import hashlib
import inspect
import itertools
import operator
import random
import re
import sys
import types
import weakref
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
_INPUTS, _ORIGIN, _COPY = "_agilerl_inputs", "_agilerl_origin", "copy_of"
_BOOKKEEPING = {"training", "listener", "is_template", _INPUTS, _ORIGIN}
_LIBRARIES = {"agilerl", "gymnasium", "numpy", "torch", *sys.stdlib_module_names} - {"__main__"}
_ROWS = 5
"""In a trial batch."""

Traced = Callable[..., tuple[Tensor, dict[str, Tensor]]]
"""`traced(acting, parameters and buffers, *inputs)` to the output, and the buffers afterwards."""


class NotStackableError(Exception):
    """Why a template might compute something other than the module itself."""


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def architectures(module: nn.Module, path: str = "") -> State:
    """The `init_dict` of each outermost evolvable part, by its path."""
    if isinstance(module, EvolvableModule) and not module.is_container:
        return {path: module.init_dict}
    children = (architectures(c, f"{path}.{n}".lstrip(".")) for n, c in module.named_children())
    return {key: init for found in children for key, init in found.items()}


def rebuild(present: nn.Module, saved: Mapping[str, State]) -> nn.Module:
    """A new module like `present`, in the `saved` architectures."""
    if "" in saved:
        module = type(present)(**saved[""])
        if (inputs := example_inputs(present)) is not None:
            note_inputs(module, inputs)
        return module
    module = copy.deepcopy(present)
    for path, init in saved.items():
        module.set_submodule(path, type(present.get_submodule(path))(**init))
    return module


def note_inputs(module: nn.Module, inputs: tuple[Inputs, ...]) -> None:
    """Keep the shapes of its arguments, to test it on. They take no memory."""
    vars(module)[_INPUTS] = _map(lambda x: x.new_zeros(()).expand(x.shape), inputs)


def example_inputs(module: nn.Module) -> tuple[Inputs, ...] | None:
    return vars(module).get(_INPUTS)


def _map(function: Callable[[Tensor], Tensor], inputs: tuple[Inputs, ...]) -> tuple[Inputs, ...]:
    def visit(x: Inputs) -> Inputs:
        if isinstance(x, Tensor):
            return function(x)
        return {k: visit(v) for k, v in x.items()} if isinstance(x, dict) else tuple(map(visit, x))

    return tuple(map(visit, inputs))


# A module that describes no template has a copy of itself as one, which holds only its equals.


def template_args(module: nn.Module) -> State:
    if isinstance(module, EvolvableModule) and (args := module.template_args()) is not None:
        return args
    if any(key.endswith("hooks") and x for p in module.modules() for key, x in vars(p).items()):
        raise NotStackableError("it has hooks")
    text = re.sub(r" at 0x\w+", "", repr(python_state(module)))
    return {_COPY: hashlib.sha256(text.encode()).hexdigest()}


def is_copied(args: State) -> bool:
    return _COPY in args


def merge_template_args(module: nn.Module, a: State, b: State) -> State | None:
    if is_copied(a) or is_copied(b) or not isinstance(module, EvolvableModule):
        return a if a == b else None
    return module.merge_template_args(a, b)


def build_template(module: nn.Module, args: State) -> nn.Module:
    if is_copied(args) or not isinstance(module, EvolvableModule):
        twin = copy.deepcopy(module).cpu()
        for part, key in itertools.product(twin.modules(), (_INPUTS, _ORIGIN)):
            vars(part).pop(key, None)
        return twin
    return module.build_template(args)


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
    if isinstance(value, weakref.ref):
        return describe(value())
    if isinstance(value, spaces.Space):
        return repr(value)
    raise NotStackableError(f"it uses a {type(value).__name__} that is no parameter or buffer")


def compare_with_template(module: nn.Module, example: tuple[Inputs, ...], traced: Traced) -> None:
    """Refuse unless `traced` does what `module` does.

    The module's weights are overwritten. `traced` runs under `vmap`, which fails if it branches on
    a tensor's value: on a batch as in an update, and then a row at a time as in acting.
    """
    parameters = dict(module.requires_grad_().named_parameters())
    if any(parameter.dtype != torch.float32 for parameter in parameters.values()):
        raise NotStackableError("its parameters are not all float32")
    with torch.no_grad():
        for parameter in parameters.values():  # so that no layer of zeros hides a difference
            parameter.add_(0.1 * torch.randn_like(parameter))
    inputs = _map(lambda x: torch.rand(_ROWS, *x.shape[1:]).to(x.dtype), example)

    def repeated(rows: int) -> dict[str, Tensor]:
        tensors = parameters | dict(module.named_buffers())
        return {name: torch.stack([x.detach()] * rows) for name, x in tensors.items()}

    given = repeated(1)
    expected = _checked_call(module, inputs)
    weights = [given[name].requires_grad_() for name in parameters]
    update = torch.vmap(functools.partial(traced, False))
    actual, buffers = update(given, *_map(lambda x: x[None], inputs))
    direction = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(y, x, direction, materialize_grads=True)
        for y, x in ((actual[0], weights), (expected, [*parameters.values()]))
    ]
    new = repeated(1)
    pairs = [(actual[0], expected), tuple(torch.cat([x.flatten() for x in g]) for g in gradients)]
    pairs += [(value.cpu().double(), new[name].cpu().double()) for name, value in buffers.items()]
    if not all(_are_close(*pair) for pair in pairs):
        raise NotStackableError("its outputs, gradients or buffers depend on padding")

    act = torch.vmap(functools.partial(traced, True))
    actual, _ = act(repeated(_ROWS), *_map(lambda x: x[:, None], inputs))
    if not _are_close(actual[:, 0], _evaluated(module, inputs)):
        raise NotStackableError("in evaluation mode it mixes the rows of a batch")


@torch.no_grad()
def _evaluated(module: nn.Module, inputs: tuple[Inputs, ...]) -> Tensor:
    """Acting must leave the buffers alone. Torch refuses any write to those of inference mode."""
    with torch.inference_mode():
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                setattr(part, name, buffer.clone())
    buffers = list(module.buffers())
    try:
        output = _checked_call(module.eval(), inputs)
    except RuntimeError as error:
        raise NotStackableError(f"in evaluation mode it writes to a buffer ({error})") from None
    if not all(map(operator.is_, buffers, module.buffers())):
        raise NotStackableError("in evaluation mode it replaces a buffer")
    return output


def _are_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool(
        (found - expected).norm() <= 1e-4 * expected.norm()
    )


def _checked_call(module: nn.Module, inputs: tuple[Inputs, ...]) -> Tensor:
    before, output = _side_effects(module, inputs), module(*inputs)
    if _side_effects(module, inputs) != before:
        raise NotStackableError("its forward pass draws random numbers or has side effects")
    return output


def _side_effects(module: nn.Module, inputs: Inputs) -> object:
    """All but those on its buffers."""
    _, *numpy_state = np.random.get_state()  # noqa: NPY002
    tensors = [torch.get_rng_state(), *module.parameters(), *flatten(inputs).values()]
    values = [np.asarray(x).tobytes() for x in (*numpy_state, *(t.detach() for t in tensors))]
    return python_state(module), outside_state(module), random.getstate(), values
