import numpy as np
import pytest
import torch

from agilerl.envs.encoding import Encoding
from agilerl.modules import EvolvableMLP
from agilerl.modules.base import find_mutations, round_up
from agilerl.modules.layers import ACTIVATIONS, Dense, Norm
from agilerl.networks.encoder_head import EncoderHead
from agilerl.networks.factory import NetworkFactory
from support import BOX


def disturbed(network):
    """Gates, gains and shifts away from their starting values, as after training."""
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return network


def network(activation="ReLU", layer_norm=False):
    block = {"hidden_size": [20, 18], "activation": activation, "layer_norm": layer_norm}
    config = {"latent_dim": 12, "encoder_config": block, "head_config": block}
    return disturbed(NetworkFactory(Encoding(BOX), config).network(3, seed=0))


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_growth_keeps_the_function(activation, layer_norm):
    net, x = network(activation, layer_norm), torch.randn(64, 5)
    for grow in (
        net.head.add_layer,
        net.head.add_node,
        net.add_latent_node,
        net.encoder.add_node,
    ) * 2:
        before = net(x)
        grow()
        torch.testing.assert_close(net(x), before, atol=1e-5, rtol=1e-5)
        disturbed(net)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("method", ["add_node", "add_layer"])
def test_new_weights_learn_and_new_units_differ(method, layer_norm):
    mlp = EvolvableMLP(5, 3, [16], layer_norm=layer_norm)
    getattr(mlp, method)(seed=1)
    optimiser = torch.optim.SGD(mlp.parameters(), 0.1)
    # Zero outgoing weights hold back the gradient of incoming ones for one step.
    for _ in range(2 if (method, layer_norm) == ("add_node", False) else 1):
        optimiser.zero_grad()
        (mlp(torch.randn(256, 5)) - torch.randn(256, 3)).square().mean().backward()
        optimiser.step()
    assert all(parameter.grad.all() for parameter in mlp.parameters())
    assert len(mlp.hidden[-1].weight.unique(dim=0)) == mlp.hidden_size[-1]


def test_shrinking_removes_the_least_useful_units():
    mlp, x = EvolvableMLP(5, 3, [20]), torch.randn(8, 5)
    with torch.no_grad():
        mlp.output.weight[:, [2, 7]] = 0
    before = mlp(x)
    assert mlp.remove_node(numb_new_nodes=2)["units"] == [2, 7]
    torch.testing.assert_close(mlp(x), before)


def test_removing_a_fresh_layer_restores_the_function():
    mlp, x = EvolvableMLP(5, 3, [20], layer_norm=True), torch.randn(8, 5)
    before = mlp(x)
    assert mlp.add_layer() and mlp.remove_layer() is not None
    torch.testing.assert_close(mlp(x), before)


def test_a_mutation_at_its_bound_is_skipped():
    mlp = EvolvableMLP(5, 3, [16], max_mlp_nodes=16, max_hidden_layers=1)
    for method in (mlp.add_node, mlp.remove_node, mlp.add_layer, mlp.remove_layer):
        assert method() is None
    assert mlp.hidden_size == [16]


@pytest.mark.parametrize("layer_norm", [False, True])
def test_any_chain_of_mutations_runs_stays_in_bounds_and_rebuilds(layer_norm):
    net, rng, x = network(layer_norm=layer_norm), np.random.default_rng(0), torch.randn(4, 5)
    for seed in range(200):
        methods = list((find_mutations(net, "node") | find_mutations(net, "layer")).values())
        methods[rng.integers(len(methods))](seed=seed)
        twin = EncoderHead(**net.init_dict)
        twin.load_state_dict(net.state_dict())
        assert torch.equal(twin(x), net(x))
        assert net(x).isfinite().all()
        for mlp in (net.encoder, net.head):
            assert 1 <= len(mlp.hidden_size) <= 3
            assert all(16 <= width <= 512 for width in mlp.hidden_size)


def test_buckets():
    assert [round_up(1, n) for n in (2, 9, 17, 25, 33, 49, 65, 97)] == [
        8,
        16,
        24,
        32,
        48,
        64,
        96,
        128,
    ]
    assert round_up(20, 20) == 20


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden_size": [0]}, "hidden_size must be at least 1"),
        ({"hidden_size": 64}, "must be a list"),
        ({"hidden_size": [10**9]}, "at most 16,384"),
        ({"activation": "Rulu"}, "Did you mean 'ReLU'"),
        ({"min_mlp_nodes": 64, "max_mlp_nodes": 32}, "above max_mlp_nodes"),
    ],
)
def test_nonsense_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        EvolvableMLP(5, 3, **{"hidden_size": [16], **options})


@pytest.mark.parametrize("units", [[32], [-1], [3, 3], ["a"]])
def test_units_that_a_layer_lacks_cannot_be_removed(units):
    network = EvolvableMLP(2, 2, [32])
    with pytest.raises(ValueError, match="different numbers from 0 to 31"):
        network.remove_node(0, units=units)
    assert network.hidden_size == [32]


def test_a_layer_norm_grows_without_changing_the_function_and_shrinks_back():
    first, norm, last = Dense(3, 5), Norm(5), Dense(5, 2)
    network, x = torch.nn.Sequential(first, norm, last), torch.randn(4, 3)
    before = network(x)
    first.add_mean_outputs(3), norm.add_outputs(3, np.random.default_rng(0)), last.add_inputs(3)
    torch.testing.assert_close(network(x), before)
    first.keep_outputs(kept := torch.arange(5)), norm.keep_outputs(kept), last.keep_inputs(kept)
    assert norm(first(x)).shape == (4, 5)
