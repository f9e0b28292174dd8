"""The properties that every block has."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from agilerl.engine.bucket import Layout
from agilerl.engine.codegen.library import Job, Library, Work
from agilerl.engine.learner import corner
from agilerl.modules import (
    EvolvableCNN,
    EvolvableLSTM,
    EvolvableMLP,
    EvolvableModule,
    EvolvableMultiInput,
    EvolvableResNet,
    EvolvableSimBa,
)
from agilerl.modules.base import find_mutations
from agilerl.networks.template import Template
from agilerl.wrappers.make_evolvable import MakeEvolvable

NODES = {"min_mlp_nodes": 4, "max_mlp_nodes": 24}
CHANNELS = {"min_channel_size": 3, "max_channel_size": 12}
MEMORY = {"min_hidden_state_size": 4, "max_hidden_state_size": 20, "max_layers": 3}


def case(kind, shape, *arguments, **options):
    return functools.partial(kind, *arguments, **options), lambda n: torch.randn(n, *shape)


def cnn(shape, *layers, **options):
    return case(EvolvableCNN, shape, shape, 3, *layers, **CHANNELS, **options)


def converted(shape, *layers):
    """Rebuilt from its description, so that a seed draws the weights."""

    def build(seed):
        block = MakeEvolvable(nn.Sequential(*layers), torch.zeros(shape), **NODES, **CHANNELS)
        return MakeEvolvable(**block.init_dict, seed=seed).eval()

    return build, lambda n: torch.randn(n, *shape)


def multi_input():
    image, vector = spaces.Box(-9, 9, (2, 6, 6)), spaces.Box(-9, 9, (2, 2))
    space = spaces.Dict(eye=image, arm=spaces.Tuple([vector, spaces.Box(-9, 9, ())]))
    configs = {
        "cnn_config": {"channel_size": [6], "activation": "Tanh", **CHANNELS},
        "mlp_config": {"hidden_size": [8], "activation": "Tanh", **NODES},
    }
    return (
        functools.partial(EvolvableMultiInput, space, 3, latent_dim=4, **configs),
        lambda n: {"eye": torch.randn(n, 2, 6, 6), "arm": (torch.randn(n, 2, 2), torch.randn(n))},
    )


CASES = {
    "noisy": case(EvolvableMLP, [5], 5, 3, [8, 6], noisy=True, activation="Tanh", **NODES),
    "noisy norm": case(EvolvableMLP, [5], 5, 3, [8, 6], noisy=True, layer_norm=True, **NODES),
    "lstm": case(EvolvableLSTM, [3, 5], 5, 6, 3, **MEMORY),
    "deep lstm": case(EvolvableLSTM, [3, 5], 5, 6, 3, num_layers=2, **MEMORY),
    "cnn": cnn([2, 11, 14], [6, 5], [3, 2], [2, 1], activation="ELU"),
    "cnn norm": cnn([2, 11, 14], [6, 5], [3, 2], [2, 1], layer_norm=True, activation="GELU"),
    "cnn 5x5": cnn([1, 5, 5], [6, 6], [2, 3], [1, 1], activation="Tanh"),
    "cnn 1x1": cnn([1, 1, 1], [6], [1], [1], activation="Sigmoid"),
    "cnn max": cnn(
        *([2, 6, 7], [6, 5], [3, 3], [1, 2]),
        padding_size=[1, 1],
        global_max=True,
        layer_norm=True,
        activation="Tanh",
        output_layernorm=True,
    ),
    "simba": case(EvolvableSimBa, [5], 5, 3, 8, 2, scale_factor=2, **NODES),
    "resnet": case(
        EvolvableResNet, [2, 7, 8], [2, 7, 8], 3, 6, 4, 2, 1, scale_factor=2, **CHANNELS
    ),
    "multi-input": multi_input(),
    "converted mlp": converted(
        [5], nn.Linear(5, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 3), nn.Tanh()
    ),
    "converted cnn": converted(
        [2, 8, 6],
        *(nn.Conv2d(2, 6, (3, 1), padding=1), nn.ELU(0.5), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(96, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3)),
    ),
}
every_block = pytest.mark.parametrize(("build", "inputs"), CASES.values(), ids=CASES)


@torch.no_grad()
def disturbed(block):
    for parameter in block.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return block


def methods(block):
    return find_mutations(block, "node") | find_mutations(block, "layer")


def growth(block):
    """The mutations that enlarge this block."""
    names = [name for name in methods(block) if "add_" in name or "kernel" in name]
    return [name for name in names if methods(copy.deepcopy(block))[name](seed=0) is not None]


def mutate(block, rng):
    name = str(rng.choice(list(found := methods(block))))
    return name, found[name](seed=int(rng.integers(2**31)))


def output(block, x):
    """With the noise that a noisy block's scales need to get any gradient."""
    return block(x, torch.randn(4, 2, 24)) if getattr(block, "noisy", False) else block(x)


