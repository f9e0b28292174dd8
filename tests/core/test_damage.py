"""Whatever a manifest, journal or checkpoint holds, its reader gives a result or our own error."""

import copy
import json
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import agilerl
from agilerl import storage
from agilerl.errors import UsageError
from agilerl.runs.folder import RunFolder
from agilerl.training import run
from support import SMALL_RUN

CASES = int(os.environ.get("DAMAGE_CASES", 40))
ODD = [None, True, -1, 0, 3, 0.5, 10**12, 1e400, float("nan"), "", "x", "1e9", [], {}, [[]], [1, 2]]
ODD += [{"a": {}}, {1: 2}, ["x"], [None]]
TENSORS = [torch.zeros(0), torch.ones(3, 2), np.full(5, -7), np.ones((2, 2), bool)]


@pytest.fixture(scope="module", params=["RainbowDQN", pytest.param("PPO", marks=pytest.mark.slow)])
def sound(request, tmp_path_factory):
    settings = SMALL_RUN | {"training.evo_steps": 40, "training.eval_steps": 3}
    settings |= {"replay_buffer.max_size": 500} if request.param != "PPO" else {}
    options = {"population": 2, "seed": 0, "hyperparameters": {"learn_step": 20}, "steps": 160}
    out = tmp_path_factory.mktemp("sound") / "run"
    agilerl.train(request.param, "CartPole-v1", out=out, settings=settings, **options)
    return out


@pytest.fixture(autouse=True)
def only_reading(monkeypatch):
    """A damaged budget can be a valid, and very long, one."""
    monkeypatch.setattr(run, "_finish", lambda loop, *_: loop)


def spoiled(content, rng):
    start = rng.randrange(len(content))
    stop = start + rng.choice([1, 1, 8, 200, len(content)])
    filler = [b"", rng.randbytes(3), content[start:stop] * 2, b"\0" * (stop - start), b"[" * 5000]
    filler += [bytes([rng.choice(b"&*!:-{}[]\"'#\n\t9e.")]), b" !!python/name:os.system "]
    return content[:start] + rng.choice(filler) + content[stop:]


def altered(tree, rng, values):
    """With one entry, at any depth, replaced or gone."""
    holder = tree = copy.deepcopy(tree)
    while True:
        key = rng.choice(list(holder)) if isinstance(holder, dict) else rng.randrange(len(holder))
        if not (isinstance(holder[key], dict | list) and holder[key]) or rng.random() < 0.15:
            break
        holder = holder[key]
    if rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = rng.choice(values)
    return tree


def outcomes(sound, damage, read):
    """How many were read, and how many refused."""
    counts = [0, 0]
    for seed in range(CASES):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(sound, "run")
        damage(random.Random(seed))
        try:
            read()
            counts[0] += 1
        except UsageError as error:
            assert 10 < len(str(error)) < 3000, seed
            counts[1] += 1
        except Exception as error:
            error.add_note(f"With seed {seed}.")
            raise
    return counts


def resume():
    return agilerl.resume("run", progress=False)


@pytest.mark.parametrize("as_text", [True, False])
def test_manifests(sound, as_text):
    def damage(rng):
        file = Path("run/config.yaml")
        if as_text:
            file.write_bytes(spoiled(file.read_bytes(), rng))
        else:
            file.write_text(yaml.safe_dump(altered(yaml.safe_load(file.read_text()), rng, ODD)))

    assert outcomes(sound, damage, resume)[1]


def test_journals(sound):
    def damage(rng):
        file = Path("run/journal.jsonl")
        # With no path or time in it, each seed damages the same bytes in every test run.
        text = re.sub(r'"(out|seconds)": [^,]*', r'"\1": 0', file.read_text())
        rows = altered(list(map(json.loads, text.splitlines())), rng, ODD)
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        file.write_bytes(spoiled(content, rng) if rng.random() < 0.5 else content)

    def read():
        assert resume().generation == 2
        journal = RunFolder("run").journal
        journal.record({"event": "result"})
        assert journal.events()[-1] == {"event": "result"}

    assert outcomes(sound, damage, read) == [CASES, 0]
    assert outcomes(sound, damage, lambda: agilerl.history("run"))[0]


def test_damaged_bytes_of_the_newest_checkpoint_cost_one_generation(sound):
    def damage(rng):
        file = Path("run/checkpoints/generation-000002.safetensors")
        before = file.read_bytes()
        while (content := spoiled(before, rng)) == before:
            pass
        file.write_bytes(content)

    def read():
        assert resume().generation == 1

    assert outcomes(sound, damage, read) == [CASES, 0]


@pytest.mark.parametrize(
    ("file", "kind"),
    [("checkpoints/generation-000002", "checkpoint"), ("best/agent", "agent")],
)
def test_states_that_have_a_right_checksum_but_not_the_right_form(sound, file, kind):
    def damage(rng):
        path = f"run/{file}.safetensors"
        storage.save(path, kind, altered(storage.read(path, kind), rng, ODD + TENSORS))

    assert outcomes(sound, damage, resume if kind == "checkpoint" else lambda: agilerl.load("run"))[
        1
    ]
