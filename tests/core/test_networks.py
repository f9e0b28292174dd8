"""`net_config`: which encoder an agent gets, and how it is shared."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl import testing
from agilerl.algorithms import DDPG, DQN, PPO, SAC
from agilerl.hpo.mutation import Mutations
from agilerl.modules import EvolvableResNet
from agilerl.networks.joined import as_vector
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
    with pytest.raises(ValueError, match=r"28,2\d\d\.\d GB"):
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
