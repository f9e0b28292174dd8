"""VDN and QMIX: the mixer, the losses by hand, and games whose answers are known."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import QMIX, VDN
from agilerl.components.multi_agent_replay_buffer import MultiAgentReplayBuffer
from agilerl.utils.utils import make_multi_agent_vect_envs
from agilerl_marl.algorithms.qmix import mix
from teams import BOX, FIELDS, HEAD, SMALL_RUN, THREE, Scripted, Team, built, fill

TWO = spaces.Discrete(2)


def test_the_mixer_by_hand():
    coefficients = torch.zeros(1, 4 * 32 + 1)
    # One hidden unit, with the weights |-2| and 3 and the bias 1, counts |-64| / 32 times.
    coefficients[0, [0, 32, 64, 96, 128]] = torch.tensor([-2.0, 3, 1, -64, 10])
    assert mix(torch.tensor([[1.0, 2]]), coefficients).item() == (1 + 2) + 2 * (2 + 6 + 1) + 10


@pytest.mark.parametrize("seed", range(20))
def test_the_mixer_rises_with_each_agents_value(seed):
    torch.manual_seed(seed)
    agents, scale = 1 + seed % 7, 10.0 ** (seed % 4 - 2)
    coefficients = scale * torch.randn(200, (agents + 2) * 32 + 1, dtype=torch.float64)
    values = 10 * torch.randn(200, agents, dtype=torch.float64)
    for agent in range(agents):
        raised = values + torch.eye(agents)[agent] * (1e-3 + 5 * torch.rand(200, 1))
        assert (mix(raised, coefficients) > mix(values, coefficients)).all()


class Table(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, obs):
        return self.values.expand(len(obs), -1)


@pytest.mark.parametrize(("double", "later"), [(True, 10 + 200), (False, 30 + 200)])
def test_vdns_loss_by_hand(double, later):
    masked = spaces.Dict(x=BOX, action_mask=spaces.MultiBinary(3))
    actors = {"a": Table(2.0, 9, 1), "b": Table(4.0, 5)}
    team = VDN(
        [masked, BOX], [THREE, TWO], ["a", "b"], actor_network=actors, gamma=0.5, double=double
    )
    for name, values in {"a": [10.0, 90, 30], "b": [100.0, 200]}.items():
        team.networks_by_agent("actor_target")[name].values.copy_(torch.tensor(values))
    x = np.zeros((2, 3), np.float32)
    obs = {"a": {"x": x, "action_mask": np.array([[1, 0, 1]] * 2)}, "b": x}
    action = {"a": np.eye(3)[[2, 0]], "b": np.eye(2)[[0, 1]]}
    reward, done = {"a": [1, 0], "b": [3, 8]}, {"a": [0, 1], "b": [0, 1]}
    errors = (1 + 4) - (2 + 0.5 * later), (2 + 5) - 4
    loss = team.learn((obs, action, reward, obs, done))
    assert loss == pytest.approx(np.mean(np.square(errors)))


class TwoStep(Team):
    """Rashid et al.'s game. The first agent picks a sure 7, or a gamble that pays up to 8."""

    def __init__(self):
        super().__init__(dict.fromkeys(["a_0", "a_1"], (THREE, TWO)))

    def reset(self, seed=None, options=None):
        self.agents, self.stage = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        first, second = actions.values()
        reward, over = [0, 7, [[0, 1], [1, 8]][first][second]][self.stage], self.stage > 0
        self.stage, self.agents = 1 + first, [] if over else self.agents
        seen, rewards = (dict.fromkeys(actions, x) for x in (self.stage, reward))
        return seen, rewards, over, False, {}


def trained(algorithm, task, steps, **hyperparameters):
    settings = SMALL_RUN | {"environment.num_envs": 16, "training.evo_steps": steps}
    return agilerl.train(
        *(algorithm, task),
        steps=steps,
        population=1,
        seed=0,
        out="run",
        progress=False,
        hyperparameters=hyperparameters,
        network={"latent_dim": 32, "head_config": {"hidden_size": [32]}},
        settings=settings | {"training.engine": "plain", "training.score_episodes": 20},
    )


@pytest.mark.parametrize(("algorithm", "score"), [("VDN", 7), ("QMIX", 8)])
def test_the_two_step_game_under_full_exploration(algorithm, score):
    options = {"eps_end": 1, "gamma": 0.99, "learn_step": 4, "lr": 3e-3, "tau": 0.05}
    assert trained(algorithm, TwoStep, 3000, anneal_lr=True, **options).score == score


class Recall(Team):
    """Each agent is shown a bit once, and is paid for naming it three steps later."""

    def __init__(self):
        super().__init__(dict.fromkeys(["a_0", "a_1"], (THREE, TWO)), length=4)

    def show(self):
        if not self.time:
            self.bits = dict(zip(self.agents, self.rng.integers(2, size=2), strict=True))
        return {a: 2 if self.time else self.bits[a] for a in self.agents}, {}

    def step(self, actions):
        observations, _, _, over, infos = super().step(actions)
        rewards = {a: float(over[a] and actions[a] == self.bits[a]) for a in actions}
        return observations, rewards, over, False, infos


def test_recurrent_agents_remember_also_through_act():
    options = {"recurrent": True, "max_seq_len": 4, "lr": 1e-2, "learn_step": 16, "tau": 0.1}
    assert trained("QMIX", Recall, 3200, **options).score == 1
    team, env = agilerl.load("run"), Recall()
    for seed in range(6):
        observations, _ = env.reset(seed=seed)
        team.reset_memory()
        while env.agents:
            observations, rewards, *_ = env.step(team.act(observations))
        assert list(rewards.values()) == [1, 1]


@pytest.mark.parametrize("kind", [VDN, QMIX])
def test_a_loop_of_ones_own_with_agents_that_come_and_go(kind):
    env = make_multi_agent_vect_envs(lambda: Scripted(a="xxxT", b=" x.U"), 2)
    team, memory = built(kind, env, n_step=2), MultiAgentReplayBuffer(99, FIELDS, env.agents)
    fill(team, env, memory, 9)
    sample = memory.sample(16)
    losses = [team.learn(sample) for _ in range(20)]
    assert 0 <= losses[-1] < losses[0]


def test_exploring_draws_every_legal_action_and_no_other():
    team = VDN([BOX] * 2, [spaces.Discrete(4, start=1), TWO], ["a", "b"], net_config=HEAD, seed=0)
    obs = dict.fromkeys("ab", np.zeros((300, 3)))
    infos = {"a": {"action_mask": np.tile([1, 0, 1, 1], (300, 1))}}
    for epsilon in (0, 1):
        actions, _ = team.get_action(obs, infos, epsilon)
        assert (set(actions["a"]), set(actions["b"])) == ({1, 3, 4}, {0, 1})
    assert actions["b"].mean() == pytest.approx(0.5, abs=0.1)
    team.set_training_mode(False)
    assert len(set(team.get_action(obs, infos, 1)[0]["a"])) == 1


def test_what_it_cannot_learn_is_refused():
    with pytest.raises(ValueError, match="Discrete action space for every agent"):
        built(QMIX, Team())
    with pytest.raises(ValueError, match="no critics"):
        built(QMIX, TwoStep(), critic_network=nn.Linear(6, 1))
    with pytest.raises(ValueError, match="interests are opposed: a_0 against a_1"):
        agilerl.train("VDN", TwoStep, sides="a_0", out="run", progress=False)
    with pytest.raises(ValueError, match="stretches of episodes"):
        built(VDN, TwoStep(), recurrent=True).get_action({"a_0": 0, "a_1": 0})
