from agilerl.compat.sampling import Sampler as Sampler
