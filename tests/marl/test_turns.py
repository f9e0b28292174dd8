"""Agents that leave, join or skip turns, against values worked out by hand.

Every critic says 10, and gamma is a half.
"""

import functools
import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import DDPG, IPPO, MADDPG
from agilerl.components.multi_agent_replay_buffer import MultiAgentReplayBuffer
from agilerl.data.rollout import Rollout
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy
from agilerl.utils.utils import make_multi_agent_vect_envs
from support import saved_replay
from teams import FIELDS, HEAD, SMALL_RUN, Scripted, built, fill, gather

OFF = {"gamma": 0.5, "n_step": 1, "rescale": False, "lr_critic": 1e-12}
ON = {"gamma": 0.5, "gae_lambda": 0.5, "rescale": False, "lr": 1e-12, "ent_coef": 0, "vf_coef": 2}
ON |= {"update_epochs": 1}
LEAVES = {"a": "xT", "b": "xxxU"}
SKIPS = {"a": "x..xT", "b": "xxxxU"}
JOINS = {"a": "  xU", "b": "xxxB"}
_ = None  # an absent agent's step

# Lives, n_step, and each agent's target at each time.
WINDOWS = {
    "leaves": (LEAVES, 1, [[1, _, _], [10 + 5, 20 + 5, 30 + 5]]),
    "leaves, two steps": (LEAVES, 2, [[1, _, _], [10 + 10 + 2.5, 20 + 15 + 2.5, 30 + 5]]),
    "joins": (JOINS, 1, [[_, _, 3 + 5], [15, 25, 30]]),
    "skips": (SKIPS, 1, [[1 + 1 + 0.75 + 1.25, _, _, 4], [10 + 10 + 7.5 + 1.25, 25, 35, 45]]),
    "ends while skipping": ({"a": "x.T", "b": "xxxT"}, 1, [[1 + 1, _, _], [22.5, 25, 30]]),
    "skips, whole numbers": (
        SKIPS | {"observed": spaces.Discrete(9)},
        1,
        [[4, _, _, 4], [28.75, 25, 35, 45]],
    ),
}
# Lives, and each agent's advantage at each time. The next one counts by gamma times lambda.
ADVANTAGES = {
    "leaves": (LEAVES, [[1 - 10, _, _], [5 + 21.25 / 4, 15 + 25 / 4, 25]]),
    "joins": (JOINS, [[_, _, 3 + 5 - 10], [5 + 20 / 4, 15 + 20 / 4, 20]]),
    "skips": (SKIPS, [[4 - 10 - 6 / 16, _, _, -6], [5 + 23.4375 / 4, 15 + 33.75 / 4, 33.75, 35]]),
}


class Ten(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.tensor([10.0]))

    def forward(self, obs):
        return self.value.expand(len(obs), 1)


def short_way(name, lives, steps, hyperparameters):
    settings = SMALL_RUN | {"environment.num_envs": 1, "training.evo_steps": steps}
    return agilerl.train(
        name,
        functools.partial(Scripted, **lives),
        steps=steps,
        population=1,
        seed=0,
        hyperparameters=hyperparameters,
        network=HEAD,
        critic_network=Ten(),
        settings=settings,
        engine="plain",
        progress=False,
    )


def quietly(steps):
    return {"max_steps": steps, "evo_steps": steps, "verbose": False, "engine": "plain"}


@pytest.mark.parametrize(
    ("case", "way"),
    [
        *itertools.product(WINDOWS, ["loop", "by hand", "bare by hand"]),
        *itertools.product(["leaves", "skips"], ["short", "bare loop"]),
    ],
)
def test_off_policy_targets(case, way):
    lives, n_step, targets = WINDOWS[case]
    steps, vector = len(targets[0]), make_multi_agent_vect_envs(Scripted, **lives)
    agent = built(MADDPG, vector, critic_network=Ten(), **OFF | {"n_step": n_step})
    memory, bare = MultiAgentReplayBuffer(20, FIELDS, agent.agent_ids), Scripted(**lives)
    if way == "short":
        run = short_way("MADDPG", lives, 2 * steps, OFF)
        memory._joint = saved_replay(run.out)
    elif way.endswith("loop"):
        env = bare if way == "bare loop" else vector
        train_multi_agent_off_policy(env, "", "", [agent], memory, **quietly(2 * steps))
    elif way == "by hand":
        fill(agent, vector, memory, 2 * steps)
    for _episode in range(2 if way == "bare by hand" else 0):
        obs, infos = bare.reset()
        while bare.agents:
            actions, raw = agent.get_action({a: obs[a] for a in obs if a in bare.agents}, infos)
            after, rewards, done, _, infos = bare.step({a: x[0] for a, x in actions.items()})
            memory.save_to_memory(obs, {a: x[0] for a, x in raw.items()}, rewards, after, done)
            obs = after
    rows = (memory._joint._sample(np.array([place])) for place in range(2 * steps))
    losses = np.transpose([DDPG.learn(agent, row)[1] for row in rows])
    expected = np.nan_to_num((10 - np.array(targets, float)) ** 2)
    np.testing.assert_allclose(losses, np.tile(expected, 2), rtol=1e-5)


