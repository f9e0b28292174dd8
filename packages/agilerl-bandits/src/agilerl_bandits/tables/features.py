"""How one column becomes a part of the context."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from agilerl_bandits.form import Array
from agilerl_bandits.tables.cells import Column
from agilerl_bandits.tables.columns import Values
from agilerl_bandits.tables.spelling import other_spellings

_log = logging.getLogger("agilerl")
_MOST_LEVELS = {1: 256, 2: 1024}
"""By the format in which a run began."""


@dataclass(frozen=True)
class Feature:
    """A number or date is standardised and then squashed, and flagged if it can be missing.

    A category is one of `levels`, or else all zeros. Levels may be names, and agents get shared, so
    they are kept as digests under `salt`. Only an agent of format 1 has none, and keeps the text.
    """

    name: str
    kind: str
    centre: float = 0.0
    scale: float = 1.0
    flagged: bool = False
    unit: str = ""
    levels: list[str] = dataclasses.field(default_factory=list)
    salt: str = ""
    aliases: dict[str, int] = dataclasses.field(default_factory=dict)
    """The levels' places under the digests of their other spellings."""

    @classmethod
    def fit(cls, name: str, values: Values, rows: Array, format: int) -> Self | None:
        """None if the column tells these rows nothing."""
        seen = values.column.values[values.column.codes[rows]]
        if values.kind == "category":
            return cls._of_levels(name, _levels(name, seen, _MOST_LEVELS[min(format, 2)]))
        known = seen[~np.isnan(seen)]
        flagged = len(known) < len(seen)
        if not len(known) or (known.min() == known.max() and not flagged):
            return None
        # A few wild values must not flatten all the others.
        tamed = known.clip(*np.quantile(known, [0.01, 0.99], method="nearest"))
        tamed = tamed if tamed.min() < tamed.max() else known
        size = np.abs(tamed).max() or 1.0  # so that the squares stay finite
        scale = size * (tamed / size).std() if tamed.min() < tamed.max() else size
        return cls(name, values.kind, float(tamed.mean()), float(scale), flagged, values.unit)

    @classmethod
    def _of_levels(cls, name: str, levels: Sequence[str]) -> Self | None:
        if not levels:
            return None
        salt = _digest(repr(levels), "")
        aliases = {_digest(text, salt): place for text, place in other_spellings(levels).items()}
        digests = [_digest(level, salt) for level in levels]
        return cls(name, "category", levels=digests, salt=salt, aliases=aliases)

    @property
    def width(self) -> int:
        return len(self.levels) or 1 + self.flagged

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        aliases = self.aliases if self.salt else other_spellings(self.levels)
        return aliases | {level: place for place, level in enumerate(self.levels)}

    def hot(self, column: Column) -> Array:
        """Each row's place among the levels, or -1."""
        keys = (_digest(text, self.salt) if self.salt else text for text in column.values)
        return np.array([self._places.get(key, -1) for key in keys], np.int32)[column.codes]

    def write(self, column: Column, out: Array) -> None:
        if self.levels:
            hot = self.hot(column)
            out[hot >= 0, hot[hot >= 0]] = 1
            return
        values = column.values[column.codes]
        with np.errstate(over="ignore"):
            squashed = np.arcsinh((values - self.centre) / self.scale)
        out[:, 0] = np.nan_to_num(squashed).clip(-6, 6)
        out[:, 1:] = np.isnan(values)[:, None]


def _levels(name: str, seen: Array, most: int) -> list[str]:
    """The commonest of those that recur."""
    codes, levels = pd.factorize(seen)
    counts = np.bincount(codes)
    recurring = np.argsort(-counts, kind="stable")[: (counts > 1).sum()]
    if len(recurring) > most:
        _log.warning(
            "Column %r has %s levels in the training rows. The %s commonest are told apart, and "
            "the others, in %.0f%% of the rows, count as one.",
            *(name, f"{len(levels):,}", f"{most:,}"),
            100 * (1 - counts[recurring[:most]].sum() / len(seen)),
        )
    return levels[recurring[:most]].tolist() if len(levels) > 1 else []


def _digest(text: str, salt: str) -> str:
    data = (salt + text).encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=8).hexdigest()
