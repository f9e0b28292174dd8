"""Each side's champions so far, against whom the other sides are ranked."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agilerl.plugin_api import Array
from agilerl.protocols import State
from agilerl_marl.algorithms.base import ACTING_ROLES, MultiAgentRLAlgorithm
from agilerl_marl.envs.team import AGENTS
from agilerl_marl.opponents import Sides

_KEPT = 4


class Entry(NamedTuple):
    generation: int
    team: MultiAgentRLAlgorithm
    """Each of its sides is that of the member who played it best."""


class PastChampions:
    """The first, the latest, and some that are spread between them."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._latest: Entry | None = None
        """Of the ranking that is going on. It waits, so that all of that meets the same ones."""
        self._returns = np.zeros((0, 0, 0))

    @property
    def teams(self) -> list[MultiAgentRLAlgorithm]:
        return [entry.team for entry in self._entries]

    def begin_ranking(self) -> None:
        entries = self._entries = self._entries + ([self._latest] if self._latest else [])
        self._latest = None
        if len(entries) > _KEPT:
            gaps = [b.generation - a.generation for a, b in zip(entries, entries[2:], strict=False)]
            del entries[1 + gaps.index(min(gaps))]

    def note(
        self,
        generation: int,
        members: Sequence[MultiAgentRLAlgorithm],
        returns: Array,
        sides: Sides,
    ) -> None:
        """`returns` is [members, episodes, sides], and adds to the ranking's earlier episodes."""
        if self._latest and len(self._returns) == len(returns):
            returns = np.concatenate([self._returns, returns], 1)
        self._returns, team = returns, members[0].clone()
        for part in separable(team, sides):
            best = np.nan_to_num(returns[..., part].sum((1, 2)), nan=-np.inf).argmax()
            take_sides(team, members[best], [sides[i] for i in part])
        self._latest = Entry(generation, team)

    def state_dict(self) -> State:
        entries = self._entries + ([self._latest] if self._latest else [])
        saved = [[generation, team.state_dict()] for generation, team in entries]
        return {"teams": saved, "waits": self._latest is not None}

    def load_state_dict(self, state: State, like: MultiAgentRLAlgorithm) -> None:
        self._entries = [Entry(generation, like.clone()) for generation, _ in state["teams"]]
        for entry, (_, saved) in zip(self._entries, state["teams"], strict=True):
            entry.team.load_state_dict(saved)
        self._latest = self._entries.pop() if state["waits"] else None


def separable(team: MultiAgentRLAlgorithm, sides: Sides) -> list[list[int]]:
    """The sides that must come from one member: each alone, unless opponents share a policy."""
    side_of = {index: number for number, side in enumerate(sides) for index in side}
    if any(len({side_of[i] for i in group.indices}) > 1 for group in team.policy_groups):
        return [list(range(len(sides)))]
    return [[number] for number in range(len(sides))]


def take_sides(
    team: MultiAgentRLAlgorithm, source: MultiAgentRLAlgorithm, sides: Sequence[Sequence[int]]
) -> None:
    """These sides of `team` then act as those of `source` do."""
    agents = {index for side in sides for index in side}
    groups = [group for group in team.policy_groups if agents.issuperset(group.indices)]
    networks = [group.network_name(role) for group in groups for role in ACTING_ROLES]
    owners = [[AGENTS, team.players[index]] for index in agents]
    leaves = [path for path in team.encoding.leaves if json.loads(path)[:2] in owners]
    team.take_from(source, networks, leaves)
