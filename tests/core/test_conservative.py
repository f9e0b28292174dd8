"""On a dataset, learners keep to the actions that it shows."""

import dataclasses
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import CQN, DDPG, DQN, SAC, TD3, RainbowDQN
from agilerl.algorithms.conservative import conservative_phases
from agilerl.compat.agents import _update
from agilerl.components import ReplayBuffer
from agilerl.runs.folder import RunFolder
from agilerl.training.train_offline import train_offline

SEEN = spaces.Box(-1, 1, (1,))
NET = {"latent_dim": 8, "encoder_config": {"hidden_size": []}, "head_config": {"hidden_size": [16]}}
BATCH = {"obs": [[0.0]], "action": [0], "reward": [3.0], "next_obs": [[0.0]], "done": [True]}


class Once(gymnasium.Env):
    observation_space = SEEN

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), 0.0, True, False, {}


def one_step(actions, rewards):
    rows = len(actions)
    return {"obs": np.zeros(rows), "actions": actions, "rewards": rewards, "dones": np.ones(rows)}


COSTS = one_step(np.arange(40) % 2, np.arange(40) % 2 - 3.0)
"""Of four actions it shows two, which cost 3 and 2. An untried one would seem free."""
SLOPE = one_step(np.linspace(3, 4, 40), np.linspace(-1, 1, 40))
"""Of actions from 0 to 10 it shows 3 to 4, where more is better."""


def trained(kind, updates, engine="plain", conservative=None, **options):
    discrete = issubclass(kind, DQN)
    env, data = (Once(), COSTS) if discrete else (Once(spaces.Box(0, 10, (1,))), SLOPE)
    rates = {"lr": 0.01} if discrete else {"lr_actor": 0.01, "lr_critic": 0.01, "policy_freq": 1}
    pop = [kind(SEEN, env.action_space, net_config=NET, seed=0, **rates, **options)]
    budget = {"max_steps": updates, "evo_steps": updates, "verbose": False, "engine": engine}
    train_offline(env, "once", data, "", pop, ReplayBuffer(40), **budget, conservative=conservative)
    return pop[0]


@pytest.mark.parametrize("kind", [DDPG, TD3, SAC])
def test_an_actor_goes_to_the_better_end_of_the_data_and_no_further(kind):
    assert 3.6 < trained(kind, 200).act(np.zeros(1))[0] < 4.1


def test_without_the_guard_it_leaves_the_data():
    assert trained(DDPG, 100, conservative=False).act(np.zeros(1))[0] > 6
    assert trained(DQN, 60, conservative=False).act(np.zeros(1)) > 1


@pytest.mark.parametrize("kind", [DQN, RainbowDQN])
def test_a_q_learner_takes_the_best_action_that_the_data_shows(kind):
    assert trained(kind, 60).act(np.zeros(1)) == 1


def test_rainbows_penalty_is_on_its_expected_values():
    """Two atoms, at 0 and 4. The actions' chances of the second are a half and three quarters."""
    actor = nn.Linear(1, 6)
    actor.bias.data = torch.tensor([0, math.log(3) / 2, 0, 0, 0, math.log(3)])
    options = {"actor_network": actor, "num_atoms": 2, "v_min": 0, "v_max": 4}
    agent = RainbowDQN(SEEN, spaces.Discrete(2), **options)
    usual = agent.clone().learn(BATCH)[0]
    agent.learner.phases = conservative_phases(agent)
    assert agent.learn(BATCH)[0] - usual == pytest.approx(math.log(math.e**2 + math.e**3) - 2)


def test_the_penalty_by_hand_and_the_error_without_it():
    agent = DQN(SEEN, spaces.Discrete(2), actor_network=nn.Linear(1, 2))
    agent.actor.bias.data = torch.tensor([0, math.log(3)])
    agent.learner.phases = conservative_phases(agent)
    losses, errors = _update(agent, BATCH)
    assert (losses["loss"], errors[0]) == pytest.approx((9 + math.log(4), 3))


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        (TD3, "stacked"),
        *(pytest.param(k, "compiled", marks=pytest.mark.slow) for k in (DQN, RainbowDQN, TD3, SAC)),
        *(pytest.param(k, "stacked", marks=pytest.mark.slow) for k in (DQN, RainbowDQN, SAC)),
    ],
)
def test_every_engine_takes_the_same_update(kind, engine, caplog):
    plain, other = (trained(kind, 1, path).actor.state_dict() for path in ("plain", engine))
    torch.testing.assert_close(other, plain, atol=1e-3, rtol=0)
    assert "stacked" not in caplog.text


def test_an_agent_learns_in_its_own_way_again_afterwards():
    assert trained(DDPG, 1).learner.phases == DDPG.phases


def test_a_loss_of_ones_own_is_kept_and_said_to_be_unguarded(caplog):
    def still(networks, batch, hp):
        return 0 * networks.actor(batch.obs).sum(1)

    class Own(DDPG):
        phases = (DDPG.phases[0], dataclasses.replace(DDPG.phases[1], loss=still))

    assert trained(Own, 1).act(np.zeros(1)) == trained(Own, 9).act(np.zeros(1))
    assert "has a loss of its own" in caplog.text
    with pytest.raises(ValueError, match="has a loss of its own"):
        trained(Own, 1, conservative=True)
    with pytest.raises(ValueError, match="conservative by its own loss"):
        trained(CQN, 1, conservative=False)


def test_a_run_that_began_in_the_first_format_goes_on_unguarded():
    def run(out, steps, **settings):
        settings = {f"training.{k}": v for k, v in (settings | {"evo_steps": 4}).items()}
        options = {"dataset": COSTS, "population": 1, "seed": 0, "progress": False}
        return agilerl.train("DQN", Once, steps=steps, out=out, settings=settings, **options)

    straight = run("straight", 8, conservative=False, score_episodes=2)
    run("old", 4, conservative=False, score_episodes=2)
    manifest = RunFolder("old").read_manifest()
    RunFolder("old").write_manifest(manifest.updated(format=1, training={"conservative": None}))
    resumed = agilerl.resume("old", steps=8, task=Once, dataset=COSTS, progress=False)
    losses = (each.journal[-1]["members"][0]["metrics"] for each in (resumed, straight))
    assert next(losses) == next(losses)
