"""Orders a program's steps: drops unused ones, fuses loops, and lays out the scratch memory."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agilerl.engine.codegen.steps import Loop, Step
from agilerl.engine.codegen.values import Array, Buffer, arrays_of

_ALIGNMENT = 64
_SMALL = 1024
"""Loops of up to so many elements run as early as they can, out of the way of the larger ones."""
_LONGEST = 12
"""Statements in one loop. More would run out of registers."""

_Position = tuple[int, ...]


class _Use(NamedTuple):
    step: Step
    start: int
    stop: int
    writes: bool
    element: object
    """Equal for two uses in loops of one shape if each pass touches the same element in both."""


def _uses(step: Step) -> Iterator[tuple[Buffer, _Use]]:
    for writes, arrays in ((False, step.reads), (True, step.writes)):
        for array in arrays:
            buffer, start = array.address()
            strides = array.like.stride()
            element = object() if writes and 0 in strides else (start, strides, array.like.itemsize)
            yield buffer, _Use(step, start, start + array.span(), writes, element)


def _needed(steps: Sequence[Step]) -> list[Step]:
    read, kept = set[Buffer](), []
    for step in reversed(steps):
        buffers = (array.address()[0] for array in step.writes)
        if any(buffer in read or not buffer.is_scratch for buffer in buffers):
            kept.append(step)
            read |= {array.address()[0] for array in step.reads}
    return kept[::-1]


def fused(steps: Sequence[Step]) -> list[Step]:
    """Each loop joins an earlier one of its shape, unless a step between them must come first."""
    positions: dict[Step, _Position] = {}
    uses: dict[Buffer, list[_Use]] = defaultdict(list)
    small: dict[tuple[int, ...], list[Loop]] = defaultdict(list)
    for number, step in enumerate(_needed(steps)):
        own = list(_uses(step))
        conflicts, neighbours = _overlaps(own, uses)
        after = max((positions[other] for other in conflicts), default=(-1,))
        position: _Position = (number,)
        host = None
        if isinstance(step, Loop):
            is_small = math.prod(step.shape) <= _SMALL
            candidates = (
                other
                for other in (small[step.shape][-8:] if is_small else neighbours)
                if positions[other] >= after and conflicts.get(other, True) and _fits(step, other)
            )
            if isinstance(host := min(candidates, key=positions.__getitem__, default=None), Loop):
                host.statements += step.statements
            elif is_small:
                position = (*after, number)
                small[step.shape].append(step)
        positions.setdefault(host or step, position)
        for buffer, use in own:
            uses[buffer].append(use._replace(step=host or step))
    return sorted(positions, key=positions.__getitem__)


def _overlaps(
    own: Sequence[tuple[Buffer, _Use]], earlier: dict[Buffer, list[_Use]]
) -> tuple[dict[Step, bool], list[Step]]:
    """The steps that must come first, each with whether only entry by entry; and all that touch
    the same memory.
    """
    conflicts, neighbours = dict[Step, bool](), []
    for buffer, use in own:
        for other in earlier[buffer]:
            if other.start < use.stop and use.start < other.stop:
                neighbours.append(other.step)
                if use.writes or other.writes:
                    alike = use.element == other.element
                    conflicts[other.step] = alike and conflicts.get(other.step, True)
    return conflicts, neighbours


def _fits(loop: Loop, host: Step) -> bool:
    if not isinstance(host, Loop) or len(host.statements) >= _LONGEST:
        return False
    return (host.shape, host.split) == (loop.shape, loop.split)


def lay_out(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """The offset of each scratch buffer that needs memory, and their total size.

    One that a single loop writes and then reads stays in registers. The others reuse the memory of
    those that are done with, so that an update stays in cache.
    """
    first, last = dict[Buffer, int](), dict[Buffer, int]()
    for position, step in enumerate(steps):
        for buffer in _scratch([*step.writes, *step.reads]):
            first.setdefault(buffer, position)
            last[buffer] = position
    offsets, size, reused = dict[Buffer, int](), 0, set[Buffer]()
    live: list[tuple[int, int, int]] = []  # start, stop and last position, in order of start
    for buffer, position in first.items():
        if last[buffer] == position and _stays_in_registers(buffer, steps[position]):
            continue
        # The spare line keeps equal arrays from falling on the same sets of the cache.
        length, start = (-(-buffer.nbytes // _ALIGNMENT) + 1) * _ALIGNMENT, 0
        live = [entry for entry in live if entry[2] >= position]
        spent = (b for b in _replaceable(buffer, steps[position]) if last[b] == position)
        if (
            old := next((b for b in spent if first[b] < position and b not in reused), None)
        ) is None:
            for taken, stop, _ in live:
                if taken - start >= length:
                    break
                start = max(start, stop)
        else:
            start = offsets[old]
            reused.add(old)
        bisect.insort(live, (start, start + length, last[buffer]))
        offsets[buffer], size = start, max(size, start + length)
    return offsets, size


def _replaceable(buffer: Buffer, step: Step) -> Iterator[Buffer]:
    """Those that a loop reads only entry by entry, each before it writes that entry of `buffer`."""
    if not isinstance(step, Loop):
        return
    uses = list(_uses(step))
    ways = {use.element for other, use in uses if other is buffer}
    writer = next(i for i, s in enumerate(step.statements) if s.target.address()[0] is buffer)
    later = _scratch([a for s in step.statements[writer + 1 :] for a in arrays_of(s.value)])
    for old in _scratch(step.reads):
        alike = ways == {use.element for other, use in uses if other is old} and len(ways) == 1
        if alike and old.nbytes == buffer.nbytes and old not in [*later, *_scratch(step.writes)]:
            yield old


def _scratch(arrays: Sequence[Array]) -> list[Buffer]:
    return [buffer for array in arrays if (buffer := array.address()[0]).is_scratch]


def _stays_in_registers(buffer: Buffer, step: Step) -> bool:
    if not isinstance(step, Loop):
        return False
    return buffer not in _scratch([s.target for s in step.statements if s.combine])
