"""The replay buffers of a hand-written loop, and the transitions that it gives them."""

import copy
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from agilerl.compat.final_obs import AfterReset, final_observations, note_transition
from agilerl.data.priorities import Priorities, importance
from agilerl.data.replay import Indices, ReplayStorage
from agilerl.envs.players import RESERVED
from agilerl.envs.spaces import field_of, flatten, leaves_of, nest
from agilerl.errors import UsageError, integer, number
from agilerl.plugins.translation import HasAgileRLMembers, translated
from agilerl.protocols import State

REQUIRED = ("obs", "action", "reward", "next_obs", "done")
_OBSERVATIONS = ("obs", "next_obs")


class Transition(Mapping[str, Any]):
    """One step of one or several environments, as a mapping of tensors.

    `done` means that the episode terminated, so that `next_obs` has no value. An episode that was
    only cut short is `truncated`. Observations may be dicts or tuples of arrays.
    """

    @translated
    def __init__(
        self,
        obs: object,
        action: object,
        next_obs: object,
        reward: object,
        done: object,
        truncated: object = None,
        *,
        batch_size: Sequence[int] | None = None,
    ) -> None:
        given = {"obs": obs, "action": action, "next_obs": next_obs, "reward": reward, "done": done}
        if truncated is not None:
            given["truncated"] = truncated
        self.batch_size = batch_size
        tensors = _nested(_step_table(given))
        self._names = tuple(tensors)
        vars(self).update(tensors)

    def unsqueeze(self, dim: int) -> Self:
        """Give one environment's step a batch axis."""
        batched = copy.copy(self)
        fields = {name: value.unsqueeze(dim) for name, value in _flat(self).items()}
        vars(batched).update(_nested(fields), batch_size=[1])
        return batched

    def to_tensordict(self) -> Self:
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


class Sample(dict[str, Any]):
    """A batch that knows where it came from, so that a learner can lengthen it to n steps."""

    buffer: "ReplayBuffer"
    indices: Indices

    def to(self, device: str | torch.device) -> Self:
        self.update(_nested({name: value.to(device) for name, value in _flat(self).items()}))
        return self

    def lengthened(self, n_step: int, gamma: float, by_player: bool = True) -> dict[str, Tensor]:
        """The fields, by flat name, that change when each step becomes a window of `n_step`."""
        current = _flat(self)
        for name, value in self.buffer.rows(self.indices).items():
            stored = value.flatten()
            if not torch.equal(torch.as_tensor(current.get(name, [])).flatten().to(stored), stored):
                message = f"`{name}` was changed after sampling, so the batch is learned as single"
                warnings.warn(f"{message} steps, whatever n_step is.", stacklevel=1)
                return {}
        window = self.buffer.windows(self.indices, n_step, gamma, by_player=by_player)
        return {name: v for name, v in window.items() if field_of(name) not in ("obs", "action")}


class ReplayBuffer(HasAgileRLMembers, ReplayStorage):
    """Keeps the newest `max_size` transitions, each linked to the next one of its episode.

    n-step returns are computed along those links when sampling, so each learner has its own
    `n_step` and `gamma`. Transitions that hold NaN or infinity are dropped, unless that is in an
    episode's last observation.
    """

    @translated
    def __init__(
        self, max_size: int, device: str | torch.device = "cpu", *, seed: int | None = None
    ) -> None:
        super().__init__(max_size, device)
        self._seed = seed
        self._rng: np.random.Generator | None = None
        self._open = np.empty(0, np.int64)
        """The numbers of the last `add`'s rows, with -1 where an episode ended."""

    @property
    def size(self) -> int:
        return len(self)

    @property
    def is_full(self) -> bool:
        return len(self) == self.max_size

    @translated
    def add(self, batch: Mapping[str, object]) -> None:
        """Store a mapping of batched arrays. Further fields, such as `next_action_mask`, are kept.

        Observations may be dicts or tuples of arrays. A row continues the same row of the previous
        call if it starts where that one stopped. A bandit's pulls need only `obs` and `reward`.
        """
        if isinstance(batch, Transition):  # it holds copies, with the right `next_obs`
            rows = {name: _tensor(name, value, False) for name, value in _flat(batch).items()}
        else:
            rows = _step_table(batch)
        if self.device.type != "cpu" or not all(value.is_cpu for value in rows.values()):
            rows = {name: value.to(self.device) for name, value in rows.items()}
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
        ended = _flags(rows["done"])
        if "truncated" in rows:
            ended = ended | _flags(rows.pop("truncated"))
        if ended.any():
            rows |= _finite_final_obs(rows, torch.from_numpy(ended).to(self.device))
        self._open = np.where(ended, -1, self.append(rows, self._predecessors(rows, count)))

    def _predecessors(self, rows: Mapping[str, Tensor], count: int) -> Indices:
        """The number of the row that each new one continues, or -1."""
        if not 0 < count == len(self._open):
            return np.full(count, -1)
        previous = self._open
        for name, expected in self.next_obs(previous % self.max_size).items():
            obs = rows.get(name.removeprefix("next_"))
            if obs is not None and obs.numel() == expected.numel():  # or else `append` refuses it
                same = (obs.reshape(expected.shape) == expected).numpy(force=True)
                previous = np.where(same.reshape(count, -1).all(1), previous, -1)
        return previous

    def sample(self, batch_size: int, return_idx: bool = False) -> dict[str, Any]:
        """Uniform draws with replacement. Scalar fields have shape (batch_size, 1)."""
        indices = self.draw(self._generator(), integer("batch_size", batch_size))
        sample = self._sample(indices)
        if return_idx:
            sample["idxs"] = torch.tensor(indices[:, None], device=self.device)
        return sample

    def state_dict(self) -> State:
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

    def _sample(self, indices: Indices) -> dict[str, Any]:
        sample = Sample(_presented(self.rows(indices)))
        sample.buffer, sample.indices = self, indices
        return sample

    def _checked(self, idxs: ArrayLike | Tensor) -> Indices:
        self.refuse_empty()
        indices = _vector("idxs", idxs)
        wrong = ~((indices >= 0) & (indices < len(self)) & (indices == indices.round()))
        if wrong.any():
            raise UsageError(
                f"`idxs` must be whole numbers from 0 to {len(self) - 1:,}, the rows that the "
                f"buffer holds, but one is {indices[wrong][0]:.12g}."
            )
        return indices.astype(np.int64)


