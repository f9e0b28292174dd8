"""Wrappers with running statistics, which agents keep better themselves.

A wrapper's statistics differ between environments and drift as they play, so that neither stored
transitions nor scores can be compared, and they are not saved with the agent.
"""

import copy
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import vector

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
_MARK = "_agilerl_left_out"
_ADVICE = "Agents rescale observations and rewards themselves, and RSNorm standardises them."


class Bypass(NamedTuple):
    """Takes such wrappers out of an environment, which itself stays as it is."""

    observations: bool = True
    """False for an agent that has learned from what NormalizeObservation gave."""
    training: bool = True
    """Whether one that cannot be taken out is refused."""

    def __call__(self, env: _Env) -> _Env:
        layers, kept = layers_of(env), list[object]()
        for layer in layers[:-1]:
            if not self._leaves_out(layer, kept):
                kept.append(layer)
        if isinstance(layers[-1], VectorEnv) and hasattr(layers[-1], "call"):
            self._check_within(layers[-1])
        if len(kept) == len(layers) - 1:
            getattr(layers[-1], "__dict__", {}).pop(_MARK, None)
            return env
        inner = layers[-1]
        for layer in reversed(kept):
            if vars(layer)["env"] is not inner:
                vars(layer := copy.copy(layer))["env"] = inner
            inner = layer
        left_out = [type(own).__name__ for own in layers[:-1] if own not in kept]
        vars(layers[-1])[_MARK] = left_out
        return cast(_Env, inner)

    def _leaves_out(self, layer: object, outside: list[object]) -> bool:
        parts = [own for name, own in vars(layer).items() if name != "env"]
        keeps = any(map(_is_running_mean, [layer, *parts]))
        if not keeps or not getattr(layer, "update_running_mean", True):
            return False
        if isinstance(layer, _OBSERVATIONS) and not self.observations:
            return False
        harmless = _NEUTRAL + (
            _ONLY_REWARDS if type(layer) in _OBSERVATIONS else _ONLY_OBSERVATIONS
        )
        resting = [type(own).__name__ for own in outside if not isinstance(own, harmless)]
        patched = any("step" in vars(own) for own in (layer, *outside))
        if type(layer) in _OBSERVATIONS + _REWARDS and not resting and not patched:
            return True
        self._object(type(layer).__name__, f", with the {resting[-1]} around it" if resting else "")
        return False

    def _check_within(self, env: VectorEnv) -> None:
        """The environments of a vector one may be in other processes."""
        call = getattr(env, "call")  # noqa: B009
        sought = {"NormalizeReward": "return_rms"}
        sought |= {"NormalizeObservation": "obs_rms"} if self.observations else {}
        for name, attribute in sought.items():
            if any(call("has_wrapper_attr", attribute)):
                frozen = all(call("has_wrapper_attr", "update_running_mean"))
                if not frozen or any(call("update_running_mean")):
                    self._object(name, "")

    def _object(self, name: str, more: str) -> None:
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
    own = {re.sub("^_*(running_)?", "", str(name)): part for name, part in attributes.items()}
    count, mean = own.get("count", own.get("n")), own.get("mean")
    fresh = isinstance(count, int | float) and count < 1
    fresh = fresh and isinstance(mean, int | float | np.ndarray) and not np.any(mean)
    changes = isinstance(value, gymnasium.ObservationWrapper | gymnasium.RewardWrapper)
    return fresh and (changes or bool(own.keys() & {"var", "variance", "std", "m2", "M2"}))


def layers_of(env: object) -> list[object]:
    """From the outermost wrapper to the environment itself."""
    layers = [env]
    while isinstance(last := layers[-1], gymnasium.Wrapper | VectorWrapper):
        layers.append(last.env)
    return layers


def left_out(env: object) -> list[str]:
    """The names of the wrappers that a `Bypass` has taken out."""
    return getattr(layers_of(env)[-1], "__dict__", {}).get(_MARK, [])


def say_what_is_left_out(names: Sequence[str]) -> None:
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
