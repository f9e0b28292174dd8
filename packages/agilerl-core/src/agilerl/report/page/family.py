"""The family tree: a lane for each living member, and what set each one apart at its birth."""

from collections.abc import Mapping, Sequence
from typing import Any

from agilerl.report.page.values import Number, brief, number, optional_number
from agilerl.runs.history import Row


class Family:
    def __init__(self, population: Number, searched: Sequence[str]) -> None:
        self._population, self._searched = population, searched
        self._lanes: list[list[Number | None]] = []
        """By generation, each lane's member. A smaller generation leaves some empty."""
        self._fitness: list[list[Number | None]] = []
        self._line: list[int | None] = []
        self._members: dict[Number, dict[str, Any]] = {}

    def add(self, members: Sequence[Row], ancestor: int | None) -> None:
        living = {number(member["index"]): member for member in members}
        if not 0 < len(living) == len(members) <= self._population:
            raise ValueError(f"a generation must have 1 to {self._population} distinct members")
        if not self._lanes and len(members) < self._population:
            raise ValueError(f"the first generation must have {self._population} members")
        for index, member in living.items():
            if index not in self._members:
                self._members[index] = self._birth(member)
        lanes: list[float | None] = self._next_lanes(living) if self._lanes else [*living]
        fitness = {index: optional_number(member["fitness"]) for index, member in living.items()}
        self._lanes.append(lanes)
        self._fitness.append([None if index is None else fitness[index] for index in lanes])
        self._line.append(None if ancestor is None else lanes.index(members[ancestor]["index"]))

    def data(self) -> dict[str, Any]:
        return {
            "searched": self._searched,
            "lanes": self._lanes,
            "fitness": self._fitness,
            "line": self._line,
            "members": list(self._members.values()),
        }

    def _next_lanes(self, living: Mapping[Number, Row]) -> list[Number | None]:
        """A survivor keeps its lane. Copies fill the free ones in their parents' order, so that
        their edges never cross each other."""
        before = {index: lane for lane, index in enumerate(self._lanes[-1])}
        copies = [index for index in living if index not in before]
        waiting = iter(sorted(copies, key=lambda index: before.get(living[index]["parent"], 0)))
        return [index if index in living else next(waiting, None) for index in self._lanes[-1]]

    def _birth(self, member: Row) -> dict[str, Any]:
        parent, size = optional_number(member["parent"]), number(member["parameters"])
        changes = describe(member["mutation"])
        if parent in self._members and (before := self._members[parent]["size"]) != size:
            changes.append(f"weights {before:,} → {size:,}")
        return {
            "index": member["index"],
            "parent": None if parent == member["index"] else parent,
            "label": "" if member["mut"] in (None, "None") else brief(member["mut"]),
            "changes": changes,
            "size": size,
            "values": [brief(member["hyperparameters"].get(name)) for name in self._searched],
        }


def describe(mutation: Row | None) -> list[str]:
    """A line for each change. A plugin's mutation may record anything."""
    if mutation is None:
        return []
    kind = brief(mutation["kind"])
    if mutation.get("skipped"):
        return [f"{kind} could not apply"]
    if kind == "rl_hp_mut":
        return [f"{k} {brief(a)} → {brief(b)}" for k, (a, b) in mutation["changes"].items()]
    if kind == "arch_mut":
        return [_call(brief(mutation["method"]), mutation["arguments"])]
    if kind == "act_mut":
        return [f"activation → {brief(mutation['activation'])}"]
    if kind == "params_mut":
        return [f"noise of {brief(mutation['mutation_sd'])} on the weights"]
    return [_call(kind, {key: value for key, value in mutation.items() if key != "kind"})]


def _call(name: str, arguments: Row) -> str:
    shown = ", ".join(
        f"{len(value)} units" if key == "units" and type(value) is list else f"{key} {brief(value)}"
        for key, value in arguments.items()
        if key != "seed"
    )
    return f"{name} ({shown})" if shown else name
