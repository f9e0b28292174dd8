"""Which extra offers which name, and what is installed, found without importing it.

`import agilerl` imports this module, so slow libraries are imported where they are used.
"""

import importlib.util
from collections.abc import Callable
from types import ModuleType

from agilerl.errors import MissingPluginError

_ALGORITHMS = {
    "llm": "GRPO GSPO CISPO DPO SFT LLMPPO LLMREINFORCE ILQL BC_LM",
    "marl": "MADDPG MATD3 IPPO MAPPO",
    "bandits": "NeuralUCB NeuralTS",
}
_MODULES = {
    "llm": "algorithms.grpo algorithms.gspo algorithms.cispo algorithms.dpo algorithms.sft "
    "algorithms.ppo_llm algorithms.reinforce_llm algorithms.ilql algorithms.bc_lm llm_envs "
    "utils.llm_utils training.train_llm wrappers.llm_envs",
    "marl": "algorithms.maddpg algorithms.matd3 algorithms.ippo algorithms.mappo vector "
    "self_play "
    "components.multi_agent_replay_buffer training.train_multi_agent_off_policy "
    "training.train_multi_agent_on_policy",
    "bandits": "algorithms.neural_ucb_bandit algorithms.neural_ts_bandit training.train_bandits",
}
_ATTRIBUTES = {
    "llm": "algorithms.core.LLMAlgorithm utils.algo_utils.CosineLRScheduleConfig "
    "algorithms.core.base.LLMAlgorithm utils.algo_utils.VLLMConfig utils.utils.save_llm_checkpoint",
    "marl": "algorithms.core.MultiAgentRLAlgorithm algorithms.core.base.MultiAgentRLAlgorithm "
    "components.MultiAgentReplayBuffer utils.utils.make_multi_agent_vect_envs",
    "bandits": "wrappers.learning.BanditEnv",
}
_LLM_PACKAGES = ["accelerate", "datasets", "peft", "transformers"]

ALGORITHM_EXTRAS = {name: extra for extra, names in _ALGORITHMS.items() for name in names.split()}
PATH_EXTRAS = {
    f"agilerl.{name}": extra
    for table in (_MODULES, _ATTRIBUTES)
    for extra, names in table.items()
    for name in names.split()
}


def import_extra(module: str, what: str, extra: str) -> ModuleType:
    """Import a library that `what` needs, or name the extra that has it."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise missing_extra(what, extra)
    return importlib.import_module(module)


def missing_extra(what: str, extra: str) -> MissingPluginError:
    if is_installed(f"agilerl-{extra}"):
        return MissingPluginError(f"This release of agilerl-{extra} does not offer {what}.")
    return MissingPluginError(
        f"{what} needs the agilerl[{extra}] extra, which is not installed. From a checkout of "
        f'agilerl that offers it, run: pip install ".[{extra}]"'
    )


def is_installed(distribution: str) -> bool:
    import importlib_metadata

    return any(True for _ in importlib_metadata.distributions(name=distribution))


def get_extra_dependencies(package: str, extra: str) -> list[str]:
    """The third-party distributions that `package[extra]` adds on this platform."""
    from packaging.utils import canonicalize_name

    if canonicalize_name(package) == "agilerl":
        if extra == "llm" and not is_installed("agilerl-llm"):
            return list(_LLM_PACKAGES)
        package = "agilerl" if is_installed("agilerl") else "agilerl-core"
    names = set()
    for name in _requirements(package, extra) - _requirements(package):
        if not name.startswith("agilerl-"):
            names.add(name)
        elif is_installed(name):
            names |= _requirements(name) - _requirements("agilerl-core") - {"agilerl-core"}
    return sorted(names)


def _requirements(package: str, extra: str = "") -> set[str]:
    import importlib_metadata
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    needs = map(Requirement, importlib_metadata.requires(package) or [])
    return {
        canonicalize_name(need.name)
        for need in needs
        if need.marker is None or need.marker.evaluate({"extra": extra})
    }


def _is_usable(plugin: str) -> bool:
    return is_installed(plugin) and all(map(is_installed, _requirements(plugin)))


def _version() -> str:
    import importlib_metadata

    return importlib_metadata.version("agilerl-core")


_FLAGS: dict[str, Callable[[], object]] = {
    "HAS_LLM_DEPENDENCIES": lambda: _is_usable("agilerl-llm"),
    "HAS_MARL_DEPENDENCIES": lambda: _is_usable("agilerl-marl"),
    "HAS_BANDIT_DEPENDENCIES": lambda: _is_usable("agilerl-bandits"),
    "HAS_VLLM": lambda: (
        importlib.util.find_spec("vllm") is not None
    ),  # its builds go by several names
    "HAS_DEEPSPEED": lambda: is_installed("deepspeed"),
    "HAS_LIGER_KERNEL": lambda: is_installed("liger-kernel"),
    "LLM_PACKAGES": lambda: get_extra_dependencies("agilerl", "llm"),
    "get_extra_dependencies": lambda: get_extra_dependencies,
    "__version__": _version,
}


def read_flag(name: str) -> object:
    """The value of one of the package's top-level names."""
    return _FLAGS[name]()
