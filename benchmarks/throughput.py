"""A population of 8 against 8 Stable-Baselines3 runs, two at a time, in turns on the same cores.

    python benchmarks/throughput.py --peer PATH/TO/python

Each agent gets the same environments, transitions and updates on both sides. The time is that of
the whole call, after imports. Ours includes all of its evaluation, and the peer does none.

`nox -s throughput` builds the peer's environment first. Run nothing else meanwhile. On a machine
with more than two cores, confine both sides to two, as with `taskset -c 0,1`.
"""

import argparse
import math
import sys
from typing import Any

from measuring import Runs, by_side, column, measure, ours, speed_up
from throughput_workload import AT_ONCE, CASES, MEMBERS

HEADING = (
    "| Case | Side | Transitions | Updates | Evaluation steps | Seconds | µs per transition "
    "| Speed-up | Target |\n|---|---|---|---|---|---|---|---|---|"
)


def compare(name: str, options: argparse.Namespace) -> dict[str, Runs]:
    turns = []
    for seed in range(options.repeats):
        same = {"case": name, "scale": options.scale, "seed": seed}
        run = measure("throughput", options.peer, side="peer", runs=options.peer_runs, **same)
        peer = f"Stable-Baselines3 {run['version']}, {options.peer_runs} runs"
        turns.append({peer: run} | ours("throughput", True, side="ours", **same))
    return by_side(turns)


def row(name: str, side: str, sides: dict[str, Runs]) -> str:
    keys = ("transitions", "updates", "evaluation_steps", "seconds", "microseconds")
    cells = [name, side, *(column(sides[side], key) for key in keys)]
    theirs, *_ = sides.values()
    warning = "" if all(map(same_work, theirs, sides[side])) else ", **unequal work**"
    cells += [speed_up(sides, side) + warning, str(CASES[name].target)]
    return f"| {' | '.join(cells)} |"


def same_work(*runs: dict[str, Any]) -> bool:
    return math.isclose(*(run["updates"] / run["transitions"] for run in runs), rel_tol=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", required=True, help="an interpreter with Stable-Baselines3")
    parser.add_argument("--case", action="append", choices=CASES, help="all, unless given")
    parser.add_argument("--repeats", type=int, default=1, help="each with a seed of its own")
    parser.add_argument("--scale", type=float, default=1, help="a factor on each agent's steps")
    parser.add_argument(
        "--peer-runs",
        type=int,
        default=AT_ONCE,
        choices=range(AT_ONCE, MEMBERS + 1, AT_ONCE),
        help="they go in pairs, so more of them take the same time per transition",
    )
    options = parser.parse_args()
    if options.repeats < 1 or not 0 < options.scale < math.inf:
        parser.error("--repeats and --scale must be above 0")

    print(HEADING, flush=True)
    failed = False
    for name in options.case or CASES:
        try:
            sides = compare(name, options)
        except ChildProcessError as failure:
            print(f"{name} is left out: {failure}", file=sys.stderr)
            failed = True
            continue
        print("\n".join(row(name, side, sides) for side in sides), flush=True)
    print(f"\nRepeats: {options.repeats}. Our times include evaluation; the peer does none.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
