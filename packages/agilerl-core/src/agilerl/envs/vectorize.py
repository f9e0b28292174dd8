"""From a task, or an environment that the caller has made, to a `VecEnv`."""

import contextlib
import weakref

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from agilerl.compat.vector_env import InProcess
from agilerl.envs.envpool import EnvPoolVecEnv, envpool_spec
from agilerl.envs.gymnasium_vec import GymnasiumVecEnv, NativeVecEnv, NoNativeError
from agilerl.envs.make import EnvFactory, as_task
from agilerl.envs.probe import undisturbed, workers_repay
from agilerl.envs.processes import pack
from agilerl.envs.running_stats import Bypass
from agilerl.envs.stepper import close_all, make_envs
from agilerl.envs.subprocess import SubprocVecEnv
from agilerl.envs.vec import SyncVecEnv, VecEnv
from agilerl.errors import UsageError, integer, refuse_unknown

KINDS = ("sync", "native", "subprocess", "envpool")
_FEWEST_NATIVE = 8
"""With fewer environments, stepping them one by one is quicker than array operations."""
_opened: weakref.WeakSet[SyncVecEnv] = weakref.WeakSet()
"""So that no environment serves two sets of lanes at once."""


def choose_vectorization(task: EnvFactory, wanted: str, count: int) -> str:
    """One of `KINDS`. A kind that is asked for by name and cannot run the task is an error."""
    refuse_unknown("vectorization", [wanted], ("auto", *KINDS))
    task, count = as_task(task), integer("num_envs", count)
    if wanted == "auto":
        with contextlib.suppress(NoNativeError):
            if count >= _FEWEST_NATIVE:
                return choose_vectorization(task, "native", count)
        return "subprocess" if workers_repay(task, count) else "sync"
    if wanted == "native":
        with undisturbed():
            NativeVecEnv(task, count).close()
    elif wanted == "subprocess":
        pack(task)
    elif wanted == "envpool":
        envpool_spec(task)
    return wanted


def make_vec_env(task: EnvFactory, count: int, kind: str, *, evaluation: bool = False) -> VecEnv:
    """For `evaluation`, lanes that take a seed for each episode and can sit out a step."""
    refuse_unknown("vectorization", [kind], KINDS)
    task, count = as_task(task), integer("num_envs", count)
    if kind == "subprocess":
        return SubprocVecEnv(task, count)
    if kind == "envpool":
        return EnvPoolVecEnv(task, count, announce=not evaluation)
    if kind == "native" and not evaluation:
        return NativeVecEnv(task, count)
    envs = make_envs(task, count, [env for lanes in _opened for env in lanes.envs])
    try:
        lanes = SyncVecEnv(envs)
    except BaseException:
        close_all(envs)
        raise
    _opened.add(lanes)
    return lanes


OPEN_EPISODES = "_agilerl_open_episodes"
"""The attribute under which a caller's environment keeps whoever is in the middle of playing it."""
_KNOWN = "_agilerl_known"


def as_vec_env(env: object, swap_channels: bool = False, bypass: Bypass | None = None) -> VecEnv:
    bypass = bypass or Bypass()
    lanes: VecEnv
    if isinstance(env, SyncVectorEnv) and type(env) in (SyncVectorEnv, InProcess):
        lanes = SyncVecEnv([bypass(own) for own in env.envs], swap_channels)
    elif isinstance(env, VectorEnv):
        lanes = GymnasiumVecEnv(bypass(env), swap_channels)
    elif isinstance(env, gymnasium.Env):
        lanes = SyncVecEnv([bypass(env)], swap_channels)
    else:
        raise UsageError(f"Expected a Gymnasium environment or vector environment, not {env!r}.")
    vars(env).pop(OPEN_EPISODES, None)  # the new lanes will reset it
    lanes.known = vars(env).setdefault(_KNOWN, {})
    return lanes
