"""Building blocks that can grow and shrink while they train."""

from typing import TYPE_CHECKING

from agilerl.modules.base import EvolvableModule
from agilerl.modules.cnn import EvolvableCNN
from agilerl.modules.lstm import EvolvableLSTM
from agilerl.modules.mlp import EvolvableMLP
from agilerl.modules.multi_input import EvolvableMultiInput
from agilerl.modules.resnet import EvolvableResNet
from agilerl.modules.simba import EvolvableSimBa
from agilerl.plugins.paths import lazy_attributes

if TYPE_CHECKING:
    from agilerl.compat.modules import GumbelSoftmax as GumbelSoftmax
    from agilerl.compat.modules import ModuleDict as ModuleDict
else:
    __getattr__ = lazy_attributes(__name__, from_plugins=False)

__all__ = [
    "EvolvableCNN",
    "EvolvableLSTM",
    "EvolvableMLP",
    "EvolvableModule",
    "EvolvableMultiInput",
    "EvolvableResNet",
    "EvolvableSimBa",
]
