"""What AgileRL's scripts ask of a team, which the core's `refusals.MEMBERS` lends to ours."""

from abc import ABC

from agilerl.plugin_api import UnsupportedError, UsageError
from agilerl_marl.algorithms import base
from agilerl_marl.envs.spaces import AgentID


class MultiAgentRLAlgorithm(ABC):  # noqa: B024
    """For `isinstance`, and for annotations."""

    def __init_subclass__(cls) -> None:
        raise UnsupportedError(
            "A subclass of MultiAgentRLAlgorithm is not supported. Subclass MADDPG, IPPO or QMIX "
            "and replace its `phases`, or hold an RLAlgorithm of your own for each agent."
        )


MultiAgentRLAlgorithm.register(base.MultiAgentRLAlgorithm)  # type: ignore[type-abstract]


def get_group_id(self: base.MultiAgentRLAlgorithm, agent_id: AgentID) -> str:
    for name, agents in self.groups.items():
        if agent_id in agents:
            return name
    raise UsageError(f"{agent_id!r} is not among the agents {self.agent_ids}.")


def get_network_id(self: base.MultiAgentRLAlgorithm, agent_id: AgentID) -> AgentID:
    """`actors` has an entry for every agent, also where they share a network."""
    return agent_id


def has_grouped_agents(self: base.MultiAgentRLAlgorithm) -> bool:
    return len(self.groups) < self.n_agents


shared_agent_ids = property(lambda self: list(self.groups))
possible_observation_spaces = property(lambda self: self.observation_spaces)
possible_action_spaces = property(lambda self: self.action_spaces)
