"""All that a plugin needs from the core. A name is imported on first use: hooks need no torch."""

# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agilerl.algorithms.agent import RLAlgorithm
    from agilerl.algorithms.base import EvolvableAlgorithm
    from agilerl.algorithms.hyperparameter import AsTensors, ByRow, Hyperparameter
    from agilerl.algorithms.off_policy import OffPolicyAlgorithm
    from agilerl.algorithms.supervised import EngineAlgorithm
    from agilerl.batch import Batch, Observation, PolicyBatch, ReplayBatch, RolloutBatch
    from agilerl.compat.final_obs import AfterReset
    from agilerl.compat.generations import ClassicCall, run_generations
    from agilerl.data.replay import ReplayStorage
    from agilerl.data.tables import TABLE_SUFFIXES, read_csv, read_table, read_text, suffix_of
    from agilerl.distributed import Ranks
    from agilerl.engine.inference import ActionFunction
    from agilerl.engine.optim import Adam, Optimizer
    from agilerl.engine.phase import Critic, Loss, Network, Phase, Policy
    from agilerl.envs.make import gymnasium_task, resolve, wrappers_of
    from agilerl.envs.masks import flat_mask
    from agilerl.envs.players import PLAYERS, Players
    from agilerl.envs.spaces import Array, Space, empty_actions, restore_space, space_state
    from agilerl.envs.subprocess import Workers
    from agilerl.envs.vec import Step, VecEnv
    from agilerl.envs.vectorize import as_vec_env
    from agilerl.errors import (
        RunError,
        UsageError,
        integer,
        number,
        refuse_unbuilt,
        refuse_unknown,
        truth,
    )
    from agilerl.hpo.ranges import Choice, RLParameter
    from agilerl.networks.builder import Part
    from agilerl.networks.last_layer import last_layer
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
    from agilerl.protocols import State
    from agilerl.redaction import without_secrets
    from agilerl.storage import PathLike, write_atomically
    from agilerl.training.evaluation import Episode, Evaluator, Lineup
    from agilerl.training.off_policy import OffPolicyPopulation
    from agilerl.training.on_policy import OnPolicyPopulation
    from agilerl.training.populations import EnginePopulation, EpisodicPopulation

_MODULES = {
    "algorithms.agent": "RLAlgorithm",
    "algorithms.base": "EvolvableAlgorithm",
    "algorithms.hyperparameter": "AsTensors ByRow Hyperparameter",
    "algorithms.off_policy": "OffPolicyAlgorithm",
    "algorithms.supervised": "EngineAlgorithm",
    "batch": "Batch Observation PolicyBatch ReplayBatch RolloutBatch",
    "compat.final_obs": "AfterReset",
    "compat.generations": "ClassicCall run_generations",
    "data.replay": "ReplayStorage",
    "data.tables": "TABLE_SUFFIXES read_csv read_table read_text suffix_of",
    "distributed": "Ranks",
    "engine.inference": "ActionFunction",
    "engine.optim": "Adam Optimizer",
    "engine.phase": "Critic Loss Network Phase Policy",
    "envs.make": "gymnasium_task resolve wrappers_of",
    "envs.masks": "flat_mask",
    "envs.players": "PLAYERS Players",
    "envs.spaces": "Array Space empty_actions restore_space space_state",
    "envs.subprocess": "Workers",
    "envs.vec": "Step VecEnv",
    "envs.vectorize": "as_vec_env",
    "errors": "RunError UsageError integer number refuse_unbuilt refuse_unknown truth",
    "hpo.ranges": "Choice RLParameter",
    "networks.builder": "Part",
    "networks.last_layer": "last_layer",
    "plugins.extras": "import_extra",
    "plugins.hooks": "API_VERSION AlgorithmEntry Entry ON_POLICY Option TaskEntry hookimpl",
    "redaction": "without_secrets",
    "storage": "write_atomically",
    "training.evaluation": "Episode Evaluator Lineup",
    "training.off_policy": "OffPolicyPopulation",
    "training.on_policy": "OnPolicyPopulation",
    "training.populations": "EnginePopulation EpisodicPopulation",
}
_HOMES = {name: f"agilerl.{home}" for home, names in _MODULES.items() for name in names.split()}


def read_agent(path: "PathLike") -> "State":
    """A saved agent's state. A damaged file is a `UsageError`."""
    return import_module("agilerl.storage").read(path, "agent")


if not TYPE_CHECKING:  # so that a type checker reads the imports above, and reports a wrong name
    __all__ = sorted([*_HOMES, "read_agent"])

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'agilerl.plugin_api' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
