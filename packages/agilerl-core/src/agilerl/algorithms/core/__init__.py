"""The base classes of algorithms."""

from agilerl.algorithms.core._agent import RLAlgorithm
from agilerl.algorithms.core._member import EvolvableAlgorithm

__all__ = ["EvolvableAlgorithm", "RLAlgorithm"]
