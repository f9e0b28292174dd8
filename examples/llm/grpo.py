"""GRPO teaches a small chat model to get a sum right within ten tokens, from rewards alone.

python examples/llm/grpo.py [--model NAME] [--steps N] [--seed N] [--out DIR]
"""

import itertools
import random
import re

from trial import arguments, compare

import agilerl


def reward(completion, answer, question):
    """The last number in the completion must be the right one."""
    return float(re.findall(r"\d+", completion)[-1:] == [answer])


pairs = random.Random(0).sample(list(itertools.product(range(10, 100), range(1, 10))), 800)
rows = [{"question": f"What is {a} plus {b}?", "answer": str(a + b)} for a, b in pairs]
data, further = rows[:600], rows[600:]

options = arguments(steps=480)
run = agilerl.train(
    "GRPO",
    data,
    reward=reward,
    population=4,
    hyperparameters={"max_output_tokens": 10},
    **options,
)
errors = compare(run, options["model"], further, reward=reward)
print(repr(run.best.act("What is 38 plus 7?")))
