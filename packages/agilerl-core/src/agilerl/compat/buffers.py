"""The replay buffers of a hand-written loop, and the transitions that it gives them."""

import copy
import math
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl.compat.final_obs import AfterReset, final_observations, note_transition
from agilerl.data.priorities import Priorities, importance
from agilerl.data.replay import Indices, ReplayStorage
from agilerl.data.replay import row_bytes as row_bytes
from agilerl.envs.players import RESERVED
from agilerl.envs.spaces import field_of, flatten, leaves_of, nest
from agilerl.errors import UsageError, integer, number

_OBSERVATIONS = ("obs", "next_obs")


def _tensor(name: str, value: Any) -> Tensor:
    """A copy of `value`, in single precision if it is floating."""
    try:
        data = (
            value.detach().clone() if isinstance(value, Tensor) else torch.tensor(np.array(value))
        )
    except (TypeError, ValueError):
        raise UsageError(f"`{name}` must be an array of numbers, not {value!r}.") from None
    return data.float() if data.is_floating_point() else data


def _flat(fields: Mapping[str, Any]) -> dict[str, Any]:
    """One entry for each leaf of the observations. Elsewhere a tuple is a row of numbers."""
    table: dict[str, Any] = {}
    for name, value in fields.items():
        table |= flatten(value, name) if name in _OBSERVATIONS else {name: value}
    return table


def _nested(table: Mapping[str, Any]) -> dict[str, Any]:
    return {field: nest(table, field) for field in dict.fromkeys(map(field_of, table))}


def _tensors(fields: Mapping[str, Any]) -> dict[str, Tensor]:
    """A flat copy of a step, with the right `next_obs` where `make_vect_envs` has reset."""
    given = _flat(fields)
    table = {name: _tensor(name, value) for name, value in given.items()}
    if isinstance(fields, Transition) or not {"reward", "done"} <= table.keys():
        return table
    marked = any(type(leaf) is AfterReset for leaf in given.values())
    _reuse.check(given)
    if not note_transition() and not marked:
        return table
    arrays = {
        name: leaf if isinstance(leaf, np.ndarray) else table[name].numpy(force=True)
        for name, leaf in given.items()
    }
    before, after = (leaves_of(arrays, field) for field in _OBSERVATIONS)
    reached, truncated = final_observations(before, after, arrays["reward"], arrays["done"])
    for path, leaf in reached.items():
        name = "next_obs" + path
        table[name] = _tensor(name, leaf).to(table[name].device)
    if truncated is not None and "truncated" not in table:
        table["truncated"] = torch.tensor(truncated).reshape(table["done"].shape)
    return table


class _Reuse(threading.local):
    """Notices an environment that gives one array again and again, with new values."""

    last: tuple[np.ndarray, np.ndarray] | None = None

    def check(self, step: Mapping[str, object]) -> None:
        last, self.last = self.last, None
        leaves = {name: leaf for name, leaf in step.items() if name[:3] == "obs"}
        if not leaves or any(step.get(f"next_{name}") is not own for name, own in leaves.items()):
            return
        if not isinstance(both := next(iter(leaves.values())), np.ndarray):
            return
        if not any(_tensor(key, step.get(key, False)).any() for key in ("done", "truncated")):
            self.last = both, both.copy()
        if last and last[0] is both and not np.array_equal(*last, equal_nan=True):
            raise UsageError(
                "obs and next_obs are one array, which the environment writes into at each step. "
                "Keep a copy of obs before you step."
            )


_reuse = _Reuse()


class Transition(Mapping[str, Any]):
    """One step of one or several environments, as a mapping of tensors.

    `done` means that the episode terminated, so that `next_obs` has no value. An episode that was
    only cut short is `truncated`. Observations may be dicts or tuples of arrays.
    """

    def __init__(
        self,
        obs: Any,
        action: Any,
        next_obs: Any,
        reward: Any,
        done: Any,
        truncated: Any = None,
        *,
        batch_size: Sequence[int] | None = None,
    ) -> None:
        given = {"obs": obs, "action": action, "next_obs": next_obs, "reward": reward, "done": done}
        if truncated is not None:
            given["truncated"] = truncated
        self.batch_size = batch_size
        tensors = _nested(_tensors(given))
        self._names = tuple(tensors)
        vars(self).update(tensors)

    def unsqueeze(self, dim: int) -> "Transition":
        """Give one environment's step a batch axis."""
        twin = copy.copy(self)
        fields = {name: value.unsqueeze(dim) for name, value in _flat(self).items()}
        vars(twin).update(_nested(fields), batch_size=[1])
        return twin

    def to_tensordict(self) -> "Transition":
        """The transition itself, which is already what `ReplayBuffer.add` takes."""
        return self

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


REQUIRED = ("obs", "action", "reward", "next_obs", "done")


