"""All that a plugin needs from the core. A name is imported on first use: hooks need no torch."""

# ruff: noqa: I001

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agilerl.algorithms.agent import RLAlgorithm as RLAlgorithm
    from agilerl.algorithms.base import EvolvableAlgorithm as EvolvableAlgorithm
    from agilerl.algorithms.dqn import epsilon_greedy as epsilon_greedy
    from agilerl.algorithms.hyperparameter import (
        AsTensors as AsTensors,
        ByRow as ByRow,
        Hyperparameter as Hyperparameter,
    )
    from agilerl.algorithms.off_policy import OffPolicyAlgorithm as OffPolicyAlgorithm
    from agilerl.algorithms.recipes import (
        Problem as Problem,
        Recipe as Recipe,
        network_for as network_for,
    )
    from agilerl.algorithms.rollout import RolloutAlgorithm as RolloutAlgorithm
    from agilerl.algorithms.supervised import EngineAlgorithm as EngineAlgorithm
    from agilerl.batch import (
        Batch as Batch,
        Observation as Observation,
        PolicyBatch as PolicyBatch,
        ReplayBatch as ReplayBatch,
        RolloutBatch as RolloutBatch,
        SequenceBatch as SequenceBatch,
    )
    from agilerl.compat.final_obs import AfterReset as AfterReset
    from agilerl.compat.generations import (
        ClassicCall as ClassicCall,
        run_generations as run_generations,
    )
    from agilerl.data.replay import ReplayStorage as ReplayStorage
    from agilerl.data.rollout import Rollout as Rollout
    from agilerl.data.tables import (
        TABLE_SUFFIXES as TABLE_SUFFIXES,
        read_csv as read_csv,
        read_table as read_table,
        read_text as read_text,
        suffix_of as suffix_of,
    )
    from agilerl.devices import (
        gpu as gpu,
        total_memory as total_memory,
        widest_float as widest_float,
    )
    from agilerl.distributed import Ranks as Ranks, Shard as Shard
    from agilerl.engine.inference import (
        ActionFunction as ActionFunction,
        Forward as Forward,
        infer as infer,
    )
    from agilerl.engine.optim import Adam as Adam, Optimizer as Optimizer
    from agilerl.engine.phase import (
        Critic as Critic,
        Loss as Loss,
        Network as Network,
        Phase as Phase,
        Policy as Policy,
    )
    from agilerl.envs.make import (
        gymnasium_task as gymnasium_task,
        resolve as resolve,
        wrappers_of as wrappers_of,
    )
    from agilerl.envs.masks import flat_mask as flat_mask
    from agilerl.envs.players import PLAYERS as PLAYERS, Players as Players
    from agilerl.envs.spaces import (
        Array as Array,
        Space as Space,
        empty_actions as empty_actions,
        restore_space as restore_space,
        space_state as space_state,
    )
    from agilerl.envs.workers import Workers as Workers
    from agilerl.envs.vec import Step as Step, VecEnv as VecEnv
    from agilerl.envs.vectorize import as_vec_env as as_vec_env
    from agilerl.envs.wrappers import EnvProperties as EnvProperties
    from agilerl.errors import (
        NotFoundError as NotFoundError,
        RunError as RunError,
        UsageError as UsageError,
        integer as integer,
        number as number,
        refuse_unbuilt as refuse_unbuilt,
        refuse_unknown as refuse_unknown,
        truth as truth,
    )
    from agilerl.hpo.ranges import (
        Choice as Choice,
        RLParameter as RLParameter,
        Wide as Wide,
        range_state as range_state,
    )
    from agilerl.limits import cores as cores
    from agilerl.networks.builder import Part as Part
    from agilerl.networks.last_layer import last_layer as last_layer
    from agilerl.plugins.extras import import_extra as import_extra
    from agilerl.plugins.hooks import (
        API_VERSION as API_VERSION,
        ON_POLICY as ON_POLICY,
        AlgorithmEntry as AlgorithmEntry,
        Entry as Entry,
        Option as Option,
        TaskEntry as TaskEntry,
        hookimpl as hookimpl,
    )
    from agilerl.plugins.translation import (
        HasAgileRLMembers as HasAgileRLMembers,
        UnsupportedError as UnsupportedError,
        translated as translated,
    )
    from agilerl.protocols import State
    from agilerl.redaction import without_secrets as without_secrets
    from agilerl.storage import PathLike, write_atomically as write_atomically
    from agilerl.training.evaluation import (
        Episode as Episode,
        Evaluator as Evaluator,
        Lineup as Lineup,
    )
    from agilerl.training.off_policy import OffPolicyPopulation as OffPolicyPopulation
    from agilerl.training.on_policy import OnPolicyPopulation as OnPolicyPopulation
    from agilerl.training.populations import (
        EnginePopulation as EnginePopulation,
        EpisodicPopulation as EpisodicPopulation,
    )

_MODULES = {
    "algorithms.agent": "RLAlgorithm",
    "algorithms.base": "EvolvableAlgorithm",
    "algorithms.dqn": "epsilon_greedy",
    "algorithms.hyperparameter": "AsTensors ByRow Hyperparameter",
    "algorithms.off_policy": "OffPolicyAlgorithm",
    "algorithms.recipes": "Problem Recipe network_for",
    "algorithms.rollout": "RolloutAlgorithm",
    "algorithms.supervised": "EngineAlgorithm",
    "batch": "Batch Observation PolicyBatch ReplayBatch RolloutBatch SequenceBatch",
    "compat.final_obs": "AfterReset",
    "compat.generations": "ClassicCall run_generations",
    "data.replay": "ReplayStorage",
    "data.rollout": "Rollout",
    "data.tables": "TABLE_SUFFIXES read_csv read_table read_text suffix_of",
    "devices": "gpu total_memory widest_float",
    "distributed": "Ranks Shard",
    "engine.inference": "ActionFunction Forward infer",
    "engine.optim": "Adam Optimizer",
    "engine.phase": "Critic Loss Network Phase Policy",
    "envs.make": "gymnasium_task resolve wrappers_of",
    "envs.masks": "flat_mask",
    "envs.players": "PLAYERS Players",
    "envs.spaces": "Array Space empty_actions restore_space space_state",
    "envs.workers": "Workers",
    "envs.vec": "Step VecEnv",
    "envs.vectorize": "as_vec_env",
    "envs.wrappers": "EnvProperties",
    "errors": "NotFoundError RunError UsageError integer number refuse_unbuilt refuse_unknown "
    "truth",
    "hpo.ranges": "Choice RLParameter Wide range_state",
    "limits": "cores",
    "networks.builder": "Part",
    "networks.last_layer": "last_layer",
    "plugins.extras": "import_extra",
    "plugins.hooks": "API_VERSION AlgorithmEntry Entry ON_POLICY Option TaskEntry hookimpl",
    "plugins.translation": "HasAgileRLMembers UnsupportedError translated",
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
