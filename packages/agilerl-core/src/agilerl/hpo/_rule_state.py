"""What a selection rule has come to remember, so that a resumed run decides the same."""

import ast
import contextlib
import logging
import pickle
import re

import numpy as np

from agilerl import _storage
from agilerl._errors import UsageError
from agilerl.protocols import State

_log = logging.getLogger("agilerl")


class RuleState:
    """It is the rule's `state_dict`. Without one, it is the attributes that have changed."""

    def __init__(self, rule: object) -> None:
        self._rule = rule
        self._first = {name: _trace(value) for name, value in self._attributes().items()}
        if hasattr(rule, "state_dict") != hasattr(rule, "load_state_dict"):
            raise UsageError("A selection rule needs state_dict and load_state_dict, or neither.")
        try:
            _storage.dumps(self.save())
        except (UsageError, TypeError) as error:
            raise UsageError(f"The selection rule's state_dict is not data. {error}") from None

    def _attributes(self) -> dict[str, object]:
        return getattr(self._rule, "__dict__", {})

    def save(self) -> State:
        if hasattr(self._rule, "state_dict"):
            own = self._rule.state_dict()
            return {"own": _stored(own) or {"data": own}}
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
            else:
                _log.warning(
                    "The selection rule's `%s` could not be stored, so it starts again. Give the "
                    "rule a state_dict and a load_state_dict.",
                    name,
                )


def _trace(value: object) -> bytes | None:
    """It changes when the value does."""
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _stored(value: object) -> State | None:
    """Plain values go as Python's text for them, since JSON would change their keys and types."""
    if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
        return {"generator": value.bit_generator.state}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"data": value.copy()}
    text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", repr(value))  # NumPy's numbers as plain ones
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if ast.literal_eval(text) == value:
            return {"literal": text}
    return None


def _restored(stored: State) -> object:
    if "generator" in stored:
        (rng := np.random.default_rng(0)).bit_generator.state = stored["generator"]
        return rng
    return ast.literal_eval(stored["literal"]) if "literal" in stored else stored["data"]