class Sample(dict[str, Any]):
    """A batch that knows where it came from, so that a learner can lengthen it to n steps."""

    buffer: "ReplayBuffer"
    rows: Tensor

    def to(self, device: str | torch.device) -> "Sample":
        self.update(_nested({name: value.to(device) for name, value in _flat(self).items()}))
        return self

    def lengthened(self, n_step: int, gamma: float) -> dict[str, Tensor]:
        """The fields, by flat name, that change when each step becomes a window of `n_step`."""
        own = _flat(self)
        for name, value in self.buffer._rows(self.rows.numpy()).items():
            stored = value.flatten()
            if not torch.equal(torch.as_tensor(own.get(name, [])).flatten().to(stored), stored):
                message = f"`{name}` was changed after sampling, so the batch is learned as single"
                warnings.warn(f"{message} steps, whatever n_step is.", stacklevel=1)
                return {}
        window = self.buffer._windows(self.rows, torch.tensor(n_step), torch.tensor(gamma))
        return {name: v for name, v in window.items() if field_of(name) not in ("obs", "action")}


class ReplayBuffer(ReplayStorage):
    """Keeps the newest `max_size` transitions, each linked to the next one of its episode.

    n-step returns are computed along those links when sampling, so each learner has its own
    `n_step` and `gamma`. Transitions that hold NaN or infinity are dropped, unless that is in an
    episode's last observation.
    """

    def __init__(
        self, max_size: int, device: str | torch.device = "cpu", *, seed: int | None = None
    ) -> None:
        super().__init__(max_size, device)
        self._seed = seed
        self._rng: np.random.Generator | None = None
        self._open = np.empty(0, np.int64)  # the last `add`'s numbers; -1 where an episode ended

    @property
    def size(self) -> int:
        return len(self)

    def add(self, batch: Mapping[str, Any]) -> None:
        """Store a mapping of batched arrays. Further fields, such as `next_action_mask`, are kept.

        Observations may be dicts or tuples of arrays. A row continues the same row of the previous
        call if it starts where that one stopped. A bandit's pulls need only `obs` and `reward`.
        """
        rows = {name: value.to(self.device) for name, value in _tensors(batch).items()}
        fields = set(map(field_of, rows))
        if fields - {"action"} == {"obs", "reward"}:
            rows["done"] = torch.ones(rows["reward"].numel(), device=self.device)
        elif missing := [name for name in REQUIRED if name not in fields]:
            raise UsageError(f"A transition needs {', '.join(REQUIRED)}; missing: {missing}.")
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
        if _has_nan(rows):
            rows |= _last_readings(rows, ended)
        previous = np.full(count, -1)
        if 0 < count == len(self._open):
            rows, previous = self._fit(rows), self._open
            stopped = self._links.next_obs(self._columns, previous % self.max_size)
            for name, leaf in stopped.items():
                goes_on = (leaf == rows[name.removeprefix("next_")]).reshape(count, -1).all(dim=1)
                previous = np.where(goes_on.cpu().numpy(), previous, -1)
        self._open = np.where(ended.cpu().numpy(), -1, self._append(rows, previous))

    def sample(self, batch_size: int, *, return_idx: bool = False) -> dict[str, Any]:
        """Uniform draws with replacement. Scalar fields have shape (batch_size, 1)."""
        places = self._draw(self._generator(), integer("batch_size", batch_size))
        sample = self._sample(places)
        if return_idx:
            sample["idxs"] = torch.tensor(places[:, None], device=self.device)
        return sample

    def state_dict(self) -> dict[str, Any]:
        rng = self._rng and self._rng.bit_generator.state
        return super().state_dict() | {"open": self._open.copy(), "rng": rng}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._open = state["open"].copy()
        if state["rng"]:
            self._rng = np.random.default_rng()
            self._rng.bit_generator.state = state["rng"]

    def _generator(self) -> np.random.Generator:
        if self._rng is None:  # unseeded, it follows `torch.manual_seed`
            seed = int(torch.randint(2**31, ())) if self._seed is None else self._seed
            self._rng = np.random.default_rng(seed)
        return self._rng

    def _sample(self, places: Indices) -> dict[str, Any]:
        sample = Sample(_presented(self._rows(places)))
        sample.buffer, sample.rows = self, torch.from_numpy(places)
        return sample

    def _places(self, idxs: Any) -> Indices:
        """A caller's `idxs`, checked."""
        self._refuse_empty()
        places = _vector("idxs", idxs)
        wrong = ~((places >= 0) & (places < len(self)) & (places == places.round()))
        if wrong.any():
            raise UsageError(
                f"`idxs` must be whole numbers from 0 to {len(self) - 1:,}, the rows that the "
                f"buffer holds, but one is {places[wrong][0]:.12g}."
            )
        return places.astype(np.int64)


