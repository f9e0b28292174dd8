"""A small chat model learns to call a calculator on sums that it cannot do alone.

SFT on a few calls shows it the format, and GRPO goes on from rewards, with other wordings.

python examples/llm/calculator.py [--model NAME] [--steps N] [--seed N] [--out DIR]
"""

import json
import random
import re

from transformers import AutoModelForCausalLM, AutoTokenizer
from trial import arguments

import agilerl

WORDINGS = [
    "What is {} plus {}?",
    "A shop sold {} pens in May and {} in June. How many is that in all?",
    "Increase {} by {}.",
    "I had {} points and won {} more. What is my score?",
]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def correct(completions, total, **columns):
    """The last number that the model says must be the right one."""
    said = (re.findall(r"\d+", turns[-1]["content"].replace(",", "")) for turns in completions)
    return [float(numbers[-1:] == [str(n)]) for numbers, n in zip(said, total, strict=True)]


def problem(draw, wordings=WORDINGS):
    a, b = draw.randrange(10**4, 10**7), draw.randrange(10**4, 10**7)
    asked = {"role": "user", "content": draw.choice(wordings).format(a, b)}
    return {"prompt": [asked], "total": a + b, "arguments": {"a": a, "b": b}}


def demonstration(row):
    call = {"type": "function", "function": {"name": "add", "arguments": row["arguments"]}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": str(row["total"])},
        {"role": "assistant", "content": f"It is {row['total']}."},
    ]
    return {"messages": row["prompt"] + turns}


def under_transformers(folder, rows):
    """The merged model's score, with nothing of agilerl."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def reply(talks):
        inputs = tokenizer.apply_chat_template(
            talks, tools=[add], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        new = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
        return tokenizer.batch_decode(new, skip_special_tokens=True)

    talks = [list(row["prompt"]) for row in rows]
    for talk, text in zip(talks, reply(talks), strict=True):
        if found := re.search(r'\{"name": "add", "arguments": \{"a": \d+, "b": \d+\}\}', text):
            call = json.loads(found[0])
            talk.append({"role": "assistant", "content": "", "tool_calls": [{"function": call}]})
            talk.append({"role": "tool", "content": str(add(**call["arguments"]))})
    answers = [[{"content": text}] for text in reply(talks)]
    return sum(correct(answers, [row["total"] for row in rows])) / len(rows)


draw, options = random.Random(0), arguments(steps=48)
shown = [demonstration(problem(draw, WORDINGS[:1])) for _ in range(36)]
rows, further = ([problem(draw) for _ in range(count)] for count in (200, 50))
limit, task = {"max_output_tokens": 64}, {"reward": correct, "tools": [add]}

base = options.pop("model")
start = agilerl.train(
    "SFT",
    shown,
    model=base,
    tools=[add],
    epochs=1,
    held_out=4,
    population=1,
    seed=options["seed"],
    hyperparameters={"batch_size": 2},
)
run = agilerl.train(
    "GRPO", rows, model=start.out, held_out=32, hyperparameters=limit, **task, **options
)
run.best.export_merged(run.out / "merged")

untrained, taught = (type(run.best)(model_name=model, **limit) for model in (base, start.out))
scores = {
    "alone": agilerl.evaluate(untrained, further, reward=correct).mean,
    "with the tool, untrained": agilerl.evaluate(untrained, further, **task).mean,
    "after SFT": agilerl.evaluate(taught, further, **task).mean,
    "after GRPO": agilerl.evaluate(run.best, further, **task).mean,
    "merged, under transformers": under_transformers(run.out / "merged", further),
}
print(f"On {len(further)} further sums:", "; ".join(f"{k} {v:.2f}" for k, v in scores.items()))
print(run.best.act("What is 4821907 plus 77315?", tools=[add]))
