"""TRANSITIONAL"""

# ruff: noqa: F401
from agilerl.envs.checks import observation_writer as writer
from agilerl.envs.masks import flat_mask, mask_width
from agilerl.envs.spaces import Array, Space, empty_actions, from_state, same_rows, to_state
from agilerl.envs.spaces import empty_observations as empty
from agilerl.envs.spaces import env_value as one
from agilerl.envs.spaces import vector_value as several
