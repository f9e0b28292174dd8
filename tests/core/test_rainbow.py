import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from agilerl import testing
from agilerl.algorithms import RainbowDQN
from agilerl.algorithms.categorical import project
from agilerl.algorithms.dqn_rainbow import logits_of
from agilerl.algorithms.dqn_rainbow import support as support_of
from agilerl.components import MultiStepReplayBuffer, PrioritizedReplayBuffer, Transition
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.engine.engine import Engine
from agilerl.training.replay_updater import ReplayUpdater
from agilerl.training.train_off_policy import train_off_policy
from agilerl.utils.utils import make_vect_envs
from support import BOX, FOUR, Masked, assert_same, random_batch

SURE = 50.0


def tabular(online, target, **values):
    """Two actions on the support 0, 1, 2. The logits are those of the actions, as given."""
    options = {"num_atoms": 3, "v_min": 0, "v_max": 2, "gamma": 0.5, "n_step": 1} | values
    agent = RainbowDQN(
        spaces.Box(0, 9, (1,)), spaces.Discrete(2), actor_network=nn.Linear(1, 9), **options
    )
    with torch.no_grad():
        for module, logits in ((agent.actor, online), (agent.actor_target, target)):
            logits = torch.tensor(logits, dtype=torch.float32)
            module.weight.zero_(), module.bias.copy_(torch.cat([logits.mean(0), *logits]))
    return agent


def step(reward, done=False, **more):
    zeros = [[0.0]] * len(reward)
    fields = {"action": [0] * len(reward), "reward": reward, "done": [done] * len(reward)}
    return {"obs": zeros, "next_obs": zeros} | fields | more


QUARTERS = [[math.log(0.5), math.log(0.25), math.log(0.25)], [0, 0, SURE]]


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [(0, 1, [0.2, 0.3, 0.5]), (0.5, 0.5, [0.1, 0.65, 0.25]), (1, 0, [0, 1, 0]), (9, 1, [0, 0, 1])],
)
def test_projection_by_hand(reward, discount, expected):
    arguments = map(torch.tensor, ([[0.2], [0.3], [0.5]], [reward], [discount]))
    assert project(*arguments)[:, 0].tolist() == pytest.approx(expected)


def test_the_dueling_streams():
    logits = logits_of(lambda _: torch.tensor([[10.0, 20, 1, 2, 3, 8]]), None, 2, None)
    assert logits.tolist() == [[[9, 17], [11, 23]]]


@pytest.mark.parametrize(
    ("options", "fields", "atom"),
    [({}, {}, 0), ({"double": False}, {}, 1), ({}, {"next_action_mask": [[1, 0]]}, 1)],
)
def test_the_target_is_double_and_obeys_masks(options, fields, atom):
    agent = tabular(QUARTERS, [[0, 0, SURE], [SURE, 0, 0]], **options)
    assert agent.learn(step([0.0], **fields))[0] == pytest.approx(-QUARTERS[0][atom])


def test_each_sample_is_weighted_by_its_own_weight():
    batch = step([0.0, 1.0], True, weights=torch.tensor([[1.0], [0.25]]), idxs=[7, 8])
    loss, rows, priorities = tabular(QUARTERS, QUARTERS, prior_eps=0.5).learn(batch, per=True)
    assert loss == pytest.approx((math.log(2) + 0.25 * math.log(4)) / 2)
    assert (rows, list(priorities)) == (
        [7, 8],
        pytest.approx([math.log(2) + 0.5, math.log(4) + 0.5]),
    )


@pytest.mark.parametrize(("combined", "expected"), [(False, math.log(4)), (True, math.log(8))])
def test_combined_reward_adds_the_one_step_loss(combined, expected):
    agent = tabular(QUARTERS, QUARTERS, combined_reward=combined)
    assert agent.learn(step([0.0], True), step([2.0], True)) == (
        pytest.approx(expected),
        None,
        None,
    )


def test_combined_reward_keeps_the_contract():
    testing.check_engines("Rainbow", paths=("stacked",), hyperparameters={"combined_reward": True})


