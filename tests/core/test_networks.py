"""Which encoder an agent gets, how it is shared, and when a user's block is stacked."""

import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

import agilerl
from agilerl import testing
from agilerl.algorithms import DDPG, DQN, PPO, SAC
from agilerl.engine.bucket import Bucket
from agilerl.engine.engine import Engine
from agilerl.hpo.mutation import Mutations
from agilerl.modules import EvolvableModule, EvolvableResNet
from agilerl.modules.layers import Dense, Norm
from agilerl.networks.encoder_head import as_vector
from support import BOX, FOUR, SMALL_RUN, assert_same, saved_replay, with_slow

IMAGE, UNIT = spaces.Box(0, 255, (6, 6, 3), np.uint8), spaces.Box(-1, 1, (2,))
ENCODERS = {
    "EvolvableSimBa": (BOX, {"simba": True}),
    "EvolvableLSTM": (spaces.Box(-1, 1, (3, 2)), {"recurrent": True}),
    "EvolvableCNN": (IMAGE, {}),
    "EvolvableResNet": (IMAGE, {"encoder_cls": EvolvableResNet}),
    "EvolvableMultiInput": (spaces.Dict(a=IMAGE, b=FOUR), {}),
}


@pytest.mark.parametrize("kind", with_slow(ENCODERS, "EvolvableResNet", "EvolvableSimBa"))
def test_each_encoder_learns_mutates_and_stacks(kind):
    space, config = ENCODERS[kind]
    assert type(DQN(space, FOUR, net_config=config).actor.encoder).__name__ == kind
    options = {"observation_space": space, "network": config}
    testing.check_learns("DQN", hyperparameters={"learn_step": 1.5, "lr": 0.003}, **options)
    testing.check_mutations("DDPG", **options)
    testing.check_engines("DQN", paths=("compiled",), **options)


@pytest.mark.parametrize(
    ("shape", "seen"),
    [((3, 9, 8),) * 2, ((9, 8, 3), (3, 9, 8)), ((9, 8), (1, 9, 8)), ((4, 9, 8, 3), (12, 9, 8))],
)
def test_images_reach_the_network_with_channels_first(shape, seen):
    image = np.zeros(shape, np.uint8)
    image[(..., 7, 5, slice(None)) if shape[-1] == 3 else (..., 7, 5)] = 255
    x = DQN(spaces.Box(0, 255, shape, np.uint8), FOUR).preprocess_observation(image)
    assert x.shape == (1, *seen)
    assert x.sum() == x[0, :, 7, 5].sum() == seen[0]


class Stranger(nn.Module):
    def __init__(self, num_inputs, width=7):
        super().__init__()
        self.layer = nn.Linear(num_inputs, width)

    def forward(self, x):
        return self.layer(as_vector(x)).tanh()


def steps(size=16):
    rng = np.random.default_rng(0)
    shapes = {"obs": 5, "next_obs": 5, "action": 2, "reward": 1}
    return {k: rng.normal(size=(size, n)) for k, n in shapes.items()} | {"done": np.zeros(size)}


@pytest.mark.parametrize("kind", [PPO, DDPG])
def test_a_strangers_encoder_stays_shared_through_clone_mutation_and_load(kind):
    config = {"encoder_cls": Stranger, "encoder_config": {"width": 9}}
    parent = kind(BOX, UNIT, net_config=config, share_encoders=True, seed=0)
    agent = parent.clone()
    for _ in range(10):
        Mutations(0, 5, 0.3, 1, 1, 1).mutation([agent])
    agent.save_checkpoint("agent")
    with pytest.raises(ValueError, match=r"Stranger.*encoder_cls"):
        kind.load("agent")
    loaded = kind.load("agent", encoder_cls=Stranger)
    assert_same(loaded.state_dict(), agent.state_dict())
    for each in (agent, loaded):
        assert each.critic.encoder is each.actor.encoder is not parent.actor.encoder
    assert loaded.actor.encoder.layer.out_features == 9


def test_a_strangers_encoder_keeps_the_contract():
    options = {"network": {"encoder_cls": Stranger}, "hyperparameters": {"share_encoders": True}}
    testing.check_resumes("PPO", **options)
    testing.check_learns("PPO", **options)


def test_a_shared_encoder_learns_from_the_critic_and_not_from_the_actor():
    for rates, moves in (((1e-30, 0.01), True), ((0.01, 1e-30), False)):
        agent = SAC(BOX, UNIT, share_encoders=True, policy_freq=1, seed=0)
        agent.lr_actor, agent.lr_critic = rates
        encoder, head = agent.actor.encoder.output.weight, agent.actor.head.output.weight
        before = encoder.clone(), head.clone()
        agent.learn(steps())
        assert (torch.equal(encoder, before[0]), torch.equal(head, before[1])) == (not moves, moves)


