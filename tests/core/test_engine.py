import copy
import dataclasses
import logging
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

import agilerl
from agilerl.algorithms import DQN, PPO
from agilerl.engine.bucket import group_members
from agilerl.engine.engine import Engine, choose_path
from agilerl.engine.inference import member_by_member
from agilerl.plugin_api import Adam, Hyperparameter, Optimizer, Phase
from support import BOX, FOUR, SMALL_RUN, assert_same, dqn, quick, random_batch, trained, with_slow

PATHS = ["stacked", "compiled"]


def mixed_population(layer_norm=False, kind=DQN):
    """They differ in hyperparameters, batch size, width, depth and activation."""

    def member(index, latent, encoder, head, activation, **values):
        block = {"activation": activation, "layer_norm": layer_norm}
        config = {
            "latent_dim": latent,
            "encoder_config": {"hidden_size": encoder, **block},
            "head_config": {"hidden_size": head, **block},
        }
        return kind(BOX, FOUR, index=index, seed=0, net_config=config, **values)

    members = [
        member(0, 16, [32], [32], "ReLU", batch_size=32, lr=1e-3, tau=0.01),
        member(1, 10, [20, 17], [24], "Tanh", batch_size=7, lr=3e-3, tau=0.5, double=False),
        member(2, 16, [], [18, 40], "GELU", batch_size=1, lr=1e-4, tau=1.0),
        member(3, 12, [32], [16], "Sigmoid", batch_size=20, lr=2e-3),
    ]
    members[0].actor.head.add_layer(seed=0)
    members[3].actor.head.add_node(seed=0)
    return [trained(member, 2) for member in members]


def run(path, members, blocks=((4, 2, 3, 0), (1, 4, 0, 4)), ends_on=None):
    engine, generator = Engine(path), torch.Generator().manual_seed(0)
    engine.begin([member.learner for member in members])
    for counts in blocks:
        shape = (4, 4, 64)
        batches = {
            "obs": torch.randn(*shape, 5, generator=generator),
            "action": torch.randint(4, shape, generator=generator),
            "reward": torch.randn(shape, generator=generator),
            "next_obs": torch.randn(*shape, 5, generator=generator),
            "discount": torch.rand(shape, generator=generator),
            "next_action_mask": torch.rand(*shape, 4, generator=generator) < 0.7,
        }
        size = len(members), engine.batch_size
        batches = {k: v[:, : size[0], : size[1]].contiguous() for k, v in batches.items()}
        engine.update(batches, counts[: len(members)])
    losses = engine.end()
    assert engine.path == (ends_on or path)
    return losses


def assert_agree(path, make):
    reference, members = make(), make()
    expected, losses = run("plain", reference), run(path, members)
    for a, b, loss, same_loss in zip(reference, members, expected, losses, strict=True):
        assert_same(a.state_dict(), b.state_dict(), atol=2e-5, rtol=1e-3)
        assert same_loss == pytest.approx(loss, rel=1e-4)
    return members


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_the_paths_agree_on_a_mixed_population(path, layer_norm):
    members = assert_agree(path, lambda: mixed_population(layer_norm))
    assert [member.updates for member in members] == [7, 8, 5, 6]


def test_the_updates_that_a_gpu_replays_agree_too(monkeypatch):
    """All of that path but the capture itself, which needs a GPU."""
    monkeypatch.setattr(Engine, "_generates_code", lambda *_: False)
    assert_agree("compiled", mixed_population)


def _imitate(networks, batch, hp):
    return (networks.critic(batch.obs) - networks.actor(batch.obs).detach()).square().sum(-1)


class TwoPhases(DQN):
    delay = Hyperparameter(2, "Updates between the critic's.", low=1)
    critic_lr = Hyperparameter(0.01, "Its step size.", above=0)
    phases = (
        *DQN.phases,
        Phase("late", ("critic",), _imitate, lr="critic_lr", every="delay", targets=("critic",)),
    )

    def build_networks(self):
        return {"actor": self.make_actor(4), "critic": self.make_actor(4)}


@pytest.mark.parametrize("path", with_slow(PATHS, "stacked"))
def test_a_delayed_second_phase(path):
    def make():
        members = mixed_population(kind=TwoPhases)
        members[1].delay = 3
        return members

    members = assert_agree(path, make)
    assert [member.learner.steps["late"] for member in members] == [3, 3, 2, 3]


def with_optimizer(optimizer):
    phases = (dataclasses.replace(DQN.phases[0], optimizer=optimizer),)
    decay = Hyperparameter(0.5, "Weight decay.", low=0)
    return type("Variant", (DQN,), {"phases": phases, "decay": decay})


class Momentum(Optimizer):
    slots = ("velocity",)

    def step(self, gradient, state, lr, count):
        velocity = 0.5 * state[0] + gradient
        return lr * velocity, [velocity]


