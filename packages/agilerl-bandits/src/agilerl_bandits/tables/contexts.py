"""An encoded table, in which a category of many levels takes one number for each row."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from agilerl_bandits.form import Array
from agilerl_bandits.tables.columns import Values
from agilerl_bandits.tables.features import Feature

_NARROW = 16
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 4096, 2**22


class Contexts:
    """Indexed by an array of rows it gives [rows, width], and by one row [width]."""

    def __init__(self, features: Sequence[Feature], columns: Mapping[str, Values]) -> None:
        count = len(next(iter(columns.values())).column.codes)
        narrow = sum(feature.width for feature in features if feature.width <= _NARROW)
        self._dense = np.zeros((count, narrow), np.float32)
        self.width = 0
        places: list[int] = []
        hot = []
        for feature in features:
            column = columns[feature.name].column
            if feature.width <= _NARROW:
                feature.write(column, self._dense[:, len(places) : len(places) + feature.width])
                places += range(self.width, self.width + feature.width)
            else:
                own = feature.hot(column)
                hot.append(np.where(own < 0, -1, own + self.width))
            self.width += feature.width
        self._places = np.array(places, int)
        self._hot = np.stack(hot, 1) if hot else None

    def __getitem__(self, rows: Array | int) -> Array:
        dense = self._dense[rows]
        if self._hot is None:
            return dense
        out = np.zeros((*dense.shape[:-1], self.width + 1), np.float32)  # the last is for -1
        out[..., self._places] = dense
        np.put_along_axis(out, self._hot[rows], 1, -1)
        return np.ascontiguousarray(out[..., :-1])

    def parts(self, rows: Array) -> Iterator[Array]:
        """The same, a bounded amount at a time."""
        size = max(1, min(_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // self.width))
        return (self[part] for part in np.array_split(rows, -(-len(rows) // size)))
