"""Who shares networks, how they are configured, and how they mutate, clone and load."""

import functools
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import IPPO, MADDPG, MAPPO, MATD3
from agilerl.components.multi_agent_replay_buffer import MultiAgentReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.modules import EvolvableMLP
from agilerl.utils.utils import make_multi_agent_vect_envs
from support import assert_same
from teams import BOX, FIELDS, HEAD, NET, SMALL_RUN, THREE, Team, built, fill, gather

IMAGE = spaces.Box(0, 255, (3, 6, 6), np.uint8)
CNN = {"encoder_config": {"channel_size": [4], "kernel_size": [3], "stride_size": [1]}}
SEEING = {"eye_0": (IMAGE, THREE), "ear_0": (BOX, BOX), "eye_1": (IMAGE, THREE)}


class Encoder(nn.Module):
    def __init__(self, observation_space, num_outputs, width=4):
        super().__init__()
        inputs = observation_space.shape[0]
        self.layers = nn.Sequential(nn.Linear(inputs, width), nn.Linear(width, num_outputs))

    def forward(self, obs):
        return self.layers(obs)


class Wide(Encoder):
    pass


class Everyone(nn.Linear):
    def __init__(self):
        super().__init__(12, 1)

    def forward(self, obs):
        own, everyone = obs
        return super().forward(torch.cat([own, *everyone.values()], 1))


def weights(given):
    return [
        p.tolist()
        for p in nn.ModuleList(given if isinstance(given, list) else [given]).parameters()
    ]


def head(size):
    return {"head_config": {"hidden_size": [size]}}


def learn(agent, agents=None):
    env = make_multi_agent_vect_envs(Team, 2, agents=agents)
    if isinstance(agent, IPPO):
        agent.update_epochs = 1
        return agent.learn(gather(agent, env, 4)[0])
    fill(agent, env, memory := MultiAgentReplayBuffer(9, FIELDS, agent.agent_ids, seed=0), 2)
    agent.learn(memory.sample(4))
    return agent.learn(memory.sample(4))


def assert_goes_on_alike(agent, agents=None, **objects):
    agent.save_checkpoint("team.pt")
    twins = agent.clone(), type(agent).load("team.pt", **objects)
    losses = learn(agent, agents)
    for twin in twins:
        assert learn(twin, agents) == losses
        assert_same(twin.state_dict(), agent.state_dict())


def test_agents_share_by_prefix_if_their_spaces_are_equal():
    ids, actions = ["a_0", "b_0", "a_1", "b_1", "c", "a_x"], [THREE] * 3 + [BOX] * 3
    agent = IPPO([BOX] * 6, actions, ids, net_config=NET)
    assert agent.groups == {"a": ["a_0", "a_1"]} | {name: [name] for name in ids[1:2] + ids[3:]}
    assert agent.actors["a_0"].head is agent.actors["a_1"].head is not agent.actors["b_0"].head
    assert list(built(IPPO, Team(), share_policies=False).groups) == Team().possible_agents
    assert len(built(MADDPG, Team()).groups) == 3


def test_net_config_goes_by_agent_then_prefix_then_common_keys():
    env = Team(dict.fromkeys(["Scout_0", "Scout_1", 5], (BOX, THREE)))
    config = NET | head(9) | {"Scout": head(10), "Scout_1": head(11)}
    agent = built(MADDPG, env, net_config=config)
    for role in ("actor", "critic"):
        networks = agent.networks_by_agent(role).values()
        assert [network.head.hidden_size for network in networks] == [[10], [11], [9]]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (IPPO, {"net_config": {"scout_0": head(8)}}, "share a policy, but net_config differs"),
        (IPPO, {"net_config": {"scuot": head(8)}}, "'scuot'.*scout"),
        (IPPO, {"net_config": {"scout": 8}}, "scout's net_config must be a mapping"),
        (IPPO, {"actor_network": {"scout": nn.Linear(3, 3)}}, "none for base"),
        (IPPO, {"actor_network": [nn.Linear(3, 3)]}, "lists 1 networks"),
        (MADDPG, {"actor_network": {"spy": nn.Linear(3, 3)}}, "spy"),
        (MADDPG, {"actor_network": nn.Linear(3, 4)}, r"into \(2, 3\)"),
        (MADDPG, {"share_encoders": True}, "cannot share an encoder"),
        (IPPO, {"actor_network": nn.Linear(3, 3), "critic_network": nn.Linear(3, 1)}, "not both"),
    ],
)
def test_unfit_networks_are_refused_with_the_reason(kind, options, message):
    with pytest.raises(ValueError, match=message):
        built(kind, Team(), **options)