def unit_rows(name, weight):
    """A row of padding becomes NaN here, which must not reach the stack."""
    return weight / (weight * weight).sum(1, keepdim=True).sqrt() if weight.ndim > 1 else weight


def harmonic(count, hp):
    return 1 / count


@pytest.mark.parametrize("path", with_slow(PATHS, "stacked"))
def test_the_paths_agree_on_an_optimiser_with_a_schedule_a_decay_and_a_projection(path):
    kind = with_optimizer(Momentum(schedule=harmonic, weight_decay="decay", project=unit_rows))
    for member in assert_agree(path, lambda: mixed_population(kind=kind)):
        lengths = member.actor.head.output.weight.norm(dim=1)
        assert lengths.tolist() == pytest.approx([1] * 4)


def test_an_optimisers_steps_by_hand():
    """The loss is (b - 1)² and lr is 0.1, so b goes from 0 to 0.2. Then lr is 0.05, and the
    velocity is 0.5 * -2 - 1.6, so b becomes 0.2 * (1 - 0.05 * 0.5) + 0.05 * 2.6.
    """
    kind = with_optimizer(Momentum(schedule=harmonic, weight_decay="decay"))
    agent = kind(spaces.Box(0, 1, (1,)), FOUR, actor_network=torch.nn.Linear(1, 4), lr=0.1)
    agent.actor.bias.data.zero_()
    step = {"obs": [[0.0]], "action": [0], "reward": [1.0], "next_obs": [[0.0]], "done": [1]}
    for expected in (0.2, 0.325):
        agent.learn({name: np.array(value) for name, value in step.items()})
        assert agent.actor.bias[0].item() == pytest.approx(expected)
        agent = agent.clone()


def test_a_weight_decay_is_torchs_adamw():
    agent = with_optimizer(Adam(weight_decay="decay", betas=(0.8, 0.9)))(BOX, FOUR, gamma=0.0)
    network = copy.deepcopy(agent.actor)
    optimiser = torch.optim.AdamW(network.parameters(), agent.lr, (0.8, 0.9), weight_decay=0.5)
    assert_learns_as(agent, network, optimiser)


