"""A bandit as a service uses it: raw rows in, labels out, and rewards that come later."""

import copy
import itertools
import threading
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from agilerl.plugin_api import UsageError, number
from agilerl.protocols import State
from agilerl_bandits.algorithms.base import AT_ONCE, NeuralBandit
from agilerl_bandits.algorithms.history import History
from agilerl_bandits.algorithms.outline import Outline
from agilerl_bandits.form import Array
from agilerl_bandits.tables.encoding import TableEncoding

_TURN = threading.RLock()
"""One for all agents, which so stay plain to copy. Their calls would queue for the GIL anyway."""


class Pull(NamedTuple):
    id: str | int
    arm: Any


class ServingBandit(NeuralBandit):
    """Several threads may call `pull`, `report`, `act`, `estimates` and `save_checkpoint`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._table: TableEncoding | None = None
        self._awaited: dict[str | int, int] = {}  # from an id to the pull's number, oldest first
        self._has_table_rows = False  # in its history, from which they must not reach a saved file
        self._outline: Outline | None = None

    @property
    def arms(self) -> list[Any]:
        """What `act` and `pull` call each arm, in the order of masks and estimates."""
        numbers = range(self.first_action, self.first_action + self._form.arms)
        return list(self._table.label.arms if self._table else numbers)

    @property
    def pending(self) -> list[str | int]:
        """The ids whose rewards may still be reported, oldest first."""
        with _TURN:
            self._expire()
            return list(self._awaited)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The greedy arm. A table's agent takes a raw row, and gives a label."""
        with _TURN:
            return self._named(super().act(observation, action_mask))

    def estimates(self, context: Any) -> tuple[Array, Array]:
        with _TURN:
            return super().estimates(context)

    def pull(self, context: Any, action_mask: Any = None, *, id: str | int | None = None) -> Pull:
        """Choose an arm now, with exploration. Its reward is reported under the `id`."""
        id = uuid.uuid4().hex if id is None else _plain(id)
        with _TURN:
            if not self.training:
                raise UsageError("Out of training mode an agent does not learn. Use `act`.")
            self._expire()
            if id in self._awaited:
                raise UsageError(f"A pull with the id {id!r} still awaits its reward.")
            arm = self.get_action(context, action_mask)
            self._awaited[id] = self._history.count - 1
        return Pull(id, self._named(arm))

    def report(self, id: str | int | Pull, reward: float) -> float:
        """Learn from a pull's reward, at any later time and in any order. Returns the loss."""
        id = _plain(id.id if isinstance(id, Pull) else id)
        reward = number("reward", int(reward) if isinstance(reward, bool) else reward, -1e30, 1e30)
        with _TURN:
            self._expire()
            if id not in self._awaited:
                raise UsageError(
                    f"No pull with the id {id!r} awaits a reward. It was reported before, was made "
                    f"after this agent was saved, or is over history_size={self.history_size:,} "
                    "pulls old."
                )
            self._settle()
            history = self._history
            place = self._awaited.pop(id) - history.oldest
            history["reward"][place] = reward
            self.observe(history["obs"][place : place + 1], [reward])
            known = np.flatnonzero(np.isfinite(history["reward"].numpy()))
            rows = known[self.rng.integers(len(known), size=(self.learn_step, self.batch_size))]
            names = self._form.names
            batches = ({name: history[name][own] for name in names} for own in torch.tensor(rows))
            return float(np.mean([self.update(batch)["loss"] for batch in batches]))

    def get_action(self, context: Any, action_mask: Any = None) -> int:
        if self.training:
            self._forget_table_rows()
        return super().get_action(context, action_mask)

    def _settle(self) -> None:
        self._forget_table_rows()
        super()._settle()

    def _forget_table_rows(self) -> None:
        """Before it learns on its own, so that it goes on exactly as its saved file would."""
        if self._has_table_rows:
            self.load_state_dict(self._for_sharing().state_dict())

    def _for_sharing(self) -> Self:
        """A view of it, only to be saved, with an outline in place of its table's rows."""
        if not self._has_table_rows:
            return self
        view = copy.copy(self)
        view._has_table_rows, view._outline = False, Outline.of(self._history, self._predict)
        view._settle()  # so that it stays as sure as the real rows have made it
        view._history = History()
        view._history.count = self._history.count
        return view

    def _predict(self, contexts: Array) -> Array:
        parts = np.array_split(contexts, -(-len(contexts) // AT_ONCE))
        rewards = [self.infer(part)[:, : self._form.arms] for part in parts]
        return np.concatenate(rewards) * self.reward_scale

    def _expire(self) -> None:
        oldest = self._history.oldest
        for id, _ in list(itertools.takewhile(lambda p: p[1] < oldest, self._awaited.items())):
            del self._awaited[id]

    def _context(self, given: Any) -> Array:
        if self._table is None and isinstance(given, Mapping):
            raise UsageError("Only an agent that was trained on a table takes rows by column.")
        return self._table.encode_row(given) if self._table else super()._context(given)

    def _named(self, arm: int) -> Any:
        return self._table.label.arms[arm] if self._table else arm

    def state_dict(self) -> State:
        with _TURN:
            table = self._table and self._table.state()
            awaited = [list(pair) for pair in self._awaited.items()]
            own: State = {
                "table": table,
                "awaited": awaited,
                "has_table_rows": self._has_table_rows,
            }
            state = super().state_dict() | own
        if self._outline:
            # Adam starts anew: for a unit that few rows excite, its moments are those rows.
            for moments in state["moments"].values():
                for tensor in moments.values():
                    tensor.zero_()
            state["adam_steps"] = dict.fromkeys(state["adam_steps"], 0)
            state["outline"] = vars(self._outline)
        return state

    def load_state_dict(self, state: State) -> None:
        with _TURN:
            super().load_state_dict(state)
            self._table = state["table"] and TableEncoding.restore(state["table"])
            self._awaited = dict(state["awaited"])
            self._has_table_rows = state.get("has_table_rows", False)
            if self._table and "outline" in state:
                pulls = Outline(**state["outline"]).draw(self._table.features, self._predict)
                columns = {name: torch.from_numpy(column) for name, column in pulls.items()}
                self._history.load_state_dict({"count": self._history.count, "columns": columns})

    def save_checkpoint(self, path: Any) -> None:
        with _TURN:  # two writers of one path would share the file that is written aside
            super(ServingBandit, self._for_sharing()).save_checkpoint(path)


def _plain(id: Any) -> str | int:
    """As JSON gives it back."""
    if isinstance(id, int | np.integer):
        return int(id)
    if not isinstance(id, str | uuid.UUID):
        raise UsageError(f"An id is text, a whole number or a UUID, not {id!r}.")
    return str(id)
