"""Vector environments for hand-written loops."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from agilerl._errors import UsageError, integer
from agilerl.envs._tasks import make_registered
from agilerl.envs._vector import InProcess, InSubprocesses


def make_vect_envs(
    env_name: str | None = None,
    num_envs: int = 1,
    *,
    make_env: Callable[..., gymnasium.Env[Any, Any]] | None = None,
    should_async_vector: bool = False,
    **env_kwargs: Any,
) -> VectorEnv:
    """A vector environment in this process, or in subprocesses with `should_async_vector`.

    It resets within the step that ends an episode, so every step is a real transition. The
    episode's last observation is then in `info["final_obs"]`, and `Transition` finds it by itself.
    """
    if make_env is None and env_name is None:
        raise UsageError("Give env_name or make_env.")
    make = functools.partial(make_env or functools.partial(make_registered, env_name), **env_kwargs)
    kind = InSubprocesses if should_async_vector else InProcess
    return kind([make] * integer("num_envs", num_envs), autoreset_mode=AutoresetMode.SAME_STEP)


def make_skill_vect_envs(
    env_name: str, skill: Callable[..., gymnasium.Env[Any, Any]], num_envs: int = 1
) -> VectorEnv:
    """As `make_vect_envs`, with each environment wrapped in `skill`, a subclass of `Skill`."""
    if not callable(skill):
        raise UsageError(
            f"skill must be a subclass of Skill, not {skill!r}. Pass the class itself."
        )
    return make_vect_envs(num_envs=num_envs, make_env=lambda: skill(make_registered(env_name)))
