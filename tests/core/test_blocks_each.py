"""What is particular to each block."""

import copy
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from agilerl.algorithms import DQN
from agilerl.modules import (
    EvolvableCNN,
    EvolvableLSTM,
    EvolvableMLP,
    EvolvableMultiInput,
    EvolvableResNet,
    EvolvableSimBa,
)
from agilerl.modules.base import find_mutations
from agilerl.modules.cnn import default_cnn
from agilerl.networks.template import Template
from agilerl.wrappers.make_evolvable import MakeEvolvable

IMAGE, VECTOR = spaces.Box(0, 1, (1, 5, 5)), spaces.Box(0, 1, (3,))


def mutations(block):
    return list((find_mutations(block, "node") | find_mutations(block, "layer")).values())


def test_the_lstm_is_torchs():
    lstm, x = EvolvableLSTM(5, 7, 3, num_layers=2, seed=0), torch.randn(4, 6, 5)
    reference, weights = nn.LSTM(5, 7, 2, batch_first=True), {}
    for i, cell in enumerate(lstm.cells):
        weights[f"weight_ih_l{i}"] = cell.weight.flatten(0, 1)
        weights[f"weight_hh_l{i}"] = cell.recurrent.flatten(0, 1)
        weights[f"bias_ih_l{i}"] = weights[f"bias_hh_l{i}"] = cell.bias.flatten() / 2
    reference.load_state_dict(weights)
    expected = lstm.output(reference(x)[0])
    y, _ = lstm.unroll(x, torch.zeros(4, lstm.state_size), torch.zeros(4, 6, dtype=torch.bool))
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(lstm(x), expected[:, -1])
    torch.testing.assert_close(lstm(x[:, 0]), expected[:, 0])


def test_memory_carries_over_and_clears_only_where_an_episode_starts():
    lstm, x = EvolvableLSTM(5, 7, 3, seed=0), torch.randn(2, 8, 5)
    starts = torch.zeros(2, 8, dtype=torch.bool)
    starts[:, 0] = starts[0, 3] = True
    _, state = lstm.unroll(x[:, :4], torch.full((2, lstm.state_size), torch.nan), starts[:, :4])
    assert state.count_nonzero(1).tolist() == [14, 14]
    assert lstm.add_node(seed=0) and lstm.add_layer(seed=0)  # growth keeps the memory too
    y, _ = lstm.unroll(x[:, 4:], state, starts[:, 4:])
    torch.testing.assert_close(y[:, -1], torch.cat([lstm(x[:1, 3:]), lstm(x[1:])]))


def test_the_state_keeps_its_size_after_shrinking_from_beyond_the_bounds():
    lstm = EvolvableLSTM(5, 40, 3, num_layers=3, max_hidden_state_size=32, seed=0)
    assert lstm.remove_node(16) and lstm.remove_layer() is not None
    assert lstm.state_size == EvolvableLSTM(**lstm.init_dict).state_size == 2 * 3 * 40


@pytest.mark.parametrize("noisy", [None, False, True])
def test_a_head_follows_its_inputs(noisy):
    head = EvolvableLSTM(5, 7, 3) if noisy is None else EvolvableMLP(5, 3, [8], noisy=noisy)
    x = torch.randn(4, 7)
    before = head(x[:, :5])
    head.input_layer.add_inputs(2)
    torch.testing.assert_close(head(x), before)
    assert (head.input_layer.input_strength() > 0).tolist() == [True] * 5 + [False] * 2
    head.input_layer.keep_inputs(torch.arange(6))
    torch.testing.assert_close(head(x[:, :6]), before)
    type(head)(**head.init_dict).load_state_dict(head.state_dict())


