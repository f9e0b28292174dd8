"""What is installed, found without importing it."""

from collections.abc import Callable
from importlib.util import find_spec

import importlib_metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_LLM_PACKAGES = ["accelerate", "datasets", "peft", "transformers"]


def is_installed(distribution: str) -> bool:
    return any(True for _ in importlib_metadata.distributions(name=distribution))


def get_extra_dependencies(package: str, extra: str) -> list[str]:
    """The third-party distributions that `package[extra]` adds on this platform."""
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
    needs = map(Requirement, importlib_metadata.requires(package) or [])
    return {
        canonicalize_name(need.name)
        for need in needs
        if need.marker is None or need.marker.evaluate({"extra": extra})
    }


def _is_usable(plugin: str) -> bool:
    return is_installed(plugin) and all(map(is_installed, _requirements(plugin)))


_NAMES: dict[str, Callable[[], object]] = {
    "HAS_LLM_DEPENDENCIES": lambda: _is_usable("agilerl-llm"),
    "HAS_MARL_DEPENDENCIES": lambda: _is_usable("agilerl-marl"),
    "HAS_BANDIT_DEPENDENCIES": lambda: _is_usable("agilerl-bandits"),
    "HAS_VLLM": lambda: find_spec("vllm") is not None,  # its builds go by several names
    "HAS_DEEPSPEED": lambda: is_installed("deepspeed"),
    "HAS_LIGER_KERNEL": lambda: is_installed("liger-kernel"),
    "LLM_PACKAGES": lambda: get_extra_dependencies("agilerl", "llm"),
    "get_extra_dependencies": lambda: get_extra_dependencies,
    "__version__": lambda: importlib_metadata.version("agilerl-core"),
}


def read(name: str) -> object:
    """The value of one of the package's top-level names."""
    return _NAMES[name]()
