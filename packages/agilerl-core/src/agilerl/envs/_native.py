"""Lanes over the vector environment that an id registers as its `vector_entry_point`."""

import contextlib
import inspect

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from agilerl._errors import UsageError
from agilerl.envs._group import time_limit
from agilerl.envs._mask_sources import NAMES
from agilerl.envs._replayed import Replayed
from agilerl.envs._tasks import Task
from agilerl.envs._vector_lanes import VectorLanes


class NoNativeError(UsageError):
    def __init__(self, reason: str) -> None:
        super().__init__(f'Vectorization "native" cannot run this task: {reason}. Use "auto".')


class NativeLanes(Replayed, VectorLanes):
    def __init__(self, task: Task, count: int) -> None:
        if task.id is None:
            raise NoNativeError("it is a function, not a registered id")
        if task.wrappers:
            raise NoNativeError("wrappers apply only to single environments")
        with task() as single:
            spaces = single.observation_space, single.action_space
            spec, self.time_limit = single.unwrapped.spec, time_limit(single)
            if any(hasattr(type(single.unwrapped), name) for name in NAMES):
                raise NoNativeError("its action mask comes from a method")
        if spec is None or spec.vector_entry_point is None:
            raise NoNativeError(f"{task.id} has no vector_entry_point")
        with contextlib.ExitStack() as undo:
            env = self._make(task, gymnasium.spec(spec.id), count)
            undo.callback(env.close)
            if (env.single_observation_space, env.single_action_space) != spaces:
                raise NoNativeError("the spaces of its vector environment are different ones")
            if "autoreset_mode" not in env.metadata:
                raise NoNativeError("its vector environment does not state its autoreset_mode")
            super().__init__(env)
            undo.pop_all()

    def _make(self, task: Task, spec: gymnasium.envs.registration.EnvSpec, count: int) -> VectorEnv:
        config = {key: value for key, value in task.config.items() if key != "disable_env_checker"}
        if config.pop("max_episode_steps", None) == -1:
            raise NoNativeError("its vector environment cannot run without a time limit")
        try:
            if self.time_limit:
                # No TimeLimit wrapper goes around it, and `**kwargs` might swallow the limit.
                entry = spec.vector_entry_point
                creator = entry if callable(entry) else load_env_creator(str(entry))
                if "max_episode_steps" not in inspect.signature(creator).parameters:
                    raise TypeError("it takes no max_episode_steps")
                config["max_episode_steps"] = self.time_limit
            return gymnasium.make_vec(spec, count, "vector_entry_point", **config)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise NoNativeError(f"its vector environment could not be made ({cause})") from error
