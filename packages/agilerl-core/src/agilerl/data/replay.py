"""The replay's storage: a ring of transitions, each linked to the next one of its episode.

Tables here are flat: the leaves of observations are named as `_nested.flatten` names them.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl.envs.players import PATH, Players
from agilerl.envs.spaces import field_of, leaves_of
from agilerl.errors import UsageError, integer

Indices = NDArray[np.int64]
SCALARS = ("reward", "done")
"""Kept as float32 on the host, where n-step windows are worked out."""


def row_bytes(example: Mapping[str, Any]) -> int:
    """What a buffer needs for one row of this flat table. `next_obs` costs only its link."""
    sizes = (
        math.prod(value.shape[1:]) * (4 if name in SCALARS else value.dtype.itemsize)
        for name, value in example.items()
        if field_of(name) != "next_obs"
    )
    return sum(sizes) + 8


def refuse_beyond_memory(
    what: str, size: int, advice: str, device: torch.device | None = None
) -> None:
    """Allocation is lazy, so it would succeed, and the process be killed hours later."""
    if device is not None and device.type == "cuda":
        owner, total = "the GPU", torch.cuda.get_device_properties(device).total_memory
    else:
        owner, total = "this machine", psutil.virtual_memory().total
    if size > total:
        raise UsageError(
            f"{what} needs {size / 1e9:,.1f} GB, but {owner} has {total / 1e9:,.1f} GB. {advice}"
        )


def resized(column: Tensor, length: int, filled: int = 0, **options: Any) -> Tensor:
    """A new column that begins with `filled` rows of the old. The rest is left untouched."""
    try:
        new = column.new_empty((length, *column.shape[1:]), **options)
    except RuntimeError:
        size = length * math.prod(column.shape[1:]) * options.get("dtype", column.dtype).itemsize
        raise UsageError(
            f"The replay buffer needs another {size / 1e9:,.1f} GB, which is not available. "
            "Lower max_size."
        ) from None
    new[:filled] = column[:filled]
    return new


def take(column: Tensor, rows: Indices) -> Tensor:
    if column.is_cpu:  # several times as fast as torch for short rows
        return torch.from_numpy(column.numpy().take(rows, axis=0))
    return column[torch.from_numpy(rows).to(column.device)]


def put(column: Tensor, rows: Indices, values: Tensor) -> None:
    if column.is_cpu:
        column.numpy()[rows] = values.numpy(force=True)
    else:
        column[torch.from_numpy(rows).to(column.device)] = values.to(column)


class NStepIndex:
    """A row's `next_obs` is its successor's `obs`. A row without one has a slot in a side pool.

    A successor is newer than its row, so the ring never overwrites it first.
    """

    def __init__(self, capacity: int, observations: Mapping[str, Tensor]) -> None:
        self._capacity = capacity
        self.pool = {"next_" + name: resized(leaf, 0) for name, leaf in observations.items()}
        self.clear()

    def clear(self) -> None:
        self.successor = np.zeros(self._capacity, np.int64)
        """By place: the successor's place or, if negative, the complement of the row's slot."""
        self._slots = 0  # how many have ever been in use
        self._free: list[int] = []

    def write(
        self, places: Indices, sources: Indices, targets: Indices, rows: Mapping[str, Tensor]
    ) -> None:
        """Note that `rows` now lie at `places`, and that `sources` lead to `targets`."""
        before = self.successor[np.concatenate([places, sources])]
        self._free += set((~before[before < 0]).tolist())
        self.successor[places] = -1
        self.successor[sources] = targets
        ends = (self.successor[places] < 0).nonzero()[0]
        slots = self._claim(len(ends))
        self.successor[places[ends]] = ~slots
        for name, leaf in self.pool.items():
            put(leaf, slots, take(rows[name], ends))

    def next_obs(
        self, columns: Mapping[str, Tensor], places: Indices, only: str | None = None
    ) -> dict[str, Tensor]:
        following = self.successor.take(places.ravel())
        ends = (following < 0).nonzero()[0]
        slots = ~following[ends]
        following[ends] = 0
        found = {}
        for name in [only] if only else self.pool:
            leaf = self.pool[name]
            values = take(columns[name.removeprefix("next_")], following)
            put(values, ends, take(leaf, slots))
            found[name] = values.view(*places.shape, *leaf.shape[1:])
        return found

    def saved(self, filled: int) -> tuple[Indices, dict[str, Tensor]]:
        """Successors with -1 for none, and those rows' `next_obs` in order: no trace of slots."""
        successor = self.successor[:filled]
        slots = ~successor[successor < 0]
        ends = {name: take(leaf, slots) for name, leaf in self.pool.items()}
        return np.maximum(successor, -1), ends

    def restore(self, successor: Indices, ends: Mapping[str, Tensor]) -> None:
        places = (successor < 0).nonzero()[0]
        slots = self._claim(len(places))
        self.successor[: len(successor)] = successor
        self.successor[places] = ~slots
        for name, leaf in self.pool.items():
            put(leaf, slots, ends[name])

    def _claim(self, count: int) -> Indices:
        if (short := count - len(self._free)) > 0:
            needed = self._slots + short
            for name, leaf in self.pool.items():
                if len(leaf) < needed:
                    length = min(max(needed, 2 * len(leaf)), len(self.successor))
                    self.pool[name] = resized(leaf, length, self._slots)
            self._free += range(self._slots, needed)
            self._slots = needed
        rest = len(self._free) - count
        slots = np.array(self._free[rest:], np.int64)
        del self._free[rest:]
        return slots


