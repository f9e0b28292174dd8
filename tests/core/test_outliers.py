import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from agilerl.algorithms import DQN
from agilerl.data.normalizer import Normalizer, RewardGuard
from agilerl.wrappers.agent import RSNorm
from support import FOUR, quick

LINE = spaces.Box(-np.inf, np.inf, (1,))


def agent_that_saw(*batches, wrap=lambda agent: agent):
    agent = wrap(DQN(LINE, FOUR, seed=0))
    for batch in batches:
        scales = agent.learner.normalizer
        scales.add(scales.measure([np.float32(batch).reshape(-1, 1)]))
    return lambda *values: agent.preprocess_observation(np.float32(values)[:, None])[:, 0]


@pytest.mark.parametrize("wrap", [lambda agent: agent, RSNorm])
def test_a_few_wild_readings_leave_the_scale_of_the_others(wrap):
    rng = np.random.default_rng(0)
    for _ in range(40):
        size, centre = 10.0 ** rng.integers(-4, 4), rng.choice([0, 300])
        rows = (centre + rng.normal(size=(5, 200))) * size
        wild = rows.copy()
        wild[rng.integers(5), :2] = rng.choice([-1, 1]) * size * 10.0 ** rng.integers(4, 30)
        clean, spoilt = (agent_that_saw(*each, wrap=wrap) for each in (rows, wild))
        assert spoilt(*rows[0]).tolist() == pytest.approx(clean(*rows[0]).tolist(), 0.3, 0.3)
        assert spoilt(wild.min(), wild.max(), 3e38).abs().max() < 1000


def test_outliers_keep_their_order_on_a_flatter_scale():
    encode = agent_that_saw([-1, 1] * 100, [-1, 1] * 100 + [1030])
    # Ordinary readings reach 3 deviations, so the cut is at 30 and the farthest outlier at 60.
    assert encode(0.5, 30, 530, 1030, 1e9).tolist() == pytest.approx([0.5, 30, 45, 60, 60], 0.01)


def test_a_reading_is_bounded_before_the_statistics_have_met_it():
    assert agent_that_saw([-2, 2] * 50)(65535, -65535).tolist() == [20, -20]


def test_a_rare_flag_is_no_outlier_and_survives_one():
    flags = np.arange(400) % 50 == 0
    assert agent_that_saw(flags, flags)(0, 1).tolist() == [0, 1]
    assert agent_that_saw(flags, np.append(np.zeros(99), 9999))(0, 1).tolist() == [0, 1]


def test_large_readings_that_go_on_become_the_scale():
    rng = np.random.default_rng(0)
    later = rng.normal(0, 1e4, 1000)
    for batches in ([later], later[:, None]):
        encode = agent_that_saw(rng.normal(size=100), *batches)
        assert float(encode(*later).std()) == pytest.approx(1.1, abs=0.1)


def test_statistics_of_the_first_format_cut_nothing_new():
    scales = Normalizer(1)
    scales.add(scales.measure([np.float32([[-1], [1]] * 20)]))
    state = scales.state_dict()
    del state["extent"]
    agent = DQN(LINE, FOUR, seed=0)
    agent.learner.normalizer.load_state_dict(state)
    assert torch.equal(agent.preprocess_observation([1e6]), torch.tensor([[1e6]]))


class Spiky(gymnasium.Env):
    """Five signs in a row. Two of the first steps are faulty."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.x = 0, self.np_random.uniform(-1, 1, 2).astype("f")
        return self.x, {}

    def step(self, action):
        reward, self.time, Spiky.steps = action == (self.x[0] > 0), self.time + 1, Spiky.steps + 1
        self.x = self.np_random.uniform(-1, 1, 2).astype("f")
        shown = np.float32([-1e12, 3e38]) if Spiky.steps == 42 else self.x
        return shown, 1e9 if Spiky.steps == 90 else float(reward), self.time == 5, False, {}


@pytest.mark.parametrize(
    ("algorithm", "steps", "values"),
    [("PPO", 2000, {"learn_step": 200, "gamma": 0.5}), ("DQN", 1500, {"gamma": 0.5})],
)
def test_a_sensor_fault_at_the_start_does_not_stop_learning(algorithm, steps, values):
    Spiky.steps = 0
    run = quick(algorithm, Spiky, steps, {"training.score_episodes": 40}, hyperparameters=values)
    assert run.score > 4.4


def test_a_sentinel_for_missing_readings_may_be_frequent():
    rng = np.random.default_rng(0)
    rows = np.where(rng.random(2000) < 0.25, -9999, rng.normal(size=2000))
    assert agent_that_saw(rows[:64], *rows[64:].reshape(-1, 8))(-0.5, 2).tolist() == [-0.5, 2]


def test_an_absurd_reward_is_cut_until_it_proves_to_be_a_prize():
    guard = RewardGuard()
    assert guard(np.array([-2.0] * 20 + [1e9]))[-1] == 60
    assert guard(np.array([0, 5.0, -1e6])).tolist() == [0, 5, -60]
    assert guard(np.array([1e6])).tolist() == [1e6]


@pytest.mark.parametrize("rewards", [[0.0] * 99 + [1e6], [-1e-4] * 99 + [100]])
def test_a_sparse_or_a_modest_prize_counts_at_once(rewards):
    assert RewardGuard()(np.array(rewards)).tolist() == rewards
