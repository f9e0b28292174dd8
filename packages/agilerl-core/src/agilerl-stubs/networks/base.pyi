from agilerl.compat.networks import EvolvableNetwork as EvolvableNetwork
