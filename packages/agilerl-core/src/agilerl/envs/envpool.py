"""VecEnv over EnvPool's C++ versions of common tasks."""

import dataclasses
import importlib
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl.envs import records
from agilerl.envs.make import Task
from agilerl.envs.records import Space
from agilerl.envs.resume import Replayed
from agilerl.envs.spaces import flatten
from agilerl.envs.stepper import Traits
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.envs.video import Camera
from agilerl.errors import UsageError, nearest
from agilerl.plugins.extras import missing_extra
from agilerl.redaction import without_secrets

_log = logging.getLogger("agilerl")
_OURS_TO_SET = ("num_envs", "batch_size", "seed", "env_seed")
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
    for key in task.config.keys() & _OURS_TO_SET:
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
        own = _mended(spec.gymnasium_observation_space), spec.gymnasium_action_space
        try:
            with task() as env:
                usual = env.observation_space, env.action_space
        except UsageError:  # EnvPool has tasks and options that Gymnasium lacks
            return own
    if list(map(_layout, own)) == list(map(_layout, usual)):
        return usual
    if announce:
        _log.warning(
            "EnvPool's %s has observations %s and actions %s, where Gymnasium's has %s and %s. "
            "An agent trained on one does not fit the other.",
            *(task.id, *own, *usual),
        )
    return own


def _mended(space: Space) -> Space:
    """For "no lower bound" EnvPool states C++'s smallest positive number."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _mended(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        limits = np.finfo(space.low.dtype)
        low = np.where(space.low == limits.tiny, -np.inf, space.low)
        high = np.where(space.high == limits.max, np.inf, space.high)
        return spaces.Box(low, high, dtype=space.low.dtype.type)
    return space


def _layout(space: Space) -> dict[str, Any]:
    return {
        name: (leaf.shape, leaf.dtype == np.uint8) if isinstance(leaf, spaces.Box) else leaf
        for name, leaf in flatten(space).items()
    }


class _Pool(VecEnv):
    """EnvPool takes seeds only when a pool is made, so every `start` makes a new one.

    VecEnv can sit out a step, and an ended episode is reset at once.
    """

    independent, seeds_each = False, True

    def __init__(self, task: Task, count: int, announce: bool = True) -> None:
        self._camera = next((w for w, _ in task.wrappers if isinstance(w, Camera)), None)
        task = dataclasses.replace(
            task, wrappers=[w for w in task.wrappers if w[0] != self._camera]
        )
        self._name, spec = envpool_spec(task)
        limit = spec.config.max_episode_steps
        self.time_limit = None if limit == _NO_LIMIT else limit
        super().__init__(
            count, *_spaces(task, spec, announce), False, Traits(bool(self.time_limit))
        )
        self._config, self._write = task.config, records.writer(self.observation_space, False)
        self._pool: Any = None
        if self._camera:
            self._camera.aim(lambda: self._pool.render([0])[0], {})

    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        each = seeds[0] + np.arange(self.count)
        each[list(lanes)] = seeds
        self.close()
        self._pool = importlib.import_module("envpool").make_gymnasium(
            self._name, num_envs=self.count, seed=(each % 2**31).tolist(), **self._config
        )
        with warnings.catch_warnings(action="ignore"):  # about the precision of its own bounds
            self._show(*self._pool.reset())
        if self._camera:
            self._camera.after_reset()

    def renew(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Nothing is left to do: `step` has seen to it."""

    def step(self, actions: Array, active: Array) -> Step:
        lanes = active.nonzero()[0]
        before, actions = self.obs.take(lanes, 0), actions.take(lanes, 0)
        if not len(lanes):
            none = np.zeros(0, bool)
            return Step(lanes, before, actions, np.zeros(0), before, self.mask[lanes], none, none)
        self._before_step(lanes, before)
        obs, reward, terminated, truncated, info = self._pool.step(actions, lanes)
        self._show(obs, info)
        after, mask = self.obs.take(lanes, 0), self.mask.take(lanes, 0)
        ended = terminated | truncated
        if self._camera and active[0]:
            self._camera.after_step()
        if ended.any():
            self._show(*self._pool.reset(lanes[ended].astype(np.int32)))
        columns = before, actions, reward.astype(float), after, mask, terminated, ended
        return self._mended(Step(lanes, *columns))

    def _show(self, obs: Any, info: Mapping[str, Any]) -> None:
        self._write(self.obs, info["env_id"], obs)
        if (mask := info.get("action_mask", info.get("legal_action_mask"))) is not None:
            self.mask[info["env_id"]] = records.flat_mask(self.action_space, mask)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None  # its threads end with the last reference


class EnvPoolVecEnv(Replayed, _Pool):
    pass
