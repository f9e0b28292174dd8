"""Jobs in the manner of TRL's quick starts, on both libraries with the same files and rewards.

    python benchmarks/trl_jobs.py --peer PATH/TO/python

Each takes one step of full fine-tuning on SmolLM2-135M-Instruct in float32. The libraries draw
different samples, so TRL's GRPO is handed ours. It fails unless the token ids and masks are equal,
and the losses and the gradients' norms agree.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

from measuring import measure
from trl_jobs_workload import JOBS

TOLERANCE = 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", required=True, help="an interpreter with TRL")
    peer = parser.parse_args().peer
    with tempfile.TemporaryDirectory() as folder:
        for name, job in JOBS.items():
            Path(folder, f"{name}.jsonl").write_text("\n".join(map(json.dumps, job.rows)))
        ours = measure("trl_jobs", sys.executable, side="ours", folder=folder)
        Path(folder, "ours.json").write_text(json.dumps(ours))
        theirs = measure("trl_jobs", peer, side="trl", folder=folder)
    print(
        "| Job | Ids and masks | Loss | TRL's | Gradient's norm | TRL's |",
        "|---" * 6 + "|",
        sep="\n",
    )
    agree = True
    for name in JOBS:
        both = ours[name], theirs[name]
        is_same = sorted(both[0]["sequences"]) == sorted(both[1]["sequences"])
        pairs = [[side[key] for side in both] for key in ("loss", "grad_norm")]
        agree &= is_same and all(
            math.isclose(*pair, rel_tol=TOLERANCE, abs_tol=1e-6) for pair in pairs
        )
        numbers = " | ".join(f"{value:.5f}" for pair in pairs for value in pair)
        print(f"| {name} | {'equal' if is_same else 'DIFFERENT'} | {numbers} |")
    sys.exit(not agree)


if __name__ == "__main__":
    main()
