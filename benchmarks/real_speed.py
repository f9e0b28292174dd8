"""The cost of a step at the sizes of real tasks, against Stable-Baselines3 and SBX.

    python benchmarks/real_speed.py --peer PATH/TO/python

Both sides have equal networks, batches and updates. Each peer is tried in several set-ups, and the
fastest is kept. It does no evaluation, and is timed only after its first updates. Our whole call
includes a cold compile, evaluation, checkpoints and the final score. A further step is one after
the first generation, with its share of evaluation and checkpoints.

`nox -s real_speed` builds the peer's environment first. Run nothing else meanwhile. On a machine
with more than two cores, confine both sides to two, as with `taskset -c 0,1`.
"""

import argparse
import functools
import sys

from measuring import Runs, column, measure, ours, span
from real_speed_workload import CASES

CRITIC = "critic"
HEADING = (
    "| Case | Fastest peer | Peer, µs | Further step, µs | Speed-up | Whole call, µs | Speed-up "
    "| Aim | Share of the best matrix rate | Rates, GFLOP/s |\n" + "|---" * 10 + "|"
)
run = functools.partial(measure, "real_speed")


def set_ups(name: str) -> list[dict[str, object]]:
    """Negative `envs` are in subprocesses."""
    if name == CRITIC:
        return [{"engine": "plain", "threads": threads} for threads in (1, 2)]
    case = CASES[name]
    found: list[dict[str, object]] = [
        {"side": "sb3", "threads": n, "envs": case.envs} for n in (1, 2)
    ]
    if case.algorithm == "SAC":
        found.append({"side": "sbx", "envs": case.envs})
    if name == "ppo-hopper":
        found += [{"side": "sb3", "threads": 1, "envs": envs} for envs in (8, 128, -16)]
    return found


def row(name: str, options: argparse.Namespace) -> str:
    rates = run(sys.executable, side="rate")  # for each row, since a shared machine drifts
    rate = max(rates.values())
    python = sys.executable if name == CRITIC else options.peer
    trials = [(run(python, case=name, **set_up), set_up) for set_up in set_ups(name)]
    first, fastest = min(trials, key=lambda trial: trial[0]["microseconds"])
    theirs: Runs = []
    own: Runs = []
    for seed in range(options.repeats):
        theirs.append(run(python, case=name, seed=seed, **fastest) if seed else first)
        same = {"case": name, "seed": seed, "scale": options.scale, "engine": options.engine}
        own += ours("real_speed", False, **same).values()

    def speed_up(key: str) -> str:
        return span((a["microseconds"] / b[key] for a, b in zip(theirs, own, strict=True)), ".1f")

    peer = ", ".join(f"{key} {value}" for key, value in fastest.items())
    shares = (one["flops"] / one["further"] / 1e3 / rate for one in own if one["flops"])
    cells = [name, peer, column(theirs, "microseconds")]
    cells += [column(own, "further"), speed_up("further")]
    cells += [column(own, "microseconds"), speed_up("microseconds")]
    cells += [f"{CASES[name].target:g}" if name in CASES else "", span(shares, ".0%")]
    cells.append(", ".join(f"{library} {value:.0f}" for library, value in rates.items()))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", required=True, help="an interpreter with both peers")
    parser.add_argument("--case", action="append", choices=[*CASES, CRITIC], help="default: all")
    parser.add_argument("--repeats", type=int, default=3, help="each with a seed of its own")
    parser.add_argument("--scale", type=float, default=1, help="a factor on our steps")
    parser.add_argument("--engine", default="auto", help="ours")
    options = parser.parse_args()
    if options.repeats < 1 or not options.scale >= 0.1:
        parser.error("--repeats must be at least 1, and --scale at least 0.1")

    print(HEADING, flush=True)
    for name in options.case or [*CASES, CRITIC]:
        print(row(name, options), flush=True)


if __name__ == "__main__":
    main()
