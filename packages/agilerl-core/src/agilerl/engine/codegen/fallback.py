"""A step that torch runs, for an operator that has no translation. All others stay compiled."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from agilerl.engine.codegen.program import Program
from agilerl.engine.codegen.steps import Call
from agilerl.engine.codegen.values import Array, Formula

_log = logging.getLogger("agilerl")


def call_torch(
    program: Program, node: Node, arguments: object, options: object, result: object
) -> Array | list[Array | None]:
    """`arguments` and `options` hold values in place of tensors. `result` is an example."""
    operator, reads = node.target, list[Array]()
    assert callable(operator)

    def as_array(value: object) -> object:
        if not isinstance(value, Array | Formula):
            return value
        reads.append(program.contiguous(value))
        return reads[-1]

    template = _each([arguments, options], as_array)
    examples = result if isinstance(result, list | tuple) else [result]
    outputs = [program.allocate(x) if isinstance(x, Tensor) else None for x in examples]
    writes = [array for array in outputs if array is not None]

    @torch.no_grad()
    def run(addresses: Sequence[int]) -> None:
        tensors = dict(zip([*reads, *writes], map(_at, addresses, [*reads, *writes]), strict=True))
        given, keywords = _each(template, lambda x: tensors[x] if isinstance(x, Array) else x)
        found = operator(*given, **keywords)
        for array, value in zip(
            outputs, [found] if isinstance(found, Tensor) else found, strict=True
        ):
            if array is not None:
                tensors[array].copy_(value)

    _log.warning("%s has no compiled form, so torch runs that step, which is slower.", operator)
    program.steps.append(Call(run, reads, writes))
    return writes[0] if isinstance(result, Tensor) else outputs


def _each(tree: Any, function: Callable[[Any], Any]) -> Any:
    """An operator's signature says what its arguments are, so no one type fits."""
    return map_aggregate(tree, function)


def _at(address: int, array: Array) -> Tensor:
    like = array.like
    if not like.numel():
        return torch.empty_like(like)
    memory = (ctypes.c_char * like.nbytes).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)
