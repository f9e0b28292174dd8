"""A small chat model learns to guess a number in three turns, from the reward at the end alone.

python examples/llm/multiturn.py [--model NAME] [--steps N] [--seed N] [--out DIR]
"""

from guess import GuessTheNumber
from trial import arguments, compare

import agilerl

options = arguments(steps=768)
run = agilerl.train(
    "GRPO",
    GuessTheNumber,
    max_turns=3,
    population=2,
    hyperparameters={"max_output_tokens": 4},
    **options,
)
errors = compare(run, options["model"], GuessTheNumber, episodes=400, max_turns=3)
opening, _ = GuessTheNumber().reset()
print(repr(run.best.act(opening)))
