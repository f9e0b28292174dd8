"""One file for each algorithm. Every installed one, a plugin's too, is importable from here."""

from typing import TYPE_CHECKING

from agilerl.plugins.extras import ALGORITHM_EXTRAS
from agilerl.plugins.registry import registry

if TYPE_CHECKING:
    from agilerl.algorithms.cqn import CQL, CQN
    from agilerl.algorithms.ddpg import DDPG
    from agilerl.algorithms.dqn import DQN
    from agilerl.algorithms.dqn_rainbow import RainbowDQN
    from agilerl.algorithms.ppo import PPO
    from agilerl.algorithms.sac import SAC
    from agilerl.algorithms.td3 import TD3

__all__ = ["CQL", "CQN", "DDPG", "DQN", "PPO", "SAC", "TD3", "RainbowDQN"]


def __getattr__(name: str) -> type:
    entries = registry().entries("algorithm")
    if name in ALGORITHM_EXTRAS or any(name in (e.name, *e.aliases) for _, e in entries):
        return registry().load("algorithm", name)
    raise AttributeError(f"module 'agilerl.algorithms' has no attribute {name!r}")
