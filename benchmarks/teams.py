"""MADDPG and IPPO on simple_spread_v4, here and in the original AgileRL, in turns.

    python benchmarks/teams.py --peer PATH/TO/python

`nox -s teams` builds the peer's environment first. Run nothing else meanwhile.
"""

import argparse

from measuring import column, in_turns, span, speed_up

TARGETS = {"MADDPG": 4, "IPPO": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", required=True, help="a peer's interpreter")
    parser.add_argument("--algorithms", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="to try a peer on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--generations", type=int, default=4)
    parser.add_argument("--warm", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print(
        "| Algorithm | Side, threads | Transitions | Updates | µs per transition | Return "
        f"| Speed-up | Target |\n{'|---' * 8}|"
    )
    for algorithm in options.algorithms:
        sides = in_turns("teams", options, algorithm=algorithm, generations=options.generations)
        for side, runs in sides.items():
            cells = [column(runs, key) for key in ("transitions", "updates", "microseconds")]
            cells += [span([run["return"] for run in runs], ".1f"), speed_up(sides, side)]
            print(
                f"| {algorithm} | {side} | {' | '.join(cells)} | {TARGETS[algorithm]} |", flush=True
            )


if __name__ == "__main__":
    main()
