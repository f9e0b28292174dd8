"""AgileRL's keywords and members for teams."""

import pytest
import torch
from gymnasium import spaces

from agilerl.algorithms import IPPO, MATD3
from agilerl.algorithms.core import MultiAgentRLAlgorithm
from agilerl.modules import EvolvableMLP, ModuleDict
from agilerl.networks import DeterministicActor
from agilerl.plugin_api import UnsupportedError
from agilerl.wrappers.agent import AsyncAgentsWrapper

BOX, IDS = spaces.Box(-1, 1, (2,)), ["red_0", "red_1", "blue_0"]
TEAM = [BOX] * 3, [BOX] * 3, IDS


@pytest.mark.parametrize("container", [list, lambda x: ModuleDict(dict(zip(IDS, x, strict=True)))])
def test_critics_are_listed_first_ones_first(container):
    actors = [DeterministicActor(BOX, BOX) for _ in IDS]
    critics = [[EvolvableMLP(12, 1, [2]) for _ in IDS] for _ in range(2)]
    team = MATD3(
        *TEAM, actor_networks=container(actors), critic_networks=list(map(container, critics))
    )
    x = torch.ones(1, 12)
    for role, given in zip(("critic_1", "critic_2"), critics, strict=True):
        assert [net(x) for net in team.networks_by_agent(role).values()] == [n(x) for n in given]
    assert team.actors["blue_0"].head.output.weight.equal(actors[2].head_net.output.weight)


def test_a_team_tells_its_groups_and_squashes_as_one():
    team = IPPO(*TEAM, net_config={"squash_output": True})
    assert [team.get_group_id(agent) for agent in IDS] == ["red", "red", "blue"]
    assert team.shared_agent_ids == ["red", "blue"] and team.has_grouped_agents()
    assert team.squash_output and AsyncAgentsWrapper(team) is team
    with pytest.raises(ValueError, match="for all its agents"):
        IPPO(*TEAM, net_config={"blue": {"squash_output": True}})


def test_the_base_of_teams_is_for_isinstance_alone():
    assert isinstance(IPPO(*TEAM), MultiAgentRLAlgorithm)
    with pytest.raises(UnsupportedError, match="Subclass MADDPG"):
        type("Own", (MultiAgentRLAlgorithm,), {})
