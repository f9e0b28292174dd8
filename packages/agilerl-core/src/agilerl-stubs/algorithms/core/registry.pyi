from agilerl.compat.optimizers import NetworkGroup as NetworkGroup
from agilerl.compat.ranges import Choice as Choice
from agilerl.compat.ranges import HyperparameterConfig as HyperparameterConfig
from agilerl.compat.ranges import RLParameter as RLParameter
