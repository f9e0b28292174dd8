"""A ring of transitions that a whole population shares."""

import logging
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl._errors import UsageError, integer
from agilerl.components.data import _tensors

__all__ = ["ReplayBuffer"]

_log = logging.getLogger("agilerl")
_REQUIRED = ("obs", "action", "reward", "next_obs", "done")
_FROM_LAST_STEP = ("next_obs", "next_action_mask", "done")


class _Sample(dict[str, Tensor]):
    """A batch that knows where it came from, so that a learner can lengthen it to n steps."""

    buffer: "ReplayBuffer"
    rows: Tensor

    def to(self, device: str | torch.device) -> "_Sample":
        self.update({name: value.to(device) for name, value in self.items()})
        return self

    def lengthened(self, n_step: int, gamma: float) -> dict[str, Tensor]:
        """The fields that change when each transition becomes a window of `n_step`."""
        for name, column in self.buffer._columns.items():
            stored = _take(column, self.rows).flatten()
            if not torch.equal(torch.as_tensor(self.get(name, [])).flatten().to(stored), stored):
                message = f"`{name}` was changed after sampling, so the batch is learned as single"
                warnings.warn(f"{message} steps, whatever n_step is.", stacklevel=1)
                return {}
        settings = (torch.tensor(value, device=self.rows.device) for value in (n_step, gamma))
        window = self.buffer._windows(self.rows, *settings)
        return {name: value for name, value in window.items() if name not in ("obs", "action")}


