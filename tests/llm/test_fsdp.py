"""Two real processes that each hold half of a model, against one that holds it all."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import agilerl
import language
import launched
from agilerl.algorithms import SFT
from agilerl.runs.folder import RunFolder
from support import assert_close, assert_same, launch


@pytest.mark.slow
def test_two_processes_do_what_one_does_and_resume_exactly():
    language.shaken(SFT(model_name=language.saved_model())).save_checkpoint("start")
    language.saved_model("gpt2", "gpt2")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, language.rows())))
    with ThreadPoolExecutor(1) as pool:
        pair = pool.submit(launch, launched.__file__, "fsdp")
        alone, size = launched.divided("alone")
        pair.result()
    (main, held), (other, rest) = (torch.load(f"found-{i}.pt", weights_only=False) for i in (0, 1))
    assert_same(main, other)
    assert_close(main, alone)
    assert held + rest == size and held == pytest.approx(rest, rel=0.05)
    assert_same(*(RunFolder(out).read_checkpoint() for out in ("shared", "shared-resumed")))
    assert {path.name for path in Path("shared/best").iterdir()} == {"agent.safetensors"}
    resumed = agilerl.resume("shared", fsdp=False, progress=False)
    assert resumed.score == pytest.approx(main["score"], rel=1e-4)
