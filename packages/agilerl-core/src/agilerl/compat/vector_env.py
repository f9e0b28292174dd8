"""Vector environments for hand-written loops, in which every step is a real transition.

Scripts store a step's observations as `next_obs`, so the array itself carries the right ones.

They reset within the step that ends an episode, so the observations that it returns begin the next
one. `AfterReset` carries the last ones.
"""

import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.typing import NDArray

from agilerl.envs.checks import Precision, WholeNumbers
from agilerl.envs.spaces import ARRAY_SPACES, flatten, pick
from agilerl.envs.stepper import OLD_TRUNCATION, Env
from agilerl.errors import UsageError

Array = NDArray[Any]


class AfterReset(np.ndarray[Any, Any]):
    """Observations of a step that ended some episode. Copies and arithmetic carry that along."""

    reached: Array | None = None
    """Where each transition really led."""
    truncated: NDArray[np.bool_] | None = None
    """Where that has a value, though the episode ended."""
    shown: Array | None = None
    """Its own values as the environment gave them."""

    @classmethod
    def of(cls, obs: Any, reached: Any, truncated: Any) -> "AfterReset":
        marked = obs.view(cls)
        marked.reached, marked.truncated, marked.shown = reached, truncated, np.array(obs)
        return marked

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        def plain(values: Any) -> tuple[Any, ...]:
            return tuple(np.asarray(x) if isinstance(x, AfterReset) else x for x in values)

        outputs, reached = options.pop("out", ()), None
        if method == "__call__" and ufunc.nout == 1 and not ufunc.signature and not options:
            finals = [x.led_to(x) if isinstance(x, AfterReset) else x for x in inputs]
            reached = None if any(x is None for x in finals) else ufunc(*plain(finals))
        options |= {"out": plain(outputs)} if outputs else {}
        options |= {"where": np.asarray(options["where"])} if "where" in options else {}
        result = getattr(ufunc, method)(*plain(inputs), **options)
        if reached is not None and self.shape == result.shape and result.dtype != bool:
            return AfterReset.of(result, reached, self.truncated)
        return result

    def copy(self, order: Any = "C") -> Any:
        return self._carried(super().copy(order))

    def astype(self, *arguments: Any, **options: Any) -> Any:
        return self._carried(super().astype(*arguments, **options))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def _carried(self, twin: Array) -> Array:
        if isinstance(twin, AfterReset):
            vars(twin).update(vars(self))
        return twin

    def led_to(self, values: Array) -> Array | None:
        """For a copy of these observations, in any type or shape: where the transitions led."""
        shown, reached = self.shown, self.reached
        if shown is None or reached is None or values.size != shown.size:
            return None
        rows = np.asarray(values).reshape(len(shown), -1)
        shown, reached = shown.reshape(rows.shape), reached.reshape(rows.shape)
        moved = (shown != reached).any(1)
        with np.errstate(invalid="ignore"):
            if not np.array_equal(rows[moved], shown[moved].astype(rows.dtype)):
                return None
            return np.where(moved[:, None], reached.astype(rows.dtype), rows).reshape(values.shape)


class Info(dict[str, Any]):
    """Knows whether anybody has looked for the episodes' last observations."""

    looked = False

    def __getitem__(self, key: str) -> Any:
        self.looked |= key == "final_obs"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # with this, a copy of the dict reads through `__getitem__`


@dataclass
class Ending:
    """A step that ended an episode."""

    before: Mapping[str, Array]
    leaves: Mapping[str, AfterReset]
    reward: Array
    info: Info
    awaited: bool = False
    """Whether the loop stored the step before at once, so that its next transition is this."""

    def of_lane(self, lane: int) -> "Ending":
        """For a loop that stores one environment's step at a time."""
        own = slice(lane, lane + 1)
        before = {path: np.asarray(leaf)[own] for path, leaf in self.before.items()}
        leaves = {
            path: AfterReset.of(*(np.asarray(x)[own] for x in (m.shown, m.reached, m.truncated)))
            for path, m in self.leaves.items()
        }
        return Ending(before, leaves, self.reward[own], self.info)


class _Latest(threading.local):
    ending: Ending | None = None
    stored = 0
    """Transitions since the latest step."""


_latest = _Latest()


def note_step(ending: Ending | None) -> None:
    if ending:
        ending.awaited = _latest.stored > 0
    _latest.ending, _latest.stored = ending, 0


def note_transition() -> bool:
    """Returns whether the latest step ended an episode."""
    _latest.stored += 1
    return _latest.ending is not None


