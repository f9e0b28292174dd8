"""What this plugin offers. Nothing heavy is imported until one of them is asked for."""

import re
import sys
from types import ModuleType

from agilerl.plugin_api import AlgorithmEntry, Entry, Option, TaskEntry, hookimpl

REQUIRES_API = 2
_OPTIONS = (
    Option(
        "aggregate",
        "environment.config.aggregate",
        "How the agents' returns make the score: mean or sum.",
        lasting=True,
    ),
    Option(
        "sides",
        "environment.config.team_sides",
        "Whose interests are opposed, as in red,blue; or one. By default the rewards tell.",
        data=True,
        lasting=True,
    ),
)
_PATHS = {
    "algorithms.maddpg": "algorithms.maddpg",
    "algorithms.matd3": "algorithms.maddpg",
    "algorithms.ippo": "algorithms.ippo",
    "algorithms.mappo": "algorithms.ippo",
    "algorithms.qmix": "algorithms.qmix",
    "algorithms.vdn": "algorithms.qmix",
    "algorithms.core.MultiAgentRLAlgorithm": "compat.members:MultiAgentRLAlgorithm",
    "algorithms.core.base.MultiAgentRLAlgorithm": "compat.members:MultiAgentRLAlgorithm",
    "components.MultiAgentReplayBuffer": "compat.replay:MultiAgentReplayBuffer",
    "components.multi_agent_replay_buffer": "compat.replay",
    "self_play": "self_play",
    "training.train_multi_agent_off_policy": "compat.training",
    "training.train_multi_agent_on_policy": "compat.training",
    "utils.utils.make_multi_agent_vect_envs": "compat.vector_env:make_multi_agent_vect_envs",
    "vector": "compat",
    "vector.pz_async_vec_env": "compat.vector_env",
}
_GAME = re.compile(r"selfplay:.+|(classic|butterfly|sisl|atari)/.+|(pettingzoo|mpe2)\..+")


@hookimpl
def agilerl_algorithms() -> list[AlgorithmEntry]:
    def entry(name: str, module: str, summary: str, population: str) -> AlgorithmEntry:
        return AlgorithmEntry(
            name,
            f"agilerl_marl.algorithms.{module}:{name}",
            summary=summary,
            options=_OPTIONS,
            task_loader="pettingzoo",
            population=f"agilerl_marl.population:{population}",
        )

    off_policy, on_policy = "OffPolicyTeams", "OnPolicyTeams"
    return [
        entry("MADDPG", "maddpg", "DDPG for several agents, with central critics", off_policy),
        entry("MATD3", "maddpg", "TD3 for several agents, with central critics", off_policy),
        entry("VDN", "qmix", "DQN for a team, whose value is the sum of its agents'", off_policy),
        entry("QMIX", "qmix", "VDN with a monotonic mixer in place of the sum", off_policy),
        entry("IPPO", "ippo", "PPO for each of several agents", on_policy),
        entry("MAPPO", "ippo", "IPPO whose critics see what every agent does", on_policy),
    ]


@hookimpl
def agilerl_task_loaders() -> list[Entry]:
    return [
        Entry("pettingzoo", "agilerl_marl.envs.tasks:load_team_task"),
        TaskEntry(
            "self-play",
            "agilerl_marl.self_play.game:load_task",
            claims=_is_game,
            population="agilerl_marl.self_play.population:SelfPlayPopulation",
        ),
    ]


@hookimpl
def agilerl_import_paths() -> list[Entry]:
    return [Entry(f"agilerl.{path}", f"agilerl_marl.{target}") for path, target in _PATHS.items()]


def _is_game(task: object) -> bool:
    """By names alone, so that a Gymnasium task is neither made nor slowed by an import."""
    if isinstance(task, str):
        taken = getattr(sys.modules.get("gymnasium"), "registry", ())
        return bool(_GAME.fullmatch(task)) and task not in taken
    if isinstance(task, ModuleType):
        return hasattr(task, "env")
    kinds = task.__mro__ if isinstance(task, type) else (task, *type(task).__mro__)
    homes = (str(getattr(kind, "__module__", "")) for kind in kinds)
    return any(home.startswith(("pettingzoo.", "agilerl_marl.self_play.")) for home in homes)
