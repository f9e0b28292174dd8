import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import DDPG, SAC, TD3, sac
from agilerl.components import ReplayBuffer, Transition
from agilerl.utils.utils import create_population
from support import SMALL_RUN, assert_same

ONE, UNIT = spaces.Box(0, 9, (1,)), spaces.Box(-1, 1, (1,))


def linear(weights, bias):
    network = nn.Linear(len(weights[0]), len(bias))
    network.weight.data, network.bias.data = torch.tensor(weights) * 1.0, torch.tensor(bias) * 1.0
    return network


def batch(action=0.0, reward=1.0, done=False, size=1):
    row = {"obs": [0.0], "action": [action], "reward": reward, "next_obs": [1.0], "done": done}
    return {name: [value] * size for name, value in row.items()}


@pytest.mark.parametrize(("flags", "target"), [((0, 1), 10), ((1, 0), 1), ((1, 1), 1)])
def test_episode_ends(flags, target):
    networks = {"actor_network": linear([[0]], [0]), "critic_network": linear([[10, 0]], [0])}
    agent, buffer = DDPG(ONE, UNIT, gamma=0.9, **networks), ReplayBuffer(1)
    buffer.add(Transition([[0.0]], [[0.0]], [[1.0]], [1], [flags[0]], [flags[1]]))
    assert agent.learn(buffer.sample(2)) == (None, pytest.approx(target**2))


def test_td3_bootstraps_from_the_lower_critic_at_a_clipped_noisy_action():
    critics = [linear([[0, 4]], [0]), linear([[9, 4]], [0])]
    options = {"gamma": 1, "policy_noise": 1e6, "noise_clip": 0.25, "seed": 0}
    agent = TD3(ONE, UNIT, actor_network=linear([[0]], [0.9]), critic_network=critics, **options)
    # The action is 0.65 or 1, so both critics' error is 2.6 or 4, each half the time.
    assert agent.learn(batch(reward=0.0, size=20_000))[1] == pytest.approx(2.6**2 + 4**2, rel=0.01)


def test_the_actor_and_the_targets_wait_for_their_turn():
    agent = TD3(ONE, UNIT, policy_freq=3, seed=0)
    moved = []
    for _ in range(3):
        names = "actor", "actor_target", "critic_1", "critic_2", "critic_2_target"
        before = [getattr(agent, name).head.output.bias.clone() for name in names]
        agent.learn(batch(size=4))
        moved.append(
            [
                bool((getattr(agent, n).head.output.bias != b).any())
                for n, b in zip(names, before, strict=True)
            ]
        )
    assert moved == [[False, False, True, True, False]] * 2 + [[True] * 5]


@pytest.mark.parametrize(("low", "high", "best"), [(-1, 1, 0.5), (100, 500, 200)])
def test_default_ddpg_finds_the_best_action_of_a_one_step_task(low, high, best):
    agent, rng = DDPG(ONE, spaces.Box(low, high, (1,)), seed=0), np.random.default_rng(0)
    for _ in range(750):
        action = rng.uniform(low, high, (64, 1))
        agent.learn(
            batch(done=True, size=64) | {"action": action, "reward": -((action - best) ** 2)}
        )
    assert agent.act([0.0])[0] == pytest.approx(best, abs=0.03 * (high - low))


def test_an_actor_beyond_its_bounds_comes_back():
    networks = {"actor_network": linear([[0]], [1.5]), "critic_network": linear([[0, -1]], [0])}
    agent = DDPG(ONE, UNIT, lr_actor=0.1, lr_critic=1e-30, policy_freq=1, **networks)
    for _ in range(30):
        agent.learn(batch())
    assert agent.act([0.0])[0] < 0


@pytest.mark.parametrize(
    ("correlated", "deviation", "memory"), [(False, 0.1, 0), (True, 0.1 / 0.75**0.5, 0.5)]
)
def test_exploration_noise(correlated, deviation, memory):
    options = {"O_U_noise": correlated, "expl_noise": 0.1, "theta": 0.5, "mean_noise": 0.2}
    agent = DDPG(ONE, spaces.Box(0, 20, (1,)), actor_network=linear([[0]], [0]), seed=0, **options)
    actions = np.array([agent.get_action(np.zeros((3000, 1)))[:, 0] for _ in range(12)])
    assert (actions[-1].mean(), actions[-1].std()) == pytest.approx((12, 10 * deviation), abs=0.06)
    assert np.corrcoef(actions[-2:])[0, 1] == pytest.approx(memory, abs=0.05)
    assert_same(agent.clone().get_action([[0.0]]), agent.get_action([[0.0]]))
    agent.reset_action_noise([0])
    assert agent.state_dict()["noise"].tolist() == [[0]]
    assert agent.get_action([0.0], training=False).tolist() == [[10]]


