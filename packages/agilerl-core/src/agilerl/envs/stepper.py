"""TRANSITIONAL"""

# ruff: noqa: F401
from agilerl.envs.checks import OLD_TRUNCATION
from agilerl.envs.spaces import Env
from agilerl.envs.wrappers import time_limit
