"""Compiled code against torch, for values and gradients."""

import itertools

import pytest
import torch
from torch.nn import functional

from agilerl.engine.codegen.library import CompileError, Job, Library
from agilerl.modules.layers import ACTIVATIONS


def compiled(function, *inputs):
    outputs = [torch.zeros_like(value).contiguous() for value in function(*inputs)]
    library = Library(lambda _, *rest: function(*rest), outputs, *inputs)
    library.run(Job([*outputs, *inputs], [], [1]))
    return outputs


def check(function, *inputs, **tolerance):
    tolerance = {"atol": 1e-5, "rtol": 1e-5, "equal_nan": True, **tolerance}
    torch.testing.assert_close(compiled(function, *inputs), list(function(*inputs)), **tolerance)


def with_gradients(*functions):
    def both(x, y):
        results = []
        for function in functions:
            weighted = lambda x, y: (function(x, y) * function(y, x).detach()).sum()  # noqa: B023, E731
            results += [function(x, y), *torch.func.grad(weighted, (0, 1))(x, y)]
        return results

    return both


def test_activations():
    functions = [lambda x, y, f=f: f(x) + 0 * y for f in ACTIVATIONS.values()]
    check(with_gradients(*functions), 3 * torch.randn(9, 21), torch.randn(9, 21))


def test_what_losses_are_made_of():
    functions = [
        lambda x, y: x.softmax(-1) * y.log_softmax(0),
        lambda x, y: functional.layer_norm(x, [21], y[0], y[1]) + functional.layer_norm(y, [9, 21]),
        lambda x, y: x.logsumexp(-1) - y.mean(-1),
        lambda x, y: functional.smooth_l1_loss(x, y, reduction="none"),
        lambda x, y: functional.huber_loss(x, y, reduction="none", delta=0.5),
        lambda x, y: functional.mse_loss(x, y, reduction="none"),
        lambda x, y: torch.minimum(x, y) + torch.maximum(x, y).clamp(-0.5, 0.5),
        lambda x, y: x.max(-1).values + y.min(-1).values + x.amax(-1),
        lambda x, y: x.gather(1, y.argmax(1, keepdim=True)) + y.gather(0, x.argmax(0)[None]),
        lambda x, y: (x.abs() + 1).log() / (y.square() + 1).sqrt() + (x.abs() + 1) ** 1.5,
        lambda x, y: torch.cat([x[:, :3], y[:, 5:]], 1).flatten() * x[2, 4],
        lambda x, y: torch.stack([x, y]).permute(2, 0, 1).reshape(-1, 3),
        lambda x, y: functional.pad(x, (1, -2, 0, 3)) - functional.pad(y, (0, -1, 3, 0)),
        lambda x, y: x.masked_fill(~(y > 0), 2.0) + torch.add(x, y, alpha=3) + (1 - x),
    ]
    check(with_gradients(*functions), torch.randn(9, 21), torch.randn(9, 21), atol=1e-4)


def test_products_of_every_awkward_size_and_layout():
    sizes = [(1, 1, 1), (3, 5, 1), (1, 7, 9), (5, 4, 31), (12, 8, 16), (17, 33, 50), (64, 3, 4)]

    def products(x):
        results = []
        for (m, k, n), (a, b) in itertools.product(sizes, [(x, x), (x.T, x), (x, x.T)]):
            results.append(a[:m, 1 : k + 1] @ b[2 : k + 2, :n])
        return results

    check(products, torch.randn(64, 64), atol=1e-4)


def test_extremes_and_nan_behave_as_in_torch():
    special = [0, 1e-20, 1e-3, 0.17, 0.18, 20, 87, 100, 1e30, torch.inf, torch.nan]
    x = torch.tensor([special, [-value for value in special]])

    def functions(x):
        curves = [x.exp(), x.tanh(), x.sigmoid(), x.erf(), x.relu(), x.clamp(-1, 1)]
        return [*curves, x.amax(1), x.argmax(1), x[:, :-1].argmax(1), (x * 0).relu().argmax(0)]

    check(functions, x, atol=3e-7, rtol=2e-6)


def test_outputs_may_swap_or_transpose_their_inputs():
    a, b = torch.randn(4, 4), torch.randn(4, 4)
    expected = [b.T.clone(), a.clone()]
    Library(lambda a, b: [b.T, a], a, b).run(Job([a, b], [], [1]))
    torch.testing.assert_close([a, b], expected)


def test_random_numbers_are_never_frozen_into_constants():
    with pytest.raises(CompileError, match="random"):
        compiled(lambda x: [x + torch.rand(4)], torch.randn(4))


def test_an_unknown_operator_is_named():
    with pytest.raises(CompileError, match=r"aten\.cumprod"):
        compiled(lambda x: [x.cumprod(0)], torch.randn(4))


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 1), (4, 2, 0), ((1, 2), (3, 1), (0, 2))]
)
def test_convolutions(kernel, stride, padding):
    layer = torch.nn.Conv2d(2, 3, kernel, stride, padding)

    def both(*inputs):
        def forward(x, weight, bias):
            return functional.conv2d(x, weight, bias, stride, padding).tanh()

        gradients = torch.func.grad(lambda *inputs: forward(*inputs).square().sum(), (0, 1, 2))
        return [forward(*inputs), *gradients(*inputs)]

    check(both, torch.randn(5, 2, 7, 9), layer.weight.detach(), layer.bias.detach(), atol=1e-4)


def test_a_product_wide_enough_to_be_gathered():
    check(lambda a, b: [a @ b], torch.randn(53, 70), torch.randn(70, 91), atol=1e-4)