COLUMN = f"obs{PATH}"
_LONGEST = 1000


def walk_players(
    columns: Mapping[str, Tensor], links: NStepIndex, first: Indices, n_step: Any, gamma: Any
) -> tuple[Indices, Any, Any]:
    """The last place of each window, and its reward and discount by player.

    A window grows beyond `n_step` until those who acted at its start are all back or terminated,
    since a value is learned only where a player acts. It stops where anyone is truncated.
    """

    def after(places: Indices) -> Players:
        (leaf,) = links.next_obs(columns, places, f"next_{COLUMN}").values()
        return Players.of(leaf.numpy(force=True))

    acted = Players.of(take(columns[COLUMN], first).numpy(force=True)).acting
    last, now, gamma = first, after(first), gamma[..., None]
    reward, discount = now.reward, gamma * (1 - now.terminated)
    anyone = np.ones(acted.shape[-1], np.float32)  # a product is far quicker than a short `any`
    for length in range(1, _LONGEST):
        following = links.successor.take(last)
        awaited = (acted * discount * (1 - now.present)) @ anyone > 0
        goes_on = (following >= 0) & ((length < n_step) | awaited) & (now.truncated @ anyone == 0)
        if not goes_on.any():
            break
        last, on = np.where(goes_on, following, last), goes_on[..., None]
        now = after(last)
        reward = reward + discount * on * now.reward
        discount = np.where(on, discount * gamma * (1 - now.terminated), discount)
    return last, reward, discount


_log = logging.getLogger("agilerl")
MASK = "next_action_mask"


