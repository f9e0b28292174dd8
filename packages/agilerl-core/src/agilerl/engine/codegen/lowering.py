"""From a traced graph to a `Program`, operator by operator."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from agilerl.engine.codegen.convolution import Convolution
from agilerl.engine.codegen.program import (
    C_TYPES,
    SUM,
    Array,
    Formula,
    Program,
    Value,
    literal,
    shaped,
    viewed,
)

# Operands are first converted to the type of the result.
_ARITHMETIC = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "reciprocal": "1 / {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "pow": "__builtin_pow({0}, {1})",
    "sqrt": "__builtin_sqrt({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "exp": "exponential({0})",
    "expm1": "exponential({0}) - 1",
    "sigmoid": "1 / (1 + exponential(-{0}))",
    "tanh": "hyperbolic_tangent({0})",
    "erf": "error_function({0})",
    "log": "__builtin_log({0})",
    "log1p": "__builtin_log1p({0})",
    "floor": "__builtin_floor({0})",
    "ceil": "__builtin_ceil({0})",
    "remainder": "{0} - {1} * __builtin_floor((double){0} / {1})",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "!{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_REDUCTIONS = {
    "sum": (SUM, 0),
    "amax": ("larger({0}, {1})", -math.inf),
    "amin": ("smaller({0}, {1})", math.inf),
}
_VIEWS = {"permute", "select", "slice", "squeeze", "t", "transpose", "unsqueeze"}
_SPLITS = {"split", "split_with_sizes", "unbind"}
_COPIES = {"_to_copy", "alias", "clone", "convert_element_type", "detach", "lift_fresh_copy"}
_SHAPE_ONLY = {
    "empty_like",
    "new_empty",
    "full_like",
    "new_full",
    "new_ones",
    "new_zeros",
    "ones_like",
    "zeros_like",
}


def lower(graph: GraphModule, examples: Sequence[Tensor]) -> tuple[str, int]:
    """C++ that writes the graph's outputs over its first inputs, and the scratch bytes it needs.

    Raises NotImplementedError for an operator that has no translation.
    """
    program = Program()
    inputs = [program.input(position, example) for position, example in enumerate(examples)]
    *nodes, output = graph.graph.nodes
    # The graph also runs on the examples, which gives each node's shape, and constants' values.
    actual: dict[Node, Any] = dict(zip(nodes, examples, strict=False))
    values: dict[Node, Value | Sequence[Value | None]] = dict(zip(nodes, inputs, strict=False))
    constant: set[Node] = set()

    def value_of(node: Node) -> Any:  # an operator's signature says which, so no one type fits
        return program.constant(actual[node]) if node in constant else values[node]

    for node in nodes[len(inputs) :]:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise NotImplementedError(f"the operator {node.target} draws random numbers")
        if node.op == "get_attr":
            actual[node] = getattr(graph, node.target)
        else:
            arguments, options = map_arg((node.args, node.kwargs), actual.__getitem__)
            actual[node] = node.target(*arguments, **options)
        if constant.issuperset(node.all_input_nodes) or _name(node) in _SHAPE_ONLY:
            constant.add(node)
            continue
        value = _translate(program, node, map_arg(node.args, value_of), actual[node])
        # A formula is fused into its reader, unless it has several.
        shared = len(node.users) > 1 and isinstance(value, Formula)
        values[node] = program.stored(value) if shared else value

    # Every result is computed before any input is overwritten.
    results = [
        (target, value_of(node)) for target, node in zip(inputs, output.args[0], strict=False)
    ]
    results = [
        (target, value if isinstance(value, Array) and "tmp" in value.name else program.copy(value))
        for target, value in results
        if value is not target
    ]
    for target, value in results:
        program.assign(target, value)
    return program.source()


def _name(node: Node) -> str:
    """Such as `add` for `aten.add.Tensor`."""
    return getattr(node.target, "__name__", "").partition(".")[0]


def _translate(program: Program, node: Node, arguments: Any, result: Any) -> Any:
    name, (first, *rest) = _name(node), arguments
    target: Any = node.target
    if target is operator.getitem:
        return first[rest[0]]
    if name in _SPLITS:
        return [_split(program.stored(first), target, rest, i) for i in range(len(result))]
    if name in _VIEWS:
        return viewed(first, lambda like: target(like, *rest))
    if name in ("view", "_unsafe_view"):
        return program.reshaped(first, *result.shape)
    if name == "expand":
        return _broadcast(program, first, result.shape)
    if name in _COPIES:
        return _convert(first, result.dtype)
    if name == "mm" and result.dtype == torch.float32:
        return program.matmul(first, *rest)
    if name == "convolution":
        return Convolution(program, first, rest[0], *rest[2:]).forward(rest[1], result)
    if name == "convolution_backward":
        return Convolution(program, *rest[:2], *rest[3:-1]).backward(first, rest[-1])
    if name in _REDUCTIONS:
        return _reduce(program, name, _convert(first, result.dtype), rest, result)
    if name == "cat":
        return _concatenate(program, first, rest[0] if rest else 0, result)
    if name in ("slice_scatter", "select_scatter"):
        view, whole = getattr(torch.ops.aten, name.removesuffix("_scatter")), program.copy(first)
        program.assign(Array(whole.name, view(whole.like, *rest[1:])), rest[0])
        return whole
    return _elementwise(program, node, arguments, result)


def _split(
    whole: Array, split: Callable[..., Sequence[Tensor]], arguments: Sequence[object], index: int
) -> Array:
    return Array(whole.name, split(whole.like, *arguments)[index])


def _elementwise(
    program: Program, node: Node, arguments: Sequence[Value | float], result: Tensor
) -> Formula:
    name, options = _name(node), dict(node.kwargs)
    types = [result.dtype] * len(arguments)
    if name in _COMPARISONS:
        template = f"{{0}} {_COMPARISONS[name]} {{1}}"
        left, right = (x.like if isinstance(x, Array | Formula) else x for x in arguments)
        types = [torch.result_type(left, right)] * 2
    elif name == "where":
        template, types[0] = "{0} ? {1} : {2}", torch.bool
    elif name == "pow" and isinstance(power := arguments[1], int | float) and power in (1, 2, 3):
        template = " * ".join(["{0}"] * int(power))
    elif name == "bitwise_not" and result.dtype == torch.bool:
        template = "!{0}"
    elif name in _ARITHMETIC and set(options) <= {"alpha"}:
        template = _ARITHMETIC[name]
        if isinstance(alpha := options.get("alpha"), int | float):
            template += f" * {literal(alpha, result.dtype)}"
    else:
        raise NotImplementedError(f"the operator {node.target} has no translation")
    if result.dtype == torch.float32 and name != "remainder":
        for function in ("pow", "sqrt", "log", "log1p", "floor", "ceil"):
            template = template.replace(f"__builtin_{function}(", f"__builtin_{function}f(")
    operands = [
        _convert(_broadcast(program, operand, result.shape), dtype)
        if isinstance(operand, Array | Formula)
        else Formula(literal(operand, dtype), [], shaped(result.shape, dtype))
        for operand, dtype in zip(arguments, types, strict=True)
    ]
    return Formula(template, operands, shaped(result.shape, result.dtype))


def _broadcast(program: Program, value: Value, shape: torch.Size) -> Value:
    if isinstance(value, Formula) and value.operands and value.like.numel() < shape.numel():
        value = program.stored(value)  # or it would be computed again for each repeat
    return viewed(value, lambda like: like.expand(shape))


def _convert(value: Value, dtype: torch.dtype) -> Value:
    if value.like.dtype == dtype:
        return value
    template = "{0} != 0" if dtype == torch.bool else f"({C_TYPES[dtype]}){{0}}"
    return Formula(template, [value], shaped(value.like.shape, dtype))


def _reduce(
    program: Program, name: str, value: Value, rest: Sequence[Sequence[int] | None], result: Tensor
) -> Value:
    ndim = value.like.ndim
    axes = [axis % ndim for axis in (rest and rest[0]) or range(ndim)] if ndim else []
    squeeze: Callable[[Tensor], Tensor] = lambda like: like.view(result.shape)  # noqa: E731
    if all(value.like.shape[axis] == 1 for axis in axes):
        return viewed(value, squeeze)
    combine, start = _REDUCTIONS[name]
    if math.isinf(start) and result.dtype == torch.bool:
        start = start > 0
    elif math.isinf(start) and not result.dtype.is_floating_point:
        start = torch.iinfo(result.dtype).max if start > 0 else torch.iinfo(result.dtype).min + 1
    # Both operands of `larger` must have one type, and truth values are loaded as int.
    value = _convert(value, torch.int32) if result.dtype == torch.bool else value
    return _convert(viewed(program.reduce(value, axes, combine, start), squeeze), result.dtype)


def _concatenate(program: Program, parts: Sequence[Value], dim: int, result: Tensor) -> Array:
    whole, start = program.allocate(result), 0
    for part in parts:
        length = part.like.shape[dim]
        program.assign(Array(whole.name, whole.like.narrow(dim, start, length)), part)
        start += length
    return whole
