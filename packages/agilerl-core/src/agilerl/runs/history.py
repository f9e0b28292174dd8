"""What a journal's generations say when they are read together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Row = Mapping[str, Any]
_TOTALS = ("generation", "steps", "evaluation_steps", "updates", "seconds")


class _Link(NamedTuple):
    generation: int
    member: int
    parent: "_Link | None"


def champion_line(generations: Iterable[Row]) -> dict[int, int]:
    """For each generation up to the last champion's own, the index of its ancestor there."""
    alive: dict[int, _Link] = {}
    link = None
    for row in generations:
        alive = {
            member["index"]: _Link(row["generation"], member["index"], alive.get(member["parent"]))
            for member in row["members"]
        }
        if row["champion"] and row["champion"]["generation"] == row["generation"]:
            link = alive[row["champion"]["index"]]
    line = []
    while link:
        line.append((link.generation, link.member))
        link = link.parent
    return dict(reversed(line))


def flat_rows(generations: Sequence[Row]) -> list[dict[str, Any]]:
    """A row for each member in each generation. A name that is taken gets its group's before it."""
    line, rows = champion_line(generations), []
    for generation in generations:
        for member in generation["members"]:
            row = {key: generation[key] for key in _TOTALS} | {
                "member": member["index"],
                "parent": member["parent"],
                "mutation": None if member["mut"] == "None" else member["mut"],
                "champion_line": line.get(generation["generation"]) == member["index"],
                "fitness": member["fitness"],
                "parameters": member["parameters"],
            }
            row |= {f"fitness.{name}": value for name, value in member.get("parts", {}).items()}
            for group in ("hyperparameters", "metrics"):
                for name, value in member[group].items():
                    if (group, name) != ("metrics", "samples"):
                        row[f"{group}.{name}" if name in row else name] = value
            rows.append(row)
    return rows
