from agilerl.compat.wrappers import AsyncAgentsWrapper as AsyncAgentsWrapper
from agilerl.compat.wrappers import RSNorm as RSNorm
