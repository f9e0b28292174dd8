"""Checks of what an environment returns, and the messages for one that fails."""

import contextlib
import math
import numbers
import reprlib
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from agilerl.envs.spaces import ARRAY_SPACES, Array, Env, Space, flatten, path_of, pick, raw_dtype
from agilerl.envs.text import is_text, word_bits
from agilerl.errors import RunError, UsageError
from agilerl.reopening import is_reopening

OLD_TRUNCATION = "TimeLimit.truncated"
"""Environments written for Gym have one `done`, and say under this key if time ran out."""

# Gymnasium's interface


def checked_reset(env: Env, seed: int) -> tuple[Any, ...]:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "keyword argument 'seed'" not in str(error):
            raise
        raise UsageError("The environment's reset must take `seed=None, options=None`.") from error
    return _checked(env, "reset", result, "observation", "info")


def checked_step(env: Env, action: object) -> tuple[Any, ...]:
    fields = ("observation", "reward", "terminated", "truncated", "info")
    result = _checked(env, "step", env.step(action), *fields)
    reward = result[1]
    if not isinstance(reward, numbers.Real) and (reward is None or np.size(reward) != 1):
        raise UsageError(
            f"The environment's reward must be one number, not {reprlib.repr(reward)}."
        )
    return result


def _checked(env: Env, method: str, result: object, *fields: str) -> tuple[Any, ...]:
    if not (
        isinstance(result, tuple | list)
        and len(result) == len(fields)
        and hasattr(result[-1], "get")
    ):
        raise UsageError(
            f"The environment's {method} must return ({', '.join(fields)}), where info is a dict, "
            f"but gave {reprlib.repr(result)}."
        )
    for name, space in flatten(env.observation_space).items():
        leaf = result[0]
        try:
            for key in path_of(name):
                leaf = leaf[key]
        except (LookupError, TypeError):
            continue  # `observation_writer` names the part that is missing
        if not _fits(tuple(np.shape(leaf)), space):
            raise UsageError(
                f"The environment's {method} gave an observation{name} of shape "
                f"{tuple(np.shape(leaf))}, but its space has the shape {space.shape}."
            )
    return tuple(result)


def _fits(shape: tuple[int, ...], space: Space) -> bool:
    """Leading axes of length 1 do no harm. NumPy would also repeat one number to fill the space."""
    wanted = space.shape or ()
    shared = zip(reversed(shape), reversed(wanted), strict=False)
    return math.prod(shape) == math.prod(wanted) and all(a == b for a, b in shared)


# Values that their space would change

_BRIGHT = 32
"""Once a picture has had pixels this large, their fractions are of no account."""
_LARGE, _FEWEST_LEVELS = 64, 16
"""An entry of this size or more must vary over so many values of float32."""
_EPISODES, _OBSERVATIONS = 8, 512
"""How long `Precision` watches."""
_SHORT = 32
"""Up to this many numbers are compared faster by Python than by NumPy."""


class WholeNumbers:
    """Passes on the values of a space that is held as integers, unless that would change them."""

    def __init__(self, space: Space, name: str = "") -> None:
        self._space, self._name = space, name
        self._dtype = np.dtype(space.dtype if isinstance(space, spaces.Box) else np.int64)
        self._picture = self._dtype == np.uint8 and len(space.shape or ()) > 1
        self._bright, self._wide = False, self._dtype == np.int64

    def __call__(self, values: ArrayLike) -> ArrayLike:
        if (self._wide and type(values) is int) or getattr(values, "dtype", 0) is self._dtype:
            return values
        given = np.asarray(values)
        if given.dtype.kind not in "iuf" or np.can_cast(given.dtype, self._dtype) or not given.size:
            return values
        self._bright = self._bright or (self._picture and given.max() >= _BRIGHT)
        with np.errstate(invalid="ignore"):
            held = given.astype(self._dtype)
            wrong = ~(np.abs(held - given.astype(np.float64)) < (1 if self._bright else 1e-9))
        if wrong.any():
            raise UsageError(
                f"An observation{self._name} holds {given[wrong][0]:g}, which its space "
                f"{self._space} would turn into {held[wrong][0]}, since its dtype is "
                f"{self._space.dtype}. Declare a Box with the dtype float32."
            )
        return held


Rows = int | np.integer | slice | Array
Writer = Callable[[Array, Rows, Any], None]
"""`write(batch, rows, observation)`"""


def observation_writer(space: Space, swap_channels: bool = False) -> Writer:
    """Copies what an environment with this space returns into rows of `empty_observations`."""
    leaves = [
        (name, path_of(name), swap_channels and _is_image(leaf), _converter(leaf, name))
        for name, leaf in flatten(space).items()
    ]

    def write(batch: Array, rows: Rows, observation: Any) -> None:
        for name, path, swap, check in leaves:
            leaf = observation
            try:
                for key in path:
                    leaf = leaf[key]
            except (LookupError, TypeError):
                raise UsageError(f"An observation lacks {name}, which its space has.") from None
            leaf = np.asarray(check(leaf)) if check else leaf
            (batch[name] if name else batch)[rows] = np.moveaxis(leaf, -1, -3) if swap else leaf

    # This runs for every environment at every step, so plain spaces get shorter ways.
    name, _, swap, whole = leaves[0]
    if name or swap:
        return write
    if whole is None:
        return np.ndarray.__setitem__
    safe = int if raw_dtype(space) == np.int64 else None

    def write_whole(batch: Array, rows: Rows, values: ArrayLike) -> None:
        batch[rows] = values if type(values) is safe else whole(values)

    return write_whole


