import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import DQN
from agilerl.components import ReplayBuffer, Transition
from agilerl.modules import EvolvableMLP
from support import BOX, FOUR, SMALL_RUN, Match, assert_same, dqn, random_batch, trained


def tabular(online, target, **values):
    """An agent whose Q-values are the given constants."""
    network = nn.Linear(1, len(online))
    agent = DQN(
        spaces.Box(0, 9, (1,)), spaces.Discrete(len(online)), actor_network=network, **values
    )
    with torch.no_grad():
        for module, q in ((agent.actor, online), (agent.actor_target, target)):
            module.weight.zero_()
            module.bias.copy_(torch.tensor(q))
    return agent


def target_of(agent, **fields):
    """Read off the loss, for a reward of 1 and an action whose value is 0."""
    batch = {"obs": [[0.0]], "action": [0], "reward": [1.0], "next_obs": [[0.0]], "done": [False]}
    return agent.learn(batch | fields) ** 0.5


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_episode_ends(terminated, truncated, target):
    buffer = ReplayBuffer(1)
    buffer.add(Transition([[0.0]], [0], [[0.0]], [1], [terminated], [truncated]))
    loss = tabular([0, 1], [0, 10], gamma=0.9).learn(buffer.sample(3))
    assert loss**0.5 == pytest.approx(target)


@pytest.mark.parametrize(("double", "target"), [(True, 3), (False, 8)])
def test_double_targets(double, target):
    assert target_of(tabular([0, 5, 1], [0, 2, 7], gamma=1, double=double)) == pytest.approx(target)


@pytest.mark.parametrize("double", [True, False])
def test_a_masked_action_never_wins_the_targets_max(double):
    agent = tabular([0, 1, 9], [0, 2, 9], gamma=1, double=double)
    assert target_of(agent, next_action_mask=[[1, 1, 0]]) == pytest.approx(3)


def test_learn_honours_n_step_on_a_buffers_sample():
    buffer = ReplayBuffer(9, seed=0)
    for time, reward in enumerate([1, 10, 100]):
        buffer.add(Transition([[time]], [0], [[time + 1]], [reward], [False]))
    while (sample := buffer.sample(1))["obs"] != 0:
        pass
    assert tabular([0, 1], [0, 8], gamma=0.5, n_step=3).learn(sample) ** 0.5 == pytest.approx(32)
    sample["done"] += 1
    with pytest.warns(UserWarning, match="`done` was changed after sampling"):
        assert tabular([0, 1], [0, 8], n_step=3).learn(sample) == pytest.approx(1)


def reloaded(agent):
    agent.save_checkpoint("agent.pt")
    return DQN.load("agent.pt")


def widened(agent):
    agent.actor.head.remove_node()
    agent.actor.head.add_layer()
    return agent


@pytest.mark.parametrize("route", [lambda a: a, DQN.clone, copy.deepcopy, reloaded, widened])
def test_the_target_follows_by_tau_in_storage_of_its_own(route):
    agent = route(dqn(tau=0.25, lr=1e-30))
    with torch.no_grad():
        for online, target in zip(
            agent.actor.parameters(), agent.actor_target.parameters(), strict=True
        ):
            online.fill_(1), target.fill_(0)
    agent.learn(random_batch() | {"obs": torch.zeros(32, 5)})
    assert all((parameter == 0.25).all() for parameter in agent.actor_target.parameters())
    assert all((parameter == 1).all() for parameter in agent.actor.parameters())


def test_training_a_clone_changes_neither_parent_nor_sibling():
    parent = trained(dqn())
    parent.notes = []
    child, sibling = parent.clone(1), parent.clone(2)
    before = [parent.state_dict(), sibling.state_dict()]
    child.lr = 0.1
    child.notes.append(1)
    assert parent.notes == []
    trained(widened(child)).fitness.append(1.0)
    child.get_action(np.zeros(5), epsilon=0.5)
    assert_same([parent.state_dict(), sibling.state_dict()], before)
    assert parent.clone(1).rng.random() != parent.clone(2).rng.random()