def true_outcome(
    obs: Mapping[str, Array], next_obs: Mapping[str, Array], reward: Array, done: Array
) -> tuple[dict[str, Array], Array | None]:
    """The leaves of a transition's `next_obs` that are to be replaced, and which were truncated.

    A copy of the latest step's observations is known by its values. Those before it must be a
    copy too, since many a change leaves an episode's first observation as it is.
    """
    ending, turn = _latest.ending, _latest.stored - 1
    first = not turn
    if ending and reward.size == 1 < ending.reward.size:
        ending, first = ending.of_lane(turn % ending.reward.size), False
    if ending and not (reward.size == done.size == ending.reward.size):
        ending = None
    if ending and not first and not np.allclose(reward.ravel(), ending.reward):
        ending = None
    found, truncated = {}, None
    for path, leaf in next_obs.items():
        mark = leaf if isinstance(leaf, AfterReset) and leaf.reached is not None else None
        if mark is None and ending and (theirs := ending.leaves.get(path)) is not None:
            same = _is_copy(leaf, theirs.shown) and _is_copy(obs.get(path), ending.before.get(path))
            mark = theirs if same else None
        if mark is not None:
            truncated = mark.truncated
            if (reached := mark.led_to(leaf)) is not None:
                found[path] = reached
    if ending and ending.awaited and first and not found and not ending.info.looked:
        _refuse_if_it_matters(ending, done.ravel())
    return found, truncated


def _is_copy(copied: Array | None, original: Array | None) -> bool:
    values, shown = np.asarray(copied), np.asarray(original)
    if values.size != shown.size or not np.can_cast(shown.dtype, values.dtype, "same_kind"):
        return False
    return np.array_equal(values.ravel(), shown.ravel().astype(values.dtype))


def _refuse_if_it_matters(ending: Ending, done: Array) -> None:
    for mark in ending.leaves.values():
        valued = np.logical_and(np.asarray(mark.truncated), done == 0)
        if not np.array_equal(np.asarray(mark.shown)[valued], np.asarray(mark.reached)[valued]):
            raise UsageError(
                "An episode was cut short and its environment was reset, so this next_obs is the "
                "start of the next episode. Prepare observations in a wrapper of the environment, "
                'or take next_obs from info["final_obs"] where an episode has ended.'
            )


class _Guard(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps an environment's answers from being overwritten by its reset, or cut by their type."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._precision = Precision(env.observation_space)
        self._checks = {
            path: WholeNumbers(leaf, path)
            for path, leaf in flatten(env.observation_space).items()
            if isinstance(leaf, ARRAY_SPACES) and np.dtype(leaf.dtype).kind in "iu"
        }

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        for path, check in self._checks.items():
            check(pick(obs, path))
        if self._precision:
            self._precision.see(obs, bool(terminated or truncated))
        if terminated or truncated:
            obs, info = copy.deepcopy(obs), {k: _own(v) for k, v in info.items()}
            if info.get(OLD_TRUNCATION):
                terminated, truncated = False, True
        return obs, reward, terminated, truncated, info


def _own(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) else value


def _mark(obs: Any, finals: dict[int, Any], truncated: Any) -> Any:
    """Each leaf of `obs`, marked with the same leaf of the lanes' last observations."""

    def part(key: Any) -> Any:
        return _mark(obs[key], {lane: final[key] for lane, final in finals.items()}, truncated)

    if isinstance(obs, dict):
        return {key: part(key) for key in obs}
    if isinstance(obs, tuple):
        return tuple(map(part, range(len(obs))))
    reached = obs.copy()
    for lane, final in finals.items():
        reached[lane] = final
    return AfterReset.of(obs, reached, truncated)


class _Marking:
    _before: object = None

    def reset(self: Any, **options: Any) -> Any:
        self._before, info = super().reset(**options)  # type: ignore[misc]
        return self._before, info

    def step(self: Any, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(actions)  # type: ignore[misc]
        ending = None
        if "final_obs" in info and _only_arrays(self.single_observation_space):
            finals = {lane: info["final_obs"][lane] for lane in info["_final_obs"].nonzero()[0]}
            obs, info = _mark(obs, finals, truncated & ~terminated), Info(info)
            ending = Ending(flatten(self._before), flatten(obs), reward.copy(), info)
        note_step(ending)
        self._before = obs
        return obs, reward, terminated, truncated, info


def _only_arrays(space: gymnasium.Space[Any]) -> bool:
    return all(leaf.shape is not None for leaf in flatten(space).values())


class InProcess(_Marking, SyncVectorEnv):
    """Its `envs` are the caller's own, with no wrapper around them."""

    agilerl_steps_envs_as_given = True
    _guards: Sequence[_Guard] = ()

    def step(self, actions: Any) -> Any:
        envs = self.envs
        if [guard.env for guard in self._guards] != envs:
            self._guards = list(map(_Guard, envs))
        try:
            self.envs = list(self._guards)
            return super().step(actions)
        finally:
            self.envs = envs


class InSubprocesses(_Marking, AsyncVectorEnv):
    def __init__(self, makers: Sequence[Callable[[], Env]], **options: Any) -> None:
        super().__init__([functools.partial(_guarded, make) for make in makers], **options)


def _guarded(make: Callable[[], Env]) -> Env:
    return _Guard(make())
