"""A network as data: its architecture and tensors, without its class."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from agilerl._errors import UsageError
from agilerl.modules.base import EvolvableModule
from agilerl.modules.mlp import EvolvableMLP
from agilerl.networks._encoder_head import EncoderHead
from agilerl.protocols import State

STORABLE = {kind.__name__: kind for kind in (EncoderHead, EvolvableMLP)}
"""The only classes that a file can name."""


def copies(tensors: Mapping[str, Tensor], device: torch.device | None = None) -> dict[str, Tensor]:
    return {key: value.detach().to(device, copy=True) for key, value in tensors.items()}


def _architectures(module: nn.Module, path: str = "") -> dict[str, Any]:
    """The `init_dict` of each outermost evolvable part, by its path."""
    if isinstance(module, EvolvableModule):
        return {path: module.init_dict}
    children = (_architectures(c, f"{path}.{n}".lstrip(".")) for n, c in module.named_children())
    return {key: init for found in children for key, init in found.items()}


def network_state(network: nn.Module) -> State:
    kind = type(network)
    return {
        "type": kind.__name__
        if kind in STORABLE.values()
        else f"{kind.__module__}.{kind.__name__}",
        "init": _architectures(network),
        "tensors": copies(network.state_dict()),
        "frozen": [key for key, value in network.named_parameters() if not value.requires_grad],
        "evaluating": [path for path, part in network.named_modules() if not part.training],
    }


def restore_network(name: str, saved: State, present: nn.Module) -> nn.Module:
    """A new module. One that is not stored as data takes its class or form from `present`."""
    network: nn.Module
    try:
        if saved["type"] in STORABLE:
            network = STORABLE[saved["type"]](**saved["init"][""], seed=0)
        elif "" in saved["init"]:
            network = type(present)(**saved["init"][""])
        else:
            network = copy.deepcopy(present)
            for path, init in saved["init"].items():
                network.set_submodule(path, type(present.get_submodule(path))(**init))
        network.load_state_dict(saved["tensors"])
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UsageError(
            f"The saved {name}, a {saved['type']}, does not fit this agent's "
            f"{type(present).__name__}. Pass the same kind of actor_network. {error}"
        ) from None
    for key, parameter in network.named_parameters():
        parameter.requires_grad_(key not in saved["frozen"])
    for path, part in network.named_modules():
        part.training = path not in saved["evaluating"]
    return network