def test_a_written_learning_rate_shows_in_the_very_next_step():
    parent = dqn(lr=1e-3)
    child = parent.clone()
    child.lr = 5e-4
    for agent, rate in ((child, 5e-4), (parent, 1e-3)):
        before = agent.actor.head.output.bias.clone()
        agent.learn(random_batch())
        assert (agent.actor.head.output.bias - before).abs().tolist() == pytest.approx(
            [rate] * 4, 1e-3
        )


def test_60_steps_straight_equal_30_save_load_30():
    def play(agent, first):
        for seed in range(first, first + 30):
            batch = random_batch(8, seed)
            agent.learn(batch | {"action": agent.get_action(batch["obs"], epsilon=0.5)})
        return agent

    straight = play(play(widened(dqn()), 0), 30)
    torch.manual_seed(0)
    halfway = play(widened(dqn()), 0)
    assert_same(play(reloaded(halfway), 30).state_dict(), straight.state_dict())
    in_place = dqn(seed=9, net_config={"latent_dim": 8})
    in_place.load_checkpoint("agent.pt")
    assert_same(play(in_place, 30).state_dict(), straight.state_dict())


def test_get_action():
    agent = tabular([0, 1, 9], [0, 0, 0])
    many = np.zeros((3000, 1))
    assert agent.get_action([0.0]).tolist() == [2]
    assert agent.act([0.0]) == 2 and type(agent.act([0.0])) is int
    assert agent.get_action(many[:2], action_mask=[[1, 1, 0], [1, 0, 0]]).tolist() == [1, 0]
    shares = np.bincount(agent.get_action(many, 1.0, action_mask=[1, 1, 0]), minlength=3) / 3000
    assert shares == pytest.approx([0.5, 0.5, 0], abs=0.04)
    assert (agent.get_action(many, 0.3) != 2).mean() == pytest.approx(0.2, abs=0.03)
    agent.set_training_mode(False)
    assert (agent.get_action(many, 1.0) == 2).all()
    with pytest.raises(ValueError, match="no legal action"):
        agent.get_action([0.0], action_mask=[0, 0, 0])
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        agent.act(np.zeros((2, 4)))


@pytest.mark.parametrize("hold", [1, 10])
def test_epsilon_is_the_share_of_random_steps_however_long_they_are_held(hold):
    agent, memory, rng = dqn(), {}, np.random.default_rng(0)
    hp = SimpleNamespace(eps_start=0.8, eps_decay=0.5, age=2, eps_end=0.1, eps_hold=hold)
    output, mask = np.tile([1.0, 0, 0, 0], (500, 1)), np.ones((500, 4), bool)
    actions = np.array([agent.explore(output, mask, hp, memory, rng) for _ in range(300)])[50:]
    assert (actions != 0).mean() == pytest.approx(0.2 * 3 / 4, abs=0.01)
    repeated = (actions[1:] == actions[:-1])[actions[:-1] != 0].mean()
    assert repeated == pytest.approx(0.05 if hold == 1 else 0.9, abs=0.02)


