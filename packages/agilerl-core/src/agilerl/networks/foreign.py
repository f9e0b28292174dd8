"""A user's own module, of which a state can hold only the name and its evolvable parts' shapes."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from agilerl.modules.base import EvolvableModule


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def architectures(module: nn.Module, path: str = "") -> dict[str, Any]:
    """The `init_dict` of each outermost evolvable part, by its path."""
    if isinstance(module, EvolvableModule):
        return {path: module.init_dict}
    children = (architectures(c, f"{path}.{n}".lstrip(".")) for n, c in module.named_children())
    return {key: init for found in children for key, init in found.items()}


def rebuild(present: nn.Module, saved: Mapping[str, Any]) -> nn.Module:
    """A new module like `present`, in the `saved` architectures."""
    if "" in saved:
        return type(present)(**saved[""])
    module = copy.deepcopy(present)
    for path, init in saved.items():
        module.set_submodule(path, type(present.get_submodule(path))(**init))
    return module
