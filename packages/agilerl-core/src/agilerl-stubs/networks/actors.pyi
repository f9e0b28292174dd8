from agilerl.compat.networks import DeterministicActor as DeterministicActor
from agilerl.compat.networks import StochasticActor as StochasticActor
