"""All that a plugin needs from the core. The hook records import no torch; the rest is lazy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agilerl._errors import (
    RunError,
    UsageError,
    integer,
    number,
    refuse_unbuilt,
    refuse_unknown,
    truth,
)
from agilerl._files._csv import read_csv
from agilerl._files._table import TABLE_SUFFIXES, read_table
from agilerl._files._text import read_text, suffix_of
from agilerl._secrets import without_secrets
from agilerl.envs._players import PLAYERS, Players
from agilerl.plugins._extras import import_extra
from agilerl.plugins._hooks import (
    API_VERSION,
    ON_POLICY,
    AlgorithmEntry,
    Entry,
    Option,
    TaskEntry,
    hookimpl,
)

if TYPE_CHECKING:
    from agilerl._ranks import Ranks
    from agilerl._storage import PathLike, write_atomically
    from agilerl.algorithms.core._engined import EngineAlgorithm
    from agilerl.algorithms.core._hyperparameter import Hyperparameter
    from agilerl.algorithms.core._lineup import Lineup
    from agilerl.algorithms.core._off_policy import OffPolicyAlgorithm
    from agilerl.engine._learner import Phase, Policy
    from agilerl.envs._after_reset import AfterReset
    from agilerl.envs._given import as_lanes
    from agilerl.envs._lanes import Lanes, Step
    from agilerl.envs._masks import flat_mask
    from agilerl.envs._spaces import restore_space, space_state
    from agilerl.envs._tasks import gymnasium_task, resolve, wrappers_of
    from agilerl.envs._workers import Workers
    from agilerl.networks._builder import Part
    from agilerl.networks._last_layer import last_layer
    from agilerl.training._classic import ClassicCall
    from agilerl.training._engined import EnginePopulation
    from agilerl.training._episodic import EpisodicPopulation
    from agilerl.training._generations import run_generations
    from agilerl.training._off_policy import OffPolicyPopulation
    from agilerl.training._on_policy import OnPolicyPopulation

__all__ = [
    "API_VERSION",
    "ON_POLICY",
    "PLAYERS",
    "TABLE_SUFFIXES",
    "AfterReset",
    "AlgorithmEntry",
    "ClassicCall",
    "EngineAlgorithm",
    "EnginePopulation",
    "Entry",
    "EpisodicPopulation",
    "Hyperparameter",
    "Lanes",
    "Lineup",
    "OffPolicyAlgorithm",
    "OffPolicyPopulation",
    "OnPolicyPopulation",
    "Option",
    "Part",
    "Phase",
    "Players",
    "Policy",
    "Ranks",
    "RunError",
    "Step",
    "TaskEntry",
    "UsageError",
    "Workers",
    "as_lanes",
    "flat_mask",
    "gymnasium_task",
    "hookimpl",
    "import_extra",
    "integer",
    "last_layer",
    "number",
    "read_agent",
    "read_csv",
    "read_table",
    "read_text",
    "refuse_unbuilt",
    "refuse_unknown",
    "resolve",
    "restore_space",
    "run_generations",
    "space_state",
    "suffix_of",
    "truth",
    "without_secrets",
    "wrappers_of",
    "write_atomically",
]

_LAZY = {
    "AfterReset": "envs._after_reset",
    "ClassicCall": "training._classic",
    "EngineAlgorithm": "algorithms.core._engined",
    "EnginePopulation": "training._engined",
    "EpisodicPopulation": "training._episodic",
    "Hyperparameter": "algorithms.core._hyperparameter",
    "Lanes": "envs._lanes",
    "Lineup": "algorithms.core._lineup",
    "OffPolicyAlgorithm": "algorithms.core._off_policy",
    "OffPolicyPopulation": "training._off_policy",
    "OnPolicyPopulation": "training._on_policy",
    "Part": "networks._builder",
    "Phase": "engine._learner",
    "Policy": "engine._learner",
    "Ranks": "_ranks",
    "Step": "envs._lanes",
    "Workers": "envs._workers",
    "as_lanes": "envs._given",
    "flat_mask": "envs._masks",
    "gymnasium_task": "envs._tasks",
    "last_layer": "networks._last_layer",
    "resolve": "envs._tasks",
    "restore_space": "envs._spaces",
    "run_generations": "training._generations",
    "space_state": "envs._spaces",
    "wrappers_of": "envs._tasks",
    "write_atomically": "_storage",
}


def read_agent(path: "PathLike") -> dict[str, Any]:
    """A saved agent's state. A damaged file is a `UsageError`."""
    from agilerl._storage import read

    return read(path, "agent")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'agilerl.plugin_api' has no attribute {name!r}")
    return getattr(import_module(f"agilerl.{_LAZY[name]}"), name)
