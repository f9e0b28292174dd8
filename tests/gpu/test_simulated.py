"""What only the simulated GPU can show: what it refuses, and how often the host has to wait."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

import agilerl
import language
from agilerl.algorithms import DQN, SFT
from agilerl.data.replay import ReplayStorage
from agilerl.devices import CaptureError, capture
from agilerl.engine.engine import Engine
from agilerl.engine.inference import StackedForward
from agilerl.engine.trace import trace
from agilerl.runs.folder import RunFolder
from agilerl.training.replay_updater import ReplayUpdater
from support import Counter, assert_same, quick

if not (simulated := sys.modules.get("simulated")):
    pytest.skip("needs `pytest -p simulated`", allow_module_level=True)
SIM = torch.device("sim")


@contextlib.contextmanager
def counting():
    simulated.counts.clear()
    yield (found := {})
    found |= {name: simulated.counts[name] for name in ("launches", "replays", "waits")}


def test_it_refuses_mixed_devices_and_float64():
    x = torch.ones(2, device=SIM)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="float64"):
        x.double()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@pytest.mark.parametrize(
    "function",
    [lambda x: x + x.new_tensor(np.array([1.0, 2.0])), lambda x: x[[1, 0]] + x.flip(0)],
    ids=["new_tensor", "indices"],
)
def test_a_constant_on_the_host_cannot_be_captured_until_it_is_traced(function):
    x, result = torch.ones(2, device=SIM), torch.zeros(2, device=SIM)
    with pytest.raises(CaptureError, match="host is not permitted"):
        capture(lambda: result.copy_(function(x)), SIM)
    graph = trace(function, x)
    replay = capture(lambda: result.copy_(graph(x)[0]), SIM)
    x.copy_(torch.tensor([3.0, 5.0]))
    replay()
    assert result.tolist() == function(torch.tensor([3.0, 5.0])).tolist()


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.cpu, torch.Tensor.nonzero])
def test_a_read_cannot_be_captured(read):
    x = torch.ones(1, device=SIM)
    with pytest.raises(CaptureError, match="not permitted"):
        capture(lambda: read(x), SIM)


def test_an_update_is_one_graph_and_a_block_never_waits():
    box, rng = spaces.Box(-1, 1, (3,)), np.random.default_rng(0)
    members = DQN.population(2, box, spaces.Discrete(2), device=SIM, seed=0, n_step=2)
    obs = torch.from_numpy(rng.random((101, 3), np.float32))
    rows = {"obs": obs[:-1], "next_obs": obs[1:], "action": torch.zeros(100, dtype=torch.int64)}
    memory = ReplayStorage(100, SIM)
    memory.append(rows | {"reward": torch.ones(100), "done": torch.zeros(100)}, np.arange(-1, 99))
    assert memory.columns["obs"].device.type == "sim"
    engine, updater = Engine("compiled"), ReplayUpdater(memory, members, None)
    engine.begin([member.learner for member in members])
    updater.begin(members, engine)
    updater.update([1, 1])
    with counting() as block:
        updater.update([5, 3])
    assert (block["replays"], block["waits"]) == (5, 0)

    assert isinstance(engine.forward, StackedForward)
    owners, seen = np.array([0, 1, 1]), obs[:3].numpy()
    engine.forward(owners, seen)
    with counting() as step:
        engine.forward(owners, seen)
    assert step == {"launches": 4, "replays": 1, "waits": 1}  # two uploads, and the result


def test_a_replay_that_does_not_fit_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(torch.sim, "total_memory", 10**6)
    settings = {"replay_buffer.max_size": 10**5}
    assert quick("DQN", Counter, 80, settings, device=SIM).updates
    with pytest.raises(ValueError, match="the GPU has"):
        ReplayStorage(10**6, SIM).fit({"reward": torch.ones(1), "done": torch.ones(1)})


def test_dropout_resumes_exactly_and_leaves_the_generator_alone():
    def network():
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2)
        return {"actor_network": torch.nn.Sequential(*layers)}

    options = {"device": SIM, "settings": {"training.evo_steps": 80, "batch_size": 8}}
    quick("DQN", "CartPole-v1", 160, **options, **network(), out="whole")
    quick("DQN", "CartPole-v1", 80, **options, **network(), out="parts")
    objects = network()
    torch.sim.manual_seed(1)
    before = torch.sim.get_rng_state()
    agilerl.resume("parts", steps=160, **objects, progress=False)
    assert torch.equal(torch.sim.get_rng_state(), before)
    assert_same(*(RunFolder(name).read_checkpoint() for name in ("whole", "parts")))


@pytest.fixture
def _broken(monkeypatch):
    def run(operator, args, kwargs, works=simulated._run):
        if "mm" in operator.__name__:
            raise RuntimeError("no kernel image is available")
        return works(operator, args, kwargs)

    monkeypatch.setattr(simulated, "_run", run)


@pytest.mark.usefixtures("_broken")
def test_a_gpu_that_fails_is_left_for_the_cpu(caplog):
    assert quick("DQN", Counter, 20).best.device.type == "cpu"
    assert "A trial update on the GPU failed" in caplog.text


@pytest.mark.usefixtures("_broken")
def test_a_language_model_leaves_it_too(caplog):
    from agilerl_llm.backends.backend import device_fault

    device_fault.cache_clear()
    options = {"model": language.saved_model(), "steps": 4, "population": 2, "progress": False}
    assert agilerl.train("SFT", language.rows(), **options).best.device.type == "cpu"
    assert caplog.text.count("so the CPU is used") == 1
    assert SFT(model_name="tiny").device.type == "cpu"
    device_fault.cache_clear()
