"""Two real processes, data-parallel and under each stage of ZeRO, against one process."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers

import agilerl
import language
import launched
from support import assert_close, assert_same, launch, python

pytest.importorskip("deepspeed")
TOKENS = torch.arange(3, 20)[None]


@pytest.mark.slow
@pytest.mark.parametrize("stages", [(0, 3), (1, 2)], ids=str)
def test_two_processes_do_what_one_does(stages):
    language.saved_model()
    with ThreadPoolExecutor(1) as pool:
        pair = pool.submit(launch, launched.__file__, *stages)
        (updates, size), loop = launched.updates(), launched.loop("loop")
        history = launched.train("run", 18)
        pair.result()
    assert any(member["mut"] for row in history for member in row["members"])
    for stage in stages:
        main, other = (torch.load(f"found-{stage}-{i}.pt", weights_only=False) for i in (0, 1))
        assert_same(main, other)
        assert_close([main["updates"][0], main["loop"], main["history"]], [updates, loop, history])
        assert main["updates"][1] < size / 100 if stage == 3 else main["updates"][1] >= size
        for saved, alone in ((f"run-{stage}/best", "run"), (f"loop-{stage}", "loop")):
            base = transformers.AutoModelForCausalLM.from_pretrained("tiny")
            logits = peft.PeftModel.from_pretrained(base, f"{saved}/adapter")(TOKENS).logits
            assert_close(logits, agilerl.load(alone).actor(TOKENS).logits)
            assert torch.dist(logits, language.model()(TOKENS).logits) > 1
    assert agilerl.resume(f"run-{stage}", steps=24, progress=False).generations == 4


@pytest.mark.slow
def test_the_command_line_shares_a_run():
    Path("data.jsonl").write_text("\n".join(map(json.dumps, language.rows())))
    command = f"train SFT data.jsonl --model {language.saved_model()} --steps 32 --population 2"
    command = [*command.split(), "--seed=0", "--json", "--quiet"]
    shared = json.loads(launch("-m", "agilerl", *command, "--accelerate").stdout)
    alone = json.loads(python("-m", "agilerl", *command, "--out=alone").stdout)
    assert shared["score"] == pytest.approx(alone["score"], rel=1e-3)
    assert len(list(Path("runs").iterdir())) == 1
