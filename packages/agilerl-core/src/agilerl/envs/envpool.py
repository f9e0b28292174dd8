"""EnvPool's C++ versions of common tasks as a `VecEnv`."""

import dataclasses
import importlib
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl.envs.checks import observation_writer
from agilerl.envs.gymnasium_vec import row_of
from agilerl.envs.make import Task
from agilerl.envs.masks import flat_mask
from agilerl.envs.spaces import Array, Space, flatten
from agilerl.envs.vec import Outcome, Step, VecEnv
from agilerl.envs.video import Camera
from agilerl.envs.wrappers import EnvProperties
from agilerl.errors import UsageError, nearest
from agilerl.plugins.extras import missing_extra
from agilerl.redaction import without_secrets

_log = logging.getLogger("agilerl")
_SET_BY_THE_RUN = ("num_envs", "batch_size", "seed", "env_seed")
_NO_LIMIT = 2**31 - 1


def envpool_spec(task: Task) -> tuple[str, Any]:
    """EnvPool's name for the task and its description, or an error that says why there is none."""
    try:
        envpool = importlib.import_module("envpool")
    except ImportError as error:
        raise missing_extra(f'Vectorization "envpool" ({error})', "envpool") from None
    if task.id is None or task.wrappers:
        raise UsageError(
            "EnvPool runs its own versions of tasks, so it takes an id, and neither a function "
            'nor wrappers. Use the vectorization "auto".'
        )
    name, known = task.id.removeprefix("ale_py:").removeprefix("ALE/"), envpool.list_all_envs()
    if name not in known:
        guess = f" Did you mean {match!r}?" if (match := nearest(name, known, 0.8)) else ""
        raise UsageError(f"EnvPool has no task {task.id!r}.{guess}")
    for key in task.config.keys() & _SET_BY_THE_RUN:
        raise UsageError(f"The run sets EnvPool's {key} itself. Take it out of the task's config.")
    try:
        spec = envpool.make_spec(name, **task.config)
    except Exception as error:
        config = without_secrets(task.config)
        raise UsageError(f"EnvPool's {name} refuses the config {config}: {error}") from None
    if spec.config.max_num_players > 1 or len(spec.action_array_spec) > 3:
        raise UsageError(f"EnvPool's {name} has several players or several kinds of action.")
    return name, spec


def _spaces(task: Task, spec: Any, announce: bool) -> tuple[Space, Space]:
    """Gymnasium's where EnvPool's values fit them, so that an agent can move between the two."""
    with warnings.catch_warnings(action="ignore"):
        pooled = _fix_bounds(spec.gymnasium_observation_space), spec.gymnasium_action_space
        try:
            with task() as env:
                usual = env.observation_space, env.action_space
        except UsageError:  # EnvPool has tasks and options that Gymnasium lacks
            return pooled
    if list(map(_layout, pooled)) == list(map(_layout, usual)):
        return usual
    if announce:
        _log.warning(
            "EnvPool's %s has observations %s and actions %s, where Gymnasium's has %s and %s. "
            "An agent trained on one does not fit the other.",
            *(task.id, *pooled, *usual),
        )
    return pooled


def _fix_bounds(space: Space) -> Space:
    """For "no lower bound" EnvPool states C++'s smallest positive number."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _fix_bounds(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        limits = np.finfo(space.low.dtype)
        low = np.where(space.low == limits.tiny, -np.inf, space.low)
        high = np.where(space.high == limits.max, np.inf, space.high)
        return spaces.Box(low, high, dtype=space.low.dtype.type)
    return space


def _layout(space: Space) -> dict[str, object]:
    return {
        name: (leaf.shape, leaf.dtype == np.uint8) if isinstance(leaf, spaces.Box) else leaf
        for name, leaf in flatten(space).items()
    }


class EnvPoolVecEnv(VecEnv):
    """EnvPool takes seeds only when a pool is made, so every `reset` makes a new one."""

    independent = False

    def __init__(self, task: Task, num_envs: int, announce: bool = True) -> None:
        self._camera = next((w for w, _ in task.wrappers if isinstance(w, Camera)), None)
        wrappers = [entry for entry in task.wrappers if entry[0] is not self._camera]
        task = dataclasses.replace(task, wrappers=wrappers)
        self._name, spec = envpool_spec(task)
        steps = spec.config.max_episode_steps
        limit = None if steps == _NO_LIMIT else steps
        super().__init__(
            num_envs, EnvProperties(*_spaces(task, spec, announce), limit, bool(limit))
        )
        self._config, self._write = task.config, observation_writer(self.observation_space)
        self._pool: Any = None
        if self._camera:
            self._camera.aim(lambda: self._pool.render([0])[0], {})

    def reset_simulator(self, indices: list[int], seeds: list[int]) -> None:
        self.close()
        seeds = [seed % 2**31 for seed in seeds]
        self._pool = importlib.import_module("envpool").make_gymnasium(
            self._name, num_envs=self.num_envs, seed=seeds, **self._config
        )
        with warnings.catch_warnings(action="ignore"):  # about the precision of its own bounds
            self._read(*self._pool.reset())
        if self._camera:
            self._camera.after_reset()

    def step_simulator(self, indices: Array, actions: Array) -> Outcome:
        if not len(indices):
            return np.zeros(0), np.zeros(0, bool), np.zeros(0, bool)
        obs, reward, terminated, truncated, info = self._pool.step(actions[indices], indices)
        self._read(obs, info)
        self._info = info
        if self._camera and indices[0] == 0:
            self._camera.after_step()
        return reward.astype(float), terminated, terminated | truncated

    def autoreset(self, step: Step) -> None:
        if step.ended.any():
            self._read(*self._pool.reset(step.indices[step.ended].astype(np.int32)))

    def info(self, index: int) -> Mapping[str, object]:
        return row_of(self._info, self._info["env_id"].tolist().index(index))

    def _read(self, obs: object, info: Mapping[str, Array]) -> None:
        self._write(self.obs, info["env_id"], obs)
        if (mask := info.get("action_mask", info.get("legal_action_mask"))) is not None:
            self.mask[info["env_id"]] = flat_mask(self.action_space, mask)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None  # its threads end with the last reference
