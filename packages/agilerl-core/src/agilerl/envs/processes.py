"""TRANSITIONAL"""

# ruff: noqa: F401
from agilerl.envs.subprocess import Workers, pack