class PrioritizedReplayBuffer(ReplayBuffer):
    """Draws a transition in proportion to its priority to the power `alpha`.

    A new transition has the largest priority so far, so it is soon seen.
    """

    def __init__(
        self,
        max_size: int,
        alpha: float = 0.6,
        device: str | torch.device = "cpu",
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(max_size, device, seed=seed)
        self.alpha = number("alpha", alpha, 0, 1)
        self._priorities = Priorities(1, self.max_size)

    def sample(self, batch_size: int, beta: float = 0.4) -> dict[str, Any]:  # type: ignore[override]
        """Stratified draws, with their `idxs` and importance `weights`, whose largest is 1."""
        count, beta = integer("batch_size", batch_size), number("beta", beta, 0)
        uniforms = (np.arange(count) + self._generator().random(count)) / count
        (places,), (probabilities,) = self._priorities.draw(uniforms[None])
        sample = self._sample(places)
        for name, value in (("weights", importance(probabilities, beta)), ("idxs", places)):
            sample[name] = torch.tensor(value[:, None], device=self.device)
        return sample

    def update_priorities(self, idxs: Any, priorities: Any) -> None:
        """Set the priorities of sampled rows, before the power `alpha`."""
        places, values = self._places(idxs), _vector("priorities", priorities)
        if len(places) != len(values):
            raise UsageError(f"There are {len(places)} idxs, but {len(values)} priorities.")
        wrong = ~np.isfinite(values) | (values < 0)
        if wrong.any():
            raise UsageError(
                f"Priorities must be finite and not negative, but one is {values[wrong][0]:g}."
            )
        self._priorities.update(np.zeros_like(places), places, values**self.alpha)

    def state_dict(self) -> dict[str, Any]:
        own = {"alpha": self.alpha, "priorities": self._priorities.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("alpha", self.alpha) != self.alpha:
            raise UsageError(f"The saved buffer's alpha was {state['alpha']}, not {self.alpha}.")
        super().load_state_dict(state)
        equal = {"values": np.ones((1, len(self))), "largest": np.ones(1)}  # for a uniform buffer's
        self._priorities.load_state_dict(state.get("priorities", equal))

    def _append(self, rows: Mapping[str, Tensor], previous: Indices) -> Indices:
        numbers = super()._append(rows, previous)
        self._priorities.add(numbers[numbers >= 0] % self.max_size)
        return numbers


class MultiStepReplayBuffer(ReplayBuffer):
    """Its samples are windows of up to `n_step` transitions, which never cross an episode's end.

    `reward` is the discounted sum; `next_obs` and `done` are the last step's. `discount` weighs the
    value of `next_obs`: `gamma` to the power of the window's length, or 0 if it terminated.
    """

    def __init__(
        self,
        max_size: int,
        n_step: int = 3,
        gamma: float = 0.99,
        device: str | torch.device = "cpu",
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(max_size, device, seed=seed)
        self.n_step, self.gamma = integer("n_step", n_step, high=1000), number("gamma", gamma, 0, 1)

    def add(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:  # type: ignore[override]
        """Store `batch` and return it. Another buffer of this size gives it the same indices."""
        super().add(batch)
        return batch

    def sample_from_indices(self, idxs: Any) -> dict[str, Any]:
        """The windows that begin at these rows."""
        return self._sample(self._places(idxs))

    def _sample(self, places: Indices) -> dict[str, Any]:
        last, sums = self._walk(places, self.n_step, self.gamma)
        return _presented(self._gather(self._columns, places, last) | sums)


def _has_nan(rows: Mapping[str, Tensor]) -> bool:
    return not all(math.isfinite(x.sum()) for name, x in rows.items() if name[:8] == "next_obs")


def _last_readings(rows: Mapping[str, Tensor], ended: Tensor) -> dict[str, Tensor]:
    """NaN in an episode's last observation must not take its last reward out of the replay."""
    held: dict[str, Tensor] = {}
    for path, after in leaves_of(rows, "next_obs").items():
        before = rows.get("obs" + path)
        if before is not None and before.shape == after.shape and RESERVED not in path:
            lost = ~after.isfinite() & ended.reshape(-1, *[1] * (after.ndim - 1))
            held |= {"next_obs" + path: torch.where(lost, before, after)} if lost.any() else {}
    return held


def _presented(table: Mapping[str, Tensor]) -> dict[str, Any]:
    """A batch as callers get it: observations nested, and scalars as columns."""
    return _nested({name: v[:, None] if v.ndim == 1 else v for name, v in table.items()})


def _vector(name: str, given: Any) -> NDArray[np.float64]:
    try:
        host = given.detach().cpu().double().numpy() if isinstance(given, Tensor) else given
        values = np.asarray(host, np.float64)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"`{name}` must be an array of numbers, not {given!r}.") from None
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise UsageError(f"`{name}` must have shape (B,) or (B, 1), not {values.shape}.")
    return values.ravel()
