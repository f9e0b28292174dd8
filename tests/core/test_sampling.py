"""`act(deterministic=False)` and its ONNX export draw from the policy."""

import math

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import agilerl
from agilerl.algorithms import BC, DQN, PPO, SAC, TD3
from simulators import with_outputs

SEEN, OBS = spaces.Box(-1, 1, (2,)), np.zeros(2, np.float32)
CHOICES, FORCE = spaces.Discrete(3, start=5), spaces.Box(0, 20, (1,))
MASK = np.array([True, True, False])


def draws(agent, where, mask=None):
    if where == "python":
        return np.ravel([agent.act(OBS, mask, deterministic=False) for _ in range(1000)])
    form = "onnx" if mask is None else "onnx_masked"
    agilerl.export(agent, deterministic=False, **{form: "policy.onnx"})
    onnxruntime.set_seed(0)
    inputs = {"obs": np.tile(OBS, (1000, 1))}
    inputs |= {} if mask is None else {"action_mask": np.tile(mask, (1000, 1))}
    session = onnxruntime.InferenceSession("policy.onnx")
    first, second = (session.run(None, inputs)[0].ravel() for _ in range(2))
    assert (first != second).any()
    return first


@pytest.mark.parametrize(
    ("kind", "options", "where", "share"),
    [
        (PPO, {}, "python", 0.75),
        (PPO, {}, "onnx", 0.75),
        (BC, {}, "python", 0.75),
        (DQN, {"eps_end": 0.2}, "python", 0.9),
        (DQN, {"eps_end": 0.2}, "onnx", 0.9),
    ],
)
def test_choices_have_their_probabilities_among_the_legal(kind, options, where, share):
    agent = with_outputs(kind(SEEN, CHOICES, seed=0, **options), [0, math.log(3), 9])
    actions = draws(agent, where, MASK)
    assert set(actions) == {5, 6}
    assert (actions == 6).mean() == pytest.approx(share, abs=0.045)
    assert agent.act(OBS, MASK) == 6


@pytest.mark.parametrize(
    ("kind", "options", "outputs", "where"),
    [
        (PPO, {"action_std_init": math.log(0.05)}, [0.1], "python"),
        (TD3, {"expl_noise": 0.05}, [0.1], "python"),
        # The log deviation is 7 sigmoid(x + 0.5) - 5.
        (SAC, {}, [math.atanh(0.1), -1.413], "python"),
        (SAC, {}, [math.atanh(0.1), -1.413], "onnx"),
    ],
)
def test_box_actions_have_their_mean_and_deviation(kind, options, outputs, where):
    actions = draws(with_outputs(kind(SEEN, FORCE, seed=0, **options), outputs), where)
    assert (actions.mean(), actions.std()) == pytest.approx((11, 0.5), abs=0.05)
