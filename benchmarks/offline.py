"""TD3BC and IQL against d3rlpy's, on the same data and for as many updates.

    taskset -c 0 python benchmarks/offline.py --peer PATH/TO/python

The datasets are made once, in `--data`. Each run leaves a file in `--results`, and is not run
again while that is there. Run nothing else on its core.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import minari
import numpy as np
from measuring import measure, write_result
from offline_data import KINDS, MEDIUM, dataset_id, make_datasets

_ALGORITHMS, _UPDATES = ("TD3BC", "IQL"), 20_000


def save_for_peer(name: str, path: Path) -> None:
    """d3rlpy pins a Gymnasium that this Minari cannot use, so it gets the same steps as arrays."""
    episodes = list(minari.load_dataset(name).iterate_episodes())
    np.savez(
        path,
        observations=np.concatenate([e.observations[:-1] for e in episodes], dtype=np.float32),
        actions=np.concatenate([e.actions for e in episodes], dtype=np.float32),
        rewards=np.concatenate([e.rewards for e in episodes], dtype=np.float32),
        terminals=np.concatenate([e.terminations for e in episodes]),
        timeouts=np.concatenate([e.truncations & ~e.terminations for e in episodes]),
    )


def describe(name: str) -> dict[str, float]:
    data = minari.load_dataset(name)
    returns = [float(episode.rewards.sum()) for episode in data.iterate_episodes()]
    return {"steps": int(data.total_steps), "return": statistics.fmean(returns)}


def run(side: str, algorithm: str, task: str, kind: str, seed: int, peer: str) -> object:
    name, options = dataset_id(task, kind), {"updates": _UPDATES, "seed": seed}
    make_datasets(task)
    with tempfile.TemporaryDirectory() as scratch:
        python, data = (sys.executable, name) if side == "ours" else (peer, f"{scratch}/data.npz")
        if side != "ours":
            save_for_peer(name, Path(data))
        which = {"side": side, "algorithm": algorithm, "task": task, "data": data}
        return measure("offline", python, scratch, **which, **options) | {"data": describe(name)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", required=True, help="an interpreter with d3rlpy")
    parser.add_argument("--algorithm", action="append", choices=_ALGORITHMS, help="default: all")
    parser.add_argument("--task", action="append", choices=MEDIUM, help="default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--data", type=Path, default=Path(".nox/minari"))
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results/offline")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    os.environ["MINARI_DATASETS_PATH"] = str(options.data.absolute())

    heads = "Algorithm | Data | Steps | Its return | Ours | d3rlpy | Ratio | Seconds | d3rlpy's"
    print(f"| {heads} |\n{'|---' * 9}|")
    cases = itertools.product(options.algorithm or _ALGORITHMS, options.task or MEDIUM, KINDS)
    for algorithm, task, kind in cases:
        sides = []
        for side in ("ours", "d3rlpy"):
            stem = f"{side}_{algorithm}_{dataset_id(task, kind)}"
            files = {seed: options.results / f"{stem}_{seed}.json" for seed in options.seeds}
            for seed, file in files.items():
                if not file.exists():
                    write_result(file, run(side, algorithm, task, kind, seed, options.peer))
            sides.append([json.loads(file.read_text()) for file in files.values()])
        data = sides[0][0]["data"]
        scores, seconds = (
            [statistics.fmean(result[key] for result in side) for side in sides]
            for key in ("score", "seconds")
        )
        cells = [algorithm, f"{task}, {kind}"]
        cells += [f"{value:,.0f}" for value in (data["steps"], data["return"], *scores)]
        cells += [f"{scores[0] / scores[1]:.2f}", *(f"{value:.0f}" for value in seconds)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
