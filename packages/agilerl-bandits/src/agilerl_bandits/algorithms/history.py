"""The newest pulls that an agent knows of."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from agilerl.protocols import State


class History:
    """Columns `obs`, `action` and `reward`, oldest first. A reward that is awaited is NaN.

    Stored contexts are never written over, so copies share them.
    """

    def __init__(self) -> None:
        self.count = 0
        """Pulls so far, forgotten ones included. It also numbers them."""
        self._columns: dict[str, Tensor] = {}
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name][self._start : self._end]

    @property
    def oldest(self) -> int:
        """The number of the first pull that is remembered."""
        return self.count - len(self)

    def add(self, pulls: Mapping[str, Any], limit: int) -> None:
        new = {name: torch.as_tensor(column)[-limit:] for name, column in pulls.items()}
        added = len(new["reward"])
        self._start = max(self._start, self._end + added - limit)
        if self._end + added > len(self._columns.get("reward", ())):
            room = {k: v.new_empty((2 * (len(self) + added), *v.shape[1:])) for k, v in new.items()}
            for name in self._columns:
                room[name][: len(self)] = self[name]
            self._columns, self._start, self._end = room, 0, len(self)
        for name, column in new.items():
            self._columns[name][self._end : self._end + added] = column
        self._end += added
        self.count += len(pulls["reward"])

    def up_to(self, count: int) -> "History":
        """A copy without the pulls from that number on."""
        earlier, kept = History(), max(0, count - self.oldest)
        earlier.load_state_dict(
            {"count": count, "columns": {k: self[k][:kept] for k in self._columns}}
        )
        return earlier

    def state_dict(self) -> State:
        if self._columns and len(self) < len(self._columns["reward"]):
            # Without room to spare, whoever adds to these must first move to columns of its own.
            trimmed = {name: self[name].clone() for name in self._columns}
            self._columns, self._start, self._end = trimmed, 0, len(self)
        return {"count": self.count, "columns": _with_own_rewards(self._columns)}

    def load_state_dict(self, state: State) -> None:
        self.count, self._columns = state["count"], _with_own_rewards(state["columns"])
        self._start, self._end = 0, len(self._columns.get("reward", ()))


def _with_own_rewards(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: v.clone() if name == "reward" else v for name, v in columns.items()}
