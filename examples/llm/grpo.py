"""GRPO teaches a small chat model to name the larger of two numbers, from rewards alone.

python examples/llm/grpo.py [--model NAME] [--steps N] [--seed N] [--out DIR]
"""

import itertools
import random
import re

from trial import arguments, compare

import agilerl


def reward(completion, answer, question):
    """The first number in the completion must be the right one."""
    first = re.search(r"\d+", completion)
    return float(first is not None and first[0] == answer)


pairs = random.Random(0).sample(list(itertools.combinations(range(10, 100), 2)), 1200)
rows = [
    {"question": "Which is larger, {} or {}?".format(*pair[:: (-1) ** i]), "answer": str(pair[1])}
    for i, pair in enumerate(pairs)
]
data, further = rows[:1000], rows[1000:]

options = arguments(steps=640)
run = agilerl.train(
    "GRPO",
    data,
    reward=reward,
    population=4,
    hyperparameters={"max_output_tokens": 8},
    settings={"training.eval_episodes": 48},
    **options,
)
errors = compare(run, options["model"], further, reward=reward)
print(repr(run.best.act("Which is larger, 38 or 83?")))
