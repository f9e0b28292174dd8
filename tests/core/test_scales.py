import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from torch import nn

import agilerl
from agilerl.algorithms import DQN
from agilerl.data.normalizer import RunningMeanStd
from agilerl.hpo.mutation import Mutations
from agilerl.testing import Probe
from agilerl.utils.utils import create_population
from agilerl.wrappers.agent import RSNorm
from support import BOX, FOUR, assert_same, dqn, random_batch


def test_merged_moments_are_those_of_all_rows():
    rows = np.random.default_rng(0).normal(1e6, 3, (100, 2))
    merged = RunningMeanStd.none(2)
    for part in np.split(np.insert(rows, 5, np.nan, axis=0), [1, 1, 30]):
        merged = merged.merge(RunningMeanStd.of([part]))
    assert_same([merged.mean, merged.variance], [rows.mean(0), rows.var(0)], rtol=1e-9)


def test_ordinary_features_stay_as_they_are_and_others_are_brought_to_one():
    agent, batch = dqn(), random_batch(4000)
    batch["obs"] = batch["obs"] * torch.tensor([2, 1e4, 1e-4, 1, 0]) + torch.tensor(
        [1, 0, 0, 500, 70]
    )
    agent.learn(batch)
    seen = agent.preprocess_observation(batch["obs"])
    assert torch.equal(seen[:, 0], batch["obs"][:, 0])
    assert seen.std(0)[1:].tolist() == pytest.approx([1, 1, 1, 0], abs=0.03)
    assert seen.mean(0)[1:].tolist() == pytest.approx([0] * 4, abs=0.05)


@pytest.mark.parametrize("options", [{"rescale": False}, {"actor_network": nn.Linear(5, 4)}])
def test_rescaling_can_be_off(options):
    agent, batch = dqn(**options), random_batch()
    assert agent.learn(batch | {"obs": batch["obs"] * 1e3, "reward": batch["reward"] * 1e4}) > 1e7
    assert torch.equal(agent.preprocess_observation(batch["obs"]), batch["obs"])


@pytest.mark.parametrize(("size", "worth"), [(1e4, 1e-4), (1e-4, 1e4)])
@pytest.mark.parametrize(
    "algorithm",
    ["DQN", "PPO", *(pytest.param(a, marks=pytest.mark.slow) for a in ("RainbowDQN", "SAC"))],
)
def test_scales_far_from_one_need_no_tuning(algorithm, size, worth):
    def task() -> gymnasium.Env:
        env = Probe(BOX, spaces.Box(-1, 1, (1,)) if algorithm == "SAC" else FOUR)
        space = spaces.Box(-np.inf, np.inf, (5,))
        env = TransformObservation(env, lambda obs: (obs + 50) * np.float32(size), space)
        return TransformReward(env, lambda reward: reward * worth)

    options = {"steps": 2000, "population": 1, "seed": 0, "engine": "plain", "progress": False}
    settings = {"training.evo_steps": 64, "training.score_episodes": 10}
    run = agilerl.train(algorithm, task, target=0.85 * worth, settings=settings, **options)
    assert agilerl.evaluate(agilerl.load(run.out), task, episodes=20).mean > 0.8 * worth


def test_rsnorm_stays_active_with_its_own_statistics():
    (parent,) = create_population("DQN", None, {}, BOX, FOUR, agent_wrapper=RSNorm)
    parent.get_action(np.array([[1.0] * 5, [3.0] * 5]))
    agent = parent.clone()
    Mutations(0, 1, 0.5, 0, 0, 0).mutation([agent])
    agent.save_checkpoint("agent")
    for each in (agent, DQN.load("agent")):
        assert isinstance(each, RSNorm)
        assert each.preprocess_observation(np.full(5, 4.0)).tolist() == [[2] * 5]
        each.get_action(np.array([[5.0] * 5, [7.0] * 5]))
        assert each.preprocess_observation(np.full(5, 4.0)).tolist() == [[0] * 5]
    parent.set_training_mode(False)
    parent.get_action(np.full(5, 99.0))
    assert parent.preprocess_observation(np.full(5, 4.0)).tolist() == [[2] * 5]
    assert not isinstance(dqn(), RSNorm)
