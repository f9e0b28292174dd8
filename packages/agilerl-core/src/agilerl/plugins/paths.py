"""Import paths under `agilerl.` whose code lives elsewhere: in `compat`, or in a plugin."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from agilerl.plugins.extras import PATH_EXTRAS, missing_extra
from agilerl.plugins.translation import has_refused_names, refuse_name

_BUFFERS = "ReplayBuffer PrioritizedReplayBuffer MultiStepReplayBuffer"
_ROLLOUTS = {"compat.rollouts": "collect_rollouts collect_rollouts_recurrent"}
_BASES = {"compat.members": "EvolvableAlgorithm", "compat.custom": "RLAlgorithm"}
_ACTORS = "DeterministicActor StochasticActor"
_Q_NETWORKS = "ContinuousQNetwork QNetwork RainbowQNetwork"
_SPECS = {
    "algorithms": "CISPOSpec CQNSpec DDPGSpec DPOSpec DQNSpec GRPOSpec GSPOSpec IPPOSpec "
    "LLMPPOSpec LLMREINFORCESpec MADDPGSpec MATD3Spec NeuralTSSpec NeuralUCBSpec PPOSpec "
    "RainbowDQNSpec RecurrentPPOSpec SFTSpec TD3Spec",
    "env": "BanditEnvSpec GymEnvSpec LLMEnvSpec LLMEnvType OfflineEnvSpec PzEnvSpec",
    "hpo": "MultiFrequencySelectionSpec MutationProbabilities MutationSpec NetworkMutationRanges "
    "RLHyperparameter TournamentSelectionSpec",
    "manifest": "TrainingManifest",
    "networks": "CnnLstmSpec CnnSpec ContinuousQNetworkSpec DeterministicActorSpec "
    "FinetuningNetworkSpec LoraConfigDict LstmSpec MlpSpec MultiInputSpec NetworkSpec QNetworkSpec "
    "RainbowQNetworkSpec SimbaSpec StochasticActorSpec ValueNetworkSpec",
    "training": "NStepBufferArgs PerBufferArgs ReplayBufferSpec TrainingSpec",
}
COMPAT_PATHS = {
    "algorithms.core": _BASES | {"compat.optimizers": "OptimizerWrapper"},
    "algorithms.core.base": _BASES,
    "algorithms.core.optimizer_wrapper": {"compat.optimizers": "OptimizerWrapper"},
    "algorithms.core.registry": {
        "compat.optimizers": "NetworkGroup",
        "compat.ranges": "Choice HyperparameterConfig RLParameter",
    },
    "components": {"compat.buffers": f"{_BUFFERS} Transition"},
    "components.data": {
        "compat.buffers": "Transition",
        "compat.sampling": "ReplayDataset",
        "compat.spaces": "to_torch_tensor",
    },
    "components.replay_buffer": {"compat.buffers": _BUFFERS},
    "components.sampler": {"compat.sampling": "Sampler"},
    "hpo": {"compat.evolution": "Mutations TournamentSelection"},
    "hpo.mutation": {"compat.evolution": "Mutations"},
    "hpo.tournament": {"compat.evolution": "TournamentSelection"},
    "models": {"compat.specs": " ".join(_SPECS.values())},
    **{f"models.{part}": {"compat.specs": names} for part, names in _SPECS.items()},
    "modules": {"compat.modules": "GumbelSoftmax ModuleDict"},
    "modules.base": {"compat.modules": "ModuleDict MutationType"},
    "modules.custom_components": {"compat.modules": "GumbelSoftmax"},
    "modules.dummy": {"compat.modules": "DummyEvolvable"},
    "networks": {"compat.networks": f"{_ACTORS} {_Q_NETWORKS} EvolvableNetwork ValueNetwork"},
    "networks.actors": {"compat.networks": _ACTORS},
    "networks.base": {"compat.networks": "EvolvableNetwork"},
    "networks.q_networks": {"compat.networks": _Q_NETWORKS},
    "networks.value_networks": {"compat.networks": "ValueNetwork"},
    "rollouts": _ROLLOUTS,
    "rollouts.on_policy": _ROLLOUTS,
    "training.train_off_policy": {"compat.training": "train_off_policy"},
    "training.train_offline": {"compat.training": "train_offline"},
    "training.train_on_policy": {"compat.training": "train_on_policy"},
    "training.trainer": {"compat.trainer": "LocalTrainer"},
    "typing": {
        "compat.type_aliases": "ActionType ArrayDict ArrayOrTensor BPTTSequenceType ConfigType "
        "DeviceType ExperiencesType GymEnvType InfosDict KernelSizeType MultiAgentObservationType "
        "NetConfigType NumpyObsType ObservationType PopulationType StandardTensorDict "
        "SupportedActionSpaces SupportedObsSpaces TorchObsType"
    },
    "utils": {},
    "utils.algo_utils": {
        "compat.modules": "make_safe_deepcopies",
        "compat.spaces": "get_input_size_from_space get_num_actions get_obs_shape "
        "get_output_size_from_space get_vect_dim is_image_space obs_to_tensor "
        "preprocess_observation",
        "compat.vector_env": "obs_channels_to_first",
    },
    "utils.evolvable_networks": {
        "compat.modules": "create_mlp get_activation layer_init",
        "compat.spaces": "is_image_space",
    },
    "utils.utils": {
        "compat.evolution": "create_population save_population_checkpoint "
        "tournament_selection_and_mutation",
        "compat.progress": "aggregate_metrics_across_gpus calculate_vectorized_scores "
        "default_progress_bar gather_tensor print_hyperparams suppress_verbose_logging",
        "compat.vector_env": "_check_box2d_available make_skill_vect_envs make_vect_envs "
        "observation_space_channels_to_first",
    },
    "wrappers": {},
    "wrappers.agent": {"compat.wrappers": "AsyncAgentsWrapper RSNorm"},
    "wrappers.learning": {"compat.wrappers": "Skill"},
    "wrappers.make_evolvable": {"modules.converted": "MakeEvolvable"},
}
"""AgileRL's modules, each with the modules that define its names. `agilerl-stubs` shows editors
the same for those that have no file. `compat/refusals.py` has advice on AgileRL's other names.
"""


class _Finder:
    """The last finder that Python asks, so it sees only names that have no file."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "agilerl":
            return None
        if not (rest in COMPAT_PATHS or _is_plugin_path(name) or has_refused_names(name)):
            return None
        return ModuleSpec(name, self, is_package=rest in COMPAT_PATHS)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name.removeprefix("agilerl.") in COMPAT_PATHS or not _is_plugin_path(name):
            vars(module).update(__all__=list(_targets(name)), __getattr__=lazy_attributes(name))
            vars(module)["__dir__"] = lambda: sorted({*vars(module), *module.__all__})
        else:
            sys.modules[name] = loaded = _load_plugin_path(name)  # type: ignore[assignment]
            if has_refused_names(name):
                vars(loaded).setdefault("__getattr__", lazy_attributes(name, from_plugins=False))


