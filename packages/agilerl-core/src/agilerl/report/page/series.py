"""One quantity of a population over the generations, without keeping every member's value."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from agilerl.report.page.values import Number, brief, dotted, is_number, number

_MOST_CHOICES, _MOST_ENTRIES = 12, 8


class Series:
    """Numbers become a band. Other values, such as switches, are counted."""

    def __init__(self) -> None:
        self._bands: dict[int, tuple[Number, Number, Number]] = {}
        self._counts: dict[int, Counter[str]] = {}
        self._line: dict[int, Any] = {}
        self.first: Any = None
        self.varies = False

    def add(self, position: int, values: Sequence[Any], ancestor: int | None) -> None:
        """`ancestor` is the place among `values` of the member on the champion's line."""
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

    def band(self, length: int) -> dict[str, Any] | None:
        if not self._bands:
            return None
        rows = [self._bands.get(position, (None,) * 3) for position in range(length)]
        low, median, high = zip(*rows, strict=True)
        line = [number(v) if is_number(v) else None for v in map(self._line.get, range(length))]
        return {"low": low, "median": median, "high": high, "line": line}

    def choices(self, length: int) -> dict[str, Any] | None:
        if not self._counts:
            return None
        line = {position: _choice(value) for position, value in self._line.items()}
        totals: Counter[str] = Counter()
        for counts in self._counts.values():
            totals.update(counts)
        labels = sorted(label for label, _ in totals.most_common(_MOST_CHOICES))
        places: dict[str | None, int] = {label: place for place, label in enumerate(labels)}
        rows = [self._counts.get(position, Counter()) for position in range(length)]
        return {
            "labels": labels,
            "counts": [[row[label] for row in rows] for label in labels],
            "line": [places.get(line.get(position)) for position in range(length)],
        }


class Group:
    """A series for each name in one of the members' mappings, such as `metrics`."""

    def __init__(self) -> None:
        self.series: defaultdict[str, Series] = defaultdict(Series)

    def add(self, position: int, rows: Sequence[Mapping[str, Any]], ancestor: int | None) -> None:
        flat = list(map(dotted, rows))
        for name in {name: None for row in flat for name in row}:
            for label, values in _columns(name, [row.get(name) for row in flat]).items():
                self.series[label].add(position, values, ancestor)

    def bands(self, length: int) -> list[dict[str, Any]]:
        found = ((name, series.band(length)) for name, series in self.series.items())
        return [{"name": name, **band} for name, band in found if band]


def _choice(value: Any) -> str:
    return "a number" if is_number(value) else brief(value)


def _columns(name: str, values: list[Any]) -> dict[str, Sequence[Any]]:
    """Short lists of numbers, of one length, get a column for each entry."""
    size = len(values[0]) if type(values[0]) is list else 0
    if 0 < size <= _MOST_ENTRIES and all(
        type(own) is list and len(own) == size and all(map(is_number, own)) for own in values
    ):
        return {f"{name}[{i}]": column for i, column in enumerate(zip(*values, strict=True))}
    return {name: values}
