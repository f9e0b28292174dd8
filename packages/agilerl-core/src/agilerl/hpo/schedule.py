"""Changes that are laid down in advance, for one agent, in place of evolution."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from agilerl.errors import UsageError, refuse_unknown
from agilerl.hpo.evolution import offspring
from agilerl.hpo.mutations import methods_of
from agilerl.protocols import Algorithm


class Schedule:
    """Each entry has a `generation`, and the changes that come just before it is trained."""

    def __init__(self, entries: Sequence[Mapping[str, Any]]) -> None:
        self._entries = {entry["generation"]: entry for entry in entries}

    def start(self, members: Sequence[Algorithm]) -> None:
        """It tries the whole schedule on a copy, so that a mistake shows before any training."""
        trial = members[0].clone()
        for generation in sorted(self._entries):
            try:
                self._apply(trial, generation)
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(f"schedule, generation {generation}: {error}") from None
        self._apply(members[0], 1)

    def __call__(self, members: list[Any], generation: int) -> list[Any]:
        members = offspring(members, [0])
        self._apply(members[0], generation + 1)
        return members

    def _apply(self, agent: Algorithm, generation: int) -> None:
        if not (entry := self._entries.get(generation)):
            return
        before, values = agent.hyperparameters(), entry["hyperparameters"]
        refuse_unknown(f"{agent.algo} hyperparameter", values, before)
        for name, value in values.items():
            setattr(agent, name, value)
        for change in entry["architecture"]:
            methods = methods_of(agent, "node", "layer", "activation")
            refuse_unknown("mutation", [change["method"]], methods)
            if methods[change["method"]](**change["arguments"]) is None:
                raise UsageError(f"{change['method']} can change nothing in this network.")
        record: dict[str, Any] = {
            "kind": "schedule",
            "changes": {name: [before[name], getattr(agent, name)] for name in values},
            "architecture": copy.deepcopy(entry["architecture"]),
        }
        labels = (change["method"].partition(".")[2] for change in entry["architecture"])
        agent.mut = "+".join([*values, *labels]) or None
        agent.lineage = {**agent.lineage, "mutation": record}
