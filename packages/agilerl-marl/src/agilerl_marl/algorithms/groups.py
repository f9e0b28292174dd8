"""Groups of agents that share networks, and what those read.

A group's rows are its agents' batches, one after the other, so that one forward pass serves all.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from agilerl.modules import EvolvableLSTM
from agilerl.plugin_api import Observation, UsageError
from agilerl_marl.envs.spaces import expand_like, leaves, map_leaves
from agilerl_marl.envs.team import STATE, JointObservation, TeamSpec, prefix

_Value = TypeVar("_Value")


class Group(NamedTuple):
    name: str
    indices: tuple[int, ...]
    """Of its agents within the team."""
    agents: tuple[str, ...]
    identities: int = 0
    """The width of the one-hot vector that tells its networks which agent they serve, if any."""

    @property
    def runs(self) -> list[range]:
        """Its stretches of neighbours within the team, each of which is read in one piece."""
        grouped = itertools.groupby(enumerate(self.indices), lambda pair: pair[1] - pair[0])
        stretches = ([index for _, index in pairs] for _, pairs in grouped)
        return [range(indices[0], indices[-1] + 1) for indices in stretches]

    def network_name(self, role: str) -> str:
        """`role` is the network's name in the single-agent algorithm, and may be a target."""
        trained = role.removesuffix("_target")
        return f"{trained}_[{self.name}]{role[len(trained) :]}"

    def network(self, networks: object, role: str) -> Callable[..., Tensor]:
        """From the networks that a loss or a policy is given."""
        return getattr(networks, self.network_name(role))

    def for_agents(self, networks: object, role: str, *context: Tensor) -> Callable[..., Tensor]:
        """That network, for the group's rows. It is given each agent's identity, and any `context`
        [batch, width] that holds for them all.
        """
        network, size = self.network(networks, role), len(self.indices)

        def call(obs: Observation, **state: Tensor) -> Tensor:
            like, extras = next(leaves(obs)), [x.expand(size, -1, -1) for x in context]
            if self.identities:
                hot = torch.eye(size, device=like.device)[:, None]
                extras.insert(0, hot.expand(-1, len(like) // size, -1))
            return network(obs, torch.cat(extras, 2).flatten(0, 1), **state)

        return call if self.identities or context else network

    def observations(self, obs: JointObservation[Tensor]) -> Observation:
        """[agents * batch, ...]"""
        return concatenate([obs.agents[name] for name in self.agents])

    def rows(self, joint: Tensor, columns: Sequence[slice] | None = None) -> Tensor:
        """[agents * batch, ..., width] from [batch, ..., joint width], given every agent's
        `columns`. Without those each has one, and the result lacks the last axis.
        """

        def of(run: range) -> Tensor:
            if columns is None:
                return joint[..., run.start : run.stop].movedim(-1, 0).flatten(0, 1)
            own = joint[..., columns[run[0]].start : columns[run[-1]].stop]
            return own.unflatten(-1, (len(run), -1)).movedim(-2, 0).flatten(0, 1)

        return concatenate(list(map(of, self.runs)))


def as_agent(network: nn.Module, group: Group, place: int, context: nn.Module | None) -> nn.Module:
    """The same parameters, as a module that adds one agent's identity to what it is given.

    With a `context` network, it takes a pair of the agent's observation and a central view.
    """
    view, identity = copy.copy(network), (torch.arange(group.identities) == place).float()
    vars(view)["forward"] = functools.partial(_as_agent, network, identity, context)
    return view


def _as_agent(
    network: nn.Module,
    identity: Tensor,
    context: nn.Module | None,
    obs: Observation,
    **state: Tensor,
) -> Tensor:
    like = next(leaves(obs))
    extras = identity.to(like.device).expand(len(like), -1)
    if context is not None:
        own, everyone = obs
        return network(own, torch.cat([extras, context(everyone)], 1), **state)
    return network(obs, extras, **state)


def concatenate(parts: Sequence[_Value]) -> _Value:
    """Batches, which may be nested, one after the other."""
    return map_leaves(lambda *batches: torch.cat(batches), *parts) if len(parts) > 1 else parts[0]


def side_by_side(groups: Sequence[Group], rows: Iterable[Tensor]) -> Tensor:
    """[batch, joint width] in the team's order, from each group's [agents * batch, ...]."""
    pieces: dict[int, Tensor] = {}
    for group, joined in zip(groups, rows, strict=True):
        size, runs = len(group.indices), group.runs
        by_agent = joined.reshape(size, len(joined) // size, -1).split(list(map(len, runs)))
        pieces |= {
            r.start: x.transpose(0, 1).flatten(1) for r, x in zip(runs, by_agent, strict=True)
        }
    ordered = [pieces[start] for start in sorted(pieces)]
    return torch.cat(ordered, 1) if len(ordered) > 1 else ordered[0]


def central_view(obs: JointObservation[Tensor], present: Tensor) -> Observation:
    """Every agent's observation, or zeros where it is not `present`, and then any state."""
    seen = {
        name: map_leaves(lambda x, flags=flags: x * expand_like(flags, x), value)
        for (name, value), flags in zip(obs.agents.items(), present.unbind(1), strict=True)
    }
    return seen | ({STATE: obs[STATE]} if STATE in obs else {})


def memory_size(networks: Iterable[object]) -> int:
    """Of one agent's state in one of these networks. It is 0 if none is recurrent."""
    memories = (getattr(network, "memory", None) for network in networks)
    sizes = {memory.state_size for memory in memories if isinstance(memory, EvolvableLSTM)}
    if len(sizes) > 1:
        raise UsageError("Every agent needs the same size of memory. Give all one LSTM config.")
    return sum(sizes)


def make_groups(team: TeamSpec, share: bool, identify: bool) -> list[Group]:
    """Agents share if their prefix and spaces are the same. Any other is a group by itself."""
    kinds = [(team.observation_spaces[agent], team.action_spaces[agent]) for agent in team.ids]
    prefixes = list(map(prefix, team.names))
    last = dict(zip(prefixes, kinds, strict=True))
    mixed = {name for name, kind in zip(prefixes, kinds, strict=True) if kind != last[name]}
    members: dict[str, list[int]] = {}
    for index, (name, common) in enumerate(zip(team.names, prefixes, strict=True)):
        members.setdefault(common if share and common not in mixed else name, []).append(index)
    groups = []
    for name, indices in members.items():
        identities = len(indices) if identify and len(indices) > 1 else 0
        groups.append(
            Group(name, tuple(indices), tuple(team.names[i] for i in indices), identities)
        )
    return groups