class ReplayBuffer:
    """Keeps the newest `max_size` transitions, each linked to the next one of its episode.

    n-step returns are computed along those links when sampling, so each learner has its own
    `n_step` and `gamma`. Transitions that hold NaN or infinity are dropped.
    """

    def __init__(
        self, max_size: int, device: str | torch.device = "cpu", *, seed: int | None = None
    ) -> None:
        self.max_size = integer("max_size", max_size, high=1_000_000_000)
        self.device = torch.device(device)
        self.counter = 0
        """Transitions stored so far, overwritten ones included. It also numbers them."""
        self._seed = seed
        self._rng: np.random.Generator | None = None
        self._columns: dict[str, Tensor] = {}
        self._successor = torch.empty(0, dtype=torch.int64)
        self._open = np.empty(0, np.int64)  # the last `add`'s numbers; -1 where an episode ended
        self._warned = False

    def __len__(self) -> int:
        return min(self.counter, self.max_size)

    @property
    def size(self) -> int:
        return len(self)

    def add(self, batch: Mapping[str, Any]) -> None:
        """Store a mapping of batched arrays. Further fields, such as `next_action_mask`, are kept.

        A row continues the same row of the previous call if it starts where that one stopped.
        """
        rows = {name: value.to(self.device) for name, value in _tensors(batch).items()}
        if missing := [name for name in _REQUIRED if name not in rows]:
            raise UsageError(f"A transition needs {', '.join(_REQUIRED)}; missing: {missing}.")
        count = rows["reward"].numel()
        for name, value in rows.items():
            if value.ndim == 0 or len(value) != count:
                raise UsageError(
                    f"`{name}` has shape {tuple(value.shape)}, but there are {count} rewards. "
                    "Every field needs a batch axis; for one step, call `unsqueeze(0)`."
                )
        ended = (rows["done"] != 0).reshape(-1)
        if "truncated" in rows:
            ended = ended | (rows.pop("truncated") != 0).reshape(-1)
        previous = np.full(count, -1)
        if len(self._open) == count and self._columns["obs"][0].numel() == rows["obs"][0].numel():
            stopped = self._columns["next_obs"][self._open % self.max_size].reshape(count, -1)
            goes_on = (stopped == rows["obs"].reshape(count, -1)).all(dim=1)
            previous = np.where(goes_on.cpu().numpy(), self._open, -1)
        self._open = np.where(ended.cpu().numpy(), -1, self._append(rows, previous))

    def sample(self, batch_size: int) -> dict[str, Tensor]:
        """Uniform draws with replacement. Scalar fields have shape (batch_size, 1)."""
        if self._rng is None:  # unseeded, it follows `torch.manual_seed`
            seed = int(torch.randint(2**31, ())) if self._seed is None else self._seed
            self._rng = np.random.default_rng(seed)
        rows = self._draw(self._rng, integer("batch_size", batch_size))
        sample = _Sample()
        sample.buffer = self
        sample.rows = torch.from_numpy(rows).to(self.device)
        for name, column in self._columns.items():
            sample[name] = (column[:, None] if column.ndim == 1 else column)[sample.rows]
        return sample

    def state_dict(self) -> dict[str, Any]:
        return {
            "counter": self.counter,
            "columns": {
                name: column[: len(self)].clone() for name, column in self._columns.items()
            },
            "successor": self._successor[: len(self)].clone(),
            "open": self._open.copy(),
            "rng": self._rng and self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["successor"]) != min(state["counter"], self.max_size):
            raise UsageError(f"The saved buffer's max_size was not {self.max_size}.")
        self.counter, self._open = state["counter"], state["open"].copy()
        self._allocate(state["columns"])
        for name, saved in state["columns"].items():
            self._columns[name][: len(self)] = saved
        self._successor[: len(self)] = state["successor"]
        if state["rng"]:
            self._rng = np.random.default_rng()
            self._rng.bit_generator.state = state["rng"]

    def _draw(self, rng: np.random.Generator, *shape: int) -> NDArray[np.int64]:
        if not len(self):
            raise UsageError("Cannot sample from an empty replay buffer.")
        return rng.integers(len(self), size=shape)

    def _allocate(self, example: Mapping[str, Tensor]) -> None:
        try:
            self._columns = {
                name: value.new_empty((self.max_size, *value.shape[1:]), device=self.device)
                for name, value in example.items()
            }
            self._successor = torch.empty(self.max_size, dtype=torch.int64, device=self.device)
        except RuntimeError:
            row = sum(math.prod(v.shape[1:]) * v.element_size() for v in example.values()) + 8
            raise UsageError(
                f"A replay buffer of {self.max_size:,} transitions needs "
                f"{row * self.max_size / 1e9:,.1f} GB, which is not available. Lower max_size."
            ) from None

    def _append(self, rows: dict[str, Tensor], previous: NDArray[np.int64]) -> NDArray[np.int64]:
        """Store rows and return their numbers, with -1 for a row that was dropped.

        `previous` holds the number of each row's predecessor, or -1. It may name rows of this
        call, counting on from `counter`.
        """
        count = len(previous)
        rows = {
            name: value.reshape(count) if value.numel() == count else value
            for name, value in rows.items()
        }
        rows["reward"], rows["done"] = rows["reward"].float(), rows["done"].float()
        self._fit(rows)
        numbers = self.counter + np.arange(count)
        floats = [value for value in rows.values() if value.is_floating_point()]
        if not sum(value.sum() for value in floats).isfinite():  # type: ignore[union-attr]
            finite = torch.stack([v.reshape(count, -1).isfinite().all(1) for v in floats]).all(0)
            kept = finite.cpu().numpy()
            if not self._warned and not kept.all():
                _log.warning("Transitions that hold NaN or infinity are left out of the replay.")
                self._warned = True
            numbers = np.where(kept, self.counter + kept.cumsum() - 1, -1)
            recent = previous >= self.counter
            previous = np.where(recent, numbers[(previous - self.counter) * recent], previous)[kept]
            rows = {name: value[finite] for name, value in rows.items()}

        stored = numbers[numbers >= 0][-self.max_size :]
        self.counter += len(previous)
        previous = previous[-self.max_size :]
        places = torch.from_numpy(stored % self.max_size).to(self.device)
        for name, value in rows.items():
            column = self._columns[name]
            column.index_copy_(0, places, value[-self.max_size :].to(column))
        self._successor[places] = -1
        linked = previous >= max(self.counter - self.max_size, 0)
        links = torch.from_numpy(np.stack([previous, stored])[:, linked] % self.max_size)
        sources, targets = links.to(self.device)
        self._successor[sources] = targets
        return numbers

    def _fit(self, rows: dict[str, Tensor]) -> None:
        """Make the columns and the new rows agree. A missing action mask allows everything."""
        if not self._columns:
            self._allocate(rows)
        mask = "next_action_mask"
        if mask in rows and mask not in self._columns:
            shape = (self.max_size, *rows[mask].shape[1:])
            self._columns[mask] = torch.ones(shape, dtype=torch.bool, device=self.device)
        elif mask in self._columns and mask not in rows:
            rows[mask] = torch.ones(len(rows["reward"]), *self._columns[mask].shape[1:])
        ours, theirs = (
            {name: tuple(value.shape[1:]) for name, value in sorted(table.items())}
            for table in (self._columns, rows)
        )
        if ours != theirs:
            raise UsageError(f"The buffer holds fields of shapes {ours}, but was given {theirs}.")
        for name, value in rows.items():
            if value.is_floating_point() and not self._columns[name].is_floating_point():
                self._columns[name] = self._columns[name].float()

    def _windows(self, rows: Tensor, n_step: Tensor, gamma: Tensor) -> dict[str, Tensor]:
        """The n-step transitions that start at `rows`, with which the others broadcast.

        `reward` is the discounted sum, and `discount` weighs the value of `next_obs`. A window
        stops early at the end of its episode, or at the newest step.
        """
        rewards = self._columns["reward"]
        last, reward, discount = rows, _take(rewards, rows), gamma
        for length in range(1, int(n_step.max())):
            following = _take(self._successor, last)
            goes_on = (following >= 0) & (length < n_step)
            last = torch.where(goes_on, following, last)
            reward = torch.addcmul(reward, discount * goes_on, _take(rewards, last))
            discount = torch.where(goes_on, discount * gamma, discount)
        batch = {name: _take(self._columns[name], rows) for name in ("obs", "action")}
        for name in _FROM_LAST_STEP:
            if name in self._columns:
                batch[name] = _take(self._columns[name], last)
        discount = discount * (1 - batch.pop("done"))
        return batch | {"reward": reward, "discount": discount}


def _take(column: Tensor, rows: Tensor) -> Tensor:
    if column.is_cpu:  # several times as fast as torch for such short rows
        return torch.from_numpy(column.numpy().take(rows.numpy(), axis=0))
    return column[rows]
