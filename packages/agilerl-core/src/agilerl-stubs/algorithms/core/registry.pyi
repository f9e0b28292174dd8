from agilerl.hpo.ranges import Choice as Choice
from agilerl.hpo.ranges import HyperparameterConfig as HyperparameterConfig
from agilerl.hpo.ranges import RLParameter as RLParameter