@pytest.mark.parametrize(
    ("space", "engine"),
    [
        (spaces.Box(-1, 1, (3,), np.float64), "plain"),
        pytest.param(spaces.Box(-1, 1, ()), "stacked", marks=pytest.mark.slow),
        (spaces.Box(-1, 1, (1,)), "compiled"),
        (spaces.Box(0, 3, (2, 2), np.uint8), "compiled"),
        (spaces.Discrete(5, start=-2), "compiled"),
        pytest.param(
            spaces.MultiDiscrete([[2, 3], [2, 2]], start=[[1, 1], [0, -1]]),
            "stacked",
            marks=pytest.mark.slow,
        ),
        (spaces.MultiBinary([2, 2]), "plain"),
    ],
    ids=str,
)
def test_it_learns_on_every_supported_space(space, engine, caplog):
    def task():
        return Match(space, spaces.Discrete(3, start=5))

    options = {"steps": 800, "population": 2, "seed": 0, "engine": engine, "progress": False}
    values = {"lr": 0.005, "learn_step": 4}
    run = agilerl.train("DQN", task, settings=SMALL_RUN, hyperparameters=values, **options)
    agent = agilerl.load(run.out)
    assert agent.observation_space == space
    assert [agent.act(cue) for cue in task().cues] == [5, 6]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("observations", "actions", "cause"),
    [
        (BOX, BOX, "needs a Discrete action space"),
        (BOX, spaces.MultiDiscrete([2, 2]), "needs a Discrete action space"),
        (BOX, spaces.MultiBinary(2), "needs a Discrete action space"),
        (spaces.Sequence(FOUR), FOUR, "not supported"),
        (spaces.Sequence(BOX), FOUR, "not supported"),
    ],
)
def test_other_spaces_are_refused_with_the_reason(observations, actions, cause):
    with pytest.raises(ValueError, match=cause):
        DQN(observations, actions)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma must be at most 1"),
        ({"lr": 0}, "lr must be above 0"),
        ({"lr": float("nan")}, "finite"),
        ({"batch_size": 2.5}, "whole number"),
        ({"double": "maybe"}, "true or false"),
        ({"accelerator": object()}, "accelerator"),
        ({"device": "tpu"}, "device"),
        ({"device": "cuda:99"}, "no such GPU"),
        ({"net_config": {"latent_dims": 4}}, "Did you mean 'latent_dim'"),
        ({"net_config": {"recurrent": True}}, "needs a window of steps"),
        ({"critic_network": nn.Linear(5, 1)}, "has 0 critics"),
        ({"actor_network": nn.Linear(5, 3)}, r"into \(2, 4\)"),
        ({"actor_network": nn.Linear(5, 4), "net_config": {"latent_dim": 4}}, "not both"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        dqn(**options)


@pytest.mark.parametrize("size", [1, 2, 33])
def test_any_batch_size_gives_a_finite_loss(size):
    block = {"hidden_size": [8], "layer_norm": True}
    assert np.isfinite(dqn(net_config={"head_config": block}).learn(random_batch(size)))


def test_a_network_of_ones_own_is_passed_again():
    def network():
        return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))

    agent = trained(dqn(actor_network=network()))
    assert len({agent.act(np.ones(5)) for _ in range(20)}) == 1
    agent.save_checkpoint("own")
    with pytest.raises(ValueError, match=r"Sequential.*actor_network"):
        agilerl.load("own")
    with pytest.raises(ValueError, match="does not fit"):
        agilerl.load("own", actor_network=nn.Linear(5, 4))
    assert_same(agilerl.load("own", actor_network=network()).state_dict(), agent.state_dict())


def test_an_evolvable_block_inside_a_plain_module_reloads_after_mutating():
    def network():
        return nn.Sequential(nn.BatchNorm1d(5).eval(), EvolvableMLP(5, 4, [16]))

    agent = pickle.loads(pickle.dumps(dqn(actor_network=network())))
    agent.actor[1].add_layer()
    trained(agent).act(np.ones(5))
    agent.save_checkpoint("own")
    loaded = agilerl.load("own", actor_network=network())
    assert_same(loaded.state_dict(), agent.state_dict())
    assert [part.training for part in loaded.actor] == [False, True]


def test_an_observation_outside_a_discrete_space_is_refused():
    with pytest.raises(ValueError, match="outside its space"):
        DQN(FOUR, FOUR).act(7)


def test_an_evolvable_mlp_is_stored_as_data():
    agent = dqn(actor_network=EvolvableMLP(5, 4, [16]))
    agent.actor.add_node()
    assert_same(reloaded(trained(agent)).state_dict(), agent.state_dict())


def test_a_saved_agent_names_no_device():
    """So one written on a GPU loads where there is none."""
    assert "device" not in dqn().state_dict()
    assert np.isfinite(reloaded(dqn()).learn(random_batch()))
