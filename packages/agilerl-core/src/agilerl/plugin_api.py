"""All that a plugin needs from the core. The hook records import no torch; the rest is lazy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agilerl._errors import UsageError, integer, number, refuse_unbuilt, refuse_unknown, truth
from agilerl.plugins._hooks import AlgorithmEntry, Entry, Option, hookimpl

if TYPE_CHECKING:
    from agilerl._storage import write_atomically
    from agilerl.algorithms.core._hyperparameter import Hyperparameter
    from agilerl.algorithms.core._off_policy import OffPolicyAlgorithm
    from agilerl.engine._learner import Phase
    from agilerl.training._generations import run_generations

__all__ = [
    "AlgorithmEntry",
    "Entry",
    "Hyperparameter",
    "OffPolicyAlgorithm",
    "Option",
    "Phase",
    "UsageError",
    "hookimpl",
    "integer",
    "number",
    "refuse_unbuilt",
    "refuse_unknown",
    "run_generations",
    "truth",
    "write_atomically",
]

_LAZY = {
    "Hyperparameter": "agilerl.algorithms.core._hyperparameter",
    "OffPolicyAlgorithm": "agilerl.algorithms.core._off_policy",
    "Phase": "agilerl.engine._learner",
    "run_generations": "agilerl.training._generations",
    "write_atomically": "agilerl._storage",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'agilerl.plugin_api' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
