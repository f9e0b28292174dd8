"""The programs in tests/programs, unchanged, here and in the original AgileRL.

    python benchmarks/programs.py --peer PATH/TO/python

Each of their functions named `run_*` is one case. It fails if a case fails here. `nox -s api`
builds the peer's environment first.
"""

import argparse
import sys

from measuring import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="an interpreter that has AgileRL 2.7.1")
    theirs, ours = (measure("programs", p) for p in (parser.parse_args().peer, sys.executable))
    print(f"| Case | AgileRL | Ours |\n{'|---' * 3}|")
    for case, outcome in ours.items():
        print(f"| {case} | {theirs[case]} | {outcome} |")
    sys.exit(set(ours.values()) != {"runs"})


if __name__ == "__main__":
    main()
