"""The one form that every source is read into."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from agilerl.data.replay import MASK, Indices, ReplayStorage, refuse_beyond_memory, row_bytes
from agilerl.envs.spaces import Array
from agilerl.errors import UsageError

Leaves = Mapping[str, Array]
"""The arrays of one observation field, by their paths in the space."""

TOO_LARGE = "Train on a part of it."
_CHUNK_BYTES = 32_000_000


class Context(NamedTuple):
    """What is known of the run that a dataset is read for."""

    time_limit: int | None = None
    """The task's limit on an episode's steps."""
    first_format: bool = False
    """A run begun in format 1 read no masks and only three flags. It resumes on the same data."""


class Dataset:
    """Checked transitions, in order.

    An observation field is its leaves and each transition's row in them, so that `obs` and
    `next_obs` can share one copy. `linked` marks the transitions whose successor is the next one.
    """

    def __init__(
        self,
        *,
        obs: tuple[Leaves, Indices],
        next_obs: tuple[Leaves, Indices],
        action: Array,
        reward: Array,
        done: Array,
        linked: Array,
        returns: list[float],
        next_mask: Array | None = None,
    ) -> None:
        self.returns = returns
        """The returns of the episodes that are recorded from start to end."""
        self._observations = {"obs": obs, "next_obs": next_obs}
        self._steps = {"action": action, "reward": reward, "done": done}
        if next_mask is not None:
            self._steps[MASK] = next_mask
        self._linked = linked
        self._row_bytes = row_bytes(self._rows(slice(1)))
        self.fingerprint = self._checksum()
        """Changes with the transitions, and not with how they were saved."""

    def __len__(self) -> int:
        return len(self._linked)

    def episode_numbers(self) -> Indices:
        """For each transition. A break in the log counts as an episode's end."""
        return np.r_[0, (~self._linked[:-1]).cumsum()]

    @property
    def done(self) -> Array:
        """Where an episode terminated."""
        return self._steps["done"] != 0

    def part(self, chosen: Array) -> "Dataset":
        """The transitions at which `chosen` is true."""
        observations = {
            k: (leaves, rows[chosen]) for k, (leaves, rows) in self._observations.items()
        }
        steps = {name: column[chosen] for name, column in self._steps.items()}
        return Dataset(
            obs=observations["obs"],
            next_obs=observations["next_obs"],
            action=steps["action"],
            reward=steps["reward"],
            done=steps["done"],
            linked=(self._linked & np.r_[chosen[1:], False])[chosen],
            returns=[],
            next_mask=steps.get(MASK),
        )

    def fill(self, memory: ReplayStorage) -> None:
        """Append every transition, linked to the next one of its episode."""
        if memory.max_size < len(self):
            raise UsageError(
                f"The dataset has {len(self):,} transitions, but the replay buffer holds only "
                f"{memory.max_size:,}. Raise max_size to at least {len(self)}."
            )
        if memory.device.type == "cpu":
            held = {id(v): v.nbytes for obs, _ in self._observations.values() for v in obs.values()}
            size = sum(held.values()) + len(self) * self._row_bytes
            refuse_beyond_memory("The dataset with its copy in the replay buffer", size, TOO_LARGE)
        numbers = memory.counter + np.arange(len(self))
        previous = np.r_[-1, np.where(self._linked, numbers, -1)[:-1]]
        for chunk in self._chunks():
            rows = {name: torch.tensor(value) for name, value in self._rows(chunk).items()}
            memory.append({k: v.to(memory.device) for k, v in rows.items()}, previous[chunk])

    def _chunks(self) -> Iterator[slice]:
        length = max(_CHUNK_BYTES // self._row_bytes, 1)
        return (slice(start, start + length) for start in range(0, len(self), length))

    def _rows(self, chunk: slice) -> dict[str, Array]:
        rows = {
            field + path: leaf.take(indices[chunk], axis=0)
            for field, (leaves, indices) in self._observations.items()
            for path, leaf in leaves.items()
        }
        return rows | {name: column[chunk] for name, column in self._steps.items()}

    def _checksum(self) -> str:
        """Column by column, so that the size of the chunks leaves no trace."""
        sums = {name: hashlib.sha256() for name in sorted(self._rows(slice(1)))}
        for chunk in self._chunks():
            for name, value in self._rows(chunk).items():
                sums[name].update(np.ascontiguousarray(value).data)
        parts = [self._linked.tobytes(), *(part.digest() for part in sums.values())]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
