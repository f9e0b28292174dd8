"""Building blocks that can grow and shrink while they train."""

from agilerl.modules.base import EvolvableModule
from agilerl.modules.mlp import EvolvableMLP

__all__ = ["EvolvableMLP", "EvolvableModule"]
