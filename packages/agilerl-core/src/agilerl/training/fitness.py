"""Judging an episode by something other than its return: a key of its last info, or a function."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from agilerl.envs.make import resolve
from agilerl.envs.spaces import env_value
from agilerl.envs.vec import Step, VecEnv
from agilerl.errors import UsageError, nearest


@dataclass
class Trajectory:
    """One episode, as a fitness function gets it."""

    observations: list[object] = field(default_factory=list, repr=False)
    """One more than there are steps."""
    actions: list[object] = field(default_factory=list, repr=False)
    rewards: list[float] = field(default_factory=list, repr=False)
    infos: list[Mapping[str, object]] = field(default_factory=list, repr=False)
    terminated: bool = False
    """Otherwise it was truncated."""

    @property
    def info(self) -> Mapping[str, object]:
        """The last one."""
        return self.infos[-1]

    @property
    def total(self) -> float:
        """The return."""
        return sum(self.rewards)

    @property
    def length(self) -> int:
        return len(self.rewards)


class Fitness:
    def __init__(self, given: object) -> None:
        """`given` is a key, a function, or `module:function`."""
        if isinstance(given, str) and ":" in given:
            given = resolve(given)
        if not (given and isinstance(given, str)) and not callable(given):
            raise UsageError(
                f"fitness is a key of an episode's last info, or a function, not {given!r}."
            )
        self._given: str | Callable[[Trajectory], object] = given
        name = getattr(given, "__name__", "<")
        function = "a function of the episode" if "<" in name else f"{name}(episode)"
        self.measure = f"the last info's {given}" if isinstance(given, str) else function

    def record(self, step: Step, envs: VecEnv, open_episodes: Mapping[int, Trajectory]) -> None:
        """Add a step to each environment's trajectory. A key needs only the last."""
        by_key = isinstance(self._given, str)
        for row in step.ended.nonzero()[0] if by_key else range(len(step.indices)):
            index = int(step.indices[row])
            episode, info = open_episodes[index], envs.info(index).items()
            # An environment may write its next info over this one.
            episode.infos.append({k: v.copy() if type(v) in _REUSED else v for k, v in info})  # type: ignore[attr-defined]
            if not by_key:
                seen = [step.next_obs] if episode.observations else [step.obs, step.next_obs]
                episode.observations += [env_value(envs.observation_space, x[row]) for x in seen]
                episode.actions.append(env_value(envs.action_space, step.action[row]))
                episode.rewards.append(float(step.reward[row]))
                episode.terminated = bool(step.terminated[row])

    def __call__(self, episode: Trajectory) -> float:
        if isinstance(self._given, str):
            value = _entry(episode.info, self._given)
        else:
            try:
                value = self._given(episode)
            except KeyError as error:
                raise UsageError(
                    f"The fitness function found no key {error}. {_keys(episode.info)}"
                ) from error
        number = np.asarray(value)
        if number.size != 1 or number.dtype.kind not in "biuf":
            raise UsageError(
                f"A fitness must be one number, but {self.measure} is {reprlib.repr(value)}."
            )
        return float(number.item())


_REUSED = (np.ndarray, dict, list)


def _entry(info: Mapping[str, object], key: str) -> object:
    if key in info:
        return info[key]
    guess = f" Did you mean {match!r}?" if (match := nearest(key, map(str, info))) else ""
    raise UsageError(
        f"The fitness {key!r} is not in an episode's last info.{guess} {_keys(info)} If only some "
        f"episodes have it, give a function: lambda episode: episode.info.get({key!r}, 0)."
    )


def _keys(info: Mapping[str, object]) -> str:
    return f"The last info has: {', '.join(map(str, info)) or 'nothing'}."
