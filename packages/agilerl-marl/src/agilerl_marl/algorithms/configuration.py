"""The user's `net_config` and networks, for each group of agents."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from agilerl.modules import EvolvableCNN, EvolvableLSTM, EvolvableMLP
from agilerl.plugin_api import UsageError, refuse_unknown
from agilerl.protocols import State
from agilerl_marl.algorithms.groups import Group
from agilerl_marl.envs.spaces import AgentID
from agilerl_marl.envs.team import TeamSpec, prefix

_SECTIONS = ("encoder_config", "head_config", "encoder_cls")


_Value = TypeVar("_Value")
UserNetworks = (
    nn.Module | list[nn.Module] | tuple[nn.Module, ...] | Mapping[AgentID, nn.Module] | None
)
"""One network for all, a list by agent, or a dict by agent or prefix."""


def configs_by_group(
    net_config: object, team: TeamSpec, groups: Sequence[Group]
) -> list[dict[str, object]]:
    """Each group's `net_config`. An entry for an agent or a prefix overrides the common keys.

    The common `encoder_cls` may itself be a dict by agent or prefix.
    """
    if not isinstance(net_config, Mapping | None):
        raise UsageError(f"net_config must be a mapping of settings, not {net_config!r}.")
    known = {_key(spelling) for name in team.names for spelling in (name, prefix(name))}
    by_key = {_key(k): v for k, v in (net_config or {}).items() if _key(k) in known}
    common = {k: v for k, v in (net_config or {}).items() if _key(k) not in known}
    for name, config in by_key.items():
        if not isinstance(config, Mapping):
            raise UsageError(f"{name}'s net_config must be a mapping of settings, not {config!r}.")
    sections = (k for k, v in common.items() if isinstance(v, Mapping))
    refuse_unknown("agent or section in net_config", sections, [*_SECTIONS, *known])
    classes = {}
    if isinstance(common.get("encoder_cls"), Mapping):
        classes = {_key(name): kind for name, kind in common.pop("encoder_cls").items()}
        refuse_unknown("agent in encoder_cls", classes, known)

    def merged(group: Group) -> dict[str, object]:
        given = {"encoder_cls": _group_entry("encoder_cls", classes, group)}
        given |= _group_entry("net_config", by_key, group) or {}
        return common | {k: v for k, v in given.items() if v is not None}

    return list(map(merged, groups))


def restore_encoders(saved: State, given: object) -> tuple[State, object]:
    """A saved `net_config` without its agents' `encoder_cls`, and `given` for those who had one."""
    common = saved.get("encoder_cls")
    owners = [k for k, v in saved.items() if isinstance(v, Mapping) and "encoder_cls" in v]
    rest = {k: {i: v for i, v in saved[k].items() if i != "encoder_cls"} for k in owners}
    owners += list(common) if isinstance(common, Mapping) else []
    for_all = "encoder_cls" in saved and not isinstance(common, Mapping)
    as_given = for_all or isinstance(given, Mapping)
    return {**saved, **rest}, given if as_given else dict.fromkeys(owners, given)


def networks_by_group(
    keyword: str, given: UserNetworks, team: TeamSpec, groups: Sequence[Group]
) -> list[nn.Module | None]:
    """`keyword` is the one under which the user gave them."""
    if isinstance(given, list | tuple | nn.ModuleList):
        names = team.names if len(given) == len(team.names) else [group.name for group in groups]
        if len(given) != len(names):
            raise UsageError(f"{keyword} lists {len(given)} networks for {list(team.names)}.")
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, Mapping | nn.ModuleDict):
        return [given] * len(groups)
    by_key = {_key(name): network for name, network in given.items()}
    refuse_unknown(
        f"agent in {keyword}", by_key, map(_key, (*team.names, *map(prefix, team.names)))
    )
    found = [_group_entry(keyword, by_key, group) for group in groups]
    for group, network in zip(groups, found, strict=True):
        if network is None:
            raise UsageError(f"{keyword} has none for {group.name}. Give one for every agent.")
    return found


def central_config(config: Mapping[str, Any], has_memory: bool) -> dict[str, object]:
    """A group's `net_config`, for a network that reads every agent's observation."""
    given, of_lstm = config.get("encoder_config") or {}, _special_keys(EvolvableLSTM)
    encoder = {key: value for key, value in given.items() if key not in of_lstm}
    if config.get("encoder_cls"):  # it was made for one observation
        encoder = {}
    elif _special_keys(EvolvableCNN) & set(encoder):
        encoder = {"cnn_config": encoder}
    encoder |= {key: value for key, value in given.items() if key in of_lstm and has_memory}
    dropped = ["encoder_cls", "encoder_config", *["recurrent"] * (not has_memory)]
    rest = {key: value for key, value in config.items() if key not in dropped}
    return rest | ({"encoder_config": encoder} if encoder else {})


def _special_keys(kind: type) -> set[str]:
    """The settings that this block has and an MLP lacks."""
    return set(inspect.signature(kind).parameters) - set(inspect.signature(EvolvableMLP).parameters)


def _key(name: object) -> str:
    """As a manifest spells it."""
    return re.sub(r"[\s-]+", "_", str(name).strip()).lower()


def _group_entry(keyword: str, by_key: Mapping[str, _Value], group: Group) -> _Value | None:
    first, *rest = (by_key.get(_key(name), by_key.get(_key(prefix(name)))) for name in group.agents)
    if any(other != first for other in rest):
        raise UsageError(
            f"{', '.join(group.agents)} share a policy, but {keyword} differs between them. Give "
            f"one for {group.name!r}, or set share_policies to false."
        )
    return first
