"""Turns a function of nested tensors into a flat graph of torch's operators."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from agilerl.engine.torch_private import intercepting, writes_in_place

aten = torch.ops.aten
_WITHOUT_WRITING: dict[Any, Callable[..., Tensor]] = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.copy_.default: aten.copy.default,
    aten.logical_and_.default: torch.logical_and,
    aten.masked_fill_.Scalar: aten.masked_fill.Scalar,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.relu_.default: aten.relu.default,
}
"""The commonest operators that write in place. This spares importing `functionalize`."""


class ImpureError(RuntimeError):
    """The function's operators depend on its inputs' values, so no one graph stands for it."""


def leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    children = tree.values() if isinstance(tree, Mapping) else tree
    return [leaf for child in children for leaf in leaves(child)]


def transform(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: transform(child, function) for key, child in tree.items()}
    return [transform(child, function) for child in tree]


def trace(
    function: Callable[..., Any], *arguments: Any, rewrites: Mapping[Any, Any] | None = None
) -> GraphModule:
    """A graph from the leaves of `arguments` to the leaves of the result."""

    def flat(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        return leaves(function(*transform(arguments, lambda _: next(remaining))))

    # Copies, since a tensor passed twice would become one input.
    examples = [leaf.clone() for leaf in leaves(arguments)]
    recorder = _Recorder(rewrites or {})
    graph = recorder.record(flat, examples)
    if recorder.in_place:
        graph = _Recorder(rewrites or {}).record(torch.func.functionalize(graph), examples)
    return graph


class _Recorder:
    """Runs a function and notes each operator. Torch's `make_fx` takes a second to import."""

    def __init__(self, rewrites: Mapping[Any, Any]) -> None:
        self._mode = intercepting(self._dispatch)
        self.in_place = False
        self._rewrites, self._graph = rewrites, Graph()
        self._nodes: dict[Tensor, Node] = {}
        self._constants: dict[str, Tensor] = {}
        self._varying: set[Node] = set()

    def record(self, function: Callable[..., Any], examples: Sequence[Tensor]) -> GraphModule:
        graph = self._graph
        self._nodes = {x: graph.placeholder(f"input{i}") for i, x in enumerate(examples)}
        self._varying = set(self._nodes.values())
        with self._mode:
            results = function(*examples)
        graph.output(tuple(map(self._node, results)))
        if not self.in_place:
            graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        return GraphModule(self._constants, graph)

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> object:
        with self._mode:  # `decompose` takes apart an operator that is only a name for others
            result = self._rewrites.get(func, func.decompose)(*args, **kwargs)
        if result is not NotImplemented and self._is_faithful(func, args, kwargs, result):
            return result
        if func in _WITHOUT_WRITING and self._is_sole(args[0]):
            with self._mode:
                result = _WITHOUT_WRITING[func](*args, **kwargs).to(args[0].dtype)
            self._nodes[args[0]] = self._nodes[result]
            return func(*args, **kwargs)
        # A tensor that the function makes from numbers must be a new one in every call.
        func = aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func
        result = func(*args, **kwargs)
        if func in (aten.detach.default, aten.alias.default):
            self._nodes[result] = self._node(args[0])
            return result
        if isinstance(result, Tensor) and not result.is_cpu:
            func, args, kwargs = self._off_the_host(func, args, kwargs, result)
        node = self._graph.call_function(func, *map_aggregate((args, kwargs), self._node))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random or not self._varying.isdisjoint(node.all_input_nodes):
            if torch.Tag.data_dependent_output in func.tags:
                raise ImpureError("A loss or policy must not branch on a tensor's value.")
            self._varying.add(node)
        self.in_place |= writes_in_place(func)
        if isinstance(result, Tensor):
            self._nodes[result] = node
        for i, part in enumerate(result if isinstance(result, list | tuple) else ()):
            self._nodes[part] = self._graph.call_function(operator.getitem, (node, i))
            self._varying |= {self._nodes[part]} if node in self._varying else set()
        return result

    def _off_the_host(
        self, func: Any, args: Any, kwargs: Any, result: Tensor
    ) -> tuple[Any, Any, Any]:
        """The same call, with the host's constants on the device once and for all.

        A captured graph cannot copy from the host, as `new_tensor` and a list of indices do.
        """

        def is_fixed(x: object) -> TypeGuard[Tensor]:
            return isinstance(x, Tensor) and x.is_cpu and self._nodes.get(x) not in self._varying

        if func is aten._to_copy.default and is_fixed(args[0]):
            return aten.clone.default, (result.clone(),), {}
        copies = func in (aten.copy.default, aten.copy_.default)  # others take a host's scalar
        args, kwargs = map_aggregate(
            (args, kwargs),
            lambda x: x.to(result.device) if is_fixed(x) and (x.ndim or copies) else x,
        )
        return func, args, kwargs

    def _is_faithful(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        """Whether a rewrite's results have the shapes and types of the operator's own."""
        if func not in self._rewrites:
            return True
        pairs = ([x] if isinstance(x, Tensor) else x for x in (func(*args, **kwargs), result))
        return all(
            a is None or b is None or (a.shape, a.dtype) == (b.shape, b.dtype)
            for a, b in zip(*pairs, strict=True)
        )

    def _is_sole(self, tensor: Tensor) -> bool:
        """Whether the function made it, and nothing else shares its memory."""
        memory = tensor.untyped_storage().data_ptr()
        sharing = [n for x, n in self._nodes.items() if x.untyped_storage().data_ptr() == memory]
        return tensor in self._nodes and [node.op for node in sharing] == ["call_function"]

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            name = f"constant{len(self._constants)}"
            self._constants[name], self._nodes[value] = value, self._graph.get_attr(name)
        return self._nodes[value]
