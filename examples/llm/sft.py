"""SFT teaches a small chat model to write dates in the ISO form.

python examples/llm/sft.py [--model NAME] [--steps N] [--seed N] [--out DIR]
"""

import datetime
import random

from trial import arguments, compare

import agilerl

first = datetime.date(1950, 1, 1)
days = [first + datetime.timedelta(n) for n in random.Random(0).sample(range(30_000), 700)]
rows = [{"prompt": f"Convert {day.day} {day:%B %Y}.", "target": day.isoformat()} for day in days]
data, further = rows[:500], rows[500:]

options = arguments(steps=480)
run = agilerl.train("SFT", data, population=4, **options)
errors = compare(run, options["model"], further)
print(repr(run.best.act("Convert 9 November 1989.")))
