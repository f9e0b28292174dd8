"""How a hand-written loop gets the right `next_obs` at the end of an episode.

`make_vect_envs` resets within the step that ends an episode, so the observations that it returns
begin the next one. Scripts store them as `next_obs` all the same. So the arrays carry the final
observations with them, and `Transition` and `ReplayBuffer.add` swap those in. For a script that
stores a plain copy, the latest step is remembered and the copy is recognised by its values.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from agilerl.envs.spaces import Array
from agilerl.errors import UsageError

_Array = TypeVar("_Array", bound=np.ndarray)


class AfterReset(np.ndarray):
    """Observations of a step that ended some episode. Copies and arithmetic carry that along."""

    reached: Array | None = None
    """The real `next_obs`: the final observation wherever an episode ended."""
    truncated: Array | None = None
    """By environment: whether its episode was cut short, so that `reached` has a value."""
    shown: Array | None = None
    """The values as the environment returned them, before any change in place."""

    @classmethod
    def of(cls, obs: Array, reached: Array, truncated: Array | None) -> Self:
        marked = obs.view(cls)
        marked.reached, marked.truncated, marked.shown = reached, truncated, np.array(obs)
        return marked

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any
    ) -> object:
        def plain(values: Iterable[object]) -> tuple[object, ...]:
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

    def copy(self, order: Any = "C") -> Self:
        return self._carried(super().copy(order))

    def astype(self, *arguments: Any, **options: Any) -> Any:
        return self._carried(super().astype(*arguments, **options))

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def _carried(self, twin: _Array) -> _Array:
        if isinstance(twin, AfterReset):
            vars(twin).update(vars(self))
        return twin

    def led_to(self, values: Array) -> Array | None:
        """The real `next_obs` for `values`, if they are a copy of these in any type or shape."""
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


class Info(dict[str, object]):
    """A step's info, which notes whether the script has read `final_obs` itself."""

    was_read = False

    def __getitem__(self, key: str) -> object:
        self.was_read |= key == "final_obs"
        return super().__getitem__(key)

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # with this, a copy of the dict reads through `__getitem__`


@dataclass
class EndingStep:
    """A step that ended an episode."""

    before: Mapping[str, Array]
    leaves: Mapping[str, AfterReset]
    reward: Array
    info: Info
    expected_next: bool = False
    """Whether the loop stored the previous step at once, so that it will store this one next."""

    def of_env(self, index: int) -> "EndingStep":
        """For a loop that stores one environment's step at a time."""
        row = slice(index, index + 1)
        before = {path: np.asarray(leaf)[row] for path, leaf in self.before.items()}
        leaves = {
            path: AfterReset.of(*(np.asarray(x)[row] for x in (m.shown, m.reached, m.truncated)))
            for path, m in self.leaves.items()
        }
        return EndingStep(before, leaves, self.reward[row], self.info)


class _Latest(threading.local):
    ending: EndingStep | None = None
    stored = 0
    """Transitions stored since the latest step."""


_latest = _Latest()


def note_step(ending: EndingStep | None) -> None:
    if ending:
        ending.expected_next = _latest.stored > 0
    _latest.ending, _latest.stored = ending, 0


def note_transition() -> bool:
    """Returns whether the latest step ended an episode."""
    _latest.stored += 1
    return _latest.ending is not None


def final_observations(
    obs: Mapping[str, Array], next_obs: Mapping[str, Array], reward: Array, done: Array
) -> tuple[dict[str, Array], Array | None]:
    """The leaves of a transition's `next_obs` that are to be replaced, and which were truncated.

    A copy of the latest step's observations is recognised by its values. `obs` must match too,
    since many transformations leave an episode's first observation unchanged.
    """
    ending, position = _latest.ending, _latest.stored - 1
    first = not position
    if ending and reward.size == 1 < ending.reward.size:
        ending, first = ending.of_env(position % ending.reward.size), False
    if ending and not (reward.size == done.size == ending.reward.size):
        ending = None
    if ending and not first and not np.allclose(reward.ravel(), ending.reward):
        ending = None
    found, truncated = {}, None
    for path, leaf in next_obs.items():
        mark = leaf if isinstance(leaf, AfterReset) and leaf.reached is not None else None
        if mark is None and ending and (latest := ending.leaves.get(path)) is not None:
            same = _is_copy(leaf, latest.shown) and _is_copy(obs.get(path), ending.before.get(path))
            mark = latest if same else None
        if mark is not None:
            truncated = mark.truncated
            if (reached := mark.led_to(leaf)) is not None:
                found[path] = reached
    if ending and ending.expected_next and first and not found and not ending.info.was_read:
        _refuse_lost_truncation(ending, done.ravel())
    return found, truncated


def _is_copy(copied: Array | None, original: Array | None) -> bool:
    values, shown = np.asarray(copied), np.asarray(original)
    if values.size != shown.size or not np.can_cast(shown.dtype, values.dtype, "same_kind"):
        return False
    return np.array_equal(values.ravel(), shown.ravel().astype(values.dtype))


def _refuse_lost_truncation(ending: EndingStep, done: Array) -> None:
    for mark in ending.leaves.values():
        valued = np.logical_and(np.asarray(mark.truncated), done == 0)
        if not np.array_equal(np.asarray(mark.shown)[valued], np.asarray(mark.reached)[valued]):
            raise UsageError(
                "An episode was cut short and its environment was reset, so this next_obs is the "
                "start of the next episode. Prepare observations in a wrapper of the environment, "
                'or take next_obs from info["final_obs"] where an episode has ended.'
            )
