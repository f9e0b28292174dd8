"""Lanes over a Gymnasium vector environment, in any autoreset mode."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from agilerl._reopening import is_reopening
from agilerl.envs import _records
from agilerl.envs._fidelity import Precision
from agilerl.envs._group import OLD_TRUNCATION, Traits
from agilerl.envs._lanes import Array, Lanes, Step
from agilerl.envs._mask_sources import as_mask, in_info, key_in_space, vector_mask_method
from agilerl.envs._nested import flatten, nest


class VectorLanes(Lanes):
    """Any Gymnasium vector environment, with its wrappers. It keeps no log to resume from."""

    independent = False

    def __init__(self, env: VectorEnv, swap_channels: bool = False) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, *spaces, swap_channels, Traits.of(env))
        self._env, self._seed = env, 0
        self._write = _records.writer(env.single_observation_space, swap_channels)
        self._precision = None if is_reopening() else Precision(env.single_observation_space)
        self._mask_key = key_in_space(*spaces)
        # Sync and async envs of one task share their metadata, so the attribute is the safer.
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        self._live = np.arange(self.count)  # the lanes whose next step is not a reset

    @functools.cached_property
    def _mask_method(self) -> Callable[[], object] | None:
        return vector_mask_method(self._env, self.action_space)

    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        # One seed is all that every vector env takes. Lanes derive theirs from it.
        self._seed, self._live = int(seeds[0]), np.arange(self.count)
        self._show(*self._env.reset(seed=self._seed))

    def renew(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Nothing is left to do: `step` has seen to it."""

    def step(self, actions: Array, active: Array) -> Step:
        lanes, before = self._live, self.obs.take(self._live, 0)
        self._before_step(lanes, before)
        given = _records.several(self.action_space, actions)
        obs, reward, terminated, truncated, info = self._env.step(given)
        terminated = np.asarray(terminated, bool)
        ended = np.logical_or(terminated, truncated)
        last = info.get("final_info", info)
        if OLD_TRUNCATION in last:
            terminated = terminated & ~np.asarray(last[OLD_TRUNCATION], bool)
        self._show(obs, info)
        if self._precision:
            self._precision.see(obs, int(ended.sum()))
        after, mask = self.obs, self.mask
        if self._mode is AutoresetMode.NEXT_STEP:
            self._live = (~ended).nonzero()[0]
        elif ended.any():
            after, mask = self._finish(ended, info)
        columns = (actions, np.asarray(reward, np.float64), after, mask, terminated, ended)
        return self._mended(Step(lanes, before, *[column.take(lanes, 0) for column in columns]))

    def _finish(self, ended: Array, info: Mapping[str, Any]) -> tuple[Array, Array]:
        """Returns where the step led, and leaves the next episodes' starts in `obs` and `mask`."""
        after, mask = self.obs.copy(), self.mask.copy()
        if self._mode is AutoresetMode.SAME_STEP:
            for lane in ended.nonzero()[0]:
                self._write(after, lane, info["final_obs"][lane])
            final = self._masks(after, info.get("final_info", {}), ask=False)
            np.copyto(mask, final, where=ended[:, None])
        else:
            self._show(*self._env.reset(options={"reset_mask": ended.copy()}))
            self.obs[~ended], self.mask[~ended] = after[~ended], mask[~ended]
        return after, mask

    def _show(self, obs: Any, info: Mapping[str, Any]) -> None:
        self._write(self.obs, slice(None), obs)
        self.mask[:] = self._masks(self.obs, info)

    def _masks(self, obs: Array, info: Mapping[str, Any], ask: bool = True) -> Array | bool:
        if key := in_info(info):
            masks = _records.flat_mask(self.action_space, info[key])
            return masks | ~info[f"_{key}"][:, None] if f"_{key}" in info else masks
        if self._mask_key:
            return as_mask(nest(flatten(obs))[self._mask_key])
        if self._mask_method and ask:
            return _records.flat_mask(self.action_space, self._mask_method())
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        self.start(range(self.count), [state["seed"]])
        return list(range(self.count))

    def close(self) -> None:
        self._env.close()
