"""TRANSITIONAL"""

# ruff: noqa: F401
from agilerl.envs.wrappers import Bypass, layers_of
from agilerl.envs.wrappers import warn_bypassed as say_what_is_left_out
