"""DPO teaches a small chat model to prefer the true answer to "is it even or odd?".

python examples/llm/dpo.py [--model NAME] [--steps N] [--seed N] [--out DIR]
"""

import random

from trial import arguments, compare

import agilerl

WORDS = ("It is even.", "It is odd.")
rows = [
    {"prompt": f"Is {n} even or odd?", "chosen": WORDS[n % 2], "rejected": WORDS[1 - n % 2]}
    for n in random.Random(0).sample(range(10, 2000), 1200)
]
data, further = rows[:1000], rows[1000:]

options = arguments(steps=1600)
run = agilerl.train("DPO", data, population=4, **options)
errors = compare(run, options["model"], further)
