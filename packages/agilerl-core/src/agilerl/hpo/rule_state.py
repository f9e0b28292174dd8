"""What a selection rule has come to remember, so that a resumed run decides the same."""

import collections
import pickle
import random
from collections.abc import Iterable
from typing import cast

import numpy as np
import torch

from agilerl import storage
from agilerl.errors import UsageError
from agilerl.protocols import State

_KINDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(list, tuple, set, frozenset, dict, collections.deque),
        *(collections.Counter, collections.OrderedDict, collections.defaultdict),
    )
}
_DEFAULTS: dict[str, type] = _KINDS | {"int": int, "float": float}


class RuleState:
    """It is the rule's `state_dict`. Without one, it is the attributes that have changed."""

    def __init__(self, rule: object) -> None:
        self._rule = rule
        self._first = {name: _trace(value) for name, value in self._attributes().items()}
        if hasattr(rule, "state_dict") != hasattr(rule, "load_state_dict"):
            raise UsageError("A selection rule needs state_dict and load_state_dict, or neither.")
        try:
            storage.dumps(self.save())
        except (UsageError, TypeError) as error:
            raise UsageError(f"The selection rule's state_dict is not data. {error}") from None

    def _attributes(self) -> dict[str, object]:
        return getattr(self._rule, "__dict__", {})

    def save(self) -> State:
        if hasattr(self._rule, "state_dict"):
            own = self._rule.state_dict()
            return {"own": _stored(own) or {"plain": own}}
        now = self._attributes().items()
        changed = {k: _stored(v) for k, v in now if _trace(v) != self._first.get(k, b"")}
        return {"attributes": changed} if changed else {}

    def restore(self, state: State) -> None:
        if "own" in state:
            if not hasattr(self._rule, "load_state_dict"):
                raise UsageError("This run's selection rule has a state, and this one takes none.")
            self._rule.load_state_dict(_restored(state["own"]))
        for name, stored in state.get("attributes", {}).items():
            if stored:
                self._attributes()[name] = _restored(stored)
            elif not hasattr(self._rule, "state_dict"):
                raise UsageError(
                    f"The selection rule's state, `{name}`, could not be stored. Give the rule a "
                    "state_dict and a load_state_dict. The run then goes on with a fresh state."
                )


def _trace(value: object) -> bytes | None:
    """It changes when the value does."""
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _stored(value: object) -> State | None:
    try:
        return _encoded(value)
    except (TypeError, RecursionError):
        return None


def _encoded(value: object) -> State:
    """With its type, which JSON alone would change, as it would a dict's keys."""
    kind = type(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return {"plain": value.copy()}
    if isinstance(value, int | float | str | torch.Tensor | None):
        return {"plain": value}
    if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
        return {"generator": value.bit_generator.state}
    if type(value) is random.Random:
        return {"random": _encoded(value.getstate())}
    if not isinstance(value, Iterable) or _KINDS.get(kind.__name__) is not kind:
        raise TypeError
    own = {"kind": kind.__name__, "maxlen": getattr(value, "maxlen", None)}
    if isinstance(value, collections.defaultdict):
        if value.default_factory not in _DEFAULTS.values():
            raise TypeError
        own["default"] = getattr(value.default_factory, "__name__", None)
    return own | {"items": list(map(_encoded, value.items() if isinstance(value, dict) else value))}


def _restored(stored: State) -> object:
    if "generator" in stored:
        (generator := np.random.default_rng(0)).bit_generator.state = stored["generator"]
        return generator
    if "random" in stored:
        (rng := random.Random()).setstate(cast(tuple[object, ...], _restored(stored["random"])))
        return rng
    if "plain" in stored:
        return stored["plain"]
    name, items = stored["kind"], list(map(_restored, stored["items"]))
    if name == "deque":
        return collections.deque(items, stored["maxlen"])
    if not issubclass(_KINDS[name], dict):
        return _KINDS[name](items)
    entries = dict(cast(list[tuple[object, object]], items))
    if name == "defaultdict":
        return collections.defaultdict(_DEFAULTS[stored["default"]], entries)
    return _KINDS[name](entries)
