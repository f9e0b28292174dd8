"""Runs of format 1 go on with the tokens, rows and limits that they began with."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import agilerl
import language
from chats import assistant, call, user

STORED = Path(__file__).with_name("stored")
TEMPLATE = "{% if tools %}tools{% endif %}" + language.CHAT.replace("<end>", "<system>")


def conversation(n):
    first = assistant(f"is {n}", tool_calls=[call("add", {})], reasoning_content="so")
    return [user(f"{n % 7}+1"), first, user("and"), assistant(f"{n} too")]


def tagged(completion, answer, question):
    return len(completion) + 10 * (answer is None)


class Lengths:
    max_turns = 20

    def reset(self, seed):
        return f"game {seed % 10}", {}

    def step(self, action):
        return "on", len(action), False, False, {}


TOOLS = [{"name": "add"}]
CHATS = [{"messages": conversation(n), "tools": TOOLS, "reward": n % 2} for n in range(20)]
QUESTIONS = [{"question": f"{n // 2}+1", "answer": n if n % 3 else None} for n in range(20)]
RUNS = {
    "sft": {"task": CHATS},
    "bc_lm": {"task": CHATS},
    "questions": {"task": QUESTIONS, "reward": tagged},
    "game": {"task": Lengths},
}


def objects():
    model = transformers.AutoModelForCausalLM.from_pretrained(STORED / "format-1" / "model")
    return {"model": model, "tokenizer": language.tokenizer(chat_template=TEMPLATE)}


def outcome(name):
    """What the stored agent answers, and what its run makes of as many steps again."""
    champion = agilerl.load(name, **objects())
    answers = [champion.act(asked) for asked in ("1+2", "game", conversation(3)[:3])]
    run = agilerl.resume(name, steps=8, progress=False, **RUNS[name], **objects())
    last = run.journal[-1]["members"][0]
    return {"answers": answers, "figures": [run.score, last["fitness"], last["metrics"]["loss"]]}


@pytest.mark.parametrize("name", RUNS)
def test_it_acts_and_goes_on_as_it_did(name):
    shutil.copytree(STORED / "format-1-chat" / name, name)
    expected = json.loads((STORED / "format-1-chat" / "expected.json").read_text())[name]
    found = outcome(name)
    assert found["answers"] == expected["answers"]
    assert found["figures"] == pytest.approx(expected["figures"], abs=1e-4)
