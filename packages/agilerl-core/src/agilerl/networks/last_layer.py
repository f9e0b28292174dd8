"""What a network's last dense layer reads, on any of the engine's paths."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from agilerl.errors import UsageError
from agilerl.modules.layers import transposed_linear


class LastLayer(NamedTuple):
    """On a padded network, the member's own features come first."""

    output: Tensor
    features: Tensor
    """[batch, features]"""
    weight: Tensor
    """[outputs, features]"""


class _LinearRecorder(TorchFunctionMode):
    last: tuple[Tensor, Tensor] | None = None
    """The input and the weight of the latest linear function."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if (func is functional.linear or func is transposed_linear) and len(args) > 1:
            self.last = args[0], args[1]
        return func(*args, **kwargs or {})


def last_layer(network: Callable[..., Tensor], obs: object) -> LastLayer:
    """Call a network in a loss or a policy."""
    with _LinearRecorder() as recorder:
        output = network(obs)
    if recorder.last is None or recorder.last[0].shape[:-1] != output.shape[:1]:
        raise UsageError("The network must end in a Linear layer that reads [batch, features].")
    return LastLayer(output, *recorder.last)