def lazy_attributes(module: str, from_plugins: bool = True) -> Callable[[str], object]:
    """A module's `__getattr__`, for its names and submodules in `COMPAT_PATHS` and in plugins."""

    def attribute(name: str) -> object:
        if target := _targets(module).get(name):
            return pkgutil.resolve_name(target)
        if f"{module}.{name}".removeprefix("agilerl.") in COMPAT_PATHS:
            return importlib.import_module(f"{module}.{name}")
        # Python asks for `__path__` during an import, when a plugin may be half loaded.
        if from_plugins and not name.startswith("_") and _is_plugin_path(f"{module}.{name}"):
            return _load_plugin_path(f"{module}.{name}")
        if not name.startswith("__"):
            refuse_name(module, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return attribute


def _targets(module: str) -> dict[str, str]:
    homes = COMPAT_PATHS.get(module.removeprefix("agilerl."), {}).items()
    return {name: f"agilerl.{home}:{name}" for home, names in homes for name in names.split()}


def _is_plugin_path(path: str) -> bool:
    from agilerl.plugins.registry import registry

    return path in PATH_EXTRAS or any(e.name == path for _, e in registry().entries("import_path"))


def _load_plugin_path(path: str) -> object:
    from agilerl.plugins.registry import registry

    if not registry().claims("import_path", path):
        raise missing_extra(path, PATH_EXTRAS[path])
    return registry().load("import_path", path)


def install() -> None:
    sys.meta_path.append(_Finder())
