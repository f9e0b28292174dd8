"""What a network's last dense layer reads, whether the network is a module or a padded form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from agilerl.errors import UsageError


class LastLayer(NamedTuple):
    """On a padded network, the member's own features come first."""

    output: Tensor
    features: Tensor
    """[batch, features]"""
    weight: Tensor
    """[outputs, features]"""


class _Watch(TorchFunctionMode):
    def __init__(self, padded: bool) -> None:
        super().__init__()
        self._padded = padded
        self.seen: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            self.seen = args[0], args[1]
        elif self._padded and func.__name__ in ("matmul", "__matmul__"):
            self.seen = args[1].mT, args[0]  # a padded layer has its features first
        return func(*args, **kwargs or {})


def last_layer(network: Any, obs: Any) -> LastLayer:
    """Call a network in a loss or a policy."""
    with _Watch(not isinstance(network, nn.Module)) as watch:
        output = network(obs)
    if watch.seen is None or watch.seen[0].shape[:-1] != output.shape[:1]:
        raise UsageError("The network must end in a Linear layer that reads [batch, features].")
    return LastLayer(output, *watch.seen)
