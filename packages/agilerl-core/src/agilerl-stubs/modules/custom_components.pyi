from agilerl.compat.modules import GumbelSoftmax as GumbelSoftmax
