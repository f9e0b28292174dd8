"""Lets a plugin's module answer to an established path such as `agilerl.algorithms.grpo`."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from agilerl.plugins._extras import PATH_EXTRAS, missing_extra


class _PluginPaths:
    """The last finder that Python asks, so it sees only names that the core does not have."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        known = name.startswith("agilerl.") and _is_known(name)
        return ModuleSpec(name, self) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _load(module.__name__)


def plugin_attributes(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module of the core to which plugins add names."""

    def attribute(name: str) -> Any:
        # Python asks for `__path__` during an import, when a plugin may be half loaded.
        if name.startswith("_") or not _is_known(f"{module}.{name}"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _load(f"{module}.{name}")

    return attribute


def _is_known(path: str) -> bool:
    from agilerl.plugins._registry import registry

    return path in PATH_EXTRAS or any(e.name == path for _, e in registry().entries("import_path"))


def _load(path: str) -> Any:
    from agilerl.plugins._registry import registry

    if not registry().claims("import_path", path):
        raise missing_extra(path, PATH_EXTRAS[path])
    return registry().load("import_path", path)


def install() -> None:
    sys.meta_path.append(_PluginPaths())
