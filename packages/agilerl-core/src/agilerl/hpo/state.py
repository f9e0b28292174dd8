"""Stores what a user's strategy remembers, as data."""

import collections
import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
import torch

from agilerl import storage
from agilerl.errors import UsageError
from agilerl.protocols import State

_CONTAINERS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(list, tuple, set, frozenset, dict, collections.deque),
        *(collections.Counter, collections.OrderedDict, collections.defaultdict),
    )
}
_DEFAULT_FACTORIES: dict[str, type] = _CONTAINERS | {"int": int, "float": float}


class StrategyState:
    """What a user's strategy or selection rule remembers, so that a resumed run decides the same.

    That is its `state_dict`, or without one the attributes that have changed since it was made.
    """

    def __init__(self, rule: object) -> None:
        self._rule = rule
        self._initial = self._fingerprints()
        if hasattr(rule, "state_dict") != hasattr(rule, "load_state_dict"):
            raise UsageError("A selection rule needs state_dict and load_state_dict, or neither.")
        try:
            storage.dumps(self.save())
        except (UsageError, TypeError) as error:
            raise UsageError(f"The selection rule's state_dict is not data. {error}") from None

    def _attributes(self) -> dict[str, object]:
        return getattr(self._rule, "__dict__", {})

    def _fingerprints(self) -> dict[str, bytes | None]:
        return {name: _fingerprint(value) for name, value in self._attributes().items()}

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """What changes within this is no state, since a resumed run sets it up again."""
        before = self._fingerprints()
        yield
        self._initial |= self._fingerprints().items() - before.items()

    def save(self) -> State:
        if hasattr(self._rule, "state_dict"):
            state = self._rule.state_dict()
            return {"own": _encoded_or_none(state) or {"plain": state}}
        changed = {
            name: _encoded_or_none(value)
            for name, value in self._attributes().items()
            if _fingerprint(value) != self._initial.get(name, b"")
        }
        return {"attributes": changed} if changed else {}

    def restore(self, state: State) -> None:
        if "own" in state:
            if not hasattr(self._rule, "load_state_dict"):
                raise UsageError("This run's selection rule has a state, and this one takes none.")
            self._rule.load_state_dict(_decoded(state["own"]))
        for name, stored in state.get("attributes", {}).items():
            if stored:
                self._attributes()[name] = _decoded(stored)
            elif not hasattr(self._rule, "state_dict"):
                raise UsageError(
                    f"The selection rule's state, `{name}`, could not be stored. Give the rule a "
                    "state_dict and a load_state_dict. The run then goes on with a fresh state."
                )


def _fingerprint(value: object) -> bytes | None:
    """Bytes that change when the value does. They are compared, and never stored or loaded."""
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _encoded_or_none(value: object) -> State | None:
    try:
        return _encoded(value)
    except (TypeError, RecursionError):
        return None


def _encoded(value: object) -> State:
    """Tagged with its type, since JSON would turn tuples into lists and a dict's keys into text."""
    kind = type(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return {"plain": value.copy()}
    if isinstance(value, int | float | str | torch.Tensor | None):
        return {"plain": value}
    if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
        return {"generator": value.bit_generator.state}
    if type(value) is random.Random:
        return {"random": _encoded(value.getstate())}
    if not isinstance(value, Iterable) or _CONTAINERS.get(kind.__name__) is not kind:
        raise TypeError
    tags = {"kind": kind.__name__, "maxlen": getattr(value, "maxlen", None)}
    if isinstance(value, collections.defaultdict):
        if value.default_factory not in _DEFAULT_FACTORIES.values():
            raise TypeError
        tags["default"] = getattr(value.default_factory, "__name__", None)
    items = value.items() if isinstance(value, dict) else value
    return tags | {"items": list(map(_encoded, items))}


def _decoded(stored: State) -> object:
    if "generator" in stored:
        (generator := np.random.default_rng(0)).bit_generator.state = stored["generator"]
        return generator
    if "random" in stored:
        (rng := random.Random()).setstate(cast(tuple[object, ...], _decoded(stored["random"])))
        return rng
    if "plain" in stored:
        return stored["plain"]
    name, items = stored["kind"], list(map(_decoded, stored["items"]))
    if name == "deque":
        return collections.deque(items, stored["maxlen"])
    if not issubclass(_CONTAINERS[name], dict):
        return _CONTAINERS[name](items)
    entries = dict(cast(list[tuple[object, object]], items))
    if name == "defaultdict":
        return collections.defaultdict(_DEFAULT_FACTORIES[stored["default"]], entries)
    return _CONTAINERS[name](entries)
