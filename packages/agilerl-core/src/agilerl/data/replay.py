"""The replay buffer: a ring of transitions, from which batches of n-step windows are sampled.

A *table* maps column names to tensors that have a row for each transition. A nested observation
has a column for each leaf, named as `envs.spaces.flatten` names it. A row's *number* counts all the
rows stored before it, and its *index* is that number modulo `max_size`.
"""

import functools
import logging
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from agilerl.data.columns import FrameStacks, Pool, frame_axis, put, resized, take
from agilerl.data.columns import Indices as Indices
from agilerl.devices import total_memory, upload
from agilerl.envs.players import PATH, Players
from agilerl.envs.spaces import field_of, leaves_of
from agilerl.errors import UsageError, integer
from agilerl.protocols import Piece, State

_log = logging.getLogger("agilerl")

Table = dict[str, Tensor]
_Floats = NDArray[np.float32]

MASK = "next_action_mask"
PIECE_BYTES = 2**20
"""The least size of a piece of a checkpoint."""
_MAX_PIECES = 256
_SCALARS = ("reward", "done")
"""Kept as float32 on the host, where n-step windows are worked out."""
_PLAYERS = f"obs{PATH}"
"""Also on the host, since who acts decides how long a window is."""
_MAX_WINDOW = 1000


class BatchRequest(NamedTuple):
    """What one member wants sampled. It has its own generator, so others cannot affect it."""

    rng: np.random.Generator
    batches: int
    batch_size: int