class PrioritizedReplayBuffer(ReplayBuffer):
    """Draws a transition in proportion to its priority to the power `alpha`.

    A new transition has the largest priority so far, so it is soon seen.
    """

    @translated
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

    def sample(self, batch_size: int, beta: float = 0.4) -> dict[str, Any]:
        """Stratified draws, with their `idxs` and importance `weights`, whose largest is 1."""
        count, beta = integer("batch_size", batch_size), number("beta", beta, 0)
        uniforms = (np.arange(count) + self._generator().random(count)) / count
        (indices,), (probabilities,) = self._priorities.draw(uniforms[None])
        sample = self._sample(indices)
        for name, value in (("weights", importance(probabilities, beta)), ("idxs", indices)):
            sample[name] = torch.tensor(value[:, None], device=self.device)
        return sample

    @translated
    def update_priorities(self, idxs: ArrayLike | Tensor, priorities: ArrayLike | Tensor) -> None:
        """Set the priorities of sampled rows, before the power `alpha`."""
        indices, values = self._checked(idxs), _vector("priorities", priorities)
        if len(indices) != len(values):
            raise UsageError(f"There are {len(indices)} idxs, but {len(values)} priorities.")
        wrong = ~np.isfinite(values) | (values < 0)
        if wrong.any():
            raise UsageError(
                f"Priorities must be finite and not negative, but one is {values[wrong][0]:g}."
            )
        self._priorities.update(np.zeros_like(indices), indices, values**self.alpha)

    def state_dict(self) -> State:
        priorities = self._priorities.state_dict()
        return super().state_dict() | {"alpha": self.alpha, "priorities": priorities}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("alpha", self.alpha) != self.alpha:
            raise UsageError(f"The saved buffer's alpha was {state['alpha']}, not {self.alpha}.")
        super().load_state_dict(state)
        equal = {"values": np.ones((1, len(self))), "largest": np.ones(1)}  # if it was uniform
        self._priorities.load_state_dict(state.get("priorities", equal))

    def append(self, rows: Mapping[str, Tensor], previous: Indices) -> Indices:
        numbers = super().append(rows, previous)
        self._priorities.add(numbers[numbers >= 0] % self.max_size)
        return numbers


class MultiStepReplayBuffer(ReplayBuffer):
    """Its samples are windows of up to `n_step` transitions, which never cross an episode's end.

    `reward` is the discounted sum; `next_obs` and `done` are the last step's. `discount` weighs the
    value of `next_obs`: `gamma` to the power of the window's length, or 0 if it terminated.
    """

    @translated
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

    @translated
    def add(self, batch: Mapping[str, object]) -> Mapping[str, object]:  # type: ignore[override]
        """Store `batch` and return it. Another buffer of this size gives it the same indices."""
        super().add(batch)
        return batch

    def sample_from_indices(self, idxs: ArrayLike | Tensor) -> dict[str, Any]:
        """The windows that begin at these rows."""
        return self._sample(self._checked(idxs))

    def _sample(self, indices: Indices) -> dict[str, Any]:
        return _presented(self.windows(indices, self.n_step, self.gamma, all_columns=True))


