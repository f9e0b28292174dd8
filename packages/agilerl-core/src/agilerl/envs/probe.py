"""TRANSITIONAL"""

# ruff: noqa: F401
from agilerl.envs.randomness import undisturbed
from agilerl.envs.vectorize import trial_steps
