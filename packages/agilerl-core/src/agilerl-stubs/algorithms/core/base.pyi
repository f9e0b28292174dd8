from agilerl.compat.custom import RLAlgorithm as RLAlgorithm
from agilerl.compat.members import EvolvableAlgorithm as EvolvableAlgorithm