# Tables are flat, with an entry for each leaf of an observation. Callers see them nested.


def _flat(fields: Mapping[str, object]) -> dict[str, Any]:
    """Only observations nest. Elsewhere a tuple is a row of numbers."""
    table: dict[str, object] = {}
    for name, value in fields.items():
        if name in _OBSERVATIONS and not isinstance(value, Tensor):
            table |= flatten(value, name)
        else:
            table[name] = value
    return table


def _nested(table: Mapping[str, Tensor]) -> dict[str, Any]:
    if "[" not in "".join(table):
        return dict(table)
    return {field: nest(table, field) for field in dict.fromkeys(map(field_of, table))}


def _tensor(name: str, value: object, clone: bool = True) -> Tensor:
    """In single precision if it is floating. Without `clone`, it may share a tensor's memory."""
    if isinstance(value, Tensor):
        data = value.detach().clone() if clone or value.requires_grad else value
    else:
        try:
            data = torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            raise UsageError(f"`{name}` must be an array of numbers, not {value!r}.") from None
    return data.float() if data.dtype is not torch.float32 and data.is_floating_point() else data


def _flags(values: Tensor) -> NDArray[np.bool_]:
    return values.numpy(force=True).reshape(-1) != 0


def _step_table(fields: Mapping[str, object]) -> dict[str, Tensor]:
    """A copy of a step, with the right `next_obs` where `make_vect_envs` has reset."""
    given = _flat(fields)
    table = {name: _tensor(name, value) for name, value in given.items()}
    if "reward" not in table or "done" not in table:
        return table
    _aliasing.check(given)
    if not note_transition() and AfterReset not in map(type, given.values()):
        return table
    arrays = {
        name: leaf if isinstance(leaf, np.ndarray) else table[name].numpy(force=True)
        for name, leaf in given.items()
    }
    obs, next_obs = (leaves_of(arrays, field) for field in _OBSERVATIONS)
    final, truncated = final_observations(obs, next_obs, arrays["reward"], arrays["done"])
    for path, leaf in final.items():
        name = "next_obs" + path
        table[name] = _tensor(name, leaf).to(table[name].device)
    if truncated is not None and "truncated" not in table:
        table["truncated"] = torch.tensor(truncated).reshape(table["done"].shape)
    return table


class _AliasingCheck(threading.local):
    """Notices an environment that returns one array at every step, with new values."""

    last: tuple[np.ndarray, np.ndarray] | None = None
    """The array that was both `obs` and `next_obs` in the last step, and its values then."""

    def check(self, step: Mapping[str, object]) -> None:
        last, self.last = self.last, None
        obs = {name: leaf for name, leaf in step.items() if name[:3] == "obs"}
        if not obs or any(step.get(f"next_{name}") is not leaf for name, leaf in obs.items()):
            return
        if not isinstance(shared := next(iter(obs.values())), np.ndarray):
            return
        if not any(_tensor(key, step.get(key, False)).any() for key in ("done", "truncated")):
            self.last = shared, shared.copy()
        if last and last[0] is shared and not np.array_equal(*last, equal_nan=True):
            raise UsageError(
                "obs and next_obs are one array, which the environment writes into at each step. "
                "Keep a copy of obs before you step."
            )


_aliasing = _AliasingCheck()


def _finite_final_obs(rows: Mapping[str, Tensor], ended: Tensor) -> dict[str, Tensor]:
    """NaN in a final observation would drop the episode's last reward, so `obs` stands in."""
    mended: dict[str, Tensor] = {}
    for path, next_obs in leaves_of(rows, "next_obs").items():
        if not next_obs.is_floating_point() or next_obs.sum().isfinite() or RESERVED in path:
            continue
        if (obs := rows.get("obs" + path)) is not None and obs.shape == next_obs.shape:
            lost = ~next_obs.isfinite() & ended.reshape(-1, *[1] * (next_obs.ndim - 1))
            mended |= {"next_obs" + path: torch.where(lost, obs, next_obs)} if lost.any() else {}
    return mended


def _presented(table: Mapping[str, Tensor]) -> dict[str, Any]:
    """A batch as callers get it: observations nested, scalars as columns, and `done` as floats."""
    table = {**table, "done": table["done"].float()} if "done" in table else table
    return _nested({name: v[:, None] if v.ndim == 1 else v for name, v in table.items()})


def _vector(name: str, given: ArrayLike | Tensor) -> NDArray[np.float64]:
    try:
        host = given.detach().cpu().double().numpy() if isinstance(given, Tensor) else given
        values = np.asarray(host, np.float64)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"`{name}` must be an array of numbers, not {given!r}.") from None
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise UsageError(f"`{name}` must have shape (B,) or (B, 1), not {values.shape}.")
    return values.ravel()
