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
from agilerl.modules.layers import Activation, Layer, corner, pad_to
from agilerl.networks.custom import (
    NotStackableError,
    build_template,
    compare_with_template,
    example_inputs,
    is_copied,
    merge_template_args,
    outside_state,
    python_state,
    template_args,
)
from agilerl.networks.encoder_head import EncoderHead
from agilerl.networks.state import STORED_NAMES
from agilerl.networks.traceable import TraceableLayers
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
    training: list[str]
    """The paths of the parts of those that are in training mode."""


class Template:
    def __init__(self, module: nn.Module, outline: Outline) -> None:
        self.module, self.outline = module, outline
        self.shapes = {name: tuple(value.shape) for name, value in module.named_parameters()}
        self.is_custom = bool(outline["outside"])
        self.buffers = [name for name, _ in module.named_buffers()]
        """Updates may change them, as batch normalisation does."""
        self._verified: dict[tuple[str, str], object] = {}
        """By a user's module's path and `init_dict`: its `python_state`, or why it is refused."""

    @staticmethod
    def around(members: Sequence[nn.Module], previous: Outline | None = None) -> "Template | None":
        """The smallest one for these members and a `previous` one's, or None if there is none."""
        first, custom = members[0], [{"": members[0]}]
        try:
            custom = [_custom_modules(member) for member in members]
            kinds = [
                [type(m), *map(type, c.values())] for m, c in zip(members, custom, strict=True)
            ]
            if kinds.count(kinds[0]) < len(kinds):
                return None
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
        """What `bind` needs beside the parameters, to compute this member. Buffers come last."""
        parts, buffers = dict(member.named_modules()), dict(member.named_buffers())
        constants = {}
        for path, layer in self.module.named_modules():
            if isinstance(layer, Layer):
                for name, value in layer.member_constants(parts.get(path)).items():
                    constants[f"{path}:{name}"] = value
        chosen = dict(_activations(member))
        for path, activation in _activations(self.module):
            if len(activation.options) > 1:
                index = activation.options.index(chosen.get(path, activation).name)
                constants[path] = torch.tensor(index)
        constants |= {
            name: pad_to(buffers[name], *like.shape) if name in buffers else torch.zeros_like(like)
            for name, like in self.module.named_buffers()
        }
        return {name: value.cpu() for name, value in constants.items()}

    def bind(self, tensors: Mapping[str, Tensor], acting: bool = False) -> nn.Module:
        """A copy of the module that uses these padded parameters and `constants` as its own.

        If it `is_custom`, call it within `TraceableLayers`.
        """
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
        return bound.eval() if acting else bound

    def _verify(self, path: str, module: nn.Module) -> None:
        """Refuse a user's module unless the template's part at `path` computes the same."""
        key = path, json.dumps(template_args(module))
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

    def _try_out(self, path: str, module: nn.Module) -> object:
        """Test a new module of this architecture. Returns its `python_state`."""
        if (inputs := example_inputs(module)) is None:
            raise NotStackableError("the shapes of its inputs are not known")
        part, rebuilt = self.module.get_submodule(path), copy.deepcopy(module).cpu()
        if isinstance(module, EvolvableModule) and not is_copied(template_args(module)):
            rebuilt = type(module)(**module.init_dict)
        for name, layer in rebuilt.named_modules():
            layer.training = module.get_submodule(name).training
        template, state = Template(part, self.outline), python_state(rebuilt)
        like = dict([*part.named_parameters(), *part.named_buffers()])
        fixed = {name: torch.zeros(shape) for name, shape in template.shapes.items()}
        fixed |= template.constants(rebuilt)

        def traced(
            acting: bool, tensors: Mapping[str, Tensor], *inputs: Tensor
        ) -> tuple[Tensor, dict[str, Tensor]]:
            padded = {name: pad_to(x, *like[name].shape).clone() for name, x in tensors.items()}
            with TraceableLayers():
                output = (bound := template.bind(fixed | padded, acting))(*inputs)
            buffers = ((name, x) for name, x in bound.named_buffers() if name in tensors)
            return output, {name: x[corner(tensors[name].shape)] for name, x in buffers}

        compare_with_template(rebuilt, inputs, traced)
        return state


def _custom_modules(network: nn.Module) -> dict[str, nn.Module]:
    """By path, the network if it is a user's, or else any such encoder of it."""
    parts = dict(network.named_children()) if type(network) is EncoderHead else {"": network}
    return {path: part for path, part in parts.items() if not _is_built_in(part)}


def _is_built_in(module: nn.Module) -> bool:
    return type(module) in STORED_NAMES and not is_copied(template_args(module))


def _activations(network: nn.Module) -> Iterator[tuple[str, Activation]]:
    for path, module in network.named_modules():
        for name, value in vars(module).items():
            if type(value) is Activation:
                yield f"{path}.{name}", value


def _outline(member: nn.Module, custom: Mapping[str, nn.Module]) -> Outline:
    parts = (item for path, module in custom.items() for item in module.named_modules(prefix=path))
    return Outline(
        args=json.loads(json.dumps(template_args(member))),  # as a stored one, without tuples
        training=[path for path, part in parts if part.training],
        activations={path: [activation.name] for path, activation in _activations(member)},
        outside=[outside_state(module) for module in custom.values()],
    )


def _merged(member: nn.Module, outlines: Sequence[Outline | None]) -> Outline | None:
    def merge(a: Outline | None, b: Outline | None) -> Outline | None:
        if a == b or a is None or b is None:
            return a if a == b else None
        alike = (a["outside"], a["training"]) == (b["outside"], b["training"])
        if not alike or (args := merge_template_args(member, a["args"], b["args"])) is None:
            return None
        activations = {
            path: sorted({*a["activations"].get(path, ()), *b["activations"].get(path, ())})
            for path in a["activations"] | b["activations"]
        }
        return a | {"args": args, "activations": activations}

    return functools.reduce(merge, outlines)


_templates: dict[object, Template] = {}


def _cached(member: nn.Module, outline: Outline, kinds: Sequence[type]) -> Template:
    key = *kinds, json.dumps(outline, sort_keys=True)
    if (template := _templates.get(key)) is None:
        if len(_templates) >= _CACHE_SIZE:
            _templates.clear()
        template = _templates[key] = Template(_build(member, outline), outline)
    return template


def _build(member: nn.Module, outline: Outline) -> nn.Module:
    with own_randomness([0]):
        module = build_template(member, outline["args"])
    for parameter in module.parameters():  # only the shapes are needed
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)
    for path, part in module.named_modules():
        part.training = path in outline["training"]
        if isinstance(part, EvolvableModule):
            part.is_template = True
    for path, activation in _activations(module):
        activation.options = outline["activations"].get(path, activation.options)
        activation.name = activation.options[0]
    return module


@functools.lru_cache(_CACHE_SIZE)
def _note_refusal(kind: type, reason: str) -> None:
    """Once. It is a warning only for a class that was written to be stacked."""
    level = (
        logging.WARNING if issubclass(kind, EvolvableModule) and kind.padded_sizes else logging.INFO
    )
    _log.log(level, "%s cannot be stacked, so it trains plain: %s", kind.__name__, reason)