def _converter(leaf: Space, name: str) -> Callable[[ArrayLike], ArrayLike] | None:
    if is_text(leaf):
        return word_bits
    held_whole = isinstance(leaf, ARRAY_SPACES) and raw_dtype(leaf).kind != "f"
    return WholeNumbers(leaf, name) if held_whole and not is_reopening() else None


def _is_image(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and len(leaf.shape) == 3


class RangeCheck:
    """Refuses values outside the space that would be taken for others, or be far off its scale."""

    def __init__(self, space: Space) -> None:
        self._leaves: list[tuple[str, Space, int | Array, int | Array]] = []
        for name, leaf in flatten(space).items():
            if isinstance(leaf, spaces.Discrete):
                self._leaves.append(
                    (name, leaf, int(leaf.start), int(leaf.start) + int(leaf.n) - 1)
                )
            elif isinstance(leaf, spaces.MultiDiscrete):
                self._leaves.append(
                    (name, leaf, leaf.start, leaf.start + leaf.nvec.astype(int) - 1)
                )
            elif leaf.dtype == np.uint8 and len(leaf.shape) > 2 and leaf.high.max() < _BRIGHT:
                self._leaves.append((name, leaf, 0, 8 * max(int(leaf.high.max()), 1) - 1))

    def __bool__(self) -> bool:
        """Whether the space has anything to check."""
        return bool(self._leaves)

    def check(self, batch: Array) -> None:
        for name, leaf, low, high in self._leaves:
            values = batch[name] if name else batch
            if values.ndim == 1 and 0 < len(values) <= _SHORT:
                ordered = sorted(values.tolist())
                if low <= ordered[0] and ordered[-1] <= high:
                    continue
            if 1 in (wrong := (values < low) | (values > high)).tobytes():
                raise UsageError(
                    f"An observation{name} holds {values[wrong][0]}, which lies outside its space "
                    f"{leaf}. Declare a space that has every value."
                )


class Precision:
    """Watches the first episodes for features that vary too little for their size in float32."""

    def __init__(self, space: Space) -> None:
        boxes = {k: v for k, v in flatten(space).items() if isinstance(v, spaces.Box)}
        self._sizes = {k: math.prod(v.shape) for k, v in boxes.items() if v.dtype != np.uint8}
        """Of the leaves that are still watched."""
        self._ranges: dict[str, NDArray[np.float64]] = {}
        self._observations = self._episodes = 0

    def __bool__(self) -> bool:
        """Whether it is still watching."""
        return bool(self._sizes)

    def see(self, observations: object, ended: int) -> None:
        """One observation or a batch, after which so many episodes ended."""
        for name, size in list(self._sizes.items()):
            values = np.asarray(pick(observations, name))
            if np.can_cast(values.dtype, np.float32):
                del self._sizes[name]
                continue
            rows = values.reshape(-1, size).astype(np.float64)
            rows[np.abs(rows) < _LARGE] = np.nan
            rows = np.concatenate([rows, self._ranges.get(name, rows[:0])])
            self._ranges[name] = np.stack([np.fmin.reduce(rows), np.fmax.reduce(rows)])
        self._observations, self._episodes = self._observations + 1, self._episodes + ended
        if self._episodes >= _EPISODES or self._observations >= _OBSERVATIONS:
            names, self._sizes = list(self._sizes), {}
            for name in names:
                _refuse_if_lost(name, *self._ranges[name])


def _refuse_if_lost(name: str, low: NDArray[np.float64], high: NDArray[np.float64]) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        gap = np.spacing(np.abs(high).astype(np.float32)).astype(np.float64)
        lost = high - low < _FEWEST_LEVELS * gap
        # Anything smaller is the environment's own rounding.
        lost &= high - low > np.maximum(1e-12 * np.abs(high), 1e-7)
    for i in lost.nonzero()[0][:1]:
        raise UsageError(
            f"Entry {i} of the observation{name} lies near {high[i]:.6g} and varies by "
            f"{high[i] - low[i]:.3g}, but networks read float32, whose precision there is "
            f"{gap[i]:.3g}. Subtract the offset in the environment, or leave the entry out."
        )


# Exceptions from the environment


@contextlib.contextmanager
def naming_the_environment() -> Iterator[None]:
    """Turns an exception from an environment's `step` or `reset` into a `RunError` that says so.

    The call is found in the traceback, so steps pay nothing and any kind of environment counts.
    """
    try:
        yield
    except (UsageError, RunError):
        raise
    except Exception as error:
        frames = [pair for pair in traceback.walk_tb(error.__traceback__) if _is_env_call(pair[0])]
        if not frames:
            raise
        code, line = frames[-1][0].f_code, frames[-1][1]
        raise RunError(
            f"The environment's {code.co_name} raised {type(error).__name__}: {error} "
            f"({code.co_filename}, line {line})."
        ) from error


def _is_env_call(frame: FrameType) -> bool:
    internal = str(frame.f_globals.get("__name__")).startswith(("agilerl.", "agilerl_"))
    kind = type(frame.f_locals.get(next(iter(frame.f_code.co_varnames), "")))
    is_environment = hasattr(kind, "step") and hasattr(kind, "reset")
    return frame.f_code.co_name in ("step", "reset") and is_environment and not internal