@pytest.mark.parametrize("kind", [DDPG, SAC])
def test_even_a_diverged_agent_acts_within_bounds(kind):
    space = spaces.Box(np.array([0.1, 5]), np.array([0.3, 5]), dtype=np.float64)
    agent = kind(ONE, space, seed=0)
    for value in (1e9, -1e9, math.nan):
        agent.actor.head.output.bias.data.fill_(value)
        assert all(map(space.contains, agent.get_action(np.zeros((20, 1)))))


def test_sacs_density_is_that_of_a_squashed_gaussian():
    output = torch.tensor([[0.4, -1.0, 0.3, -0.2]])
    action, log_p = sac.squashed(*sac.gaussian(lambda _: output, None), torch.tensor([[0.5, -1.0]]))
    deviation = (7 * (output[:, 2:] + 0.5).sigmoid() - 5).exp()
    known = torch.distributions
    squashed = known.TransformedDistribution(
        known.Normal(output[:, :2], deviation), known.TanhTransform()
    )
    assert_same(log_p, squashed.log_prob(action).sum(1), atol=1e-4)


@pytest.mark.parametrize(("entropy", "direction"), [(-10, -1), (0.69, 1)])
def test_the_temperature_moves_toward_the_target_entropy(entropy, direction):
    agent = SAC(ONE, UNIT, alpha=1, lr_actor=0.01, policy_freq=1, target_entropy=entropy, seed=0)
    agent.learn(batch(size=256))
    assert agent.log_alpha().item() == pytest.approx(0.01 * direction, rel=1e-3)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 8)

    def forward(self, obs, action):
        return self.layer(torch.cat([obs, action], 1)).relu()[:, :4].sum(1)


def test_a_critic_of_ones_own_gets_a_twin_that_differs_and_is_passed_again():
    values = {"O_U_NOISE": True, "LR_ACTOR": 0.01, "POLICY_FREQ": 1}
    (agent,) = create_population("TD3", None, values, ONE, UNIT, critic_network=Critic())
    assert agent.O_U_noise and not torch.equal(
        agent.critic_1.layer.weight, agent.critic_2.layer.weight
    )
    agent.learn(batch(size=4))
    agent.save_checkpoint("agent")
    with pytest.raises(ValueError, match="critic_network"):
        agilerl.load("agent")
    assert_same(agilerl.load("agent", critic_network=Critic()).state_dict(), agent.state_dict())


def test_init_hp_warns_of_a_step_size_that_is_not_used_but_not_of_a_scripts_ranges():
    values = {"LR": 1e-5, "MIN_BATCH_SIZE": 8, "EXPL_NOISE": np.full((4, 1), 0.3)}
    with pytest.warns(UserWarning, match="LR_ACTOR") as caught:
        (agent,) = create_population("TD3", None, values, ONE, UNIT)
    assert (len(caught), agent.expl_noise) == (1, 0.3)


def test_a_name_in_mixed_case_works_in_settings_and_in_the_stored_config():
    settings = SMALL_RUN | {"o_u_noise": [True, False], "training.eval_steps": 2}
    run = agilerl.train("DDPG", "Pendulum-v1", steps=6, population=3, seed=0, settings=settings)
    again = agilerl.train(run.out / "config.yaml")
    assert {m["hyperparameters"]["O_U_noise"] for m in run.journal[0]["members"]} == {True, False}
    assert_same(again.journal, run.journal)


def test_sac_explores_with_the_deviation_that_its_loss_has():
    """A spread of -0.5 is halfway from -5 to 2, so the deviation is exp(-1.5) before the tanh."""
    actor = torch.nn.Linear(1, 2)
    actor.weight.data.zero_()
    actor.bias.data = torch.tensor([0.3, -0.5])
    agent = SAC(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)), actor_network=actor, seed=0)
    drawn = np.arctanh(agent.get_action(np.zeros((4000, 1), np.float32)))
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.3, np.exp(-1.5)), rel=0.05)
