"""Turns a function of nested tensors into a flat graph of torch's operators."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule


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
    from torch.fx.experimental.proxy_tensor import make_fx

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        return tuple(leaves(function(*transform(arguments, lambda _: next(remaining)))))

    # Copies, since a tensor passed twice would become one input.
    examples = [leaf.clone() for leaf in leaves(arguments)]
    graph = make_fx(flat, rewrites)(*examples)
    schemas = [getattr(node.target, "_schema", None) for node in graph.graph.nodes]
    if any(schema and schema.is_mutable for schema in schemas):  # some gradients work in place
        graph = make_fx(torch.func.functionalize(graph), rewrites)(*examples)
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph
