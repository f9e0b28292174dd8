"""BC, TD3BC, IQL and CQL for Box actions, with a task and with only the data."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import agilerl
from agilerl.algorithms import BC, iql, td3_bc
from agilerl.batch import ReplayBatch
from agilerl.data.datasets import read_dataset, spaces_of
from agilerl.errors import UsageError
from agilerl.training.fitted_q import HeldOut, discount_for, split
from simulators import FEW, QUICK, Choice, with_outputs

SMALL = {"population": 1, "hyperparameters": {"batch_size": 64}}


class Aim(gymnasium.Env):
    """One step, which pays more the nearer the action is to the observation."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        return self.obs, 1 - float(np.abs(action - self.obs)[0]), True, False, {}


def aims(count=1500):
    """Half are nearly right, and half are 1 too high. Their mean pays 0.5."""
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, count)
    miss = rng.integers(2, size=count) + rng.normal(0, 0.1, count)
    actions = (obs + miss).clip(-2, 2)
    rewards = 1 - np.abs(actions - obs)
    return {"obs": obs, "actions": actions, "rewards": rewards, "terminals": np.ones(count)}


def choices(episodes=200, ones=0.7):
    actions = (np.random.default_rng(0).random(4 * episodes) < ones).astype(int)
    times = np.tile(np.arange(4.0), episodes)
    return {"obs": times, "actions": actions, "rewards": 1.0 * actions, "terminals": times == 3}


@pytest.mark.parametrize(
    ("algorithm", "low", "high"),
    [("BC", 0.35, 0.65), ("TD3BC", 0.75, 1), ("IQL", 0.75, 1), ("CQL", 0.75, 1)],
)
def test_cloning_gets_the_datas_mean_and_the_others_do_better(algorithm, low, high):
    run = agilerl.train(algorithm, Aim, dataset=aims(), steps=400, settings=FEW, **QUICK, **SMALL)
    assert low < agilerl.evaluate(agilerl.load(run.out), Aim, episodes=50).mean < high
    assert run.best.algo == {"CQL": "ContinuousCQL"}.get(algorithm, algorithm)


def test_cloning_learns_a_choices_probabilities():
    run = agilerl.train("BC", Choice, dataset=choices(), steps=200, settings=FEW, **QUICK, **SMALL)
    drawn = [run.best.act(np.float32([i % 4]), deterministic=False) for i in range(600)]
    assert (run.score, np.mean(drawn)) == pytest.approx((4, 0.7), abs=0.07)


def constant(*values):
    return lambda *inputs: torch.tensor(values)[:, None]


def test_the_losses_by_hand():
    batch = ReplayBatch(
        obs=None,
        next_obs=None,
        action=torch.tensor([[0.5], [0.0]]),
        reward=torch.tensor([1.0, 2]),
        discount=torch.tensor([0.5, 0]),
    )
    networks = SimpleNamespace(
        actor=constant(0.0, 1),
        critic_state=constant(2.0, 2),
        **dict.fromkeys(["critic_1", "critic_1_target"], constant(3.0, 1)),
        **dict.fromkeys(["critic_2", "critic_2_target"], constant(4.0, 0)),
    )
    values = {"expectile": 0.7, "beta": 3, "alpha": 2, "gamma": 0.9, "termination_rate": 0}
    values["mean_rewards"] = [-0.5, 1.5]
    hp = SimpleNamespace(**{name: torch.tensor(value) for name, value in values.items()})
    # The advantages are 1 and -2, both targets 2, a reward's size 2 and so a value's 20.
    assert iql.critic_loss(networks, batch, hp).tolist() == pytest.approx([5.7, 6.2])
    weights = [0.25 * math.exp(1.5), math.exp(-3)]
    assert iql.actor_loss(networks, batch, hp).tolist() == pytest.approx(weights)
    assert td3_bc.actor_loss(networks, batch, hp).tolist() == pytest.approx([-0.05, 0.9], 1e-5)


def always(action):
    return with_outputs(BC(Choice.observation_space, Choice.action_space), np.eye(2)[action])


