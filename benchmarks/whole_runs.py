"""QLoRA and full fine-tuning on a real model: each must learn, resume exactly, and load with the
score that it reported. The task is to rewrite dates.
"""

import argparse
import datetime
import json
import random
import resource
import sys
import tempfile
from pathlib import Path

import torch

import agilerl
from agilerl.algorithms import SFT
from agilerl.training.api import evaluate_run
from agilerl.training.run import Run

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48
KINDS: dict[str, dict[str, object]] = {"qlora": {"quantization": "4bit"}, "full": {"lora": False}}


def rows(count: int) -> list[dict[str, str]]:
    days = (
        datetime.date.fromordinal(n)
        for n in random.Random(0).sample(range(700_000, 740_000), count)
    )
    return [
        {"instruction": f"Rewrite {day:%d %B %Y}.", "output": f"{day:%Y/%m/%d}"} for day in days
    ]


def check(kind: str, folder: Path) -> bool:
    data, test = folder / "train.jsonl", folder / "test.jsonl"
    lines = list(map(json.dumps, rows(STEPS + 32)))
    data.write_text("\n".join(lines[:STEPS]))
    test.write_text("\n".join(lines[STEPS:]))

    def train(steps: int) -> Run:
        return agilerl.train(
            *("SFT", str(data)),
            model=MODEL,
            test=test,
            steps=steps,
            population=1,
            seed=0,
            settings={"training.evo_steps": STEPS // 2},
            out=folder / str(steps),
            progress=False,
            **KINDS[kind],  # type: ignore[arg-type]
        )

    whole = train(STEPS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    resumed = agilerl.resume(train(STEPS // 2).out, steps=STEPS, progress=False)
    pairs = zip(*(run.best.adapter.parameters() for run in (whole, resumed)), strict=True)
    is_exact = all(torch.equal(*pair) for pair in pairs) and whole.score == resumed.score
    loaded = evaluate_run(whole.out, None, None, 0).mean
    before = agilerl.evaluate(SFT(model_name=MODEL), str(test)).mean
    print(
        f"{kind}: loss {-before:.3f} before and {-whole.score:.3f} after, in {whole.seconds:.0f} s "
        f"and {peak:.1f} GB; loaded, {-loaded:.3f}; the resume is {'exact' if is_exact else 'OFF'}."
    )
    return is_exact and loaded == whole.score > before / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    passed = []
    for kind in parser.parse_args().kinds:
        with tempfile.TemporaryDirectory() as scratch:
            passed.append(check(kind, Path(scratch)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
