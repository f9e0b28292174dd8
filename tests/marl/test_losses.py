"""What critics read, and the losses against computations of their own."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from agilerl.algorithms import DDPG, IPPO, MADDPG, MAPPO, MATD3, TD3
from teams import BOX, HEAD, THREE, Team, built

WIDE = spaces.Box(0, 4, (2,))
ROWS = 16
STILL = {"gamma": 0.9, "rescale": False, "policy_freq": 1, "lr_critic": 1e-12, "seed": 0}


class Critic(nn.Module):
    def __init__(self, inputs, outputs=1):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))

    def forward(self, obs, action):
        return self.layers(
            torch.cat([*(obs.values() if isinstance(obs, dict) else [obs]), action], 1)
        )


def experiences(agent):
    def each(draw):
        return {name: draw(space) for name, space in agent.action_spaces.items()}

    def action(space):
        if space == WIDE:
            return 4 * torch.rand(ROWS, 2)
        return torch.eye(3)[torch.randint(3, (ROWS,))]

    obs, next_obs = (each(lambda _: 2 * torch.rand(ROWS, 3) - 1) for _ in range(2))
    reward, done = each(lambda _: torch.randn(ROWS, 1)), torch.rand(ROWS, 1) < 0.3
    return obs, each(action), reward, next_obs, each(lambda _: done)


@pytest.mark.parametrize(("team", "single"), [(MADDPG, DDPG), (MATD3, TD3)])
def test_a_team_of_one_has_the_single_agents_losses_and_updates(team, single):
    options = STILL | {"actor_network": nn.Linear(3, 2), "critic_network": Critic(5), "n_step": 1}
    options |= {"lr_critic": 0.01, "lr_actor": 0.01, "tau": 0.1}
    ours, theirs = team([BOX], [WIDE], ["a"], **options), single(BOX, WIDE, **options)
    for _ in range(3):
        batch = experiences(ours)
        expected = theirs.learn([field["a"] for field in batch])
        assert ours.learn(batch)["a"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", [MADDPG, MATD3])
def test_centralised_losses(kind, shared):
    ids = ["twin_0", "loner", "twin_1"]
    agent = kind(
        [BOX] * 3,
        [WIDE, THREE, WIDE],
        ids,
        actor_network={"twin": nn.Sequential(nn.Linear(3, 2), nn.Tanh()), "loner": nn.Linear(3, 3)},
        critic_network={"twin": Critic(16, 1 + shared), "loner": Critic(16)},
        share_policies=shared,
        temperature=1e-6,  # so that a draw is the best action
        **STILL | ({"policy_noise": 0} if kind is MATD3 else {}),
    )
    roles = ["critic_1", "critic_2"] if kind is MATD3 else ["critic"]
    for role in ("actor", *roles):
        for target in agent.networks_by_agent(f"{role}_target").values():
            nn.utils.vector_to_parameters(
                0.3 * torch.randn_like(nn.utils.parameters_to_vector(target.parameters())),
                target.parameters(),
            )
    nn.init.uniform_(agent.actors["loner"].weight, -0.1, 0.1)
    batch = obs, action, reward, next_obs, done = experiences(agent)
    stored = {name: x if name == "loner" else x / 2 - 1 for name, x in action.items()}

    def act(role, name, obs):
        output = agent.networks_by_agent(role)[name](obs[name])
        return torch.eye(3)[output.argmax(1)] if name == "loner" else output

    def value(role, name, obs, actions):
        values = agent.networks_by_agent(role)[name](obs, torch.cat(list(actions.values()), 1))
        return values[:, [shared and name == "twin_1"] * np.ones(1, int)]

    later, expected = {name: act("actor_target", name, next_obs) for name in ids}, {}
    for name in ids:
        future = torch.stack([value(f"{r}_target", name, next_obs, later) for r in roles]).amin(0)
        target = reward[name] + 0.9 * ~done[name] * future
        critic = sum(((value(role, name, obs, stored) - target) ** 2).mean() for role in roles)
        actor = -value(roles[0], name, obs, stored | {name: act("actor", name, obs)}).mean()
        expected[name] = pytest.approx((actor.item(), critic.item()), rel=1e-4)
    assert agent.learn(batch) == expected


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("kind", [IPPO, MAPPO])
def test_only_mappos_critics_and_no_actors_read_the_other_agents(kind, recurrent):
    env = Team()
    agent, (obs, _) = built(kind, env, recurrent=recurrent), env.reset(seed=0)
    agent.set_training_mode(False)
    before, after = (agent.get_action(x) for x in (obs, obs | {"scout_1": -obs["scout_1"]}))
    for name in ("scout_0", "base_0"):
        assert all(np.array_equal(before[i][name], after[i][name]) for i in range(3))
        assert (before[3][name] == after[3][name]) == (kind is IPPO)
    assert before[3]["scout_1"] != after[3]["scout_1"]


def test_agents_that_share_a_policy_differ_only_by_their_identities():
    obs = dict.fromkeys(["a_0", "a_1"], np.ones(3))
    for shared, told, alike in ((True, False, True), (True, None, False), (False, False, False)):
        options = {"net_config": HEAD, "share_policies": shared, "identify_agents": told}
        agent = MATD3([BOX] * 2, [WIDE] * 2, list(obs), **options)
        assert np.array_equal(*agent.act(obs).values()) == alike
        for name, actor in agent.actors.items():
            output = actor(torch.ones(1, 3))[0].tanh()
            assert (2 + 2 * output).tolist() == pytest.approx(agent.act(obs)[name].tolist())
