"""Ordinary torch modules, as a user's network or encoder, on every path."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import DQN
from agilerl.engine.engine import Engine, choose_path
from agilerl.wrappers.make_evolvable import MakeEvolvable
from support import FOUR, SMALL_RUN, assert_same, with_slow

SHAPE = (2, 8, 8)


class Tokens(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.embedding, self.recurrent = nn.Embedding(10, 5), recurrent
        self.output = nn.Linear(6 * (1 + getattr(recurrent, "bidirectional", False)), 4)

    def forward(self, x):
        steps = self.embedding((10 * x[:, 0, 0, :3]).long())
        if isinstance(self.recurrent, nn.RNNBase):
            return self.output(self.recurrent(steps)[0][:, -1])
        state = None
        for step in steps.unbind(1):
            state = self.recurrent(step, state)
        return self.output(state[0] if isinstance(state, tuple) else state)


class Peak(nn.Module):
    """Its buffer changes only on inputs that a trial is unlikely to have."""

    def __init__(self, always=False):
        super().__init__()
        self.peak, self.always = nn.Buffer(torch.tensor(1.0)), always

    def forward(self, x):
        if self.training or self.always:
            self.peak.copy_(self.peak.maximum(x.detach().max()))
        return x / self.peak.clone()


def convolutional(*layers):
    return nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), *layers, nn.Flatten(), nn.Linear(36, 4))


def dense(*layers):
    return nn.Sequential(nn.Flatten(), nn.Linear(128, 7, bias=False), *layers, nn.Linear(7, 4))


NETWORKS = {
    "pooling": lambda: convolutional(nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
    "norms": lambda: dense(nn.BatchNorm1d(7), nn.Tanh(), nn.RMSNorm(7)).insert(0, Peak()),
    "lstm": lambda: Tokens(nn.LSTM(5, 6, 2, batch_first=True)),
    "gru": lambda: Tokens(nn.GRU(5, 6, batch_first=True, bidirectional=True)),
    "group norm": lambda: convolutional(nn.GroupNorm(2, 4), nn.AvgPool2d(2)),
    "frozen statistics": lambda: dense(nn.BatchNorm1d(7).eval()),
    "lstm cell": lambda: Tokens(nn.LSTMCell(5, 6)),
    "gru cell": lambda: Tokens(nn.GRUCell(5, 6)),
    "converted": lambda: MakeEvolvable(
        convolutional(nn.ReLU(), nn.MaxPool2d(2)), torch.zeros(1, *SHAPE)
    ),
}


@pytest.mark.parametrize("name", with_slow(NETWORKS, *list(NETWORKS)[4:]))
def test_the_paths_agree_in_weights_statistics_and_actions(name, caplog):
    rng, shape, results = np.random.default_rng(0), (3, 2, 16), {}
    obs = rng.random((2, *shape, *SHAPE), np.float32) * (3 if name == "norms" else 1)
    batches = {"obs": obs[0], "next_obs": obs[1], "action": rng.integers(4, size=shape)}
    batches |= {key: rng.random(shape, np.float32) for key in ("reward", "discount")}
    for path in ("plain", "stacked", "compiled"):
        torch.manual_seed(0)
        space, engine = spaces.Box(0, 1, SHAPE), Engine(path)
        members = [
            DQN(space, FOUR, seed=0, batch_size=size, actor_network=NETWORKS[name]())
            for size in (16, 11)
        ]
        engine.begin([member.learner for member in members])
        engine.update({key: torch.tensor(value) for key, value in batches.items()}, [3, 2])
        engine.catch_up()
        values = engine.forward(np.array([0, 1, 1]), obs[0, 0, 0, :3])
        engine.end()
        assert engine.path == path and (path == "plain" or engine.outlines)
        results[path] = [values, *(member.state_dict() for member in members)]
    for path in ("stacked", "compiled"):
        assert_same(results[path], results["plain"], atol=3e-5, rtol=1e-3)
    assert not caplog.messages


class Normalised(nn.Sequential):
    def __init__(self, num_inputs, num_outputs):
        super().__init__(nn.Linear(num_inputs, num_outputs), nn.BatchNorm1d(num_outputs), nn.ReLU())


def test_a_run_with_batch_statistics_resumes_exactly():
    def train(steps):
        settings = SMALL_RUN | {"training.evo_steps": 60, "training.eval_steps": 10}
        options = {"population": 2, "seed": 0, "progress": False, "settings": settings}
        network = {"encoder_cls": Normalised}
        return agilerl.train(
            "DQN", "CartPole-v1", steps=steps, network=network, engine="compiled", **options
        )

    straight = train(360)
    resumed = agilerl.resume(train(240).out, steps=360, encoder_cls=Normalised, progress=False)
    assert_same(resumed.journal, straight.journal)
    assert straight.best.actor.encoder[1].num_batches_tracked == 2 * straight.best.updates > 0


def test_a_network_that_writes_while_it_acts_stays_plain():
    agent = DQN(spaces.Box(0, 1, SHAPE), FOUR, actor_network=dense().insert(0, Peak(always=True)))
    with pytest.raises(ValueError, match="cannot be stacked"):
        choose_path("compiled", [agent.learner], 1)
