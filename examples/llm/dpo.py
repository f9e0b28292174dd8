"""DPO teaches a small chat model to prefer the right sum to one that is slightly off.

python examples/llm/dpo.py [--model NAME] [--steps N] [--seed N] [--out DIR]
"""

import itertools
import random

from trial import arguments, compare

import agilerl

draw = random.Random(0)
pairs = draw.sample(list(itertools.product(range(10, 100), range(1, 10))), 800)
rows = [
    {
        "prompt": f"What is {a} plus {b}?",
        "chosen": f"It is {a + b}.",
        "rejected": f"It is {a + b + draw.choice([-3, -2, -1, 1, 2, 3])}.",
    }
    for a, b in pairs
]
data, further = rows[:600], rows[600:]

options = arguments(steps=1280)
run = agilerl.train("DPO", data, population=4, **options)
errors = compare(run, options["model"], further)
