"""The quick-start workload, here and in the original AgileRL, in turns on the same cores.

    python benchmarks/quickstart.py --peer PATH/TO/python [--peer ...]

`nox -s benchmark` builds the peers' environments first. Run nothing else meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

WORKLOAD = Path(__file__).with_name("quickstart_workload.py")
TARGETS = {"default": 10, "layer_norm": 7, "architecture": 7}


def measure(python: str, cache: str, **options: object) -> dict[str, Any]:
    arguments = [f"--{name}={value}" for name, value in options.items()]
    done = subprocess.run(
        [python, WORKLOAD, *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "AGILERL_CACHE": cache, "WANDB_MODE": "offline"},
    )
    if done.returncode:
        raise ChildProcessError(done.stderr)
    result = json.loads(done.stdout)
    result["microseconds"] = 1e6 * result["seconds"] / result["transitions"]
    print(json.dumps({**options, **result}), file=sys.stderr, flush=True)
    return result


def median(runs: list[dict[str, Any]], key: str = "microseconds") -> float:
    return statistics.median(run[key] for run in runs)


def row(variant: str, side: str, runs: list[dict[str, Any]], peer: float) -> str:
    times = [run["microseconds"] for run in runs]
    cells = [
        variant,
        side,
        f"{median(runs):,.0f} ({min(times):,.0f} to {max(times):,.0f}, n={len(runs)})",
        *(f"{median(runs, key):,.0f}" for key in ("transitions", "updates", "evaluation_steps")),
        f"{peer / median(runs):.1f}",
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
        return measure(python, "", variant=variants[0], threads=threads, seed=0), python, threads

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
        cold: list[dict[str, Any]] = []
        warm: list[dict[str, Any]] = []
        for seed in range(options.repeats):
            same = {"variant": variant, "seed": seed}
            known = (variant, seed) == (variants[0], 0)
            try:
                theirs.append(first if known else measure(peer, "", threads=threads, **same))
            except ChildProcessError as failure:
                print(f"The peer failed on {same}; its first run stands in for that one.")
                print(failure, file=sys.stderr)
                theirs.append(first)
            with tempfile.TemporaryDirectory() as cache:
                for runs in (cold, warm):
                    runs.append(
                        measure(sys.executable, cache, generations=options.generations, **same)
                    )
        sides = {f"AgileRL {first['version']}": theirs, "ours, cold": cold, "ours, warm": warm}
        lines += [row(variant, side, runs, median(theirs)) for side, runs in sides.items()]
    print("\n".join(lines))
    print(f"\nPeer threads: {threads}. torch {first['torch']}. Targets: {TARGETS}.")


if __name__ == "__main__":
    main()
