"""One file for each algorithm. Every installed one, a plugin's too, is importable from here."""

from typing import TYPE_CHECKING

from agilerl.plugins.extras import ALGORITHM_EXTRAS
from agilerl.plugins.registry import registry

if TYPE_CHECKING:
    from agilerl.algorithms.bc import BC
    from agilerl.algorithms.continuous_cql import ContinuousCQL
    from agilerl.algorithms.cqn import CQL, CQN
    from agilerl.algorithms.ddpg import DDPG
    from agilerl.algorithms.dqn import DQN
    from agilerl.algorithms.dqn_rainbow import RainbowDQN
    from agilerl.algorithms.iql import IQL
    from agilerl.algorithms.ppo import PPO
    from agilerl.algorithms.sac import SAC
    from agilerl.algorithms.td3 import TD3
    from agilerl.algorithms.td3_bc import TD3BC

__all__ = [
    "BC",
    "CQL",
    "CQN",
    "DDPG",
    "DQN",
    "IQL",
    "PPO",
    "SAC",
    "TD3",
    "TD3BC",
    "ContinuousCQL",
    "RainbowDQN",
]


def __getattr__(name: str) -> type:
    entries = registry().entries("algorithm")
    if name in ALGORITHM_EXTRAS or any(name in (e.name, *e.aliases) for _, e in entries):
        return registry().load("algorithm", name)
    raise AttributeError(f"module 'agilerl.algorithms' has no attribute {name!r}")
