"""What a release stored must open, whole, in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import agilerl
import language

STORED = Path(__file__).with_name("stored") / "format-1"


def test_a_run_stored_in_format_1_opens_and_goes_on():
    shutil.copytree(STORED / "grpo", "run")
    model = transformers.AutoModelForCausalLM.from_pretrained(STORED / "model")
    objects = {"model": model, "tokenizer": language.tokenizer()}
    expected = json.loads((STORED / "expected.json").read_text())
    champion = agilerl.load("run", **objects)
    logits = champion.actor(torch.tensor([[3, 9, 12]])).logits[0, -1]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)
    assert champion.act("1+2=?") == expected["answer"]
    run = agilerl.resume("run", steps=16, task=expected["rows"], reward=language.digits, **objects)
    assert (run.steps, run.generations, run.updates) == (16, 2, 8)
