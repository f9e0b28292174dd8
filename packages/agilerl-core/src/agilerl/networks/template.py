"""One module that computes the network of any member of a population.

The stacked and compiled paths trace a block's own `forward`. They call it on a template whose
parameters are replaced by one member's, zero-padded to the template's sizes.
"""

import copy
import functools
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import torch
from torch import Tensor, nn

from agilerl.envs.randomness import own_randomness
from agilerl.errors import UsageError
from agilerl.modules.base import EvolvableModule
from agilerl.modules.layers import Activation, Layer, pad_to
from agilerl.networks.custom import (
    NotStackableError,
    compare_with_template,
    outside_state,
    python_state,
)
from agilerl.networks.state import STORED_NAMES
from agilerl.protocols import State

_log = logging.getLogger("agilerl")
_CACHE_SIZE = 64


class Outline(TypedDict):
    """JSON that decides what a template computes, given the class of its members."""

    args: State
    """For `build_template`."""
    activations: dict[str, list[str]]
    """By path, those that any member has."""
    outside: list[str]
    """The `outside_state` of each module of a user's class."""


class Template:
    def __init__(self, module: EvolvableModule, outline: Outline) -> None:
        self.module, self.outline = module, outline
        self.shapes = {name: tuple(value.shape) for name, value in module.named_parameters()}
        self.has_buffers = any(True for _ in module.buffers())
        self._verified: dict[tuple[str, str], object] = {}
        """By a user's module's path and `init_dict`: its `python_state`, or why it is refused."""

    @staticmethod
    def around(members: Sequence[nn.Module], previous: Outline | None = None) -> "Template | None":
        """The smallest one for these members and a `previous` one's, or None if there is none."""
        first, custom = members[0], [_custom_modules(member) for member in members]
        kinds = [[type(m), *map(type, c.values())] for m, c in zip(members, custom, strict=True)]
        if not isinstance(first, EvolvableModule) or kinds.count(kinds[0]) < len(kinds):
            return None
        try:
            outlines = [*map(_outline, members, custom), *([previous] if previous else [])]
            if (outline := _merged(first, outlines)) is None:
                return None
            template = _cached(first, outline, kinds[0])
            for path, module in (item for modules in custom for item in modules.items()):
                template._verify(path, module)
        except Exception as error:
            # A user's code may raise anything. Our blocks refuse only sizes beyond their limits.
            if not custom[0] and not isinstance(error, UsageError):
                raise
            kind: type = type(next(iter(custom[0].values()), first))
            _note_refusal(kind, str(error))
            return None
        return template

    def constants(self, member: nn.Module) -> dict[str, Tensor]:
        """What `bind` needs beside the parameters, to compute exactly this member."""
        parts, buffers = dict(member.named_modules()), dict(member.named_buffers())
        constants = {
            name: pad_to(buffers[name], *like.shape) if name in buffers else torch.zeros_like(like)
            for name, like in self.module.named_buffers()
        }
        for path, layer in self.module.named_modules():
            if isinstance(layer, Layer):
                for name, value in layer.member_constants(parts.get(path)).items():
                    constants[f"{path}:{name}"] = value
        chosen = dict(_activations(member))
        for path, activation in _activations(self.module):
            if len(activation.options) > 1:
                index = activation.options.index(chosen.get(path, activation).name)
                constants[path] = torch.tensor(index)
        return {name: value.cpu() for name, value in constants.items()}

    def bind(self, tensors: Mapping[str, Tensor]) -> EvolvableModule:
        """A copy of the module that uses these padded parameters and `constants` as its own."""
        replaced = [*self.module.named_parameters(), *self.module.named_buffers()]
        bound = copy.deepcopy(self.module, {id(old): tensors[name] for name, old in replaced})
        constants: dict[str, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            path, colon, name = key.rpartition(":")
            if colon:
                constants.setdefault(path, {})[name] = value
        for path, layer in bound.named_modules():
            if isinstance(layer, Layer):
                layer.constants = constants.get(path, {})
        for path, activation in _activations(bound):
            activation.index = tensors.get(path)
        return bound

    def _verify(self, path: str, module: EvolvableModule) -> None:
        """Refuse a user's module unless the template's part at `path` computes the same."""
        if module.example_inputs is None:
            raise NotStackableError("it has no example_inputs to be tested on")
        key = path, json.dumps(module.init_dict)
        if key not in self._verified:
            try:
                with own_randomness([0]), torch.enable_grad(), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._verified[key] = self._try_out(path, module)
            except Exception as error:
                self._verified[key] = str(error)
        if isinstance(verdict := self._verified[key], str):
            raise NotStackableError(verdict)
        if python_state(module) != verdict:
            raise NotStackableError("it has attributes or hooks that init_dict does not rebuild")

    def _try_out(self, path: str, module: EvolvableModule) -> object:
        """Test a new module of this architecture. Returns its `python_state`."""
        part, rebuilt = self.module.get_submodule(path), type(module)(**module.init_dict)
        assert isinstance(part, EvolvableModule) and module.example_inputs is not None
        template, state = Template(part, self.outline), python_state(rebuilt)
        like = dict([*part.named_parameters(), *part.named_buffers()])
        fixed = {name: torch.zeros(shape) for name, shape in template.shapes.items()}
        fixed |= template.constants(rebuilt)

        def stacked(tensors: Mapping[str, Tensor], *inputs: Tensor) -> Tensor:
            padded = {name: pad_to(value, *like[name].shape) for name, value in tensors.items()}
            return template.bind(fixed | padded)(*inputs)

        compare_with_template(rebuilt, module.example_inputs, stacked)
        return state


def _custom_modules(network: nn.Module) -> dict[str, EvolvableModule]:
    """By path, the network if it is of a user's class, or else any such encoder of it."""
    parts = network.named_children() if type(network) in STORED_NAMES else [("", network)]
    return {
        path: part
        for path, part in parts
        if isinstance(part, EvolvableModule) and type(part) not in STORED_NAMES
    }


def _activations(network: nn.Module) -> Iterator[tuple[str, Activation]]:
    for path, module in network.named_modules():
        for name, value in vars(module).items():
            if type(value) is Activation:
                yield f"{path}.{name}", value


def _outline(member: nn.Module, custom: Mapping[str, EvolvableModule]) -> Outline | None:
    if not isinstance(member, EvolvableModule) or (args := member.template_args()) is None:
        return None
    return Outline(
        args=json.loads(json.dumps(args)),  # as a stored one will be, with lists for tuples
        activations={path: [activation.name] for path, activation in _activations(member)},
        outside=[outside_state(module) for module in custom.values()],
    )


def _merged(member: EvolvableModule, outlines: Sequence[Outline | None]) -> Outline | None:
    def merge(a: Outline | None, b: Outline | None) -> Outline | None:
        if a == b or a is None or b is None or a["outside"] != b["outside"]:
            return a if a == b else None
        if (args := member.merge_template_args(a["args"], b["args"])) is None:
            return None
        activations = {
            path: sorted({*a["activations"].get(path, ()), *b["activations"].get(path, ())})
            for path in a["activations"] | b["activations"]
        }
        return Outline(args=args, activations=activations, outside=a["outside"])

    return functools.reduce(merge, outlines)


_templates: dict[object, Template] = {}


def _cached(member: EvolvableModule, outline: Outline, kinds: Sequence[type]) -> Template:
    key = *kinds, json.dumps(outline, sort_keys=True)
    if (template := _templates.get(key)) is None:
        if len(_templates) >= _CACHE_SIZE:
            _templates.clear()
        template = _templates[key] = Template(_build(member, outline), outline)
    return template


def _build(member: EvolvableModule, outline: Outline) -> EvolvableModule:
    with own_randomness([0]):
        module = member.build_template(outline["args"]).eval()
    for parameter in module.parameters():  # only the shapes are needed
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)
    for part in module.modules():
        if isinstance(part, EvolvableModule):
            part.is_template = True
    for path, activation in _activations(module):
        activation.options = outline["activations"].get(path, activation.options)
        activation.name = activation.options[0]
    return module


@functools.lru_cache(_CACHE_SIZE)
def _note_refusal(kind: type[EvolvableModule], reason: str) -> None:
    """Once. It is a warning only for a class that was written to be stacked."""
    level = logging.WARNING if kind.padded_sizes else logging.DEBUG
    _log.log(level, "%s cannot be stacked, so it trains plain: %s", kind.__name__, reason)
