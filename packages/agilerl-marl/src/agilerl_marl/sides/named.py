"""Sides as users give them and read them."""

from collections.abc import Sequence

from agilerl.plugin_api import UsageError, refuse_unknown
from agilerl_marl.envs.team import prefix

Sides = tuple[tuple[int, ...], ...]
"""The places of each side's agents. Those who cooperate are all on one."""


def together(count: int) -> Sides:
    return (tuple(range(count)),)


def read_sides(given: object, names: Sequence[str]) -> Sides:
    """From `one`, or from a list of sides, each an id, a prefix or a list of those.

    As text, `,` parts the sides and `+` the agents of one. Any who are left out form a last side.
    """
    if isinstance(given, str):
        if given.strip().lower() == "one":
            return together(len(names))
        given = [[word.strip() for word in side.split("+")] for side in given.split(",")]
    if not isinstance(given, list | tuple) or not given:
        raise UsageError(f"sides must be `one`, or a list of ids or prefixes, not {given!r}.")
    sides, left = [], set(range(len(names)))
    for side in given:
        words = list(map(str, side if isinstance(side, list | tuple) else [side]))
        refuse_unknown("agent in sides", words, [*names, *map(prefix, names)])
        own = {place for place, name in enumerate(names) if {name, prefix(name)} & set(words)}
        if twice := own - left:
            raise UsageError(f"{names[min(twice)]} is on two sides.")
        sides.append(own)
        left -= own
    return tuple(sorted(tuple(sorted(side)) for side in (*sides, left) if side))


def spelt(sides: Sides, names: Sequence[str]) -> str:
    return " against ".join(", ".join(names[place] for place in side) for side in sides)
