from agilerl.algorithms.agent import RLAlgorithm as RLAlgorithm
from agilerl.algorithms.base import EvolvableAlgorithm as EvolvableAlgorithm