def gradients(function, tensors):
    return torch.func.grad(lambda tensors: function(tensors).tanh().sum())(tensors)


@every_block
def test_a_seed_alone_decides_the_weights(build, inputs):
    before = torch.get_rng_state()
    first, second, third = (build(seed=seed).state_dict() for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not torch.equal(first["output.weight"], third["output.weight"])


@every_block
def test_growth_keeps_the_function(build, inputs):
    block, x = build(seed=0), inputs(16)
    for seed, name in enumerate(growth(block) * 3):
        before = disturbed(block)(x)
        larger = {"kernel_size": 4} if "kernel" in name else {}
        methods(block)[name](seed=seed, **larger)
        torch.testing.assert_close(block(x), before, atol=1e-5, rtol=1e-5)


@every_block
def test_new_weights_get_gradient_within_two_steps(build, inputs):
    for name in growth(build(seed=0)):
        block = build(seed=0)
        old = {key: parameter.shape for key, parameter in block.named_parameters()}
        methods(block)[name](seed=1)
        optimiser = torch.optim.SGD(block.parameters(), 0.1)
        for _ in range(2):
            optimiser.zero_grad()
            (output(block, inputs(64)) - torch.randn(64, 3)).square().mean().backward()
            optimiser.step()
        for key, parameter in block.named_parameters():
            new = torch.ones_like(parameter, dtype=torch.bool)
            new[corner(old.get(key, [0]))] = False
            # A few weights belong to units that ReLU happens to silence.
            assert (parameter.grad[new] != 0).sum() >= 0.7 * new.sum(), (name, key)


@every_block
def test_shrinking_removes_the_units_that_nothing_reads(build, inputs):
    for grow in (name for name in growth(build(seed=0)) if name.endswith(("node", "channel"))):
        block, x = build(seed=0), inputs(8)
        added = methods(block)[grow](seed=0)
        before, size = block(x), sum(p.numel() for p in block.parameters())
        assert methods(block)[grow.replace("add_", "remove_")](**added)
        assert sum(p.numel() for p in block.parameters()) < size
        if not any(key.endswith("gain") for key in block.state_dict()):
            torch.testing.assert_close(block(x), before)


@every_block
def test_any_chain_of_mutations_replays_on_a_twin_and_rebuilds(build, inputs):
    block, rng, x = build(seed=0), np.random.default_rng(0), inputs(2)
    twin, other = copy.deepcopy(block), build(seed=1)
    for _ in range(40):
        name, arguments = mutate(block, rng)
        for each in (twin, other) if arguments is not None else ():
            methods(each)[name](**json.loads(json.dumps(arguments)))
        assert other.init_dict == block.init_dict
        assert torch.equal(twin(x), block(x))
    rebuilt = type(block)(**json.loads(json.dumps(block.init_dict, sort_keys=True)), seed=0).eval()
    rebuilt.load_state_dict(disturbed(block).state_dict())
    assert rebuilt.init_dict == block.init_dict
    assert torch.equal(rebuilt(x), block(x))


@every_block
def test_crops_say_where_each_weight_went(build, inputs):
    block, changes = build(seed=0), []
    for part in block.modules():
        if isinstance(part, EvolvableModule):
            part.listener = changes.append
    for name, method in find_mutations(block, "node").items():
        old = {(m, k): p.clone() for m in block.modules() for k, p in m.named_parameters("", False)}
        if method(seed=0) is not None and "remove" in name:
            for owner, key, dim, kept in changes[-1].crops:
                old[owner, key] = old[owner, key].index_select(dim, kept)
            assert all(torch.equal(getattr(*where), value) for where, value in old.items())


def padded_population(build, size=4):
    rng, members = np.random.default_rng(0), [build(seed=seed) for seed in range(size)]
    for member in members[1:]:
        for name in rng.permutation(list(methods(member))):
            if rng.random() < 0.7 and not name.endswith("remove_layer"):
                methods(member)[name](seed=int(rng.integers(100)))
    members[1].output.add_outputs(2, rng)
    for method in find_mutations(members[-1], "activation").values():
        method("Softplus")
    # One member and the stored outline must be enough for all, as when a run resumes.
    outline = json.loads(json.dumps(Template.around(members).outline))
    layout = Layout(Template.around(members[:1], outline))
    flat = layout.pack([dict(disturbed(member).named_parameters()) for member in members])
    return members, layout, flat, layout.constants(members, torch.device("cpu"))


@pytest.mark.parametrize("name", [name for name in CASES if name != "converted cnn"])
def test_the_template_is_each_member(name):
    build, inputs = CASES[name]
    members, layout, flat, constants = padded_population(build)
    x = [inputs(4), torch.randn(3, 2, 24)][: 1 + getattr(members[0], "noisy", False)]
    if len(x) > 1:  # as small as the members allow, so that the template must extend it
        width = max(max(5, *member.hidden_size) for member in members)
        x[1] = torch.randn(4, 2, width)

    def one(row, constants):
        forward = lambda row: layout.bind(row, constants)(*x)  # noqa: E731
        return forward(row), gradients(forward, row)

    for member, y, gradient in zip(members, *torch.vmap(one)(flat, constants), strict=True):
        expected = member(*x)
        expected.tanh().sum().backward()
        torch.testing.assert_close(y[:, : member.num_outputs], expected, atol=1e-5, rtol=1e-4)
        for key, parameter in member.named_parameters():
            own = layout.views(gradient)[key][corner(parameter.shape)]
            torch.testing.assert_close(own, parameter.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["noisy norm", "lstm", "simba"])
def test_the_padded_gradient_compiles(name):
    build, inputs = CASES[name]
    members, layout, flat, constants = padded_population(build, size=2)
    constants, x = {k: v[1] for k, v in constants.items()}, [inputs(4)]
    if name == "lstm":
        x += [torch.randn(4, members[0].state_size), torch.rand(4, 3) < 0.3]
    elif "noisy" in name:
        x.append(torch.randn(4, 2, 24))

    def call(block, *x):
        return torch.cat([y.flatten() for y in block.unroll(*x)]) if name == "lstm" else block(*x)

    def gradient(row, constants, *x):
        return gradients(lambda row: call(layout.bind(row, constants), *x), row)

    row, expected = flat[1].clone(), gradient(flat[1], constants, *x)
    library = Library(gradient, row, constants, *x)
    Work(Job(library, [1], [row, *constants.values(), *x])).run()
    torch.testing.assert_close(row, expected, atol=1e-4, rtol=1e-3)


def test_the_padded_lstm_unrolls_as_each_member():
    members, layout, flat, constants = padded_population(CASES["lstm"][0])
    x = torch.randn(4, 6, 5), torch.randn(4, members[0].state_size), torch.rand(4, 6) < 0.3
    both = torch.vmap(lambda row, own: layout.bind(row, own).unroll(*x))
    for member, y, state in zip(members, *both(flat, constants), strict=True):
        torch.testing.assert_close((y[..., : member.num_outputs], state), member.unroll(*x))
