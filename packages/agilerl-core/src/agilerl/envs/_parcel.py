"""A task as bytes from which another process can make its environments."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium
from gymnasium.envs.registration import load_env_creator

from agilerl._errors import UsageError
from agilerl.envs._tasks import Task
from agilerl.envs._worker import call_pickled


def pack(*makers: Callable[[], Any]) -> tuple[list[bytes], list[bytes]]:
    """Each maker, and the registered ids that they may ask for."""
    # A task's own id cannot be left behind, also where the task is an argument.
    parts = (part for maker in makers for part in (maker, *getattr(maker, "args", ())))
    needed = {part.id for part in parts if isinstance(part, Task)}
    with _by_value() as local:
        try:
            packed = list(map(cloudpickle.dumps, makers))
        except Exception as error:
            raise UsageError(
                f"The task cannot be sent to a worker process ({type(error).__name__}: {error}). "
                'Make that object inside the function, or use no workers (vectorization "sync").'
            ) from None
        specs = []
        for spec in gymnasium.registry.values():
            try:
                specs.append(cloudpickle.dumps(_portable(spec, local)))
            except Exception as error:
                if spec.id in needed:
                    raise UsageError(
                        f"{spec.id} cannot be sent to a worker process ({type(error).__name__}: "
                        f'{error}). Use the vectorization "sync".'
                    ) from None
    return packed, specs


def _portable(spec: Any, local: set[str]) -> Any:
    spec = copy.copy(spec)
    entry, vector = spec.entry_point, spec.vector_entry_point
    if isinstance(entry, str) and entry.partition(":")[0] in local:
        entry = load_env_creator(entry)
    if callable(entry):
        spec.entry_point = functools.partial(call_pickled, cloudpickle.dumps(entry))
    if not isinstance(vector, str) or vector.partition(":")[0] in local:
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
    if name == "__mp_main__" or getattr(spec, "_initializing", False):  # a spawned child's script
        return True
    if spec is None or "." in name or not (spec.origin is None or spec.origin.endswith(".py")):
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not any(finder.find_spec(name, None) for finder in finders)