@pytest.mark.parametrize("path", PATHS)
def test_if_torchs_private_api_is_gone_updates_run_plain(path, monkeypatch, caplog):
    reference, members = mixed_population(), mixed_population()
    expected = run("plain", reference)
    monkeypatch.setitem(sys.modules, "torch.utils._python_dispatch", None)
    for name in [name for name in vars(torch) if name.startswith("_foreach_")]:
        monkeypatch.delattr(torch, name)
    assert run(path, members, ends_on="plain")[0] == pytest.approx(expected[0], rel=1e-4)
    assert ["updates run plain" in message for message in caplog.messages][-1:] == [True]
    for a, b in zip(reference, members, strict=True):
        assert_same(a.state_dict(), b.state_dict(), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(("algorithm", "path"), [("Rainbow", "compiled"), ("PPO", "stacked")])
def test_a_run_that_cannot_trace_goes_on_and_resumes(algorithm, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils._python_dispatch", None)
    first = quick(algorithm, "CartPole-v1", engine=path, hyperparameters={"learn_step": 16})
    assert agilerl.resume(first.out, steps=300, progress=False).updates > first.updates > 0


def test_the_plain_path_is_torchs_adam():
    agent = dqn(lr=0.01, gamma=0.0)
    network = copy.deepcopy(agent.actor)
    assert_learns_as(agent, network, torch.optim.Adam(network.parameters(), 0.01))


def assert_learns_as(agent, network, optimiser):
    for batch in (random_batch(seed=seed) for seed in range(10)):
        loss = (network(batch["obs"]).gather(1, batch["action"]) - batch["reward"]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        assert agent.learn(batch) == pytest.approx(loss.item(), rel=1e-4)
    assert_same(agent.actor.state_dict(), network.state_dict(), atol=1e-5)


@pytest.mark.parametrize("path", with_slow(PATHS, "stacked"))
def test_one_members_nan_reaches_no_other(path):
    healthy, members = mixed_population(), mixed_population()
    with torch.no_grad():
        members[1].actor.encoder.output.weight[0, 0] = torch.nan
    run(path, healthy), run(path, members)
    assert [member.is_finite() for member in members] == [True, False, True, True]
    for i in (0, 2, 3):
        assert_same(members[i].state_dict(), healthy[i].state_dict())


@pytest.mark.parametrize("path", PATHS)
def test_a_frozen_parameter_stays(path):
    members = mixed_population()
    frozen = members[0].actor.head.output.weight.requires_grad_(False)
    before = frozen.clone()
    run(path, members)
    assert torch.equal(frozen, before)


def test_the_number_of_cores_does_not_change_the_result(monkeypatch):
    states = []
    for cores in (1, 4):
        monkeypatch.setenv("AGILERL_CORES", str(cores))
        run("compiled", members := mixed_population())
        states.append([member.state_dict() for member in members])
    assert_same(*states)


@pytest.mark.parametrize("path", PATHS)
def test_acting_for_all_at_once_is_each_members_own_forward_pass(path):
    learners, rng = [m.learner for m in mixed_population(True)], np.random.default_rng(0)
    forward = Engine(path).forward_for(learners)
    for _ in range(3):
        owners, obs = rng.integers(4, size=9), rng.normal(size=(9, 5)).astype(np.float32)
        np.testing.assert_allclose(
            forward(owners, obs), member_by_member(learners)(owners, obs), atol=1e-5
        )


@pytest.mark.parametrize(
    ("compiler", "notice"),
    [
        ("no-such-compiler", "No C++ compiler"),
        pytest.param("g++ -Wl,--no-such-flag", "Compiling failed", marks=pytest.mark.slow),
    ],
)
def test_without_a_compiler_it_says_so_once_and_runs_stacked(compiler, notice, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    options = {"steps": 200, "population": 2, "seed": 0, "progress": False}
    options["settings"] = SMALL_RUN | {"training.eval_steps": 10, "training.evo_steps": 50}
    with caplog.at_level(logging.WARNING):
        fallen = agilerl.train("DQN", "CartPole-v1", engine="compiled", **options)
    assert [notice in message for message in caplog.messages] == [True]
    stacked = agilerl.train("DQN", "CartPole-v1", engine="stacked", **options)
    assert_same(fallen.journal, stacked.journal)


def test_the_automatic_choice():
    def choice(agent, updates=1e6):
        return choose_path("auto", [agent.learner], updates)

    large = dqn(net_config={"head_config": {"hidden_size": [1024, 1024]}})
    assert (choice(dqn(), 1000), choice(large, 1000), choice(large, 100)) == (
        "plain",
        "compiled",
        "plain",
    )
    own = DQN(BOX, spaces.Discrete(2), actor_network=torch.nn.Linear(5, 2))
    recurrent = PPO(spaces.Box(0, 1, (5,)), FOUR, recurrent=True, max_seq_len=64)
    for agent in (dqn(), own, recurrent, DQN(spaces.Box(0, 1, (1, 5, 5)), FOUR)):
        assert choice(agent) == "compiled"
    random = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Dropout())
    agent = DQN(BOX, FOUR, actor_network=random)
    assert choice(agent) == "plain"
    with pytest.raises(ValueError, match="cannot be stacked"):
        choose_path("compiled", [agent.learner], 1e6)


def sized(*widths):
    heads = ({"head_config": {"hidden_size": list(hidden)}} for hidden in widths)
    return [dqn(index=i, net_config=config) for i, config in enumerate(heads)]


def test_members_share_a_shape_only_if_its_padding_costs_little():
    learners = [m.learner for m in sized([48], [512, 512], [64], [500, 512], [64, 64], [256])]
    groups = group_members(learners, ())
    assert sorted(group.members for group in groups) == [[0, 2], [1, 3], [4], [5]]
    outlines = [group.bucket.outline for group in groups]
    (again,) = group_members(learners[:1], outlines)  # one that is already traced
    assert again.bucket.outline == next(g.bucket.outline for g in groups if 0 in g.members)


@pytest.mark.parametrize("path", PATHS)
def test_the_paths_agree_on_members_of_very_different_sizes(path):
    def make():
        members = sized([16], [200, 150], [20], [130])
        members[1].batch_size, members[2].batch_size = 61, 9
        return [trained(member, 2) for member in members]

    learners = [member.learner for member in assert_agree(path, make)]
    owners, obs = np.array([3, 0, 1, 2, 1]), np.random.default_rng(0).random((5, 5), np.float32)
    found = Engine(path).forward_for(learners)(owners, obs)
    np.testing.assert_allclose(found, member_by_member(learners)(owners, obs), atol=1e-5)


def with_phase(**changes):
    return type("Variant", (DQN,), {"phases": (dataclasses.replace(DQN.phases[0], **changes),)})


@pytest.mark.parametrize(
    ("changes", "meant"),
    [
        ({"lr": "lrr"}, "lr"),
        ({"trains": ("actr",)}, "actor"),
        ({"optimizer": Adam(weight_decay="gama")}, "gamma"),
    ],
)
def test_a_misspelt_name_in_a_phase_is_refused_at_once(changes, meant):
    with pytest.raises(ValueError, match=f"in the phase 'loss'.*Did you mean '{meant}'"):
        with_phase(**changes)(BOX, FOUR)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda networks, batch, hp: networks.actor(batch.obs).mean(), "one for each sample"),
        (lambda networks, batch, hp: hp.gama, "Did you mean 'gamma'"),
    ],
)
def test_common_mistakes_in_a_loss_are_named(loss, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        with_phase(loss=loss)(BOX, FOUR).learn(random_batch())
