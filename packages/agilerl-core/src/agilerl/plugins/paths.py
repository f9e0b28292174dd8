"""Import paths under `agilerl.` whose code lives elsewhere: in `compat`, or in a plugin."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from agilerl.plugins.extras import PATH_EXTRAS, missing_extra

_BUFFERS = "ReplayBuffer PrioritizedReplayBuffer MultiStepReplayBuffer"
COMPAT_PATHS = {
    "algorithms.core": {"algorithms.base": "EvolvableAlgorithm", "algorithms.agent": "RLAlgorithm"},
    "algorithms.core.registry": {"hpo.ranges": "Choice HyperparameterConfig RLParameter"},
    "components": {"compat.buffers": f"{_BUFFERS} Transition"},
    "components.data": {"compat.buffers": "Transition"},
    "components.replay_buffer": {"compat.buffers": _BUFFERS},
    "hpo": {"compat.evolution": "Mutations TournamentSelection"},
    "hpo.mutation": {"compat.evolution": "Mutations"},
    "hpo.tournament": {"compat.evolution": "TournamentSelection"},
    "rollouts": {},
    "rollouts.on_policy": {"compat.rollouts": "collect_rollouts collect_rollouts_recurrent"},
    "training.train_off_policy": {"compat.training": "train_off_policy"},
    "training.train_offline": {"compat.training": "train_offline"},
    "training.train_on_policy": {"compat.training": "train_on_policy"},
    "utils": {},
    "utils.algo_utils": {"compat.vector_env": "obs_channels_to_first"},
    "utils.utils": {
        "compat.evolution": "create_population",
        "compat.progress": "default_progress_bar print_hyperparams",
        "compat.vector_env": "make_skill_vect_envs make_vect_envs "
        "observation_space_channels_to_first",
    },
    "wrappers": {},
    "wrappers.agent": {"compat.wrappers": "RSNorm"},
    "wrappers.learning": {"compat.wrappers": "Skill"},
    "wrappers.make_evolvable": {"modules.converted": "MakeEvolvable"},
}
"""AgileRL's modules, each with the modules that define its names. `agilerl-stubs` shows editors
the same.
"""


class _Finder:
    """The last finder that Python asks, so it sees only names that have no file."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "agilerl" or not (rest in COMPAT_PATHS or _is_plugin_path(name)):
            return None
        return ModuleSpec(name, self, is_package=rest in COMPAT_PATHS)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if (name := module.__name__).removeprefix("agilerl.") in COMPAT_PATHS:
            vars(module).update(__all__=list(_targets(name)), __getattr__=lazy_attributes(name))
            vars(module)["__dir__"] = lambda: sorted({*vars(module), *module.__all__})
        else:
            sys.modules[name] = _load_plugin_path(name)  # type: ignore[assignment]


def lazy_attributes(module: str) -> Callable[[str], object]:
    """A module's `__getattr__`, for its names and submodules in `COMPAT_PATHS` and in plugins."""

    def attribute(name: str) -> object:
        if target := _targets(module).get(name):
            return pkgutil.resolve_name(target)
        if f"{module}.{name}".removeprefix("agilerl.") in COMPAT_PATHS:
            return importlib.import_module(f"{module}.{name}")
        # Python asks for `__path__` during an import, when a plugin may be half loaded.
        if name.startswith("_") or not _is_plugin_path(f"{module}.{name}"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _load_plugin_path(f"{module}.{name}")

    return attribute


def _targets(module: str) -> dict[str, str]:
    homes = COMPAT_PATHS[module.removeprefix("agilerl.")].items()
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