@pytest.mark.parametrize(
    ("kind", "objects"),
    [
        (MATD3, {"actor_network": [nn.Linear(3, 3)] * 3, "critic_network": nn.Linear(18, 1)}),
        (MADDPG, {"actor_network": EvolvableMLP(3, 3, [8])}),
        (IPPO, {"actor_network": nn.ModuleDict({k: nn.Linear(3, 3) for k in ("scout", "base")})}),
        (MAPPO, {"critic_network": Everyone()}),
    ],
)
def test_own_networks_are_copied_saved_and_asked_for_again(kind, objects):
    before = list(map(weights, objects.values()))
    agent = built(kind, Team(), net_config=None if len(objects) == 2 else NET, **objects)
    learn(agent)
    assert_goes_on_alike(agent, **objects)
    assert list(map(weights, objects.values())) == before
    if kind is not MADDPG:
        with pytest.raises(ValueError, match=f"Pass it again, as {next(iter(objects))}"):
            kind.load("team.pt")


@pytest.mark.parametrize("kind", [MATD3, MAPPO])
def test_one_agents_encoder_cls_goes_through_save_and_load(kind):
    own = {"encoder_cls": Encoder, "encoder_config": {"width": 5}}
    agent = built(kind, Team(SEEING), net_config=HEAD | {"ear": own, "eye": CNN})
    assert [type(a.encoder) is Encoder for a in agent.actors.values()] == [False, True, False]
    assert_goes_on_alike(agent, SEEING, encoder_cls=Encoder)


def test_each_group_may_have_its_own_encoder_cls_in_the_short_way():
    classes = {"scout": Encoder, "base": Wide}
    settings = SMALL_RUN | {"training.evo_steps": 4}
    options = {"population": 1, "seed": 0, "steps": 4, "hyperparameters": {"update_epochs": 1}}
    train = functools.partial(agilerl.train, "IPPO", Team, **options)
    for given in (Encoder, classes):
        run = train(network=HEAD, encoder_cls=given, settings=settings, progress=False)
        agilerl.resume(run.out, steps=8, task=Team, encoder_cls=given, progress=False)
        actors = agilerl.load(run.out, encoder_cls=given).actors
        last = Wide if given is classes else Encoder
        assert [type(actor.encoder) for actor in actors.values()] == [Encoder, last, Encoder]


@pytest.mark.parametrize(
    ("kind", "options"), [(MATD3, {"share_policies": True}), (MAPPO, {"recurrent": True})]
)
def test_architecture_mutations_keep_targets_and_optimiser_in_step(kind, options):
    agent = built(kind, Team(SEEING), net_config=HEAD | {"eye": CNN}, **options)
    learn(agent, SEEING)

    def shapes(network):
        return {name: p.shape for name, p in network.named_parameters()}

    before = {name: shapes(network) for name, network in agent.networks().items()}
    mutations = Mutations(0, 1, 0.3, 0, 0, 0, rand_seed=0)
    for _ in range(20):
        (agent,) = mutations.mutation([agent])
    for slot, moments in agent.learner.optimizer_state.items():
        live = shapes(getattr(agent, name := slot[1]))
        assert {key: both.shape[1:] for key, both in moments.items()} == live
        assert kind is MAPPO or shapes(getattr(agent, f"{name}_target")) == live
        assert name.startswith("log_std") or live != before[name], name
    assert_goes_on_alike(agent, SEEING)


def test_a_checkpoint_of_another_team_is_refused():
    built(MADDPG, Team()).save_checkpoint("team.pt")
    for other in (built(MADDPG, Team(), share_policies=True), built(MADDPG, Team(SEEING))):
        with pytest.raises(ValueError, match="The saved agents have"):
            other.load_checkpoint("team.pt")


@pytest.mark.parametrize("kind", [MATD3, MAPPO])
def test_a_pickled_team_goes_on_alike(kind):
    agent = built(kind, Team())
    assert learn(pickle.loads(pickle.dumps(agent))) == learn(agent)