class ReplayStorage:
    """Keeps the newest `max_size` transitions, each linked to the next one of its episode.

    n-step returns follow those links when they are sampled, so members that share the buffer may
    each have their own `n_step` and `gamma`. If it `may_move`, it lies on the host when it would
    take over half of a GPU.
    """

    def __init__(
        self, max_size: int, device: str | torch.device = "cpu", *, may_move: bool = False
    ) -> None:
        self._may_move = may_move
        self.max_size = integer("max_size", max_size, high=1_000_000_000)
        self.device = torch.device(device)
        self.counter = 0
        """Transitions stored so far, overwritten ones included."""
        self.columns: Table = {}
        """[max_size, ...] for every field but `next_obs`. Only `len(self)` rows are filled."""
        self._stacks: dict[str, FrameStacks] = {}
        """Observations that may be stacks of frames. Their entries in `columns` have no rows."""
        self._links = _NStepIndex(0, {})
        self._warned = False

    def __len__(self) -> int:
        return min(self.counter, self.max_size)

    @property
    def _stored(self) -> Mapping[str, Tensor | FrameStacks]:
        return {**self.columns, **self._stacks} if self._stacks else self.columns

    # Sampling

    def sample_indices(self, requests: Sequence[BatchRequest], width: int) -> Indices:
        """Uniform draws as [batches, members, width], padded with index 0."""
        batches = max(request.batches for request in requests)
        indices = np.zeros((batches, len(requests), width), np.int64)
        for member, (rng, count, size) in enumerate(requests):
            indices[:count, member, :size] = self.draw(rng, count, size)
        return indices

    def draw(self, rng: np.random.Generator, *shape: int) -> Indices:
        """Indices of stored rows, drawn evenly with replacement."""
        self.refuse_empty()
        return rng.integers(len(self), size=shape)

    def refuse_empty(self) -> None:
        if not self.counter:
            raise UsageError("Cannot sample from an empty replay buffer.")

    def indices_since(self, number: int) -> Indices:
        """Of the rows from this number on that have not been overwritten."""
        return np.arange(max(number, self.counter - len(self)), self.counter) % self.max_size

    def rows(self, indices: Indices) -> Table:
        """Every field of these single steps."""
        return self._gather(self.columns, indices, indices)

    def next_obs(self, indices: Indices) -> Table:
        """The observations that these rows led to."""
        return self._links.next_obs(self._stored, indices)

    def successors(self, indices: Indices) -> Indices:
        """Each row's next one in its episode. It is negative where there is none."""
        return self._links.successor.take(indices)

    def predecessors(self, indices: Indices) -> Indices:
        """Each row's last one in its episode. It is negative where none is held."""
        before = self._links.predecessor.take(indices).astype(np.int64)
        return np.where(self.successors(before) == indices, before, -1)

    def windows(
        self,
        indices: ArrayLike,
        n_step: ArrayLike,
        gamma: ArrayLike,
        all_columns: bool = False,
        by_player: bool = True,
    ) -> Table:
        """The n-step transitions that start at `indices`, with which the next two broadcast.

        `reward` is the discounted sum, and `discount` weighs the value of `next_obs`. A window
        stops early at the end of its episode, or at the newest step. `done` and the caller's own
        fields come only with `all_columns`. If there are players, both are `by_player`.
        """
        first = np.asarray(indices)
        follow = self._follow_players if by_player and _PLAYERS in self.columns else self._follow
        last, reward, discount = follow(first, np.asarray(n_step), np.asarray(gamma, np.float32))
        names = [n for n in self.columns if all_columns or field_of(n) in ("obs", "action", MASK)]
        return self._gather(names, first, last) | {
            "reward": upload(np.ascontiguousarray(reward), self.device),
            "discount": upload(np.ascontiguousarray(discount), self.device),
        }

    def _follow(
        self, first: Indices, n_step: Indices, gamma: _Floats
    ) -> tuple[Indices, _Floats, _Floats]:
        """Each window's last index, reward and discount."""
        rewards, done = (self.columns[name].numpy() for name in _SCALARS)
        last, reward, discount = first, rewards.take(first), gamma
        for length in range(1, int(n_step.max())):
            following = self._links.successor.take(last)
            goes_on = (following >= 0) & (length < n_step)
            last = np.where(goes_on, following, last)
            reward = reward + discount * goes_on * rewards.take(last)
            discount = np.where(goes_on, discount * gamma, discount)
        return last, reward, discount * (1 - done.take(last))

    def _follow_players(
        self, first: Indices, n_step: Indices, gamma: _Floats
    ) -> tuple[Indices, _Floats, _Floats]:
        """The same for several players, whose rewards and discounts get a last axis.

        A value is learned only where a player acts. So a window grows beyond `n_step` until all who
        acted at its start act again or have terminated. It stops where anyone is truncated.
        """

        def after(indices: Indices) -> Players:
            (leaf,) = self._links.next_obs(self.columns, indices, [_PLAYERS]).values()
            return Players.of(leaf.numpy(force=True))

        acted = Players.of(take(self.columns[_PLAYERS], first).numpy(force=True)).acting
        last, now, gamma = first, after(first), gamma[..., None]
        reward, discount = now.reward, gamma * (1 - now.terminated)
        ones = np.ones(acted.shape[-1], np.float32)  # a product is far faster than a short `any`
        for length in range(1, _MAX_WINDOW):
            following = self._links.successor.take(last)
            waiting = (acted * discount * (1 - now.present)) @ ones > 0
            goes_on = (following >= 0) & ((length < n_step) | waiting) & (now.truncated @ ones == 0)
            if not goes_on.any():
                break
            last, grows = np.where(goes_on, following, last), goes_on[..., None]
            now = after(last)
            reward = reward + discount * grows * now.reward
            discount = np.where(grows, discount * gamma * (1 - now.terminated), discount)
        return last, reward, discount

    def _gather(self, names: Iterable[str], first: Indices, last: Indices) -> Table:
        """The named columns and `next_obs`. What describes an outcome is taken from `last`."""
        stored = self._stored
        batch = {n: take(stored[n], last if n in ("done", MASK) else first) for n in names}
        return {name: upload(x, self.device) for name, x in (batch | self.next_obs(last)).items()}

    # Storing

    def append(self, rows: Mapping[str, Tensor], previous: Indices) -> Indices:
        """Store rows and return their numbers, with -1 for a row dropped for NaN or infinity.

        `previous` holds the number of each row's predecessor, or -1. It may name earlier rows of
        this call, counting on from `counter`. The predecessor's `next_obs` becomes the row's `obs`.
        """
        rows, count = self.fit(rows), len(previous)
        numbers = np.arange(self.counter, self.counter + count)
        floats = [value for value in rows.values() if value.is_floating_point()]
        if not all(map(_is_finite, floats)):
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
        indices = self.indices_since(self.counter - len(previous))
        linked = previous >= self.counter - len(self)
        for name, column in self._stored.items():
            if isinstance(column, FrameStacks):
                column.put(indices, rows[name], np.where(linked, previous % self.max_size, -1))
            else:
                put(column, indices, rows[name])
        self._links.write(indices, previous[linked] % self.max_size, indices[linked], rows)
        for name in [name for name, stacks in self._stacks.items() if stacks.misses > stacks.hits]:
            self._unstack(name)
        return numbers

    def _unstack(self, name: str) -> None:
        """These observations have turned out not to be stacks, so they are stored whole."""
        self._refuse_oversize(self.columns, self._stacks.keys() - {name})
        self.columns[name] = resized(
            self._stacks.pop(name).take(np.arange(len(self))), self.max_size
        )

    def fit(self, given: Mapping[str, Tensor]) -> Table:
        """Make the columns and these rows agree, and return the rows as they would be stored.

        The first call allocates, or refuses too large a buffer. A missing mask allows every action.
        """
        rows = {
            name: value.flatten() if value.ndim != 1 and math.prod(value.shape[1:]) == 1 else value
            for name, value in given.items()
        }
        rows |= {name: rows[name].float() for name in _SCALARS}
        if not self.columns:
            before, after = (_shapes(leaves_of(rows, field)) for field in ("obs", "next_obs"))
            if after and before != after:
                both = {name: v for name, v in rows.items() if field_of(name).endswith("obs")}
                raise UsageError(f"`obs` and `next_obs` must have equal shapes: {_shapes(both)}.")
            self._allocate(rows, stacked=rows)
        if MASK in rows and MASK not in self.columns:
            self.columns[MASK] = resized(rows[MASK][:0].to(self.device, torch.bool), self.max_size)
            self.columns[MASK][: len(self)] = True
        elif MASK in self.columns and MASK not in rows:
            mask = self.columns[MASK]
            rows[MASK] = mask.new_ones(len(rows["reward"]), *mask.shape[1:])
        held = self.columns | self._links.pool
        if (expected := _shapes(held)) != (found := _shapes(rows)):
            raise UsageError(
                f"The buffer holds fields of shapes {expected}, but was given {found}."
            )
        for name, value in rows.items():
            if value.dtype != held[name].dtype and name != MASK:
                self._widen(name.removeprefix("next_") if name in self._links.pool else name, value)
        return rows

    def clear(self) -> None:
        self._links.clear()
        for stacks in self._stacks.values():
            stacks.clear()
        self.counter = 0

    def _allocate(self, example: Mapping[str, Tensor], stacked: Container[str]) -> None:
        columns = {k: v[:0].cpu() for k, v in example.items() if field_of(k) != "next_obs"}
        observed = [name for name in columns if f"next_{name}" in example]
        axes = {k: axis for k in observed if k in stacked and (axis := frame_axis(columns[k]))}
        if self._may_move and self._bytes(columns, axes) > total_memory(self.device) / 2:
            self.device = torch.device("cpu")
        on_host = (*_SCALARS, _PLAYERS)
        columns = {k: v if k in on_host else upload(v, self.device) for k, v in columns.items()}
        observations = {name: columns[name] for name in observed}
        self._refuse_oversize(columns, axes)
        self._stacks = {
            name: FrameStacks(columns[name], axes[name], self.max_size) for name in axes
        }
        self.columns = {
            k: resized(v, 0 if k in axes else self.max_size) for k, v in columns.items()
        }
        self._links = _NStepIndex(self.max_size, observations)

    def _bytes(self, example: Mapping[str, Tensor], stacked: Iterable[str]) -> int:
        frames = {name: example[name].select(frame_axis(example[name]) or 1, 0) for name in stacked}
        return row_bytes({**example, **frames}) * self.max_size

    def _refuse_oversize(self, example: Mapping[str, Tensor], stacked: Iterable[str]) -> None:
        what = f"A replay buffer of {self.max_size:,} transitions"
        refuse_beyond_memory(what, self._bytes(example, stacked), "Lower max_size.", self.device)

    def _widen(self, name: str, value: Tensor) -> None:
        """Integers that came first must not round the values that follow."""
        column, pool = self.columns[name], self._links.pool
        if column.is_floating_point():
            return
        floating = value.is_floating_point()
        dtype = torch.float32 if floating else torch.promote_types(column.dtype, value.dtype)
        if dtype != column.dtype:
            if name in self._stacks:
                self._unstack(name)
            self._refuse_oversize(self.columns | {name: column[:0].to(dtype)}, self._stacks)
            self.columns[name] = resized(self.columns[name][: len(self)], self.max_size, dtype)
            if "next_" + name in pool:
                pool["next_" + name] = pool["next_" + name].to(dtype)

    # Checkpoints, and sharing among workers

    def chunk(self, start: int, stop: int) -> State:
        """Of the rows with these numbers, those not yet overwritten, for any buffer's `extend`.

        It holds their `columns`, the `gaps` back to their predecessors (0 for none), and as `ends`
        the `next_obs` of the rows whose successor is not in the chunk.
        """
        start, size = max(start, self.counter - len(self)), self.max_size
        indices, low = np.arange(start, stop) % size, start % size
        successor, high = self._links.successor[: len(self)], low + len(indices)
        inside = (successor >= low) & (successor < high)
        if high > size:
            inside |= (successor >= 0) & (successor < high - size)
        sources, gaps = inside.nonzero()[0], np.zeros(len(indices), np.int32)
        gaps[(successor[sources] - low) % size] = (successor[sources] - sources) % size
        columns: State = {name: take(column, indices) for name, column in self._stored.items()}
        for name, stacks in self._stacks.items():
            packed, positions = (
                FrameStacks(columns[name], stacks.axis, len(gaps)),
                np.arange(len(gaps)),
            )
            inside = (gaps > 0) & (gaps <= positions)
            packed.put(positions, columns[name], np.where(inside, positions - gaps, -1))
            columns[name] = packed.state_dict(len(gaps))
        return {
            "start": start,
            "columns": columns,
            "gaps": gaps,
            "ends": self.next_obs(indices[_chunk_ends(gaps)]),
        }

    def extend(self, chunk: State) -> None:
        gaps, rows = chunk["gaps"], dict(chunk["columns"])
        if gaps.min() < 0:
            raise ValueError("a transition comes before its predecessor")
        for name, packed in rows.items():
            if isinstance(packed, Mapping):
                stacks = FrameStacks.from_state(dict(packed), len(gaps), torch.device("cpu"))
                rows[name] = stacks.take(np.arange(len(gaps)))
        for name, ends in chunk["ends"].items():
            rows[name] = ends.new_zeros((len(gaps), *ends.shape[1:]))
            put(rows[name], _chunk_ends(gaps), ends)
        previous = np.where(gaps > 0, self.counter + np.arange(len(gaps)) - gaps, -1)
        self.append({name: value.to(self.device) for name, value in rows.items()}, previous)

    def in_pieces(self) -> State:
        """The state as lazy chunks, which must all be made before the buffer changes.

        A full chunk never changes, so it has a name, and a run writes it only once.
        """
        length = max(PIECE_BYTES // row_bytes(self.columns), self.max_size // _MAX_PIECES, 1)
        pieces = [
            Piece(
                functools.partial(self.chunk, start, min(start + length, self.counter)),
                f"replay-{start}-{start + length}" if start + length <= self.counter else None,
            )
            for start in range((self.counter - len(self)) // length * length, self.counter, length)
        ]
        return {"max_size": self.max_size, "pieces": pieces}

    def restore(self, state: State) -> bool:
        """From `in_pieces` or `state_dict`. Returns whether the rows have kept their numbers,
        which they cannot if a piece has been lost and is None.
        """
        if "pieces" not in state:
            self.load_state_dict(state)
            return True
        if state["max_size"] != self.max_size:
            raise UsageError(f"The saved buffer's max_size was not {self.max_size}.")
        chunks = [piece.make() if isinstance(piece, Piece) else piece for piece in state["pieces"]]
        self.clear()
        if any(chunk is None for chunk in chunks):
            unbroken = 0  # rows since the last lost chunk
            for chunk in chunks:
                if chunk is not None:
                    linked = chunk["gaps"] <= unbroken + np.arange(len(chunk["gaps"]))
                    self.extend(chunk | {"gaps": chunk["gaps"] * linked})
                unbroken = 0 if chunk is None else unbroken + len(chunk["gaps"])
            return False
        self.counter = first = chunks[0]["start"] if chunks else 0
        for chunk in chunks:
            if chunk["start"] != self.counter:
                raise ValueError("the replay has a gap")
            self.extend(chunk)
        if not 0 <= first <= self.counter - len(self):
            raise ValueError("the replay lacks its oldest rows")
        return True

    def state_dict(self) -> State:
        successor, ends = self._links.saved(len(self))
        return {
            "counter": self.counter,
            "columns": {name: column[: len(self)].clone() for name, column in self.columns.items()},
            "stacks": {name: stacks.state_dict(len(self)) for name, stacks in self._stacks.items()},
            "successor": torch.from_numpy(successor),
            "ends": ends,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        successor, columns = state["successor"].cpu().numpy(), state["columns"]
        if len(successor) != min(state["counter"], self.max_size):
            raise UsageError(f"The saved buffer's max_size was not {self.max_size}.")
        stacks = state.get("stacks", {})
        self._allocate({**columns, **state["ends"]}, stacks)
        self.counter = state["counter"]
        for name, saved in columns.items():
            if name in stacks:
                self._stacks[name] = FrameStacks.from_state(
                    stacks[name], self.max_size, self.device
                )
            else:
                self.columns[name][: len(self)] = saved
        self._links.restore(successor, state["ends"])


class _NStepIndex:
    """Links each row to its successor, whose `obs` is the row's `next_obs`.

    A row without a successor keeps its `next_obs` in a slot of `pool`. A successor is newer than
    its row, so the ring never overwrites it first.
    """

    def __init__(self, capacity: int, observations: Mapping[str, Tensor]) -> None:
        self._capacity, self._leaves = capacity, list(observations)
        self._pool = Pool({"next_" + name: leaf for name, leaf in observations.items()}, capacity)
        self.pool = self._pool.columns
        self.clear()

    def clear(self) -> None:
        self.successor = np.zeros(self._capacity, np.int64)
        """By index: the successor's index or, if negative, the complement of the row's slot."""
        self.predecessor = np.zeros(self._capacity, np.int32)
        """By index: the row that last led here. It still does only if `successor` agrees."""
        self._pool.clear()

    def write(
        self, indices: Indices, sources: Indices, targets: Indices, rows: Mapping[str, Tensor]
    ) -> None:
        """Note that `rows` now lie at `indices`, and that `sources` lead to `targets`."""
        self._pool.release(self.successor[np.concatenate([indices, sources])])
        self.successor[indices] = -1
        self.successor[sources], self.predecessor[targets] = targets, sources
        ends = (self.successor[indices] < 0).nonzero()[0]
        last = {name: take(rows[name], ends) for name in self.pool}
        self.successor[indices[ends]] = ~self._pool.add(last, len(ends))

    def next_obs(
        self,
        columns: Mapping[str, Tensor | FrameStacks],
        indices: Indices,
        leaves: Sequence[str] = (),
    ) -> Table:
        """`leaves` are names of `obs` columns. By default, all of them."""
        following = self.successor.take(indices)
        ends = np.flatnonzero(following < 0)
        slots = ~following.take(ends)
        following.put(ends, indices.take(ends))
        found = {}
        for name in leaves or self._leaves:
            pool, values = self.pool["next_" + name], take(columns[name], following)
            if len(ends):
                put(values.view(-1, *pool.shape[1:]), ends, take(pool, slots))
            found["next_" + name] = values
        return found

    def saved(self, filled: int) -> tuple[Indices, Table]:
        """Successors with -1 for none, and those rows' `next_obs` in order. Slots are not state."""
        successor = self.successor[:filled]
        slots = ~successor[successor < 0]
        ends = {name: take(leaf, slots) for name, leaf in self.pool.items()}
        return np.maximum(successor, -1), ends

    def restore(self, successor: Indices, ends: Mapping[str, Tensor]) -> None:
        indices = (successor < 0).nonzero()[0]
        self.successor[: len(successor)] = successor
        self.predecessor[successor[successor >= 0]] = (successor >= 0).nonzero()[0]
        self.successor[indices] = ~self._pool.add(ends, len(indices))


def row_bytes(example: Mapping[str, Tensor | np.ndarray]) -> int:
    """What a buffer needs for one row of this table. `next_obs` costs only its links."""
    sizes = (
        math.prod(value.shape[1:]) * (4 if name in _SCALARS else value.dtype.itemsize)
        for name, value in example.items()
        if field_of(name) != "next_obs"
    )
    return sum(sizes) + 12


def refuse_beyond_memory(
    what: str, size: int, advice: str, device: torch.device | None = None
) -> None:
    """Allocation is lazy, so it would succeed, and the process would be killed hours later."""
    device = device or torch.device("cpu")
    owner, total = "this machine" if device.type == "cpu" else "the GPU", total_memory(device)
    if size > total:
        raise UsageError(
            f"{what} needs {size / 1e9:,.1f} GB, but {owner} has {total / 1e9:,.1f} GB. {advice}"
        )


def _is_finite(values: Tensor) -> bool:
    if values.is_cpu:
        return bool(np.isfinite(values.numpy(force=True)).all())
    return bool(values.isfinite().all())


def _shapes(table: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape)[1:] for name, value in table.items()}


def _chunk_ends(gaps: NDArray[np.int32]) -> Indices:
    """The positions of the rows that are no other row's predecessor."""
    positions, ends = np.arange(len(gaps)), np.ones(len(gaps), bool)
    ends[(positions - gaps)[(gaps > 0) & (gaps <= positions)]] = False
    return ends.nonzero()[0]
