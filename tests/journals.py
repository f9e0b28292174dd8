"""Journals written by hand, and large ones drawn at random."""

import json
import random
from pathlib import Path


def write(folder, rows):
    Path(folder).mkdir(exist_ok=True)
    with Path(folder, "journal.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return folder


def start(population, searched, task="Task-v0", **training):
    settings = {"algorithm": {"name": "DQN"}, "training": {"pop_size": population, **training}}
    fields = {"algorithm": "DQN", "task": task, "population": population, "budget": 900}
    return {"event": "start", **fields, "searched": searched, "settings": settings}


def member(index, parent, fitness, hyperparameters, size=100, mutation=None, mut=None, **metrics):
    lineage = {"index": index, "parent": parent, "mutation": mutation, "mut": mut}
    network = {"parameters": size, "architecture": {"actor": {"weight": [size // 10, 10]}}}
    rest = {"fitness": fitness, "metrics": metrics, "hyperparameters": hyperparameters}
    return lineage | network | rest


def generation(number, champion, members):
    totals = {"generation": number, "steps": 300 * number, "seconds": 2.5 * number}
    champion = dict(zip(("index", "generation", "score"), champion, strict=True))
    return {"event": "generation", **totals, "champion": champion, "members": members}


def result(generations, score):
    totals = {"steps": 300 * generations, "seconds": 2.5 * generations + 1}
    return {"event": "result", **totals, "score": score, "score_std": 0.5, "solved": True}


def three_generations(text="plain"):
    """Member 1 is copied to 3, and 3 to 4, which wins. `text` is wherever a user's words can be."""

    def own(index, parent, fitness, lr, mode, regret, **further):
        samples = [{"prompt": text, "completion": f"{index} {text}", "reward": fitness}]
        metrics = {"loss": 10.0 * (index + 1), "new_regret": regret, "samples": samples}
        row = member(index, parent, fitness, {"lr": lr, text: mode, "n": 3}, **further, **metrics)
        return row | {"parts": {text: fitness and 2 * fitness}}

    changed = {"kind": "rl_hp_mut", "changes": {"lr": [0.2, 0.4], text: [None, text]}}
    arguments = {"numb_new_nodes": 5, "seed": 1}
    grown = {"kind": "arch_mut", "method": "actor.add_node", "arguments": arguments}
    first = [
        own(0, None, 1.0, 0.1, None, 30),
        own(1, None, 6.0, 0.2, None, 10),
        own(2, None, 2.0, 0.7, text, 20),
    ]
    second = [
        own(1, 1, 5.0, 0.2, None, 10),
        own(2, 2, None, 0.7, text, 15),
        own(3, 1, 4.0, 0.4, text, 5, mutation=changed, mut=text),
    ]
    third = [
        own(1, 1, 7.0, 0.2, None, 1),
        own(3, 3, 7.0, 0.4, text, 2),
        own(4, 3, 9.0, 0.4, text, 0, mutation=grown, mut="add_node", size=150),
    ]
    return [
        start(3, ["lr", text], text, target_score=8),
        generation(1, (1, 1, 5.5), first),
        generation(2, (1, 1, 5.5), second),
        generation(3, (4, 3, 8.5), third),
        result(3, 8.25),
    ]


def evolved(population, generations, seed=0):
    """The worst quarter gives way to copies. Rows are about as long as a DQN run's."""
    rng, searched = random.Random(seed), [f"searched_{i}" for i in range(7)]
    fixed = {f"fixed_{i}": 64 for i in range(8)}

    def copy(index, parent):
        name = rng.choice(searched)
        before = parent["hyperparameters"][name]
        after = min(0.1, max(1e-4, before * rng.choice([0.5, 2])))
        values = parent["hyperparameters"] | {name: after, "double": rng.random() < 0.5}
        mutation = {"kind": "rl_hp_mut", "changes": {name: [before, after]}}
        size = max(1000, parent["parameters"] + rng.choice([-500, 0, 0, 0, 500]))
        return member(index, parent["index"], 0, values, size, mutation, name)

    def founder(index):
        values = {name: 10 ** rng.uniform(-4, -1) for name in searched} | {"double": True}
        return member(index, None, 0, values | fixed, 5000)

    yield start(population, [*searched, "double"], seed=seed)
    members, champion = list(map(founder, range(population))), (0, 0, -1e9)
    for number in range(1, generations + 1):
        for own in members:
            own["fitness"] = 200 - 400 * 0.02 ** (number / generations) + rng.gauss(0, 25)
            own["metrics"] = {"loss": rng.lognormvariate(0, 1), "training_return": rng.gauss(0, 9)}
        ranked = sorted(members, key=lambda own: -own["fitness"])
        if ranked[0]["fitness"] > champion[2]:
            champion = (ranked[0]["index"], number, ranked[0]["fitness"])
        yield generation(number, champion, members)
        newest, kept = max(own["index"] for own in members), ranked[: population - population // 4]
        members = [own | {"parent": own["index"], "mutation": None, "mut": None} for own in kept]
        members += [copy(newest + 1 + i, rng.choice(kept)) for i in range(population // 4)]
    yield result(generations, champion[2] - 60)
