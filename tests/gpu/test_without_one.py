"""Without a GPU, the tests beside this one run on a simulated one, in processes of their own."""

import os
from pathlib import Path

import pytest

from agilerl.devices import gpu
from support import environment, python

OF_LANGUAGE = "GRPO or GSPO or CISPO or LLM or DPO or SFT or ILQL or BC_LM or language"


@pytest.mark.skipif(gpu() is not None, reason="there is a GPU")
@pytest.mark.parametrize("part", [OF_LANGUAGE, f"not ({OF_LANGUAGE})"], ids=["language", "others"])
def test_on_the_simulated_gpu(part):
    options = "-q", "-p", "simulated", "-p", "no:cacheprovider", f"--basetemp={Path.cwd() / 'own'}"
    variables = {k: v for k, v in environment().items() if not k.startswith("PYTEST_XDIST")}
    folder = os.fspath(Path(__file__).parent)
    done = python("-m", "pytest", *options, folder, "-k", part, env=variables, check=False)
    assert done.returncode == 0, done.stdout[-20_000:]
    assert " passed" in done.stdout
