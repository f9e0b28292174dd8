"""From a traced graph to the steps of a `Program`, operator by operator."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from agilerl.engine.codegen.fallback import call_torch
from agilerl.engine.codegen.products import Convolution, matmul
from agilerl.engine.codegen.program import Program
from agilerl.engine.codegen.steps import SHARED_ELEMENTS, Call, Step
from agilerl.engine.codegen.values import (
    C_TYPES,
    SUM,
    Array,
    Formula,
    Value,
    arrays_of,
    fastest_axis,
    filled,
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
    "sigmoid": "1 / (1 + exponential(-{0}))",
    "rsqrt": "1 / root({0})",
    "sqrt": "root({0})",
    "exp": "exponential({0})",
    "expm1": "exponential_minus_one({0})",
    "tanh": "hyperbolic_tangent({0})",
    "erf": "error_function({0})",
    "log": "logarithm({0})",
    "log1p": "logarithm_of_one_plus({0})",
    "pow": "power({0}, {1})",
    "sin": "sine({0})",
    "cos": "cosine({0})",
    "floor": "round_down({0})",
    "ceil": "-round_down(-{0})",
    "round": "round_to_even({0})",
    "remainder": "modulo({0}, {1})",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "!{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
}
_CURVES = {"erf", "exp", "expm1", "log", "log1p", "sigmoid", "tanh"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_REDUCTIONS = {
    "sum": (SUM, 0),
    "amax": ("larger({0}, {1})", -math.inf),
    "amin": ("smaller({0}, {1})", math.inf),
}
_VIEWS = {"permute", "select", "slice", "squeeze", "t", "transpose", "unfold", "unsqueeze"}
_SPLITS = {"split", "split_with_sizes", "unbind", "unsafe_split", "unsafe_split_with_sizes"}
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


def lower(graph: GraphModule, examples: Sequence[Tensor]) -> list[Step]:
    """Steps that write the graph's outputs over its first inputs.

    Raises NotImplementedError if it draws random numbers, or a shape depends on the data.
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
        if node.op == "get_attr":
            actual[node] = getattr(graph, node.target)
        else:
            actual[node] = _run(node, *map_arg((node.args, node.kwargs), actual.__getitem__))
        is_empty = isinstance(actual[node], Tensor) and not actual[node].numel()
        if is_empty:
            _refuse_unless_fixed(node, actual)
        if is_empty or constant.issuperset(node.all_input_nodes) or _name(node) in _SHAPE_ONLY:
            constant.add(node)
            continue
        given, keywords = map_arg((node.args, node.kwargs), value_of)
        try:
            value = _translate(program, node, given, actual[node])
        except NotImplementedError:
            _refuse_unless_fixed(node, actual)
            value = call_torch(program, node, given, keywords, actual[node])
        values[node] = program.stored(value) if _is_worth_storing(value, node) else value

    # Every result is computed before any input is overwritten. Fusion then spares most copies.
    results = [
        (target, value if _is_scratch(value) else program.copy(value))
        for target, value in zip(inputs, map(value_of, output.args[0]), strict=False)
        if value is not target
    ]
    for target, value in results:
        program.assign(target, value)
    return program.steps


def _is_scratch(value: Value) -> bool:
    return isinstance(value, Array) and value.buffer.is_scratch


def _is_worth_storing(value: object, node: Node) -> bool:
    """A formula is fused into its reader, unless it has several. Images stay bytes for longer."""
    if not isinstance(value, Formula) or len(node.users) < 2:
        return False
    return value.like.ndim < 3 or any(array.like.itemsize > 1 for array in arrays_of(value))


def _run(node: Node, arguments: Any, options: Any) -> object:
    target: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return target(*arguments, **options)
    with torch.random.fork_rng(devices=[]):  # attention has that tag also without dropout
        before, result = torch.get_rng_state(), target(*arguments, **options)
        if "attention" not in _name(node) or not before.equal(torch.get_rng_state()):
            raise NotImplementedError(f"the operator {target} draws random numbers")
    return result


def _refuse_unless_fixed(node: Node, actual: dict[Node, Any]) -> None:
    """A step that torch runs has contiguous arrays, of shapes that never change."""
    if _name(node).startswith("as_strided"):
        raise NotImplementedError(f"{node.target} depends on the layout in memory")
    if _name(node) == "index":
        indices: Any = node.args[1]
        varies = any(actual[x].dtype in (torch.bool, torch.uint8) for x in indices if x)
    else:
        varies = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
    if varies:
        raise NotImplementedError(f"the shape of {node.target} depends on the data")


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
    if name in ("view", "_unsafe_view") and first.like.dtype == result.dtype:
        return program.reshaped(first, *result.shape)
    if name == "expand":
        return _broadcast(program, first, result.shape)
    if name == "copy":
        return _convert(_broadcast(program, rest[0], result.shape), result.dtype)
    if name in _COPIES:
        return _convert(first, result.dtype)
    if name == "mm" and result.dtype == torch.float32:
        return matmul(program, first, *rest)
    if name == "index_select" and result.dtype == torch.float32:
        return _take_rows(program, first, *rest)
    if name == "index_add" and result.dtype == torch.float32 and not node.kwargs:
        return _add_rows(program, first, *rest)
    if name == "unfold_backward":
        return _add_windows(program, first, result, *rest[1:])
    if name == "convolution":
        return Convolution(program, first, rest[0], *rest[2:]).forward(rest[1], result)
    if name == "convolution_backward":
        return Convolution(program, *rest[:2], *rest[3:-1]).backward(first, rest[-1])
    if name in _REDUCTIONS:
        return _reduce(program, name, _convert(first, result.dtype), rest, result)
    if name == "cat":
        return _concatenate(program, first, rest[0] if rest else 0, result)
    if name in ("slice_scatter", "select_scatter"):
        view = getattr(torch.ops.aten, name.removesuffix("_scatter"))
        part_first = name == "slice_scatter" and rest[0].like.numel() > 1
        whole = program.copy(first, fastest_axis(rest[0] if part_first else first))
        program.assign(whole.view(lambda like: view(like, *rest[1:])), rest[0])
        return whole
    return _elementwise(program, node, arguments, result)


