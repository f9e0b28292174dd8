"""Looking through an environment's wrappers: its time limit, and running statistics to bypass.

A wrapper's statistics differ between environments and drift as they play, so that neither stored
transitions nor scores can be compared, and they are not saved with the agent.
"""

import copy
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import vector

from agilerl.envs.spaces import Env, Space
from agilerl.envs.text import with_words
from agilerl.errors import UsageError

_log = logging.getLogger("agilerl")
_Env = TypeVar("_Env")
_OBSERVATIONS = (wrappers.NormalizeObservation, vector.NormalizeObservation)
_REWARDS = (wrappers.NormalizeReward, vector.NormalizeReward)
_NEUTRAL = (
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, vector.RecordEpisodeStatistics),
    *(wrappers.FlattenObservation, wrappers.ReshapeObservation, wrappers.FrameStackObservation),
    *(gymnasium.ActionWrapper, gymnasium.vector.VectorActionWrapper),
)
"""These do the same whatever the scale of observations and rewards."""
_ONLY_REWARDS = (gymnasium.RewardWrapper, gymnasium.vector.VectorRewardWrapper, *_REWARDS)
_ONLY_OBSERVATIONS = (gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper)
_MARK = "_agilerl_bypassed"
_ADVICE = "Agents rescale observations and rewards themselves, and RSNorm standardises them."


def layers_of(env: object) -> list[object]:
    """From the outermost wrapper to the environment itself."""
    layers = [env]
    while isinstance(last := layers[-1], gymnasium.Wrapper | VectorWrapper):
        layers.append(last.env)
    return layers


def time_limit(env: Env | VectorEnv) -> int | None:
    return env.spec.max_episode_steps if env.spec else None


@dataclass(frozen=True)
class EnvProperties:
    """What a `VecEnv` needs to know of one of its environments."""

    observation_space: Space
    action_space: Space
    time_limit: int | None = None
    """In steps, as registered."""
    has_time_limit: bool = False
    """Also true under a `TimeLimit` wrapper, where there is no registration to hold the limit."""
    bypassed: Sequence[str] = ()
    """The names of the wrappers that a `Bypass` took out. The agent keeps their statistics."""

    @classmethod
    def of(cls, env: Env | VectorEnv) -> Self:
        """Read them from a Gymnasium environment and its wrappers."""
        if isinstance(env, VectorEnv):
            spaces = env.single_observation_space, env.single_action_space
        else:
            spaces = env.observation_space, env.action_space
        layers, limit = layers_of(env), time_limit(env)
        limited = bool(limit) or any(isinstance(layer, wrappers.TimeLimit) for layer in layers)
        bypassed = getattr(layers[-1], "__dict__", {}).get(_MARK, ())
        return cls(with_words(spaces[0]), spaces[1], limit, limited, bypassed)


class Bypass(NamedTuple):
    """Gives an environment without its wrappers that keep running statistics. It is not changed."""

    observations: bool = True
    """False for an agent that has learned from what NormalizeObservation gave."""
    training: bool = True
    """Whether one that cannot be taken out is refused."""

    def __call__(self, env: _Env) -> _Env:
        layers, kept = layers_of(env), list[object]()
        for layer in layers[:-1]:
            if not self._can_bypass(layer, kept):
                kept.append(layer)
        if isinstance(layers[-1], VectorEnv) and hasattr(layers[-1], "call"):
            self._check_sub_envs(layers[-1])
        if len(kept) == len(layers) - 1:
            getattr(layers[-1], "__dict__", {}).pop(_MARK, None)
            return env
        inner = layers[-1]
        for layer in reversed(kept):
            if vars(layer)["env"] is not inner:
                vars(layer := copy.copy(layer))["env"] = inner
            inner = layer
        vars(layers[-1])[_MARK] = [type(w).__name__ for w in layers[:-1] if w not in kept]
        return cast(_Env, inner)

    def _can_bypass(self, layer: object, outside: list[object]) -> bool:
        parts = [part for name, part in vars(layer).items() if name != "env"]
        keeps = any(map(_is_running_mean, [layer, *parts]))
        if not keeps or not getattr(layer, "update_running_mean", True):
            return False
        if isinstance(layer, _OBSERVATIONS) and not self.observations:
            return False
        harmless = _NEUTRAL + (
            _ONLY_REWARDS if type(layer) in _OBSERVATIONS else _ONLY_OBSERVATIONS
        )
        dependent = [type(w).__name__ for w in outside if not isinstance(w, harmless)]
        patched = any("step" in vars(wrapper) for wrapper in (layer, *outside))
        if type(layer) in _OBSERVATIONS + _REWARDS and not dependent and not patched:
            return True
        around = f", with the {dependent[-1]} around it" if dependent else ""
        self._refuse(type(layer).__name__, around)
        return False

    def _check_sub_envs(self, env: VectorEnv) -> None:
        """The environments of a vector one may be in other processes."""
        call = getattr(env, "call")  # noqa: B009
        sought = {"NormalizeReward": "return_rms"}
        sought |= {"NormalizeObservation": "obs_rms"} if self.observations else {}
        for name, attribute in sought.items():
            if any(call("has_wrapper_attr", attribute)):
                frozen = all(call("has_wrapper_attr", "update_running_mean"))
                if not frozen or any(call("update_running_mean")):
                    self._refuse(name, "")

    def _refuse(self, name: str, more: str) -> None:
        fault = (
            f"The wrapper {name} keeps running statistics, so scores cannot be compared and a "
            f"saved agent would play otherwise. Leave it out{more}. {_ADVICE}"
        )
        if self.training:
            raise UsageError(fault)
        _log.warning(fault)


def _is_running_mean(value: object) -> bool:
    """Gymnasium's, or anybody's with a mean, a spread and a count that have yet to begin."""
    if type(value).__name__ == "RunningMeanStd":
        return True
    attributes = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    fields = {re.sub("^_*(running_)?", "", str(name)): part for name, part in attributes.items()}
    count, mean = fields.get("count", fields.get("n")), fields.get("mean")
    fresh = isinstance(count, int | float) and count < 1
    fresh = fresh and isinstance(mean, int | float | np.ndarray) and not np.any(mean)
    changes = isinstance(value, gymnasium.ObservationWrapper | gymnasium.RewardWrapper)
    return fresh and (changes or bool(fields.keys() & {"var", "variance", "std", "m2", "M2"}))


def warn_bypassed(names: Sequence[str]) -> None:
    if "NormalizeReward" in names:
        _log.warning(
            "NormalizeReward is bypassed: agents rescale rewards themselves, and scores are the "
            "task's own returns."
        )
    if "NormalizeObservation" in names:
        _log.warning(
            "NormalizeObservation is bypassed: agents standardise observations themselves, and "
            "are saved with those statistics. Give them raw observations, without the wrapper."
        )
