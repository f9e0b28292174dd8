"""The quick-start workload, here and in the original AgileRL, in turns on the same cores.

    python benchmarks/quickstart.py --peer PATH/TO/python [--peer ...]

`nox -s benchmark` builds the peers' environments first. Run nothing else meanwhile.
"""

import argparse
import functools
import sys
from typing import Any

from measuring import Runs, by_side, column, measure, ours, speed_up

time_it = functools.partial(measure, "quickstart")
TARGETS = {"default": 10, "layer_norm": 7, "architecture": 7}


def peer_run(python: str, threads: int, variant: str, seed: int) -> dict[str, Any]:
    try:
        return time_it(python, threads=threads, variant=variant, seed=seed)
    except ChildProcessError as failure:
        print(f"The peer failed on {variant} with seed {seed}; its default variant stands in.")
        print(failure, file=sys.stderr)
        return time_it(python, threads=threads, variant="default", seed=seed)


def row(variant: str, side: str, sides: dict[str, Runs]) -> str:
    keys = ("microseconds", "transitions", "updates", "evaluation_steps")
    cells = [variant, side, *(column(sides[side], key) for key in keys), speed_up(sides, side)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", required=True, help="a peer's interpreter")
    parser.add_argument("--variant", action="append", choices=TARGETS)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="to try a peer on")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--generations", type=int, default=3, help="ours; a peer runs one")
    options = parser.parse_args()
    variants = options.variant or list(TARGETS)

    # The fastest peer and thread count on the first variant is the one to beat throughout.
    def trial(python: str, threads: int) -> tuple[dict[str, Any], str, int]:
        return time_it(python, variant=variants[0], threads=threads, seed=0), python, threads

    def fastest(trials: list[Any]) -> Any:
        return min(trials, key=lambda trial: trial[0]["microseconds"])

    best = fastest([trial(python, options.threads[0]) for python in options.peer])
    first, peer, threads = fastest([best, *(trial(best[1], n) for n in options.threads[1:])])
    print(
        "| Variant | Side | µs per transition and update | Transitions | Updates "
        f"| Evaluation steps | Speed-up |\n{'|---' * 7}|"
    )
    for variant in variants:
        turns = []
        for seed in range(options.repeats):
            known = (variant, seed) == (variants[0], 0)
            theirs = first if known else peer_run(peer, threads, variant, seed)
            own = ours("quickstart", variant=variant, seed=seed, generations=options.generations)
            turns.append({f"AgileRL {theirs['version']}": theirs} | own)
        sides = by_side(turns)
        print("\n".join(row(variant, side, sides) for side in sides), flush=True)
    print(f"\nPeer threads: {threads}. torch {first['torch']}. Targets: {TARGETS}.")


if __name__ == "__main__":
    main()