def test_noise_is_factorised_and_scaled_by_the_fan_in():
    mlp = EvolvableMLP(4, 2, [9], noisy=True, noise_std=0.6, seed=0)
    x, noise = torch.randn(5, 4), torch.randn(3, 2, 11)

    def layer(x, dense, scale, entering, leaving):
        weight = dense.weight + scale * torch.outer(leaving, entering)
        return x @ weight.T + dense.bias + scale * leaving

    hidden = layer(x, mlp.hidden[0], 0.3, noise[1, 0, :4], noise[1, 1, :9]).relu()
    expected = layer(hidden, mlp.output, 0.2, noise[0, 0, :9], noise[0, 1, :2])
    torch.testing.assert_close(mlp(x, noise), expected)
    assert torch.equal(mlp(x), EvolvableMLP(4, 2, [9], seed=0)(x))


def test_a_cnn_on_tiny_images_survives_200_mutations():
    cnn = EvolvableCNN([1, 5, 5], 3, [8, 8, 8], [2, 2, 3], [1, 1, 1], max_channel_size=16, seed=0)
    rng, x = np.random.default_rng(0), torch.randn(2, 5, 5, 1).permute(0, 3, 1, 2)
    for seed in range(200):
        rng.choice(mutations(cnn))(seed=seed)
        assert cnn(x).isfinite().all()
        assert all(8 <= width <= 16 for width in cnn.channel_size)
        assert 1 <= len(cnn.hidden) <= 6 and max(cnn.kernel_size) <= 5


def test_dropping_a_linear_convolution_keeps_the_function():
    cnn = EvolvableCNN([2, 13, 10], 3, [4, 5], [2, 3], [1, 2], activation="Identity", seed=0)
    before = cnn(x := torch.randn(4, 2, 13, 10))
    assert cnn.remove_layer() is not None
    torch.testing.assert_close(cnn(x), before)


def test_cnns_whose_maps_differ_share_no_template():
    one, two = (EvolvableCNN([1, 5, 5], 3, [8] * n, [2] * n, [1] * n) for n in (1, 2))
    assert Template.around([one, two]) is None


@pytest.mark.parametrize("side", [1, 2, 5, 11, 12, 19, 20, 31, 32, 63, 64, 84])
def test_the_default_sizes_fit_any_image(side):
    shape = [3, side, side + 3]
    assert EvolvableCNN(shape, 2, **default_cnn(shape))(torch.zeros(1, *shape)).shape == (1, 2)


def test_without_an_mlp_vectors_go_straight_to_the_output():
    block = EvolvableMultiInput(spaces.Tuple([VECTOR, VECTOR]), 2, seed=0)
    x = torch.randn(4, 6)
    torch.testing.assert_close(block(x.split(3, 1)), block.output(x))
    assert block.init_dict["observation_space"] == {"[0]": [3], "[1]": [3]}


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: EvolvableCNN([1, 5, 5], 2, [8, 8], [3, 3], [2, 1]), "kernel of 3 .* input of 2x2"),
        (lambda: EvolvableCNN([1, 5, 5], 2, [8, 8], [3], [1]), "one entry for each layer"),
        (lambda: EvolvableCNN([5, 5], 2, [8], [3], [1]), "channels, height, width"),
        (lambda: EvolvableCNN([1, 5, 5], 2, [8], [3], [1])(torch.ones(2, 5, 5, 1)), "of shape"),
        (lambda: EvolvableResNet([1, 2, 2], 2, 8, 8, 4, 1), "too large"),
        (lambda: EvolvableSimBa(3, 2, [64], 1), "hidden_size must be a number"),
        (lambda: EvolvableLSTM(3, 8, 2, min_layers=3), "above max_layers"),
        (lambda: EvolvableLSTM(3, 8, 2)(torch.ones(2, 4)), "batch, steps, 3"),
        (lambda: EvolvableMLP(3, 2, [8])(torch.ones(3), torch.ones(2, 2, 8)), "noisy=True"),
        (lambda: EvolvableMLP(3, 2, [8], noisy=True)(torch.ones(3), torch.ones(1, 2, 8)), "least"),
        (lambda: EvolvableMultiInput(spaces.Dict(a=spaces.Discrete(2)), 2), "must be a Box"),
        (lambda: EvolvableMultiInput({"a": IMAGE}, 2, mlp_config={}), "has no vector"),
        (lambda: EvolvableMultiInput({"a": IMAGE}, 2, cnn_config={"kernel": 1}), "kernel_size"),
        (lambda: EvolvableMultiInput({"a": [3]}, 2)({"b": torch.ones(1, 3)}), "no entry"),
    ],
)
def test_nonsense_is_refused(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.conv, self.square, self.last = nn.Conv2d(1, 4, 3), nn.Linear(16, 16), nn.Linear(16, 2)
        self._forward = forward

    def forward(self, x):
        return self._forward(self, x)


def by_functions(net, x):
    x = functional.max_pool2d(functional.leaky_relu(net.conv(x.view(-1, 1, 6, 6)), 0.2), 2)
    x = functional.dropout(net.square(x.view(x.size(0), -1)).tanh(), 0.1, net.training)
    return functional.softmax(net.last(torch.relu(x)), dim=-1)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(3, 2), [3]),
        (lambda: Custom(by_functions), [1, 36]),
        (
            lambda: nn.Sequential(
                nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 20, bias=False), nn.ReLU(True)),
                *(nn.LayerNorm(20), nn.Linear(20, 20), nn.LayerNorm(20, bias=False), nn.GELU()),
                *(nn.Linear(20, 2), nn.LayerNorm(2)),
            ),
            [5, 3],
        ),
        (
            lambda: nn.Sequential(
                *(nn.Conv2d(2, 9, 3, padding="same", dilation=2), nn.SELU(), nn.AvgPool2d(2)),
                *(nn.Conv2d(9, 9, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(36, 2)),
            ),
            [2, 6, 6],
        ),
    ],
)
def test_a_converted_network_is_the_original_and_evolves_apart_from_it(build, shape):
    original = build().eval()
    weights, block = (
        copy.deepcopy(original.state_dict()),
        MakeEvolvable(original, torch.ones(shape)),
    )
    x = torch.randn(4, *block.input_shape)
    for grow in (block.add_node, block.add_layer, block.add_channel) * 2:
        grow()
        torch.testing.assert_close(block(x), original(x), atol=1e-4, rtol=1e-4)
    for method in (*mutations(block), block.change_activation):
        method()
    rebuilt = MakeEvolvable(**json.loads(json.dumps(block.init_dict))).eval()
    rebuilt.load_state_dict(block.state_dict())
    assert torch.equal(rebuilt(x), block(x))
    torch.testing.assert_close(original.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)), r"layer 1 \(BatchNorm1d\)"),
        (lambda: Custom(lambda net, x: net.last(x + net.square(x))), "layer add"),
        (lambda: Custom(lambda net, x: net.square(net.square(x))), "square .* called twice"),
        (lambda: Custom(lambda net, x: (net.square(x), net.last(x))), "last .* layer before"),
        (lambda: Custom(lambda net, x: net.last(x) if x.sum() else x), "cannot follow"),
        (lambda: Custom(lambda net, x: net.last(functional.dropout(x))), "other outputs"),
        (lambda: Custom(lambda net, x: net.conv(x.view(-1, 1, 4, 4))), "is a Linear"),
        (lambda: nn.Linear(3, 2), "fails on a batch like input_tensor"),
    ],
)
def test_what_cannot_be_converted_is_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        MakeEvolvable(build(), torch.ones(1, 16))


@pytest.mark.parametrize(
    "build",
    [
        lambda: MakeEvolvable(Custom(by_functions), torch.ones(36)),
        lambda: EvolvableSimBa(36, 2, 20, 2),
        lambda: EvolvableLSTM(36, 20, 2),
    ],
)
def test_an_agents_target_and_moments_follow_its_block(build):
    agent = DQN(spaces.Box(-9, 9, (36,)), spaces.Discrete(2), actor_network=build(), seed=0)
    batch = {key: torch.zeros(8, 1) for key in ("action", "reward", "done")}
    batch |= {"obs": torch.randn(8, 36), "next_obs": torch.randn(8, 36)}
    for method in mutations(agent.actor):
        method()
        assert np.isfinite(agent.learn(batch))
        assert agent.actor_target.init_dict == agent.actor.init_dict
    assert agent.clone().actor.init_dict == agent.actor.init_dict
