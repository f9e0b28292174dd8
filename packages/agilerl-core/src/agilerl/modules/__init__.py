"""Building blocks that can grow and shrink while they train."""

from agilerl.modules.base import EvolvableModule
from agilerl.modules.cnn import EvolvableCNN
from agilerl.modules.lstm import EvolvableLSTM
from agilerl.modules.mlp import EvolvableMLP
from agilerl.modules.multi_input import EvolvableMultiInput
from agilerl.modules.resnet import EvolvableResNet
from agilerl.modules.simba import EvolvableSimBa

__all__ = [
    "EvolvableCNN",
    "EvolvableLSTM",
    "EvolvableMLP",
    "EvolvableModule",
    "EvolvableMultiInput",
    "EvolvableResNet",
    "EvolvableSimBa",
]
