"""Turns a function of nested tensors into a flat graph, which runs without vmap's overhead."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule


def leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    children = tree.values() if isinstance(tree, Mapping) else tree
    return [leaf for child in children for leaf in leaves(child)]


def trace(function: Callable[..., Any], *arguments: Any) -> GraphModule:
    """A graph from the leaves of `arguments` to the leaves of the result."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(leaves(function(*_rebuild(arguments, list(tensors)))))

    # Copies, since a tensor passed twice would become one input.
    graph = make_fx(flat)(*(leaf.clone() for leaf in leaves(arguments)))
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def _rebuild(tree: Mapping[str, Any] | Sequence[Any] | Tensor, tensors: list[Tensor]) -> Any:
    if isinstance(tree, Tensor):
        return tensors.pop(0)
    if isinstance(tree, Mapping):
        return {key: _rebuild(child, tensors) for key, child in tree.items()}
    return [_rebuild(child, tensors) for child in tree]
