"""The quick-start workload, here and in the original AgileRL, in turns on the same cores.

    python benchmarks/quickstart.py --peer PATH/TO/python [--peer ...]

`nox -s benchmark` builds the peers' environments first. Run nothing else meanwhile.
"""

import argparse
import functools
import sys
import tempfile
from typing import Any

from measuring import Runs, column, measure, median

time_it = functools.partial(measure, "quickstart")
TARGETS = {"default": 10, "layer_norm": 7, "architecture": 7}


def row(variant: str, side: str, runs: Runs, peer: float) -> str:
    cells = [
        variant,
        side,
        column(runs, "microseconds"),
        *(f"{median(runs, key):,.0f}" for key in ("transitions", "updates", "evaluation_steps")),
        f"{peer / median(runs, 'microseconds'):.1f}",
    ]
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
    lines = [
        "| Variant | Side | µs per transition and update | Transitions | Updates "
        "| Evaluation steps | Speed-up |",
        "|---|---|---|---|---|---|---|",
    ]
    for variant in variants:
        theirs = []
        cold: Runs = []
        warm: Runs = []
        for seed in range(options.repeats):
            same = {"variant": variant, "seed": seed}
            known = (variant, seed) == (variants[0], 0)
            try:
                theirs.append(first if known else time_it(peer, threads=threads, **same))
            except ChildProcessError as failure:
                print(f"The peer failed on {same}; its first run stands in for that one.")
                print(failure, file=sys.stderr)
                theirs.append(first)
            with tempfile.TemporaryDirectory() as cache:
                for runs in (cold, warm):
                    runs.append(
                        time_it(sys.executable, cache, generations=options.generations, **same)
                    )
        sides = {f"AgileRL {first['version']}": theirs, "ours, cold": cold, "ours, warm": warm}
        slow = median(theirs, "microseconds")
        lines += [row(variant, side, runs, slow) for side, runs in sides.items()]
    print("\n".join(lines))
    print(f"\nPeer threads: {threads}. torch {first['torch']}. Targets: {TARGETS}.")


if __name__ == "__main__":
    main()
