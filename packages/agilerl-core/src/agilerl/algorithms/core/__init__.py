"""The base classes of algorithms."""

from agilerl.algorithms.core._agent import RLAlgorithm
from agilerl.algorithms.core._member import EvolvableAlgorithm
from agilerl.plugins._paths import plugin_attributes

__all__ = ["EvolvableAlgorithm", "RLAlgorithm"]
__getattr__ = plugin_attributes(__name__)
