"""Multiple-frequencies PBT, growth, and the renewal of dormant units."""

import numpy as np
import pytest
import torch

import agilerl
from agilerl.algorithms import DQN, TD3
from agilerl.hpo.dormant import renew_dormant_units
from agilerl.hpo.mutations import count_parameters, grow
from agilerl.hpo.strategies import MultiFrequency
from agilerl.protocols import MutationSettings
from support import BOX, FOUR, SMALL_RUN, assert_same_runs, dqn, random_batch, trained

RNG = np.random.default_rng


def proposed(fast, slow, generation, **brackets):
    """(parent, whether it is mutated, any step size that it is given), for each subpopulation."""
    members = DQN.population(8, BOX, FOUR, seed=0)
    for i, (member, score) in enumerate(zip(members, np.ravel([fast, slow], "F"), strict=True)):
        member.fitness, member.lr = [score] * generation, i + 1
    proposals = MultiFrequency(8, **brackets).propose([], members, RNG(0))
    rows = [(p.parent, bool(p.mutation), p.hyperparameters.get("lr")) for p in proposals]
    return rows[::2], rows[1::2]


def kept(*parents):
    return [(parent, False, None) for parent in parents]


def test_only_the_fast_subpopulation_evolves_at_first():
    fast, slow = proposed([1, 4, 3, 2], [5, 6, 7, 8], generation=1)
    assert fast == [*kept(2, 4, 7), (2, True, None)]  # 7 migrates whole
    assert slow == kept(7, 5, 3, 1)


def test_with_no_survivors_the_rest_lose():
    fast, _ = proposed([1, 4, 3, 2], [5, 6, 7, 8], generation=1, survivors=0)
    assert fast == [*kept(2, 7), (2, True, None), (2, True, None)]


def test_a_migrant_from_the_fast_one_takes_the_slow_elites_values():
    fast, slow = proposed([5, 6, 7, 8], [1, 4, 3, 2], generation=5)
    assert fast == [*kept(6, 4, 2), (6, True, None)]  # nobody outside is fitter than 2
    assert slow == [*kept(3, 5), (6, False, 4), (3, True, None)]


@pytest.mark.slow
def test_a_run_with_dormant_resets_resumes_exactly():
    settings = SMALL_RUN | {"training.evo_steps": 40, "learn_step": 4, "batch_size": 16}
    settings |= {"mutation.probabilities": {"dormant_mut": 1, "rl_hp_mut": 1}}
    options = {"selection": "multi_frequency", "seed": 0, "engine": "plain", "progress": False}
    run = agilerl.train("DQN", "CartPole-v1", steps=2240, out="a", settings=settings, **options)
    assert "dormant" in {row["mutation"] for row in run.history} and "cannot tell" in run.verdict
    agilerl.train("DQN", "CartPole-v1", steps=1280, out="b", settings=settings, **options)
    agilerl.resume("b", steps=2240, progress=False)
    assert_same_runs("a", "b")


def kill(layer, units):
    with torch.no_grad():
        (layer.bias if layer.shift is None else layer.shift)[units] = -100


@pytest.mark.parametrize("layer_norm", [False, True])
def test_dead_units_learn_again(layer_norm):
    head = {"hidden_size": [16], "layer_norm": layer_norm}
    agent = dqn(net_config={"latent_dim": 8, "head_config": head})
    assert renew_dormant_units(agent, RNG(0), MutationSettings()) is None  # nothing is known yet
    with torch.no_grad():
        for layer in (agent.actor.encoder.output, agent.actor.head.hidden[0]):
            (layer.bias if layer.shift is None else layer.shift).fill_(2)  # all are alive
    kill(agent.actor.encoder.output, [1])
    kill(agent.actor.head.hidden[0], [0, 5, 6])
    obs, size = random_batch()["obs"], count_parameters(trained(agent))
    before = agent.actor(obs)

    assert renew_dormant_units(agent, RNG(0), MutationSettings())["renewed"] == 4
    assert count_parameters(agent) == size
    assert agent.actor_target.init_dict == agent.actor.init_dict
    assert layer_norm or torch.allclose(agent.actor(obs), before, atol=1e-5)
    renewed = agent.actor.head.hidden[0].weight[-3:].clone()
    trained(agent)
    assert (agent.actor.head.hidden[0].weight[-3:] != renewed).any()


def test_a_critic_follows_the_renewal_of_a_shared_encoder():
    agent, obs = TD3(BOX, BOX, share_encoders=True, seed=0), random_batch()["obs"]
    kill(agent.actor.encoder.output, [2, 3])
    before = agent.critic_1(obs, obs)
    agent.actor.renew_latent_node([2, 3], 2, seed=0)
    assert torch.allclose(agent.critic_1(obs, obs), before, atol=1e-5)


@pytest.mark.parametrize(
    ("most", "new_layer", "widths"), [(24, 0.2, [24]), (16, 0.2, [16, 16, 16]), (16, 0, [16])]
)
def test_growth_goes_to_the_bounds_and_keeps_the_function(most, new_layer, widths):
    head = {"hidden_size": [16], "max_mlp_nodes": most, "max_hidden_layers": 3}
    agent = dqn(net_config={"latent_dim": 48, "max_latent_dim": 48, "head_config": head})
    obs = random_batch()["obs"]
    before = agent.actor(obs)
    record = grow(agent, RNG(0), MutationSettings(new_layer))
    assert agent.actor.head.hidden_size == widths and bool(record) == (widths != [16])
    assert torch.allclose(agent.actor(obs), before, atol=1e-5)
