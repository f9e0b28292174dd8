"""What the examples share: their command line, and a test on rows that no run has seen."""

import argparse
import math
import statistics

import agilerl


def arguments(steps):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out")
    return vars(parser.parse_args())


def compare(run, model, task, episodes=None, **options):
    """Prints the champion's gain over the bare model, and returns it in standard errors."""
    untrained = type(run.best)(model_name=model, max_output_tokens=run.best.max_output_tokens)
    before, after = (
        agilerl.evaluate(agent, task, episodes=episodes or len(task), **options)
        for agent in (untrained, run.best)
    )
    gains = [new - old for old, new in zip(before.returns, after.returns, strict=True)]
    error = statistics.stdev(gains) / len(gains) ** 0.5
    print(
        f"On {len(gains)} further cases: {before.mean:.3f} before, {after.mean:.3f} after. "
        f"The gain's standard error is {error:.3f}."
    )
    gain = statistics.fmean(gains)
    if not error:  # every row gained the same
        return math.copysign(math.inf, gain) if gain else 0.0
    return gain / error
