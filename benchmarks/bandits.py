"""NeuralUCB and NeuralTS on Iris and digits, here and in the original AgileRL, in turns.

    python benchmarks/bandits.py --peer PATH/TO/python

`nox -s bandits` builds the peer's environment first, with scikit-learn for the tables.
Run nothing else meanwhile.
"""

import argparse
import itertools
import subprocess
import tempfile
from pathlib import Path

from measuring import column, in_turns, span, speed_up

ALGORITHMS, TABLES = ("NeuralUCB", "NeuralTS"), ("iris", "digits")
WRITE = """
import sys, sklearn.datasets
load = getattr(sklearn.datasets, f"load_{sys.argv[1]}")
load(as_frame=True).frame.to_csv(sys.argv[2], index=False)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", required=True, help="a peer's interpreter")
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="to try a peer on")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--generations", type=int, default=2)
    parser.add_argument("--warm", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print("| Algorithm | Table | Side, threads | Pulls | Regret | Pulls a second | Speed-up |")
    print(f"{'|---' * 7}|")
    with tempfile.TemporaryDirectory() as folder:
        for name, algorithm in itertools.product(options.tables, options.algorithms):
            table = Path(folder, f"{name}.csv")
            subprocess.run([options.peer[0], "-c", WRITE, name, table], check=True)
            same = {"algorithm": algorithm, "table": table, "generations": options.generations}
            sides = in_turns("bandits", options, **same)
            for side, runs in sides.items():
                cells = [column(runs, key) for key in ("transitions", "regret")]
                cells += [span(1e6 / run["microseconds"] for run in runs), speed_up(sides, side)]
                print(f"| {algorithm} | {name} | {side} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
