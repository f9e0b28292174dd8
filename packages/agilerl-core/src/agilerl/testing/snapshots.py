"""Copies of what a plugin's objects hold, to show what has changed and what was lost."""

import contextlib
import copy
import inspect
import itertools
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from agilerl.data.rollout import Rollout
from agilerl.testing.harness import difference

Snapshot = dict[str, object]
"""Comparable copies of values, by name."""

_LIBRARIES = {"agilerl", "gymnasium", "numpy", "torch", *sys.stdlib_module_names}
_DEEPEST = 6


def as_data(value: object, depth: int = 0) -> object:
    """A copy that `difference` can compare. Code and the libraries' own objects become None."""
    if isinstance(value, int | float | str | bytes | np.generic):
        return value
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype.names else value.copy()
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double().numpy().copy()
    if (state := generator_state(value)) is not None:
        return state
    if isinstance(value, itertools.count):
        return repr(value)
    if depth == _DEEPEST or inspect.isclass(value):
        return None
    if isinstance(value, Mapping):
        return {repr(key): as_data(entry, depth + 1) for key, entry in value.items()}
    if isinstance(value, list | tuple | deque):
        return [as_data(entry, depth + 1) for entry in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, nn.Module):
        return as_data(value.state_dict(), depth + 1)
    if isinstance(value, Rollout | SimpleNamespace) or not _is_library(type(value).__module__):
        return attributes(value, depth + 1)
    return None


def generator_state(value: object) -> object:
    """None unless it is a random generator."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    if isinstance(value, torch.Generator):
        return value.get_state().numpy()
    return hash(value.getstate()[1]) if type(value) is random.Random else None


def attributes(owner: object, depth: int = 0) -> Snapshot:
    """Those of its own that are data."""
    values = dict(getattr(owner, "__dict__", {}))
    slots = (name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ()))
    values |= {name: getattr(owner, name, None) for name in slots}
    found = {k: as_data(v, depth) for k, v in values.items() if not k.startswith("__")}
    return {name: data for name, data in found.items() if data is not None}


def differing(a: Snapshot, b: Snapshot) -> set[str]:
    return {name for name in a | b if difference(a.get(name), b.get(name)) is not None}


class ProcessState:
    """The class attributes and global variables of some classes and functions.

    They outlive a run in this process, but a run that is resumed in another lacks them.
    """

    def __init__(self, code: Iterable[object]) -> None:
        self._owners = {_name_of(owner): owner for part in code for owner in _owners_of(part)}
        self._first, self._values = self.snapshot(), dict[str, object]()
        for label in self._first:
            with contextlib.suppress(TypeError, RuntimeError):  # it cannot be copied
                self._values[label] = copy.deepcopy(getattr(*self._place(label)))

    def snapshot(self) -> Snapshot:
        return {
            f"{name}.{key}": data
            for name, owner in self._owners.items()
            for key, data in attributes(owner).items()
        }

    def reset(self) -> None:
        """Put back what has changed since this was made."""
        for label in differing(self._first, self.snapshot()) & self._values.keys():
            setattr(*self._place(label), copy.deepcopy(self._values[label]))

    def _place(self, label: str) -> tuple[object, str]:
        name, _, key = label.rpartition(".")
        return self._owners[name], key


def _owners_of(code: object) -> Iterator[object]:
    """The object itself, its classes and their modules, as far as they are a plugin's."""
    classes = code.__mro__ if inspect.isclass(code) else (code, *type(code).__mro__)
    for owner in classes:
        if not _is_library(module := getattr(owner, "__module__", "builtins")):
            yield from filter(None, (owner, sys.modules.get(module)))


def _name_of(owner: object) -> str:
    return getattr(owner, "__name__", f"{type(owner).__name__}()")


def _is_library(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in _LIBRARIES
