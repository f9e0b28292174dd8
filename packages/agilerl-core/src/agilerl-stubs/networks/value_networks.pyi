from agilerl.compat.networks import ValueNetwork as ValueNetwork
