"""`device="auto"` tries a GPU before it trusts it. No test here has a GPU."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import agilerl
import language
from agilerl.algorithms import SFT
from agilerl_llm.backends import backend

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _untried():
    backend.device_fault.cache_clear()
    yield
    backend.device_fault.cache_clear()


@pytest.fixture
def _in_bfloat16(monkeypatch):
    monkeypatch.setattr(backend, "default_dtype", lambda device: "bfloat16")


@pytest.mark.usefixtures("_in_bfloat16")
def test_a_sound_device_passes_and_no_generator_is_touched():
    before = torch.get_rng_state()
    assert backend.device_fault(CPU) is None and torch.equal(torch.get_rng_state(), before)


@pytest.mark.usefixtures("_in_bfloat16")
@pytest.mark.parametrize("what", ["log-probabilities", "gradients"])
def test_a_device_that_computes_wrongly_fails(what):
    def faulty(layer, inputs, output):
        if not isinstance(layer, torch.nn.Linear) or output.dtype != torch.bfloat16:
            return output
        return output * torch.nan if what != "gradients" else 2 * output.detach() - output

    with register_module_forward_hook(faulty):
        assert f"in bfloat16, its {what} differ" in backend.device_fault(CPU)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that fails")
def test_a_run_goes_on_on_the_cpu_if_the_gpu_fails(monkeypatch, caplog):
    options = {"model": language.saved_model(), "steps": 4, "population": 2, "seed": 0}
    expected = agilerl.train("SFT", language.rows(), **options, progress=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    run = agilerl.train("SFT", language.rows(), **options, progress=False)
    assert (run.score, run.best.device) == (expected.score, CPU)
    assert caplog.text.count("so the CPU is used") == 1
    assert SFT(model_name="tiny").device == CPU and "failed a trial update" in caplog.text
