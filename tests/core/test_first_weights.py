"""`init_layers`, `output_vanish`, `squash_output` and the keywords that ask for compiling."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import agilerl
from agilerl.algorithms import DDPG, DQN, PPO, SAC
from agilerl.errors import UsageError
from agilerl.modules import EvolvableCNN, EvolvableMLP
from agilerl.networks.distributions import Distribution, DistributionInputs
from agilerl.training.populations import EnginePopulation

OBS, BOX, TWO = spaces.Box(-1, 1, (3,)), spaces.Box(0, 4, (1,)), spaces.Discrete(2)
SQUASH = {"squash_output": True}


def test_init_layers_gives_orthogonal_weights_and_no_bias():
    mlp = EvolvableMLP(3, 2, [8], init_layers=True, seed=0)
    cnn = EvolvableCNN([1, 5, 5], 2, [4], [3], [1], init_layers=True, seed=0)
    for layer in (*mlp.layers, *cnn.layers):
        matrix = layer.weight.detach().flatten(1)
        gram = matrix.T @ matrix if len(matrix) > matrix.shape[1] else matrix @ matrix.T
        assert torch.allclose(gram, 2 * torch.eye(len(gram)), atol=1e-5)
        assert not layer.bias.any()


def test_output_vanish_scales_the_outputs_by_a_tenth():
    usual, small = (EvolvableMLP(3, 2, [8], output_vanish=v, seed=0) for v in (False, True))
    x = torch.ones(1, 3)
    assert torch.allclose(small(x), 0.1 * usual(x))


def test_output_vanish_replaces_a_policys_own_soft_start():
    def last(**head):
        return PPO(OBS, BOX, net_config={"head_config": head}, seed=0).actor.head.output.weight

    whole = last(output_vanish=False)
    assert torch.allclose(last(), 0.05 * whole)
    assert torch.allclose(last(output_vanish=True), 0.1 * whole)


def test_a_squashed_action_has_the_density_and_entropy_of_its_change_of_variable():
    distribution = Distribution(BOX, squash=True)
    inputs = DistributionInputs(torch.tensor([[0.5]]), None, torch.tensor([math.log(0.5)]))
    action = distribution.sample(inputs, torch.ones(1, 1))
    assert action.item() == pytest.approx(2 + 2 * math.tanh(1))
    log_p, entropy = distribution.score(inputs, action)
    density = math.exp(-0.5) / (0.5 * math.sqrt(math.tau)) / (2 * (1 - math.tanh(1) ** 2))
    assert log_p.item() == pytest.approx(math.log(density), abs=1e-5)
    grid = torch.linspace(0, 4, 4001)[1:-1, None]
    on_grid = distribution.score(inputs, grid)[0]
    assert entropy.item() == pytest.approx(-(on_grid.exp() @ on_grid).item() / 1000, abs=2e-3)


def test_a_squashing_agent_is_saved_as_one(tmp_path):
    agent = PPO(OBS, BOX, net_config=SQUASH, seed=0)
    with torch.no_grad():
        agent.actor.head.output.weight.zero_(), agent.actor.head.output.bias.fill_(1)
    agent.save_checkpoint(tmp_path / "agent.pt")
    assert PPO.load(tmp_path / "agent.pt").act(np.zeros(3)) == pytest.approx([2 * math.tanh(1) + 2])
    with pytest.raises(UsageError, match="has squash_output=True"):
        PPO(agent.observation_space, agent.action_space).load_checkpoint(tmp_path / "agent.pt")


@pytest.mark.slow
def test_a_squashing_agent_learns_the_same_compiled_as_plain():
    options = {"hyperparameters": {"learn_step": 64, "update_epochs": 1}, "network": SQUASH}
    plain, compiled = (
        agilerl.train("PPO", "Pendulum-v1", steps=128, population=1, seed=0, engine=e, **options)
        for e in ("plain", "compiled")
    )
    assert plain.best.squash_output and plain.best.updates
    assert torch.allclose(plain.best.log_std(), compiled.best.log_std(), atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "actions", "squash", "message"),
    [
        (PPO, TWO, True, "is for Box actions"),
        (PPO, spaces.Box(0, np.inf, (1,)), True, "finite bounds"),
        (DDPG, BOX, True, "Only PPO"),
        (SAC, BOX, False, "Only PPO"),
    ],
)
def test_squashing_that_cannot_be_done_is_refused(algorithm, actions, squash, message):
    with pytest.raises(UsageError, match=message):
        algorithm(OBS, actions, net_config={"squash_output": squash})


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"cudagraphs": False}, "plain"),
        ({"cudagraphs": True}, "compiled"),
        ({"torch_compiler": "default"}, "compiled"),
    ],
)
def test_a_short_run_compiles_if_the_agents_ask(options, path):
    members = [DQN(OBS, TWO, **options).clone()]
    assert EnginePopulation(members, seed=0, planned_updates=1).engine.path == path


def test_an_unknown_compiler_mode_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'default'"):
        DQN(OBS, TWO, torch_compiler="defualt")
