"""Hindsight replay."""

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward

import agilerl
from agilerl.data.hindsight import Hindsight
from agilerl.data.replay import ReplayStorage
from agilerl.envs.goals import goal_rewards
from agilerl.errors import UsageError
from agilerl.runs.folder import RunFolder
from simulators import FEW, QUICK, Bits

AT, GOAL = '["achieved_goal"]', '["desired_goal"]'


def relabelled(ends_at_goal):
    """Two walks, 0 to 3 and 10 to 12, with the goals 3 and 99. The step from 11 cost more."""
    at, goal = torch.tensor([0.0, 10, 1, 11, 2]), torch.tensor([3.0, 99, 3, 99, 3])
    rows = {"obs" + AT: at, "next_obs" + AT: at + 1, "obs" + GOAL: goal, "next_obs" + GOAL: goal}
    rows |= {"action": at, "reward": (at + 1 == goal).float() - 0.25 * (at == 11)}
    rows["done"] = (at + 1 == goal) & ends_at_goal
    memory = ReplayStorage(10)
    memory.append(rows, np.array([-1, -1, 0, 1, 2]))
    hindsight = Hindsight(memory, lambda a, d: 1.0 * (a == d), 1, np.random.default_rng(0))
    batch = memory.windows(indices := np.arange(5).repeat(60), 3, 0.5)
    hindsight.relabel(batch, indices, 0.5)
    assert torch.equal(batch["obs" + GOAL], batch["next_obs" + GOAL])
    assert torch.equal(batch["next_obs" + AT], batch["obs" + AT] + 1)
    names = "obs" + AT, "obs" + GOAL, "reward", "discount"
    return set(zip(*(batch[name].tolist() for name in names), strict=True))


@pytest.mark.parametrize("ends_at_goal", [False, True])
def test_a_goal_comes_from_later_in_the_episode_with_its_reward_and_end(ends_at_goal):
    reached = {(at, at + 1, 1, 0.5 * (not ends_at_goal)) for at in (0, 1, 2, 10)}
    ahead = {(*pair, 0, 0.5) for pair in ((0, 2), (0, 3), (1, 3), (10, 12))}
    assert relabelled(ends_at_goal) == reached | ahead | {(11, 99, -0.25, 0.5)}


def test_reward_wrappers_apply_to_it():
    env = TransformReward(TransformReward(Bits(2), lambda r: r + 3), lambda r: 10 * r)
    assert goal_rewards(env, np.eye(2), np.array([[1, 0], [1, 0]])).tolist() == [30, 20]


def test_a_reward_that_is_written_for_one_row_works_too():
    class OneRow(Bits):
        def compute_reward(self, achieved, desired, info):
            return -np.abs(achieved - desired).sum(0)  # of a batch, it sums the wrong axis

    assert goal_rewards(OneRow(2), np.eye(2), np.array([[1, 0], [1, 0]])).tolist() == [0, -2]


def train(task, settings=None, **options):
    settings = FEW | {"training.score_episodes": 50} | (settings or {})
    options = QUICK | {"steps": 64, "fitness": "is_success", "population": 1} | options
    return agilerl.train("DQN", task, settings=settings, **options)


def test_it_solves_what_plain_replay_cannot():
    options = {"steps": 12_000, "engine": "auto", "hyperparameters": {"learn_step": 2}}
    assert train(Bits, **options).score > 0.8
    assert train(Bits, {"training.hindsight": False}, **options).score < 0.3


def test_a_run_records_it_and_one_that_began_without_it_stays_so():
    run = train("simulators:Bits", {"environment.vectorization": "subprocess"}, out="run")
    config = RunFolder(run.out).config
    config.write_text(config.read_text().replace("  hindsight: 0.8\n", "", 1))
    assert "hindsight" not in config.read_text()
    assert "hindsight: 0.8" in RunFolder(run.out).schedule.read_text()
    agilerl.resume("run", steps=128, progress=False)
    assert "hindsight" not in config.read_text()


class NeedsInfo(Bits):
    def step(self, action):
        return self.seen(), -1.0, True, False, {"is_success": False}

    def compute_reward(self, achieved, desired, info):
        return info["force"]


def test_a_reward_that_needs_its_info_is_learned_without_it(caplog):
    assert train(NeedsInfo).steps == 64
    assert "without hindsight" in caplog.text


@pytest.mark.parametrize("task", [NeedsInfo, "simulators:Choice"])
def test_asking_for_it_where_it_cannot_work_is_refused(task):
    with pytest.raises(UsageError, match="hindsight needs"):
        train(task, {"training.hindsight": 0.5})
