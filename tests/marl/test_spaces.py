"""Teams on every kind of space, in every way of training."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

import agilerl
from agilerl.algorithms import IPPO, MADDPG, MAPPO, MATD3
from agilerl.components.multi_agent_replay_buffer import MultiAgentReplayBuffer
from agilerl.utils.utils import make_multi_agent_vect_envs
from support import assert_same
from teams import BOX, FIELDS, HEAD, SMALL_RUN, THREE, Team, built, fill, gather

pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")  # a Box without axes
IMAGE = spaces.Box(0, 255, (6, 6, 3), np.uint8)
NESTED = spaces.Dict(
    move=spaces.Box(-2, 2, (2, 1)),
    tool=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(2)]),
)
TEAMS = {
    "images and dicts": {
        "eye": (IMAGE, spaces.Discrete(3, start=-1)),
        "both": (spaces.Dict(view=IMAGE, place=spaces.Discrete(4, start=2)), NESTED),
    },
    "integer ids": {
        7: (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([[2, 3], [1, 2]])),
        0: (spaces.Tuple([spaces.MultiBinary(2), BOX]), spaces.MultiBinary([2, 2])),
        1: (spaces.Box(0, 1, ()), spaces.Tuple([spaces.Box(0, 3, (), int), THREE])),
    },
    "one": {"only.one": (spaces.Discrete(3), spaces.Box(0, 1, (1,), np.float64))},
}


@pytest.mark.parametrize(
    ("team", "kind"), [("images and dicts", MAPPO), ("integer ids", MATD3), ("one", MAPPO)]
)
def test_the_short_way_learns_and_its_saved_champion_acts_legally(team, kind):
    task, settings = functools.partial(Team, TEAMS[team]), SMALL_RUN | {"training.evo_steps": 8}
    options = {"network": HEAD, "settings": settings, "engine": "plain", "progress": False}
    hyperparameters = {"batch_size": 4} | ({"update_epochs": 1} if kind is MAPPO else {})
    run = agilerl.train(
        kind.algo, task, steps=8, population=1, seed=0, hyperparameters=hyperparameters, **options
    )
    assert run.best.updates
    assert run.parts == {str(name): 3 + 3 * i for i, name in enumerate(TEAMS[team])}
    agent, env = agilerl.load(run.out), task()
    obs, infos = env.reset(seed=0)
    actions = agent.act(obs, infos)
    assert list(actions) == agent.agent_ids == list(TEAMS[team])
    assert_same(actions, run.best.act(obs))
    env.step(actions)


@pytest.mark.parametrize("kind", [MADDPG, IPPO])
@pytest.mark.parametrize("team", TEAMS)
def test_a_hand_written_loop_moves_every_network(team, kind):
    env = make_multi_agent_vect_envs(Team, 2, agents=TEAMS[team])
    agent = built(kind, env, **{"policy_freq" if kind is MADDPG else "update_epochs": 1})
    before = agent.clone()
    if kind is IPPO:
        losses = agent.learn(gather(agent, env, 4)[0])
    else:
        fill(agent, env, memory := MultiAgentReplayBuffer(9, FIELDS, agent.agent_ids), 4)
        sample = memory.sample(4)
        losses = agent.learn(sample)
        plain = before.clone()
        plain.n_step = 1
        assert np.isfinite(list(plain.learn(tuple(sample)).values())).all()
    assert list(losses) == agent.agent_ids
    assert np.isfinite(list(losses.values())).all()
    for name, network in agent.networks().items():
        pairs = zip(network.parameters(), before.networks()[name].parameters(), strict=True)
        assert any((ours != theirs).any() for ours, theirs in pairs), name
    assert agent.test(env) == sum(3 + 3 * i for i in range(agent.n_agents))


def test_spaces_may_be_dicts_and_ids_have_defaults():
    by_id = MADDPG({"a": BOX, "b": THREE}, {"b": BOX, "a": THREE}, net_config=HEAD)
    assert by_id.action_spaces == {"a": THREE, "b": BOX}
    assert IPPO([BOX] * 2, [THREE] * 2, net_config=HEAD).groups == {"agent": ["agent_0", "agent_1"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([BOX], [spaces.Box(-np.inf, np.inf, (1,))]), "needs finite bounds"),
        (([BOX], [spaces.Text(3)]), "no fixed size"),
        (([spaces.Sequence(BOX)], [THREE]), "agent_0's observation space"),
        ((BOX, THREE), "each agent's observation space"),
        (([BOX], [THREE] * 2), "one action space for each"),
        (([BOX] * 2, [THREE] * 2, [1, "1"]), "must be distinct"),
        (({"a": BOX}, {"b": THREE}), r"action spaces are for \['b'\]"),
        (([], []), "1 to 1024 agent ids"),
    ],
)
def test_unfit_spaces_are_refused_with_the_reason(arguments, message):
    with pytest.raises(ValueError, match=message):
        MADDPG(*arguments)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (np.zeros(3), "dict of observations by agent"),
        ({"scout_2": np.zeros(3)}, "scout_2"),
        ({"base_0": np.zeros(4)}, "base_0's observation does not fit"),
        ({"base_0": np.zeros((2, 3)), "scout_0": np.zeros(3)}, "one batch size"),
        ({"base_0": np.zeros((2, 3))}, "use `get_action`"),
    ],
)
def test_unfit_observations_are_refused_with_the_reason(obs, message):
    with pytest.raises(ValueError, match=message):
        built(IPPO, Team()).act(obs)
