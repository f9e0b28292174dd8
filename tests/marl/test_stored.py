"""Runs stored in format 1 open, and go on, in every release."""

import json
import shutil
from pathlib import Path

import pytest

import agilerl

STORED = Path(__file__).with_name("stored") / "format-1"


@pytest.mark.parametrize("name", ["matd3", "mappo", "self-play"])
def test_a_stored_run_plays_as_it_did_and_resumes(name, caplog):
    shutil.copytree(STORED / name, "run")
    task, returns = json.loads((STORED / "expected.json").read_text())[name]
    result = agilerl.evaluate(agilerl.load("run"), task, episodes=2)
    assert result.returns == pytest.approx(returns, rel=1e-4)
    run = agilerl.resume("run", steps=24, progress=False)
    assert (run.generations, run.steps) == (2, 24) and run.parts
    assert "start again" not in caplog.text