def test_growing_a_shared_latent_vector_keeps_every_function():
    agent = DDPG(BOX, UNIT, share_encoders=True, net_config={"latent_dim": 16}, seed=0)
    agent.learn(steps())
    obs, action = torch.randn(9, 5), torch.randn(9, 2)

    def outputs():
        return [agent.actor(obs), agent.critic(obs, action), agent.critic_target(obs, action)]

    before = outputs()
    agent.actor.add_latent_node(5)
    assert_same(outputs(), before, atol=1e-5)
    agent.actor.remove_latent_node(units=[16, 18])
    assert_same(outputs(), before, atol=1e-5)
    assert np.isfinite(agent.learn(steps())).all()


@pytest.mark.parametrize(
    ("space", "config", "cause"),
    [
        (BOX, {"encoder_cls": "resnet"}, "needs an image"),
        (BOX, {"encoder_cls": "resnett"}, "Did you mean 'resnet'"),
        (BOX, {"simba": True, "encoder_cls": Stranger}, "only one of"),
        (BOX, {"encoder_cls": nn.Linear}, "must be made from encoder_config"),
        (BOX, {"encoder_config": {"channel_size": [8]}}, "Unknown encoder_config key"),
        (BOX, {"encoder_cls": Stranger, "latent_dim": 8}, "not latent_dim"),
    ],
)
def test_bad_configs(space, config, cause):
    with pytest.raises(ValueError, match=cause):
        DQN(space, FOUR, net_config=config)


def test_a_run_stores_images_once_as_bytes_and_refuses_a_replay_that_cannot_fit():
    def task():
        return testing.Probe(IMAGE, FOUR)

    options = {
        "steps": 100,
        "population": 1,
        "progress": False,
        "hyperparameters": {"learn_step": 50},
    }
    run = agilerl.train("DQN", task, settings=SMALL_RUN, **options)
    memory = saved_replay(run.out).state_dict()
    frames = memory["columns"]["obs"], memory["ends"]["next_obs"]
    assert {each.dtype for each in frames} == {torch.uint8}
    assert sum(map(len, frames)) <= 1.5 * memory["counter"] + 4  # episodes have two steps
    atari = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    with pytest.raises(ValueError, match=r"7,084\.0 GB"):
        agilerl.train(
            "DQN", lambda: testing.Probe(atari, FOUR), settings={"replay_buffer.max_size": 1e9}
        )


def test_a_real_atari_game():
    pytest.importorskip("ale_py")
    settings = {"environment.num_envs": 1, "environment.config.obs_type": "grayscale"}
    settings |= {"training.eval_steps": 5, "training.score_episodes": 1, "training.evo_steps": 8}
    values = {"batch_size": 4, "update_epochs": 1}
    options = {"steps": 8, "population": 1, "seed": 0, "progress": False}
    run = agilerl.train("PPO", "ALE/Pong-v5", settings=settings, hyperparameters=values, **options)
    assert run.updates == 2 and run.best.is_finite()
    assert run.best.act(np.zeros((210, 160), np.uint8)) in range(6)


def test_large_images_keep_their_values_and_train_on_threads_as_they_would_alone():
    space = spaces.Box(0, 255, (2, 25, 26), np.uint8, seed=0)
    image = space.sample()
    seen = DQN(space, FOUR).preprocess_observation(image)[0]
    assert_same(seen, torch.tensor(image / 255).float(), atol=1e-7)
    testing.check_engines(
        "PPO", paths=("stacked",), observation_space=space, hyperparameters={"update_epochs": 1}
    )


class Gated(EvolvableModule):
    """A user's block of torch's layers and ours, with a buffer. `extra` picks a hazard."""

    def __init__(self, num_inputs=5, num_outputs=4, width=6, extra=None):
        super().__init__()
        self.sizes = {"num_inputs": num_inputs, "num_outputs": num_outputs, "width": width}
        self.extra, self.calls = extra, 0
        self.register_buffer("scale", torch.ones(num_inputs))
        self.before = nn.LayerNorm(num_inputs)
        self.value, self.gate = Dense(num_inputs, width), nn.Linear(num_inputs, width)
        self.norm, self.output = Norm(width), Dense(width, num_outputs)
        self.batch_norm = nn.BatchNorm1d(width) if extra == "batch norm" else None

    @property
    def init_dict(self):
        return self.sizes | {"extra": self.extra}

    def forward(self, x):
        x = self.before(x) * self.scale
        y = self.norm(self.value(x) * self.gate(x).sigmoid())
        return self.output(HAZARDS[self.extra](self, y) if self.extra else y)


