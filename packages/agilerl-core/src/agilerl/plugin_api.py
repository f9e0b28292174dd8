"""All that a plugin needs from the core. The hook records import no torch; the rest is lazy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agilerl.data.tables.csv import read_csv
from agilerl.data.tables.table import TABLE_SUFFIXES, read_table
from agilerl.data.tables.text import read_text, suffix_of
from agilerl.envs.players import PLAYERS, Players
from agilerl.errors import (
    RunError,
    UsageError,
    integer,
    number,
    refuse_unbuilt,
    refuse_unknown,
    truth,
)
from agilerl.plugins.extras import import_extra
from agilerl.plugins.hooks import (
    API_VERSION,
    ON_POLICY,
    AlgorithmEntry,
    Entry,
    Option,
    TaskEntry,
    hookimpl,
)
from agilerl.redaction import without_secrets

if TYPE_CHECKING:
    from agilerl.algorithms.agent import RLAlgorithm
    from agilerl.algorithms.base import EvolvableAlgorithm
    from agilerl.algorithms.hyperparameter import AsTensors, ByRow, Hyperparameter
    from agilerl.algorithms.off_policy import OffPolicyAlgorithm
    from agilerl.algorithms.supervised import EngineAlgorithm
    from agilerl.batch import Batch, Observation, PolicyBatch, ReplayBatch, RolloutBatch
    from agilerl.compat.generations import ClassicCall, run_generations
    from agilerl.compat.vector_env import AfterReset
    from agilerl.distributed import Ranks
    from agilerl.engine.optim import Adam, Optimizer
    from agilerl.engine.phase import Critic, Network, Phase, Policy
    from agilerl.envs.make import gymnasium_task, resolve, wrappers_of
    from agilerl.envs.masks import flat_mask
    from agilerl.envs.processes import Workers
    from agilerl.envs.spaces import restore_space, space_state
    from agilerl.envs.vec import Step, VecEnv
    from agilerl.envs.vectorize import as_vec_env
    from agilerl.hpo.ranges import Choice, RLParameter
    from agilerl.networks.builder import Part
    from agilerl.networks.last_layer import last_layer
    from agilerl.storage import PathLike, write_atomically
    from agilerl.training.evaluation import play
    from agilerl.training.off_policy import OffPolicyPopulation
    from agilerl.training.on_policy import OnPolicyPopulation
    from agilerl.training.opponents import Opponents
    from agilerl.training.populations import EnginePopulation, EpisodicPopulation

__all__ = [
    "API_VERSION",
    "ON_POLICY",
    "PLAYERS",
    "TABLE_SUFFIXES",
    "Adam",
    "AfterReset",
    "AlgorithmEntry",
    "AsTensors",
    "Batch",
    "ByRow",
    "Choice",
    "ClassicCall",
    "Critic",
    "EngineAlgorithm",
    "EnginePopulation",
    "Entry",
    "EpisodicPopulation",
    "EvolvableAlgorithm",
    "Hyperparameter",
    "Network",
    "Observation",
    "OffPolicyAlgorithm",
    "OffPolicyPopulation",
    "OnPolicyPopulation",
    "Opponents",
    "Optimizer",
    "Option",
    "Part",
    "Phase",
    "Players",
    "Policy",
    "PolicyBatch",
    "RLAlgorithm",
    "RLParameter",
    "Ranks",
    "ReplayBatch",
    "RolloutBatch",
    "RunError",
    "Step",
    "TaskEntry",
    "UsageError",
    "VecEnv",
    "Workers",
    "as_vec_env",
    "flat_mask",
    "gymnasium_task",
    "hookimpl",
    "import_extra",
    "integer",
    "last_layer",
    "number",
    "play",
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
    "Adam": "engine.optim",
    "AfterReset": "compat.vector_env",
    "AsTensors": "algorithms.hyperparameter",
    "Batch": "batch",
    "ByRow": "algorithms.hyperparameter",
    "Choice": "hpo.ranges",
    "ClassicCall": "compat.generations",
    "Critic": "engine.phase",
    "EngineAlgorithm": "algorithms.supervised",
    "EnginePopulation": "training.populations",
    "EpisodicPopulation": "training.populations",
    "EvolvableAlgorithm": "algorithms.base",
    "Hyperparameter": "algorithms.hyperparameter",
    "Network": "engine.phase",
    "Observation": "batch",
    "OffPolicyAlgorithm": "algorithms.off_policy",
    "OffPolicyPopulation": "training.off_policy",
    "OnPolicyPopulation": "training.on_policy",
    "Opponents": "training.opponents",
    "Optimizer": "engine.optim",
    "Part": "networks.builder",
    "Phase": "engine.phase",
    "Policy": "engine.phase",
    "PolicyBatch": "batch",
    "RLAlgorithm": "algorithms.agent",
    "RLParameter": "hpo.ranges",
    "Ranks": "distributed",
    "ReplayBatch": "batch",
    "RolloutBatch": "batch",
    "Step": "envs.vec",
    "VecEnv": "envs.vec",
    "Workers": "envs.processes",
    "as_vec_env": "envs.vectorize",
    "flat_mask": "envs.masks",
    "gymnasium_task": "envs.make",
    "last_layer": "networks.last_layer",
    "play": "training.evaluation",
    "resolve": "envs.make",
    "restore_space": "envs.spaces",
    "run_generations": "compat.generations",
    "space_state": "envs.spaces",
    "wrappers_of": "envs.make",
    "write_atomically": "storage",
}


def read_agent(path: "PathLike") -> dict[str, Any]:
    """A saved agent's state. A damaged file is a `UsageError`."""
    from agilerl.storage import read

    return read(path, "agent")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'agilerl.plugin_api' has no attribute {name!r}")
    return getattr(import_module(f"agilerl.{_LAZY[name]}"), name)
