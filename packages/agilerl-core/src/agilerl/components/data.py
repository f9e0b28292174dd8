"""The form in which a hand-written loop gives transitions to a replay buffer."""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl._errors import UsageError
from agilerl.envs._after_reset import AfterReset, note_transition, true_outcome
from agilerl.envs._nested import field_of, flatten, leaves_of, nest

__all__ = ["Transition"]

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
    reached, truncated = true_outcome(before, after, arrays["reward"], arrays["done"])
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
