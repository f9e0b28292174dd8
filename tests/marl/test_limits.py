"""Action masks and `env_defined_actions`. `Ruled` fails on an action that breaks either."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import IPPO, MADDPG, MATD3
from agilerl.components.multi_agent_replay_buffer import MultiAgentReplayBuffer
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.utils.utils import make_multi_agent_vect_envs
from teams import BOX, FIELDS, HEAD, SMALL_RUN, THREE, Ruled, Team, built, fill, gather


class Fixed(nn.Module):
    def __init__(self, *numbers):
        super().__init__()
        self.numbers = nn.Parameter(torch.tensor(numbers))

    def forward(self, obs):
        return self.numbers.expand(len(obs["observation"] if isinstance(obs, dict) else obs), -1)


class Weighing(Fixed):
    def forward(self, obs, action):
        return action @ self.numbers[:, None]


class NeverFirst(Ruled):
    """Its first action is never allowed. If it dictates, then the third, always."""

    def show(self):
        observations, infos = super().show()
        self.mask[:] = 0, 1, 1
        self.dictated = {"chooser": 3, "mover": np.array([4.0, 2.0])} if self.dictates else {}
        for agent, info in infos.items():
            info["env_defined_actions"] = self.dictated.get(agent)
        return observations, infos


@pytest.mark.parametrize(("name", "mask_in"), [("MATD3", "observation"), ("MAPPO", "info")])
def test_the_short_way_obeys_them(name, mask_in):
    task, settings = functools.partial(Ruled, mask_in), SMALL_RUN | {"training.evo_steps": 16}
    options = {"network": HEAD, "settings": settings, "engine": "plain", "progress": False}
    own = {"batch_size": 8} | ({"update_epochs": 1} if name == "MAPPO" else {"learn_step": 8})
    run = agilerl.train(name, task, steps=32, population=2, seed=0, hyperparameters=own, **options)
    assert run.best.updates
    env = task()
    obs, infos = env.reset(seed=0)
    while env.agents:
        obs, *_, infos = env.step(run.best.act(obs, infos))


@pytest.mark.parametrize(
    ("way", "mask_in", "dictates"),
    [
        *((way, "info", dictates) for way in ("loop", "by hand") for dictates in (False, True)),
        *((way, "observation", False) for way in ("loop", "by hand", "copied dicts", "tuple")),
    ],
)
@pytest.mark.parametrize("kind", [MADDPG, MATD3])
def test_a_target_takes_the_best_allowed_or_the_dictated_action(kind, way, mask_in, dictates):
    env = make_multi_agent_vect_envs(NeverFirst, 2, mask_in=mask_in, dictates=dictates)
    actors = {"chooser": Fixed(0.9, 0.0, -0.9), "mover": Fixed(0.0, 0.0)}
    options = {"gamma": 1, "n_step": 1, "lr_critic": 1e-12, "lr_actor": 1e-12, "net_config": None}
    options |= {"noise_clip": 0.1} if kind is MATD3 else {}
    critic = Weighing(1000.0, 20.0, 30.0, 5.0 * dictates, 0.0)
    agent = built(kind, env, actor_network=actors, critic_network=critic, **options)
    memory = MultiAgentReplayBuffer(99, FIELDS, agent.agent_ids, seed=0)
    if way == "loop":
        train_multi_agent_off_policy(env, "", "", [agent], memory, max_steps=16, verbose=False)
    elif way == "copied dicts":
        save = memory.save_to_memory
        memory.save_to_memory = lambda *fields, **options: save(*map(dict, fields), **options)
    if way != "loop":
        fill(agent, env, memory, 8)
    sample = memory.sample(32)
    second = sample[1]["chooser"][:, 1] > sample[1]["chooser"][:, 2]
    now, later = (35, 35) if dictates else (30 - 10 * second.numpy(), 20)
    expected = np.mean((now - 1 - later) ** 2) * (2 if kind is MATD3 else 1)
    losses = agent.learn(tuple(sample) if way == "tuple" else sample)
    assert losses["chooser"][1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mask_in", ["info", "observation"])
def test_a_mask_holds_when_ippo_acts_and_when_it_learns(mask_in):
    env = make_multi_agent_vect_envs(Ruled, 2, mask_in=mask_in, dictates=False)
    actors = {"chooser": Fixed(0.0, 0.0, 0.0), "mover": Fixed(0.0, 0.0)}
    options = {"vf_coef": 0, "ent_coef": 1, "update_epochs": 1, "batch_size": 16}
    agent = built(IPPO, env, actor_network=actors, **options)
    experiences, _ = gather(agent, env, 8)
    np.testing.assert_allclose(experiences[2]["chooser"], np.log(0.5), rtol=1e-5)
    assert agent.learn(experiences)["chooser"] == pytest.approx(-np.log(2), rel=1e-4)


def test_only_the_critic_learns_from_a_dictated_action():
    env = make_multi_agent_vect_envs(NeverFirst, 2)
    agent = built(IPPO, env, update_epochs=1)
    before = agent.clone()
    agent.learn(gather(agent, env, 4)[0])
    for name, network in agent.networks().items():
        pairs = zip(network.parameters(), before.networks()[name].parameters(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs) != name.startswith("critic"), name


@pytest.mark.parametrize("kind", [MADDPG, IPPO])
def test_batches_may_be_restricted_in_some_rows_and_parts(kind):
    nested = spaces.Dict(pick=spaces.MultiDiscrete([2, 2]), bits=spaces.MultiBinary(2))
    agent = built(kind, Team({"a": (BOX, THREE), "b": (BOX, nested), "c": (BOX, BOX)}))
    infos = {
        "a": {"action_mask": [[0, 1, 0], [1, 1, 0]], "env_defined_actions": [None, 2]},
        "b": {"action_mask": {"pick": ([0, 1], [1, 0]), "bits": [0, 0]}},
        "c": {"env_defined_actions": np.array([[0.5, np.nan, -1], [np.nan] * 3])},
    }
    for _ in range(10):
        actions = agent.get_action(dict.fromkeys("abc", np.zeros((2, 3))), infos)[0]
        assert actions["a"].tolist() == [1, 2]
        assert actions["b"]["pick"].tolist() == [[1, 0]] * 2
        assert not actions["b"]["bits"].any()
        assert (actions["c"] == [0.5, 0.5, -1]).tolist() == [[True, False, True], [False] * 3]


def test_an_agent_with_no_legal_action_skips_its_turn():
    obs = dict.fromkeys(["scout_0", "scout_1"], np.zeros((2, 3)))
    infos = {"scout_0": {"action_mask": [[0, 0, 0], [0, 0, 1]]}}
    for kind in (MADDPG, IPPO):
        actions, marks, *_ = built(kind, Team()).get_action(obs, infos)
        assert list(actions) == list(obs)
        assert np.isnan(marks["scout_0"]).reshape(2, -1).all(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"action_mask": [1, 1]}, "does not fit the action space"),
        ({"action_mask": np.ones((3, 3))}, "another batch size"),
        ({"env_defined_actions": 3}, r"3 is not an action of Discrete\(3\)"),
    ],
)
def test_unfit_limits_are_refused(info, message):
    with pytest.raises(ValueError, match=message):
        built(MADDPG, Team()).get_action({"scout_0": np.zeros((2, 3))}, {"scout_0": info})
