"""Which agents share networks, and what the user has said about each group's."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from agilerl.modules import EvolvableCNN, EvolvableLSTM, EvolvableMLP
from agilerl.plugin_api import UsageError, refuse_unknown
from agilerl_marl.envs.team import Team, prefix

_SECTIONS = ("encoder_config", "head_config", "encoder_cls")


class Group(NamedTuple):
    name: str
    places: tuple[int, ...]
    agents: tuple[str, ...]

    def network(self, role: str) -> str:
        """The name of its network in this role, which may be a target."""
        trained = role.removesuffix("_target")
        return f"{trained}_[{self.name}]{role[len(trained) :]}"


def make_groups(team: Team, share: bool) -> list[Group]:
    """Agents share if their prefix and spaces are the same. Others go by their own name."""
    kinds = [(team.observation_spaces[agent], team.action_spaces[agent]) for agent in team.ids]
    groups: dict[str, list[int]] = {}
    for place, name in enumerate(team.names):
        kin = [i for i, other in enumerate(team.names) if prefix(other) == prefix(name)]
        alike = share and all(kinds[i] == kinds[place] for i in kin)
        groups.setdefault(prefix(name) if alike else name, []).append(place)
    return [
        Group(name, tuple(places), tuple(team.names[i] for i in places))
        for name, places in groups.items()
    ]


def configs(net_config: Any, team: Team, groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Each group's `net_config`. An entry for an agent or a prefix overrides the common keys.

    The common `encoder_cls` may itself be a dict by agent or prefix.
    """
    if not isinstance(net_config, Mapping | None):
        raise UsageError(f"net_config must be a mapping of settings, not {net_config!r}.")
    known = {_key(spelling) for name in team.names for spelling in (name, prefix(name))}
    own = {_key(k): v for k, v in (net_config or {}).items() if _key(k) in known}
    common = {k: v for k, v in (net_config or {}).items() if _key(k) not in known}
    for name, config in own.items():
        if not isinstance(config, Mapping):
            raise UsageError(f"{name}'s net_config must be a mapping of settings, not {config!r}.")
    sections = (k for k, v in common.items() if isinstance(v, Mapping))
    refuse_unknown("agent or section in net_config", sections, [*_SECTIONS, *known])
    classes = {}
    if isinstance(common.get("encoder_cls"), Mapping):
        classes = {_key(name): kind for name, kind in common.pop("encoder_cls").items()}
        refuse_unknown("agent in encoder_cls", classes, known)

    def merged(group: Group) -> dict[str, Any]:
        given = {"encoder_cls": _entry("encoder_cls", classes, group)}
        given |= _entry("net_config", own, group) or {}
        return common | {k: v for k, v in given.items() if v is not None}

    return list(map(merged, groups))


def encoders_again(saved: Mapping[str, Any], given: Any) -> tuple[dict[str, Any], Any]:
    """A saved `net_config` without its agents' `encoder_cls`, and `given` for those who had one."""
    common = saved.get("encoder_cls")
    owners = [k for k, v in saved.items() if isinstance(v, Mapping) and "encoder_cls" in v]
    rest = {k: {i: v for i, v in saved[k].items() if i != "encoder_cls"} for k in owners}
    owners += list(common) if isinstance(common, Mapping) else []
    for_all = "encoder_cls" in saved and not isinstance(common, Mapping)
    as_given = for_all or isinstance(given, Mapping)
    return {**saved, **rest}, given if as_given else dict.fromkeys(owners, given)


def modules(keyword: str, given: Any, team: Team, groups: Sequence[Group]) -> list[Any]:
    """Each group's own network, from one for all, a list by agent, or a dict by agent or prefix."""
    if isinstance(given, list | tuple | nn.ModuleList):
        names = team.names if len(given) == len(team.names) else [group.name for group in groups]
        if len(given) != len(names):
            raise UsageError(f"{keyword} lists {len(given)} networks for {list(team.names)}.")
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, Mapping | nn.ModuleDict):
        return [given] * len(groups)
    own = {_key(name): network for name, network in given.items()}
    refuse_unknown(f"agent in {keyword}", own, map(_key, (*team.names, *map(prefix, team.names))))
    found = [_entry(keyword, own, group) for group in groups]
    for group, network in zip(groups, found, strict=True):
        if network is None:
            raise UsageError(f"{keyword} has none for {group.name}. Give one for every agent.")
    return found


def central(config: Mapping[str, Any]) -> dict[str, Any]:
    """A group's `net_config`, for a critic that reads every agent's observation."""
    encoder = config.get("encoder_config") or {}
    memory = {key: encoder[key] for key in encoder if key in _only(EvolvableLSTM)}
    if config.get("encoder_cls"):  # it was made for one observation
        encoder = memory
    elif _only(EvolvableCNN) & set(encoder):
        encoder = memory | {"cnn_config": {k: v for k, v in encoder.items() if k not in memory}}
    rest = {k: v for k, v in config.items() if k not in ("encoder_cls", "encoder_config")}
    return rest | ({"encoder_config": encoder} if encoder else {})


def _only(kind: type) -> set[str]:
    return set(inspect.signature(kind).parameters) - set(inspect.signature(EvolvableMLP).parameters)


def _key(name: object) -> str:
    """As a manifest spells it."""
    return re.sub(r"[\s-]+", "_", str(name).strip()).lower()


def _entry(keyword: str, own: Mapping[str, Any], group: Group) -> Any:
    first, *rest = (own.get(_key(name), own.get(_key(prefix(name)))) for name in group.agents)
    if any(other != first for other in rest):
        raise UsageError(
            f"{', '.join(group.agents)} share a policy, but {keyword} differs between them. Give "
            f"one for {group.name!r}, or set share_policies to false."
        )
    return first
