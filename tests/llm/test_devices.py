"""`device="auto"` tries a GPU before it trusts it. No test here has a GPU."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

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
