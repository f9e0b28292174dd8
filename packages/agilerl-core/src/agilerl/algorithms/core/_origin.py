"""How a network's inputs were prepared while it learned. That goes with it to another agent."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from agilerl.components._scales import Scales
from agilerl.envs._encoding import Encoding

_ATTRIBUTE = "_agilerl_origin"


@dataclass
class Origin:
    encoding: Encoding
    scales: Scales
    hyperparameters: Mapping[str, object]

    def mark(self, network: nn.Module) -> None:
        vars(network)[_ATTRIBUTE] = self


def origin_of(network: object, encoding: Encoding) -> Origin | None:
    """If it comes from an agent whose observations are like these."""
    origin = getattr(network, "__dict__", {}).get(_ATTRIBUTE)
    return origin if origin and origin.encoding.signature == encoding.signature else None
