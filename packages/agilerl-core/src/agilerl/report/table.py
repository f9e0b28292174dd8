"""A generation in a few lines of text, as many and as wide as there is room for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.progress_bar import ProgressBar
from rich.text import Text

from agilerl.report.scalars import best_member

_ROWS, _GAP = 16, "  "
_USUAL_MUTATION, _MUTATION = 13, 24
"""Characters that are kept free for its name, and the most that are shown."""


@dataclass
class Overview:
    start: Mapping[str, Any]
    event: Mapping[str, Any]
    widths: dict[str, int]
    """Of the hyperparameters' columns. They only grow during a run, so none comes and goes."""

    def summary(self) -> list[str]:
        event = self.event
        parts = [
            f"generation {event['generation']}",
            f"{event['steps']:,}/{self.start['budget']:,} steps",
            f"{event['seconds']:.0f} s",
            f"best {_brief(best_member(event)['fitness'])}",
        ]
        if champion := event["champion"]:
            parts.append(f"champion {_brief(champion['score'])} (gen. {champion['generation']})")
        return parts

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, top = options.max_width, [""]
        for part in self.summary():
            if top[-1] and len(top[-1] + _GAP + part) > width:
                top.append("")
            top[-1] += _GAP * bool(top[-1]) + part
        yield from (_line(text) for text in top)
        bar = ProgressBar(self.start["budget"], self.event["steps"], width=min(60, width))
        yield from (segment for segment in console.render(bar, options))
        yield Text("")
        # A view that is taller than the terminal cannot be redrawn in place.
        heading, *rows = self._table(width, min(_ROWS, max(1, options.size.height - len(top) - 4)))
        yield _line(heading, "bold")
        yield from map(_line, rows)

    def _table(self, width: int, height: int) -> list[str]:
        members = sorted(
            self.event["members"], key=lambda m: (m["fitness"] is None, -(m["fitness"] or 0))
        )
        members, hidden = members[:height], len(members) - height
        fitness = ["diverged" if m["fitness"] is None else _brief(m["fitness"]) for m in members]
        first = [_column("member", [m["index"] for m in members]), _column("fitness", fitness)]
        weights = _column("weights", [f"{m['parameters']:,}" for m in members])
        changes = ["" if m["mut"] in (None, "None") else str(m["mut"]) for m in members]
        mutation = [c if len(c) <= _MUTATION else f"{c[: _MUTATION - 1]}…" for c in changes]
        room = width - _width([*first, weights]) - len(_GAP + "mutation")
        last = [weights, ["mutation", *mutation]] if room >= 0 else [weights]
        room -= _USUAL_MUTATION - len("mutation")
        searched: list[list[str]] = []
        for name in self.start["searched"]:
            values = [_brief(m["hyperparameters"][name]) for m in members]
            column = _column(name, values, self.widths.get(name, 0))
            self.widths[name] = len(column[0])
            if _width([*searched, column]) + len(_GAP) > room:
                break
            searched.append(column)
        lines = [_GAP.join(cells).rstrip() for cells in zip(*first, *searched, *last, strict=True)]
        return lines + [f"and {hidden} more"] * (hidden > 0)


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def _column(heading: str, values: list[Any], least: int = 0) -> list[str]:
    cells = [heading, *map(str, values)]
    return [cell.rjust(max(least, *map(len, cells))) for cell in cells]


def _width(columns: list[list[str]]) -> int:
    return cell_len(_GAP.join(column[0] for column in columns))


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return ",".join(map(_brief, value)) if isinstance(value, list) else str(value)
