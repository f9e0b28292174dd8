"""TRANSITIONAL"""

# ruff: noqa: F401
from agilerl.envs.subprocess import register_all, unpack
