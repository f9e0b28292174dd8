"""One file for each algorithm. Every installed one, a plugin's too, is importable from here."""

from typing import TYPE_CHECKING, Any

from agilerl.plugins._extras import ALGORITHM_EXTRAS
from agilerl.plugins._registry import registry

if TYPE_CHECKING:
    from agilerl.algorithms.dqn import DQN

__all__ = ["DQN"]


def __getattr__(name: str) -> Any:
    entries = registry().entries("algorithm")
    if name in ALGORITHM_EXTRAS or any(name in (e.name, *e.aliases) for _, e in entries):
        return registry().load("algorithm", name)
    raise AttributeError(f"module 'agilerl.algorithms' has no attribute {name!r}")
