"""What a group's networks read of an encoded joint observation.

A group's rows are its agents' batches, one after the other, so that one pass serves them all.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from agilerl_marl.algorithms.groups import Group
from agilerl_marl.envs.team import AGENTS
from agilerl_marl.envs.trees import by_row, mapped


def in_rows(parts: Iterable[Any]) -> Any:
    first, *rest = parts
    return mapped(lambda *each: torch.cat(each), first, *rest) if rest else first


def own_observations(group: Group, obs: Any) -> Any:
    return in_rows(obs[AGENTS][name] for name in group.agents)


def all_observations(obs: Any, there: Tensor) -> dict[str, Any]:
    """Each agent's, and zeros where it is not `there`, which is [batch, agents]."""
    return {
        name: mapped(lambda x, flags=flags: x * by_row(flags, x), own)
        for (name, own), flags in zip(obs[AGENTS].items(), there.unbind(1), strict=True)
    }


def by_agent(groups: Sequence[Group], rows: Iterable[Tensor]) -> list[Tensor]:
    """Each group's rows, taken apart again and in the team's order."""
    found = {
        place: own
        for group, joined in zip(groups, rows, strict=True)
        for place, own in zip(group.places, joined.chunk(len(group.places)), strict=True)
    }
    return [found[place] for place in range(len(found))]
