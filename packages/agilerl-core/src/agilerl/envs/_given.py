"""Lanes over an environment that the caller has made."""

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from agilerl._errors import UsageError
from agilerl.envs._lanes import EnvLanes, Lanes
from agilerl.envs._statistics import Bypass
from agilerl.envs._vector import InProcess
from agilerl.envs._vector_lanes import VectorLanes

OPEN_EPISODES = "_agilerl_open_episodes"
"""The attribute under which a caller's environment keeps whoever is in the middle of playing it."""
_KNOWN = "_agilerl_known"


def as_lanes(env: object, swap_channels: bool = False, bypass: Bypass | None = None) -> Lanes:
    bypass = bypass or Bypass()
    lanes: Lanes
    if isinstance(env, SyncVectorEnv) and type(env) in (SyncVectorEnv, InProcess):
        lanes = EnvLanes([bypass(own) for own in env.envs], swap_channels)
    elif isinstance(env, VectorEnv):
        lanes = VectorLanes(bypass(env), swap_channels)
    elif isinstance(env, gymnasium.Env):
        lanes = EnvLanes([bypass(env)], swap_channels)
    else:
        raise UsageError(f"Expected a Gymnasium environment or vector environment, not {env!r}.")
    vars(env).pop(OPEN_EPISODES, None)  # the new lanes will reset it
    lanes.known = vars(env).setdefault(_KNOWN, {})
    return lanes
