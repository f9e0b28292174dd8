from agilerl.compat.wrappers import RSNorm as RSNorm
