"""Lets a plugin's module answer to an established path such as `agilerl.algorithms.grpo`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from agilerl.plugins._extras import MODULE_EXTRAS, missing_extra


class _PluginPaths:
    """The last finder that Python asks, so it sees only names that the core does not have."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("agilerl."):
            return None
        from agilerl.plugins._registry import registry

        if registry().claims("import_path", name) or name in MODULE_EXTRAS:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from agilerl.plugins._registry import registry

        name = module.__name__
        if not registry().claims("import_path", name):
            raise missing_extra(name, MODULE_EXTRAS[name])
        sys.modules[name] = registry().load("import_path", name)


def install() -> None:
    sys.meta_path.append(_PluginPaths())