@pytest.mark.parametrize(
    ("rewards", "done", "options", "expected"),
    [
        ([1, 1], False, {}, (0, 100)),
        ([-3000, -3000], False, {}, (-100, 0)),
        ([-2, 5], True, {}, (-2 - 9 * 2, 5 + 9 * 5)),
        ([0] * 99 + [1], False, {}, (0, 1 + 99 * 0.02)),
        ([3000, 3000], False, {"v_min": -3000, "v_max": 6000}, (-1, 2)),
    ],
)
def test_the_support_follows_the_rewards_unless_it_is_set(rewards, done, options, expected):
    agent = RainbowDQN(spaces.Box(0, 9, (1,)), FOUR, **options)
    agent.learn(step(rewards, done))
    support = support_of(SimpleNamespace(**agent.learner.settings()))
    assert list(map(float, support)) == pytest.approx(expected, rel=1e-4)


def test_noise_explores_and_learns_but_not_outside_training():
    agent, obs = RainbowDQN(BOX, FOUR, seed=0), np.zeros(5)
    assert len({agent.get_action(obs)[0] for _ in range(50)}) > 1
    assert {agent.get_action(obs, training=False)[0] for _ in range(20)} == {agent.act(obs)}
    before = agent.actor.head.output.weight_scale.clone()
    agent.learn(random_batch())
    assert not torch.equal(agent.actor.head.output.weight_scale, before)


def test_priorities_belong_to_a_member_and_pass_to_its_copy():
    memory, engine = ReplayBuffer(2), Engine("plain")
    memory.add(step([0.0, 1.0], True))
    members = [tabular(QUARTERS[::order], QUARTERS, alpha=1, lr=1e-30) for order in (1, -1)]
    members[1].index = 1
    updater = ReplayUpdater(memory, members, None)
    engine.begin([member.learner for member in members])
    updater.begin(members, engine)
    updater.update([1, 1])
    updater.update_priorities()
    expected = np.array([[math.log(2), math.log(4)], [SURE, SURE]])
    assert_same(updater.prioritized.priorities.state_dict()["values"], expected, rtol=1e-4)
    updater.begin([members[0], members[0].clone(2)], engine)
    assert_same(updater.prioritized.priorities.state_dict()["values"], expected[[0, 0]], rtol=1e-4)


def test_the_established_loop_with_two_buffers():
    env = make_vect_envs(make_env=lambda: Masked(5), num_envs=2)
    pop = RainbowDQN.population(
        2, env.single_observation_space, env.single_action_space, batch_size=4
    )
    memory, windows = PrioritizedReplayBuffer(99), MultiStepReplayBuffer(99, n_step=4)
    obs, info = env.reset(seed=0)
    for _ in range(6):
        action = pop[0].get_action(obs, info["action_mask"])
        after, reward, done, _, info = env.step(action)
        memory.add(windows.add(Transition(obs, action, after, reward, done)))
        obs = after
    batch = memory.sample(4, pop[0].beta)
    _, rows, priorities = pop[0].learn(batch, windows.sample_from_indices(batch["idxs"]), per=True)
    memory.update_priorities(rows, priorities)
    options = {"per": True, "n_step": True, "n_step_memory": windows, "verbose": False}
    pop, _ = train_off_policy(env, "masked", "Rainbow", pop, memory, max_steps=10, **options)
    assert [(member.n_step, member.updates) for member in pop] == [(4, 11), (4, 10)]


def test_acting_follows_a_change_in_the_size_of_the_noise():
    agent, obs = RainbowDQN(BOX, FOUR, num_atoms=3, seed=0), np.ones((2, 5), np.float32)
    forward, owners = Engine("stacked").forward_for([agent.learner]), np.zeros(2, np.int64)
    noise = np.random.default_rng(0).normal(size=(3, 2, 90)).astype(np.float32)
    wide, narrow = (forward(owners, obs, weight_noise=noise[..., :n]) for n in (90, 64))
    assert_same(wide, narrow)


def test_bad_input():
    with pytest.raises(ValueError, match="below v_max"):
        RainbowDQN(BOX, FOUR, v_min=1, v_max=1)
    with pytest.raises(ValueError, match="PrioritizedReplayBuffer"):
        RainbowDQN(BOX, FOUR).learn(random_batch(), per=True)
