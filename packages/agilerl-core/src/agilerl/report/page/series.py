"""A journal's values as the page takes them: finite numbers, short text, and series of those."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeGuard

Number = int | float
_MAX_TEXT, _MAX_CHOICES, _MAX_ENTRIES = 200, 12, 8


def is_number(value: object) -> TypeGuard[Number]:
    return (type(value) is int or type(value) is float) and math.isfinite(value)


def number(value: object) -> Number:
    """Six digits are more than a chart shows, and a third of the text."""
    if not is_number(value):
        raise TypeError(f"{value!r} is not a number")
    return value if type(value) is int else float(f"{value:.6g}")


def optional_number(value: object) -> Number | None:
    return None if value is None else number(value)


def brief(value: object) -> str:
    if type(value) is float:
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    if type(value) is list:
        return shortened(f"[{', '.join(map(brief, value))}]")
    return shortened(exact(value))


def exact(value: object) -> str:
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)


def shortened(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 1] + "…"


def dotted(mapping: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Nested keys joined with dots, as `--set` takes them."""
    flat: dict[str, object] = {}
    for key, value in mapping.items():
        if type(value) is dict:
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


class Series:
    """One quantity over the generations, without keeping every member's value.

    Numbers become a band from the lowest to the highest. Other values are counted.
    """

    def __init__(self) -> None:
        self._bands: dict[int, tuple[Number, Number, Number]] = {}
        self._counts: dict[int, Counter[str]] = {}
        self._line: dict[int, object] = {}
        self.first: object = None
        self.varies = False

    def add(self, position: int, values: Sequence[object], ancestor: int | None) -> None:
        """`ancestor` is the index among `values` of the member on the champion's line."""
        if not (self._bands or self._counts):
            self.first = values[0]
        unchanged = values.count(self.first) == len(values)
        self.varies |= not unchanged
        if numbers := sorted(filter(is_number, values[:1] if unchanged else values)):
            median = statistics.median(numbers)
            self._bands[position] = number(numbers[0]), number(median), number(numbers[-1])
        if not numbers or (len(numbers) < len(values) and not unchanged):
            self._counts[position] = Counter(map(_choice, values))
        if ancestor is not None:
            self._line[position] = values[ancestor]

    def band(self, length: int) -> dict[str, object] | None:
        if not self._bands:
            return None
        rows = [self._bands.get(position, (None,) * 3) for position in range(length)]
        low, median, high = zip(*rows, strict=True)
        line = [number(v) if is_number(v) else None for v in map(self._line.get, range(length))]
        return {"low": low, "median": median, "high": high, "line": line}

    def choices(self, length: int) -> dict[str, object] | None:
        if not self._counts:
            return None
        line = {position: _choice(value) for position, value in self._line.items()}
        totals: Counter[str] = Counter()
        for counts in self._counts.values():
            totals.update(counts)
        labels = sorted(label for label, _ in totals.most_common(_MAX_CHOICES))
        indices: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
        rows = [self._counts.get(position, Counter()) for position in range(length)]
        return {
            "labels": labels,
            "counts": [[row[label] for row in rows] for label in labels],
            "line": [indices.get(line.get(position)) for position in range(length)],
        }


class SeriesGroup:
    """A series for each name in one of the members' mappings, such as `metrics`."""

    def __init__(self) -> None:
        self.series: defaultdict[str, Series] = defaultdict(Series)

    def add(
        self, position: int, rows: Sequence[Mapping[str, object]], ancestor: int | None
    ) -> None:
        flat = list(map(dotted, rows))
        for name in {name: None for row in flat for name in row}:
            for label, values in _columns(name, [row.get(name) for row in flat]).items():
                self.series[label].add(position, values, ancestor)

    def bands(self, length: int) -> list[dict[str, object]]:
        found = ((name, series.band(length)) for name, series in self.series.items())
        return [{"name": name, **band} for name, band in found if band]


def _choice(value: object) -> str:
    return "a number" if is_number(value) else brief(value)


def _columns(name: str, values: Sequence[object]) -> dict[str, Sequence[object]]:
    """Short lists of numbers, of one length, get a column for each entry."""
    lists = [v for v in values if type(v) is list and all(map(is_number, v))]
    sizes = set(map(len, lists))
    if len(lists) == len(values) and len(sizes) == 1 and 0 < sizes.pop() <= _MAX_ENTRIES:
        return {f"{name}[{i}]": column for i, column in enumerate(zip(*lists, strict=True))}
    return {name: values}