@pytest.mark.parametrize("way", ["short", "loop", "bare loop", "by hand"])
@pytest.mark.parametrize("case", ADVANTAGES)
def test_on_policy_advantages_and_loss(case, way, monkeypatch):
    lives, expected = ADVANTAGES[case]
    expected, estimate, seen = np.tile(np.array(expected, float), 2), Rollout.advantages, []

    def recording(rollout, *rates):
        seen.append(np.where(rollout.acting, estimate(rollout, *rates), np.nan))
        return estimate(rollout, *rates)

    monkeypatch.setattr(Rollout, "advantages", recording)
    steps, vector = expected.shape[1], make_multi_agent_vect_envs(Scripted, **lives)
    hyperparameters = ON | {"learn_step": steps, "batch_size": steps}
    agent = built(IPPO, vector, critic_network=Ten(), **hyperparameters)
    # Standardised advantages add up to zero, which leaves the critic's squared error.
    losses = np.nansum(expected**2, axis=1) / steps
    if way == "short":
        (member,) = short_way("IPPO", lives, steps, hyperparameters).journal[0]["members"]
        assert member["metrics"]["loss"] == pytest.approx(losses.mean(), rel=1e-4)
    elif way == "by hand":
        learned = agent.learn(gather(agent, vector, steps)[0])
        assert learned == pytest.approx(dict(zip("ab", losses, strict=True)), rel=1e-4)
    else:
        env = Scripted(**lives) if way == "bare loop" else vector
        train_multi_agent_on_policy(env, "", "", [agent], **quietly(steps))
    np.testing.assert_allclose(seen[0][:, 0].T, expected, rtol=1e-5)


def test_lists_from_a_bare_environment_have_none_where_an_agent_is_absent():
    env = Scripted(**LEAVES)
    agent = built(IPPO, env, critic_network=Ten(), batch_size=3, **ON)
    lists, (obs, _), done = [{"a": [], "b": []} for _ in range(6)], env.reset(), {}
    while env.agents:
        obs = {name: obs[name] for name in env.agents}
        actions, log_probs, _, values = agent.get_action(obs)
        after, rewards, ends, *_ = env.step({name: x[0] for name, x in actions.items()})
        for kept, new in zip(lists, (obs, actions, log_probs, rewards, done, values), strict=True):
            for name in kept:
                kept[name].append(new.get(name))
        obs, done = after, ends
    losses = np.nansum(np.array(ADVANTAGES["leaves"][1], float) ** 2, axis=1) / 3
    assert list(agent.learn((*lists, obs, done)).values()) == pytest.approx(losses, rel=1e-4)


def test_there_is_one_reset_after_the_last_agent_has_ended():
    env = make_multi_agent_vect_envs(Scripted, **LEAVES)
    env.reset()
    seen = []
    for _step in range(4):
        obs, _, terminated, truncated, infos = env.step({"a": [0], "b": [0]})
        flags = terminated["a"], truncated["b"], infos["a"]["absent"]
        seen.append([*env.call("resets"), obs["a"][0, 0], obs["b"][0, 0], *np.ravel(flags)])
    expected = [[1, 2, 2, 1, 0, 1], [1, np.nan, 3, 1, 0, 1], [2, 1, 1, 1, 1, 0], [2, 2, 2, 1, 0, 1]]
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize("name", ["MATD3", "MAPPO"])
def test_an_agent_that_never_joins_learns_nothing(name):
    env = make_multi_agent_vect_envs(Scripted, a="", b="xxU")
    agent = built(getattr(agilerl.algorithms, name), env, batch_size=4)
    before = agent.clone()
    if name == "MAPPO":
        agent.learn(gather(agent, env, 4)[0])
    else:
        fill(agent, env, memory := MultiAgentReplayBuffer(9, FIELDS, ["a", "b"]), 4)
        agent.learn(memory.sample(4)), agent.learn(memory.sample(4))
    for key, network in agent.networks().items():
        pairs = zip(network.parameters(), before.networks()[key].parameters(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs) == ("[a]" in key), key
