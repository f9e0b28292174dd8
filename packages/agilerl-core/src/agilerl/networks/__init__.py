"""Whole networks, assembled from evolvable modules."""

from typing import TYPE_CHECKING

from agilerl.plugins.paths import lazy_attributes

if TYPE_CHECKING:
    from agilerl.compat.networks import ContinuousQNetwork as ContinuousQNetwork
    from agilerl.compat.networks import DeterministicActor as DeterministicActor
    from agilerl.compat.networks import EvolvableNetwork as EvolvableNetwork
    from agilerl.compat.networks import QNetwork as QNetwork
    from agilerl.compat.networks import RainbowQNetwork as RainbowQNetwork
    from agilerl.compat.networks import StochasticActor as StochasticActor
    from agilerl.compat.networks import ValueNetwork as ValueNetwork
else:
    __getattr__ = lazy_attributes(__name__, from_plugins=False)