class ReplayStorage:
    """A row has a number, which counts all rows so far, and a place: that modulo `max_size`."""

    def __init__(self, max_size: int, device: str | torch.device) -> None:
        self.max_size = integer("max_size", max_size, high=1_000_000_000)
        self.device = torch.device(device)
        self.counter = 0
        """Transitions stored so far, overwritten ones included. It also numbers them."""
        self._columns: dict[str, Tensor] = {}  # every field but `next_obs`
        self._links = NStepIndex(0, {})
        self._warned = False

    def __len__(self) -> int:
        return min(self.counter, self.max_size)

    def state_dict(self) -> dict[str, Any]:
        successor, ends = self._links.saved(len(self))
        return {
            "counter": self.counter,
            "columns": {
                name: column[: len(self)].clone() for name, column in self._columns.items()
            },
            "successor": torch.from_numpy(successor),
            "ends": ends,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        successor, columns = state["successor"].cpu().numpy(), state["columns"]
        if len(successor) != min(state["counter"], self.max_size):
            raise UsageError(f"The saved buffer's max_size was not {self.max_size}.")
        self._allocate({**columns, **state["ends"]})
        self.counter = state["counter"]
        for name, saved in columns.items():
            self._columns[name][: len(self)] = saved
        self._links.restore(successor, state["ends"])

    def _reserve(self, example: Mapping[str, Any]) -> None:
        """Make room for rows like these now, so that too large a buffer is refused early."""
        self._fit({name: torch.as_tensor(value) for name, value in example.items()})

    def _allocate(self, example: Mapping[str, Tensor]) -> None:
        self._refuse_oversize(example)
        columns = {
            name: resized(value, self.max_size, device="cpu" if name in SCALARS else self.device)
            for name, value in example.items()
            if field_of(name) != "next_obs"
        }
        observations = {name: leaf for name, leaf in columns.items() if f"next_{name}" in example}
        self._columns, self._links = columns, NStepIndex(self.max_size, observations)

    def _refuse_oversize(self, example: Mapping[str, Tensor]) -> None:
        what = f"A replay buffer of {self.max_size:,} transitions"
        size = row_bytes(example) * self.max_size
        refuse_beyond_memory(what, size, "Lower max_size.", self.device)

    def _fit(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Make the columns and the new rows agree. A missing action mask allows everything."""
        rows = {
            name: value.flatten() if math.prod(value.shape[1:]) == 1 else value
            for name, value in given.items()
        }
        rows |= {name: rows[name].float() for name in SCALARS}
        if not self._columns:
            before, after = (_shapes(leaves_of(rows, field)) for field in ("obs", "next_obs"))
            if after and before != after:
                both = {name: v for name, v in rows.items() if field_of(name).endswith("obs")}
                raise UsageError(f"`obs` and `next_obs` must have equal shapes: {_shapes(both)}.")
            self._allocate(rows)
        if MASK in rows and MASK not in self._columns:
            options = {"dtype": torch.bool, "device": self.device}
            self._columns[MASK] = resized(rows[MASK], self.max_size, 0, **options)
            self._columns[MASK][: len(self)] = True
        elif MASK in self._columns and MASK not in rows:
            mask = self._columns[MASK]
            rows[MASK] = mask.new_ones(len(rows["reward"]), *mask.shape[1:])
        held = self._columns | self._links.pool
        if (ours := _shapes(held)) != (theirs := _shapes(rows)):
            raise UsageError(f"The buffer holds fields of shapes {ours}, but was given {theirs}.")
        for name, value in rows.items():
            if value.dtype != held[name].dtype and name != MASK:
                self._widen(name.removeprefix("next_") if name in self._links.pool else name, value)
        return rows

    def _widen(self, name: str, value: Tensor) -> None:
        """Whole numbers that came first must not round the values that follow."""
        column, pool = self._columns[name], self._links.pool
        if column.is_floating_point():
            return
        floating = value.is_floating_point()
        dtype = torch.float32 if floating else torch.promote_types(column.dtype, value.dtype)
        if dtype != column.dtype:
            self._refuse_oversize(self._columns | {name: column[:0].to(dtype)})
            self._columns[name] = resized(column, self.max_size, len(self), dtype=dtype)
            if "next_" + name in pool:
                pool["next_" + name] = pool["next_" + name].to(dtype)

    def _append(self, rows: Mapping[str, Tensor], previous: Indices) -> Indices:
        """Store rows and return their numbers, with -1 for a row that was dropped.

        `previous` holds the number of each row's predecessor, or -1. It may name earlier rows of
        this call, counting on from `counter`. The predecessor's `next_obs` becomes the row's `obs`.
        """
        rows, count = self._fit(rows), len(previous)
        numbers = self.counter + np.arange(count)
        floats = [value for value in rows.values() if value.is_floating_point()]
        if not math.isfinite(sum(value.sum() for value in floats)):
            finite = [value.reshape(count, -1).isfinite().all(1).cpu() for value in floats]
            kept = torch.stack(finite).all(0).numpy()
            if not self._warned and not kept.all():
                _log.warning("Transitions that hold NaN or infinity are left out of the replay.")
                self._warned = True
            numbers = np.where(kept, self.counter + kept.cumsum() - 1, -1)
            recent = previous >= self.counter
            previous = np.where(recent, numbers[(previous - self.counter) * recent], previous)[kept]
            rows = {name: take(value, kept.nonzero()[0]) for name, value in rows.items()}

        self.counter += len(previous)
        if len(previous) > self.max_size:
            previous = previous[-self.max_size :]
            rows = {name: value[-self.max_size :] for name, value in rows.items()}
        places = np.arange(self.counter - len(previous), self.counter) % self.max_size
        for name, column in self._columns.items():
            put(column, places, rows[name])
        linked = previous >= max(self.counter - self.max_size, 0)
        self._links.write(places, previous[linked] % self.max_size, places[linked], rows)
        return numbers

    def _draw(self, rng: np.random.Generator, *shape: int) -> Indices:
        self._refuse_empty()
        return rng.integers(len(self), size=shape)

    def _refuse_empty(self) -> None:
        if not len(self):
            raise UsageError("Cannot sample from an empty replay buffer.")

    def _rows(self, places: Indices) -> dict[str, Tensor]:
        """Every field of the single steps at `places`."""
        return self._gather(self._columns, places, places)

    def _windows(self, rows: Tensor, n_step: Tensor, gamma: Tensor) -> dict[str, Tensor]:
        """The n-step transitions that start at `rows`, with which the others broadcast.

        `reward` is the discounted sum, and `discount` weighs the value of `next_obs`. A window
        stops early at the end of its episode, or at the newest step.
        """
        first = rows.numpy(force=True)
        last, sums = self._walk(first, n_step.numpy(force=True), gamma.numpy(force=True))
        names = [name for name in self._columns if field_of(name) in ("obs", "action", MASK)]
        return self._gather(names, first, last) | sums

    def _walk(self, first: Indices, n_step: Any, gamma: Any) -> tuple[Indices, dict[str, Tensor]]:
        """The last place of each window, and the windows' `reward` and `discount`."""
        gamma = np.asarray(gamma, np.float32)
        if COLUMN in self._columns:
            last, *sums = walk_players(self._columns, self._links, first, n_step, gamma)
        else:
            last, *sums = self._walk_alone(first, n_step, gamma)
        tensors = (torch.from_numpy(np.ascontiguousarray(value)).to(self.device) for value in sums)
        return last, dict(zip(("reward", "discount"), tensors, strict=True))

    def _walk_alone(self, first: Indices, n_step: Any, gamma: Any) -> tuple[Indices, Any, Any]:
        rewards, done = (self._columns[name].numpy() for name in SCALARS)
        last, reward, discount = first, rewards.take(first), gamma
        for length in range(1, int(np.max(n_step))):
            following = self._links.successor.take(last)
            goes_on = (following >= 0) & (length < n_step)
            last = np.where(goes_on, following, last)
            reward = reward + discount * goes_on * rewards.take(last)
            discount = np.where(goes_on, discount * gamma, discount)
        return last, reward, discount * (1 - done.take(last))

    def _gather(self, names: Iterable[str], first: Indices, last: Indices) -> dict[str, Tensor]:
        """`next_obs` and the named columns, with what describes an outcome taken from `last`."""
        batch = {
            name: take(self._columns[name], last if name in ("done", MASK) else first)
            for name in names
        }
        batch |= {name: batch[name].to(self.device) for name in SCALARS if name in batch}
        return batch | self._links.next_obs(self._columns, last)


def _shapes(table: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape)[1:] for name, value in table.items()}
