"""Which networks of a saved agent another can start from."""

from typing import TYPE_CHECKING

from agilerl.algorithms.hyperparameter import declared, saved_values
from agilerl.envs.encoding import Encoding
from agilerl.envs.spaces import restore_space
from agilerl.errors import UsageError
from agilerl.protocols import State

if TYPE_CHECKING:
    from agilerl.algorithms.agent import RLAlgorithm

_OF_THE_INPUTS = ("standardise", "recurrent")


def usable_networks(agent: "RLAlgorithm", state: State, source: type["RLAlgorithm"]) -> list[str]:
    """Their names, with those of their targets. An agent that does not fit is refused."""
    observed, actions = (restore_space(state[k]) for k in ("observation_space", "action_space"))
    encoding = Encoding(observed, agent.normalize_images, agent.encoding.arrange)
    if (encoding.signature, actions) != (agent.encoding.signature, agent.action_space):
        raise UsageError(
            f"The agent to start from has observations {observed} and actions {actions}, but the "
            f"task has {agent.observation_space} and {agent.action_space}. (An agent that "
            "learns without a task takes its actions from environment.actions.)"
        )
    if state["own_networks"] != agent.learner.own_networks:
        advice = "Pass it again" if state["own_networks"] else "Leave actor_network out"
        has = "an actor_network of your own" if state["own_networks"] else "its own networks"
        raise UsageError(f"The agent to start from has {has}. {advice}.")

    saved, own = saved_values(source, state), agent.hyperparameters()
    is_alike = source.algo == agent.algo
    if not is_alike:
        theirs, ours = source.network_roles(saved), agent.network_roles(own)
        shared = [name for name, role in ours.items() if theirs.get(name) == role]
        if "actor" not in shared:
            raise UsageError(
                f"A {agent.algo} cannot start from a {source.algo}, since their actors' outputs "
                "mean different things."
            )
    specs = declared(type(agent))
    for name in (k for k, spec in specs.items() if spec.fixed) if is_alike else _OF_THE_INPUTS:
        before = saved.get(name, specs[name].default if is_alike else False)
        if before != own.get(name, False):
            raise UsageError(
                f"The agent to start from was built with {name}={before}, which cannot change."
            )
    return [n for n in state["networks"] if is_alike or source.role_of(n) in shared]