def _split(
    whole: Array, split: Callable[..., Sequence[Tensor]], arguments: Sequence[object], index: int
) -> Array:
    return whole.view(lambda like: split(like, *arguments)[index])


def _elementwise(
    program: Program, node: Node, arguments: Sequence[Value | float], result: Tensor
) -> Formula:
    name, options = _name(node), dict(node.kwargs)
    if not isinstance(result, Tensor):
        raise NotImplementedError
    types = [result.dtype] * len(arguments)
    if name in _COMPARISONS:
        template = f"{{0}} {_COMPARISONS[name]} {{1}}"
        left, right = (x.like if isinstance(x, Array | Formula) else x for x in arguments)
        types = [torch.result_type(left, right)] * 2
    elif name == "where":
        template, types[0] = "{0} ? {1} : {2}", torch.bool
    elif name == "pow" and isinstance(power := arguments[1], int | float) and power in (1, 2, 3):
        template = " * ".join(["{0}"] * int(power))
    elif name == "add" and result.dtype == torch.bool:
        template = "{0} | {1}"
    elif name == "bitwise_not" and result.dtype == torch.bool:
        template = "!{0}"
    elif name in _ARITHMETIC and set(options) <= {"alpha"} and _is_exact(name, result.dtype):
        template = _ARITHMETIC[name]
        if isinstance(alpha := options.get("alpha"), int | float):
            template += f" * {literal(alpha, result.dtype)}"
    else:
        raise NotImplementedError
    operands = [
        _convert(_broadcast(program, operand, result.shape), dtype)
        if isinstance(operand, Array | Formula)
        else Formula(literal(operand, dtype), [], shaped(result.shape, dtype))
        for operand, dtype in zip(arguments, types, strict=True)
    ]
    return Formula(template, operands, shaped(result.shape, result.dtype))


def _is_exact(name: str, dtype: torch.dtype) -> bool:
    """Our own curves have only single precision."""
    return dtype != torch.float64 or name not in _CURVES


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
    parts = [part for part in parts if part.like.numel()]
    whole = program.allocate(result, fastest_axis(max(parts, key=lambda part: part.like.numel())))
    regions = whole.like.split([part.like.shape[dim] for part in parts], dim)
    for part, region in zip(parts, regions, strict=True):
        program.place(Array(whole.buffer, region), _convert(part, result.dtype))
    return whole


def _take_rows(program: Program, table: Value, dim: int, indices: Value) -> Value:
    rows = program.contiguous(viewed(table, lambda like: like.movedim(dim, 0)))
    count, (length, *row) = indices.like.numel(), rows.like.shape
    result = program.allocate(shaped((count, *row), torch.float32))
    reads = [rows, program.contiguous(_convert(indices, torch.int64))]
    parts = result.like.numel() // SHARED_ELEMENTS
    program.steps.append(Call("take_rows", reads, [result], [length, math.prod(row)], count, parts))
    return result.view(lambda like: like.movedim(0, dim))


def _add_rows(program: Program, table: Value, dim: int, indices: Value, values: Value) -> Value:
    def rows_first(like: Tensor) -> Tensor:
        return like.movedim(dim, 0)

    result, rows = program.copy(viewed(table, rows_first)), viewed(values, rows_first)
    reads = [program.contiguous(rows), program.contiguous(_convert(indices, torch.int64)), result]
    numbers = len(rows.like), result.like[0].numel()
    parts = rows.like.numel() // SHARED_ELEMENTS
    program.steps.append(Call("add_rows", reads, [result], [*numbers], len(result.like), parts))
    return result.view(lambda like: like.movedim(0, dim))


def _add_windows(
    program: Program, windows: Value, result: Tensor, dim: int, size: int, step: int
) -> Array:
    """Add each window to where it came from. At one place in the window, none overlap."""
    whole = program.copy(filled(0, result), min(fastest_axis(windows), result.ndim - 1))
    for place in range(size):
        target = Array(whole.buffer, whole.like.unfold(dim, size, step)[..., place])
        part = viewed(windows, operator.itemgetter((..., place)))
        program.assign(target, Formula(SUM, [target, part], target.like))
    return whole
