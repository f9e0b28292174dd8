"""Stretches of a ring's rows, which can be stored once or sent to another ring.

A block has its rows' `columns`, the `gaps` back to their predecessors (0 for none), and as `ends`
the `next_obs` of the rows that lead to no other row of the block.
"""

import functools
from collections.abc import Sequence

import numpy as np

from agilerl.data.replay import Indices, ReplayStorage, put, row_bytes, take
from agilerl.errors import UsageError
from agilerl.protocols import Piece, State

_LEAST_BYTES, _MOST_PIECES = 2**20, 256


def block(ring: ReplayStorage, start: int, stop: int) -> State:
    """Of the rows with these numbers, those that the ring still has."""
    start, size = max(start, ring.counter - len(ring)), ring.max_size
    places, low = np.arange(start, stop) % size, start % size
    successor, high = ring._links.successor[: len(ring)], low + len(places)
    inside = (successor >= low) & (successor < high)
    if high > size:
        inside |= (successor >= 0) & (successor < high - size)
    sources, gaps = inside.nonzero()[0], np.zeros(len(places), np.int32)
    gaps[(successor[sources] - low) % size] = (successor[sources] - sources) % size
    return {
        "start": start,
        "columns": {name: take(column, places) for name, column in ring._columns.items()},
        "gaps": gaps,
        "ends": ring._links.next_obs(ring._columns, places[_ends(gaps)]),
    }


def extend(ring: ReplayStorage, block: State) -> None:
    gaps, rows = block["gaps"], dict(block["columns"])
    if gaps.min() < 0:
        raise ValueError("a transition comes before its predecessor")
    for name, ends in block["ends"].items():
        rows[name] = ends.new_zeros((len(gaps), *ends.shape[1:]))
        put(rows[name], _ends(gaps), ends)
    previous = np.where(gaps > 0, ring.counter + np.arange(len(gaps)) - gaps, -1)
    ring._append({name: value.to(ring.device) for name, value in rows.items()}, previous)


def in_pieces(ring: ReplayStorage) -> State:
    """Full pieces have names. All must be made before the ring changes."""
    length = max(_LEAST_BYTES // row_bytes(ring._columns), ring.max_size // _MOST_PIECES, 1)
    pieces = [
        Piece(
            functools.partial(block, ring, start, min(start + length, ring.counter)),
            f"replay-{start}-{start + length}" if start + length <= ring.counter else None,
        )
        for start in range((ring.counter - len(ring)) // length * length, ring.counter, length)
    ]
    return {"max_size": ring.max_size, "pieces": pieces}


def restore(ring: ReplayStorage, state: State) -> bool:
    """From `in_pieces`, or the ring's own `state_dict`. Returns whether the rows have kept their
    numbers, which they cannot if a piece has been lost and is None.
    """
    if "pieces" not in state:
        ring.load_state_dict(state)
        return True
    if state["max_size"] != ring.max_size:
        raise UsageError(f"The saved buffer's max_size was not {ring.max_size}.")
    blocks: Sequence[State] = [p.make() if isinstance(p, Piece) else p for p in state["pieces"]]
    clear(ring)
    if any(each is None for each in blocks):
        unbroken = 0  # rows since the last hole
        for each in blocks:
            if each is not None:
                linked = each["gaps"] <= unbroken + np.arange(len(each["gaps"]))
                extend(ring, each | {"gaps": each["gaps"] * linked})
            unbroken = 0 if each is None else unbroken + len(each["gaps"])
        return False
    ring.counter = first = blocks[0]["start"] if blocks else 0
    for each in blocks:
        if each["start"] != ring.counter:
            raise ValueError("the replay has a gap")
        extend(ring, each)
    if not 0 <= first <= ring.counter - len(ring):
        raise ValueError("the replay lacks its oldest rows")
    return True


def clear(ring: ReplayStorage) -> None:
    ring._links.clear()
    ring.counter = 0


def _ends(gaps: np.ndarray) -> Indices:
    positions, ends = np.arange(len(gaps)), np.ones(len(gaps), bool)
    ends[(positions - gaps)[(gaps > 0) & (gaps <= positions)]] = False
    return ends.nonzero()[0]