class PaddedGated(Gated):
    padded_sizes = ("width",)


def count_calls(block, y):
    block.calls += 1
    return y


HAZARDS = {
    "dropout": lambda block, y: functional.dropout(y, 0.1, block.training),
    "batch norm": lambda block, y: block.batch_norm(y),
    "rare draw": lambda block, y: -y if random.random() < 1e-9 else y,
    "counter": count_calls,
    "branch": lambda block, y: y / 255 if y.max() > 100 else y,
    "branch on a buffer": lambda block, y: y if block.scale[0] > 0 else -y,
    "numpy": lambda block, y: y + torch.from_numpy(y.detach().numpy() ** 2),
    "batch mean": lambda block, y: y - y.mean(0),
    "mode": lambda block, y: y.detach() if block.training else y,
    "softmax": lambda block, y: y.softmax(1),
}


def agents(kind, widths, extra=None, as_encoder=True):
    def options(width):
        config = {"width": width, "extra": extra}
        if as_encoder:
            return {"net_config": {"encoder_cls": kind, "encoder_config": config}}
        torch.manual_seed(width)
        return {"actor_network": kind(**config)}

    return [DQN(BOX, FOUR, index=i, seed=0, **options(width)) for i, width in enumerate(widths)]


def stacks(members):
    return Bucket.around([member.learner for member in members]) is not None


@pytest.mark.parametrize(
    ("kind", "widths", "as_encoder"), [(Gated, (6, 6), False), (PaddedGated, (6, 11), True)]
)
def test_a_users_block_agrees_on_every_path(kind, widths, as_encoder):
    rng, shape = np.random.default_rng(0), (3, 2, 64)
    obs = rng.normal(size=(2, *shape, 5)).astype(np.float32)
    batches = {"obs": obs[0], "next_obs": obs[1], "action": rng.integers(4, size=shape)}
    batches |= {name: rng.random(shape, np.float32) for name in ("reward", "discount")}
    results = {}
    for path in ("plain", "stacked", "compiled"):
        members, engine = agents(kind, widths, as_encoder=as_encoder), Engine(path)
        for network in (members[1].actor, members[1].actor_target):
            next(network.buffers()).copy_(torch.arange(5) / 2)
        members = [member.clone() for member in members]
        engine.begin([member.learner for member in members])
        rows = slice(engine.batch_size)
        engine.update({k: torch.tensor(v[:, :, rows]) for k, v in batches.items()}, [3, 2])
        engine.catch_up()
        values = engine.forward(np.array([0, 1, 1]), obs[0, 0, 0, :3])
        engine.end()
        assert engine.path == path and (path == "plain" or engine.outlines)
        results[path] = [values, *(member.state_dict() for member in members)]
    for path in ("stacked", "compiled"):
        assert_same(results[path], results["plain"], atol=2e-5, rtol=1e-3)


def test_only_declared_sizes_are_padded():
    assert stacks(agents(Gated, (6, 6))) and not stacks(agents(Gated, (6, 7)))
    assert not stacks(agents(type("Subclass", (PaddedGated,), {}), (6, 7)))
    assert not stacks(agents(Gated, [6]) + agents(type("Gated", (Gated,), {}), [6]))


def test_a_wrong_declaration_is_noticed(caplog):
    assert stacks(agents(PaddedGated, (6, 6), "softmax"))
    assert not stacks(agents(PaddedGated, (6, 7), "softmax"))
    assert "PaddedGated cannot be stacked" in caplog.text


@pytest.mark.parametrize("hazard", sorted(HAZARDS.keys() - {"softmax", "batch norm", "mode"}))
def test_a_block_that_a_trace_would_change_stays_plain(hazard):
    members = agents(Gated, (6, 6), hazard)
    before = torch.get_rng_state(), random.getstate()
    assert not stacks(members)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "calls", 1),
        lambda block: setattr(block, "offset", torch.ones(1)),
        lambda block: block.gate.register_forward_hook(lambda *_: None),
    ],
)
def test_a_member_that_init_dict_does_not_describe_stays_plain(change):
    members = agents(Gated, (6, 6))
    change(members[1].actor.encoder)
    assert not stacks(members)


def test_a_changed_global_variable_gives_another_program(monkeypatch):
    learners = [member.learner for member in agents(Gated, [6])]
    before = Bucket.around(learners).outline
    monkeypatch.setitem(HAZARDS, "temperature", 0.5)
    assert Bucket.around(learners, before) is None
