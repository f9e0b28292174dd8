"""Draw the first table of docs/benchmarks.md, which holds every speed-up. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def table() -> list[tuple[str, list[float], float]]:
    """Each row's label, its speed-up with any range, and its aim."""
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    first = next(block for block in page.split("\n\n") if block.startswith("|"))
    rows, workload = [], ""
    for line in first.splitlines()[2:]:
        link, case, _, speed_up, aim = (cell.strip() for cell in line.strip("|").split("|"))
        workload = link[1 : link.index("]")] if link else workload
        figures = [float(figure) for figure in re.findall(r"[\d.]+", speed_up)]
        rows.append((f"{workload}: {case}", figures, float(aim)))
    return rows


def main() -> None:
    rows = table()
    figure = Figure((9, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (_, figures, aim) in enumerate(rows):
        label, colour = ("met", "C0") if figures[0] >= aim else ("missed", "C3")
        axes.hlines(place, min(figures), max(figures), colour)
        axes.scatter(figures[0], place, 30, colour, label=label, zorder=3)
        axes.scatter(aim, place, 110, "black", marker="|", label="aim")
    axes.set(xscale="log", xlabel="Times as fast as the peer", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xticks(ticks := [1, 2, 5, 10, 20], map(str, ticks))
    axes.set_yticks(range(len(rows)), [label for label, *_ in rows])
    axes.grid(alpha=0.3)
    handles, labels = axes.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside upper right", ncols=3)
    figure.savefig(DOCS / "images" / "speed-ups.png")


if __name__ == "__main__":
    main()