def test_fitted_q_evaluation_finds_the_values_of_other_policies():
    data = read_dataset(choices(), Choice.observation_space, Choice.action_space)
    held_out = HeldOut(data, always(0), 0.5, "plain", 0)
    never, ever = map(np.mean, held_out.values([always(0), always(1)]))
    assert (never, ever) == pytest.approx((0, 1 + 0.5 + 0.25 + 0.125), abs=0.06)


def test_without_a_task_a_run_estimates_its_score_and_says_how_far_to_trust_it():
    np.savez("log.npz", **aims())
    settings = {"training.evo_steps": 400}
    run = agilerl.train("IQL", dataset="log.npz", steps=400, settings=settings, **QUICK, **SMALL)
    assert run.score == pytest.approx(agilerl.evaluate(run.best, Aim).mean, abs=0.12)
    assert "fitted Q evaluation" in run.measure
    estimate, known = map(float, re.search(r"gives (\S+), .* is (\S+)\. ", run.caveat).groups())
    assert estimate == pytest.approx(known, abs=0.05)
    assert "150 held-out episodes. Trust it as a rough guide" in run.caveat
    assert "Trust it as" in (run.out / "report.html").read_text()
    assert agilerl.resume(run.out, progress=False).score == run.score


@pytest.mark.slow
def test_a_policy_that_the_log_hardly_shows_is_not_trusted():
    data = read_dataset(choices(ones=0.9), Choice.observation_space, Choice.action_space)
    _, caveat = HeldOut(data, always(0), 0.5, "plain", 0).final_values(always(0), 100)
    assert re.search(r"Do not trust it.*takes \d+% of the logged actions", caveat)


def test_episodes_are_held_out_whole_and_one_long_log_in_pieces():
    given = Choice.observation_space, Choice.action_space
    parts = split(read_dataset(choices(), *given), 0.2, 0)
    assert [len(part) for part in parts] == [640, 80, 80]
    assert all((np.bincount(part.episode_numbers()) == 4).all() for part in parts)
    endless = read_dataset(
        choices(250) | {"obs": np.zeros(1001), "terminals": np.zeros(1000)}, *given
    )
    assert [len(part) for part in split(endless, 0.2, 0)] == [800, 100, 100]
    timed = choices() | {"terminals": np.zeros(800), "timeouts": np.arange(800) % 40 == 39}
    assert discount_for(read_dataset(timed, *given)) == round(1 - 3 / 39, 3)


def test_spaces_follow_from_the_arrays():
    log = choices() | {"actions": choices()["actions"] + 3.0}
    assert spaces_of(log) == (spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2, start=3))
    assert spaces_of(log, box_actions=True).action_space == spaces.Box(3, 4, (1,))
    assert spaces_of(log, actions=[-5, [6]]).action_space == spaces.Box(-5, 6, (1,))
    assert spaces_of(log, actions=7).action_space == spaces.Discrete(7)
    nested = log | {"obs": {"arm": np.zeros((800, 2)), "eye": np.zeros((800, 3, 3), np.uint8)}}
    assert spaces_of(nested).observation_space["eye"] == spaces.Box(0, 255, (3, 3), np.uint8)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("BC", {"task": Choice}, "only from a dataset"),
        ("BC", {"dataset": choices(), "hyperparameters": {"gamma": 0.9}}, "Unknown BC hyper"),
        ("BC", {"dataset": choices(10)}, "40 steps, but without a task it needs 200"),
        ("BC", {"dataset": choices(), "fitness": "ones"}, "fitness has no meaning"),
        ("BC", {"dataset": choices(), "task": Choice, "eval_task": Choice}, "only scores"),
        ("IQL", {"dataset": choices(), "task": Choice}, "needs a Box action space"),
        ("PPO", {"dataset": choices()}, "on-policy"),
        ("IQL", {}, "needs a task"),
    ],
)
def test_bad_input_is_refused(algorithm, options, message):
    with pytest.raises(UsageError, match=message):
        agilerl.train(algorithm, out="run", **options)
    assert not Path("run").exists()
