"""A task as bytes from which another process can make its environments."""

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium
from gymnasium.envs.registration import load_env_creator

from agilerl._errors import UsageError
from agilerl.envs._tasks import Task
from agilerl.envs._worker import call_pickled

Parcel = tuple[bytes, list[bytes]]
"""The task, and the registered ids that it may ask for."""


def pack(task: Task) -> Parcel:
    with _by_value() as local:
        try:
            packed = cloudpickle.dumps(task)
        except Exception as error:
            raise UsageError(
                f"The task cannot be sent to a worker process ({type(error).__name__}: {error}). "
                'Make that object inside the function, or use the vectorization "sync".'
            ) from None
        specs = []
        for spec in gymnasium.registry.values():
            try:
                specs.append(cloudpickle.dumps(_portable(spec, local)))
            except Exception as error:
                if spec.id == task.id:
                    raise UsageError(
                        f"{task.id} cannot be sent to a worker process ({type(error).__name__}: "
                        f'{error}). Use the vectorization "sync".'
                    ) from None
    return packed, specs


def _portable(spec: Any, local: set[str]) -> Any:
    spec, entry = copy.copy(spec), spec.entry_point
    if isinstance(entry, str) and entry.partition(":")[0] in local:
        entry = load_env_creator(entry)
    if callable(entry):
        spec.entry_point = functools.partial(call_pickled, cloudpickle.dumps(entry))
    spec.vector_entry_point = None
    return spec


@contextlib.contextmanager
def _by_value() -> Iterator[set[str]]:
    """While this holds, the code of modules that a worker must not import is itself pickled."""
    already = cloudpickle.list_registry_pickle_by_value()
    local = [m for name, m in list(sys.modules.items()) if name not in already and _local(name, m)]
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield {"__main__", *(module.__name__ for module in local)}
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)


def _local(name: str, module: Any) -> bool:
    """A module that trains as it is imported, or one that was loaded from outside `sys.path`."""
    if type(module) is not type(sys) or module.__name__ != name or name == "__main__":
        return False
    spec = vars(module).get("__spec__")
    if getattr(spec, "_initializing", False):
        return True
    if spec is None or "." in name or not (spec.origin is None or spec.origin.endswith(".py")):
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not any(finder.find_spec(name, None) for finder in finders)
