"""The manual's code and the examples, with a tiny model in the place of the real one."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import agilerl
import language
from agilerl.cli import _main
from support import ROOT

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    language.saved_model(REAL)  # a folder of that name comes before the hub
    train, evaluate = agilerl.train, agilerl.evaluate

    def short_train(*arguments, settings=None, **options):
        few = {"training.eval_episodes": 4, "training.score_episodes": 4, "training.evo_steps": 2}
        return train(*arguments, **options | {"steps": 16}, settings=(settings or {}) | few)

    monkeypatch.setattr(agilerl, "train", short_train)
    monkeypatch.setattr(agilerl, "evaluate", lambda *a, **k: evaluate(*a, **k | {"episodes": 4}))
    monkeypatch.setattr(sys, "path", [str(ROOT / "examples/llm"), *sys.path])


def run_page(name):
    text, scope = (ROOT / "docs" / name).read_text(encoding="utf-8"), {}
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if kind == "python":
            exec(block, scope)
        if block.startswith("def score"):
            Path("rewards.py").write_text(block)
        for line in block.splitlines() * (kind == "sh"):
            _main(shlex.split(line)[1:])
    return scope


def test_the_first_page_runs():
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, language.rows())))
    assert run_page("llm.md")["model"].peft_config["default"].r >= 4
    assert Path("sums-model/model.safetensors").is_file()


def test_the_page_of_algorithms_runs():
    assert [member.steps[-1] for member in run_page("llm-algorithms.md")["pop"]] == [12, 12]


def test_the_page_of_games_runs():
    shutil.copy(language.GUESS, "guess.py")
    assert [member.steps[-1] for member in run_page("llm-games.md")["pop"]] == [4, 4]


def test_the_page_of_dialogues_runs():
    shutil.copy(language.GUESS, "guess.py")
    Path("log.jsonl").write_text("\n".join(map(json.dumps, language.logged_games(60))))
    assert run_page("llm-offline.md")["run"].best.algo == "ILQL"


@pytest.mark.parametrize("name", ["grpo", "dpo", "sft", "multiturn"])
def test_an_example_runs(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / f"examples/llm/{name}.py"), run_name="__main__")
    assert "standard error" in capsys.readouterr().out
