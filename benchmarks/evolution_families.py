"""The strategies of `evolution.py` on one team, one bandit and one language model, at equal steps.

    python benchmarks/evolution_families.py

It resumes as that does. It needs scikit-learn for the digits, and downloads the language model.
"""

import argparse
import datetime
import itertools
import json
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evolution_cases import CONTESTANTS
from measuring import span, write_result

import agilerl

_CONTESTANTS = "single", "default", "tournament"


def team() -> dict[str, Any]:
    return {"algorithm": "IPPO", "task": "mpe2.simple_spread_v4", "steps": 200_000}


def bandit() -> dict[str, Any]:
    from sklearn.datasets import load_digits

    table = load_digits(as_frame=True).frame
    return {"algorithm": "NeuralUCB", "task": table, "label": "target", "steps": 8000}


def language() -> dict[str, Any]:
    """The task of examples/llm/sft.py. Its score is minus the loss."""
    first = datetime.date(1950, 1, 1)
    days = [first + datetime.timedelta(n) for n in random.Random(0).sample(range(30_000), 260)]
    rows = [{"prompt": f"Convert {d.day} {d:%B %Y}.", "target": d.isoformat()} for d in days]
    options = {"algorithm": "SFT", "task": rows, "model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    return options | {"steps": 160, "settings": {"training.eval_episodes": 12}}


FAMILIES: dict[str, Callable[[], dict[str, Any]]] = {
    f.__name__: f for f in (team, bandit, language)
}


def train(family: str, name: str, seed: int) -> dict[str, object]:
    contestant = CONTESTANTS[name]
    options: dict[str, Any] = FAMILIES[family]() | {"seed": seed, "progress": False}
    options |= {"population": contestant.population, "selection": contestant.selection}
    with tempfile.TemporaryDirectory() as out:
        run = agilerl.train(**options, out=out)
    return {"score": run.score, "seconds": round(run.seconds, 1), "verdict": run.verdict}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results/families")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    print("| Family | Contestant | Score | Seconds |\n|---|---|---|---|")
    for family, name in itertools.product(options.family or FAMILIES, _CONTESTANTS):
        files = {seed: options.results / f"{family}_{name}_{seed}.json" for seed in options.seeds}
        for seed, file in files.items():
            if not file.exists():
                write_result(file, train(family, name, seed))
        runs = [json.loads(file.read_text()) for file in files.values()]
        scores, seconds = ([run[key] for run in runs] for key in ("score", "seconds"))
        cells = family, name, span(scores, ".3g"), f"{statistics.median(seconds):.0f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
