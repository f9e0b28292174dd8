"""Building blocks that can grow and shrink while they train."""

from agilerl.modules.base import EvolvableModule
from agilerl.modules.cnn import EvolvableCNN
from agilerl.modules.lstm import EvolvableLSTM
from agilerl.modules.mlp import EvolvableMLP

__all__ = ["EvolvableCNN", "EvolvableLSTM", "EvolvableMLP", "EvolvableModule"]
