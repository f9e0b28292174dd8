"""Compiled code against torch, for values and gradients."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from agilerl.engine.codegen.library import Job, Library, Work
from agilerl.engine.codegen.toolchain import CompileError
from agilerl.modules.layers import ACTIVATIONS
from support import with_slow


def compiled(function, *inputs):
    outputs = [torch.zeros_like(value).contiguous() for value in function(*inputs)]
    library = Library(lambda _, *rest: function(*rest), outputs, *inputs)
    Work(Job(library, [1], [*outputs, *inputs])).run()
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
    Work(Job(Library(lambda a, b: [b.T, a], a, b), [1], [a, b])).run()
    torch.testing.assert_close([a, b], expected)


def test_random_numbers_are_never_frozen_into_constants():
    with pytest.raises(CompileError, match="random"):
        compiled(lambda x: [x + torch.rand(4)], torch.randn(4))


def test_torch_runs_only_an_unknown_operator_which_is_named(caplog):
    functions = [lambda x, y: (x.tanh().cumprod(1) + y).sort(1).values @ y.T]
    check(with_gradients(*functions), torch.randn(5, 7), torch.randn(5, 7), atol=1e-4)
    assert "aten.cumprod.default has no compiled form" in caplog.text
    assert "tanh" not in caplog.text


def test_an_error_of_such_an_operator_is_raised():
    x, index = torch.randn(4), torch.tensor([3, 1, 0, 2])
    library = Library(lambda x, index: [x.take(index)], x, index)
    with pytest.raises(IndexError):
        Work(Job(library, [1], [x, index + 1])).run()


def test_a_shape_that_depends_on_the_data_is_refused():
    with pytest.raises(CompileError, match="depends on the data"):
        compiled(lambda x: [x[x > 0].sum()], torch.randn(4))


def test_logarithms_over_all_magnitudes():
    x = torch.cat([torch.logspace(-37, 38, 301), torch.linspace(0.5, 2, 99), torch.zeros(1)])
    x = torch.cat([x, -x, torch.tensor([torch.inf, torch.nan])])
    check(lambda x: [x.log(), x.log1p()], x, atol=0, rtol=5e-7)


# Seeded random shapes. `nox -s compilers` runs this file for other processors and with Clang.


def value_and_gradients(forward, *inputs):
    """As a function of the inputs. The output's gradient is its own cosine."""

    @torch.enable_grad()
    def both(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        y, floats = forward(*inputs), [x for x in inputs if x.requires_grad]
        return [y.detach(), *torch.autograd.grad(y, floats, y.detach().cos())]

    return both, *inputs


def random_product(rng):
    m, n, k = (rng.choice([rng.randint(1, 20), rng.randint(21, 150), 64, 530]) for _ in range(3))
    turns = rng.choices([torch.t, lambda x: x], k=2)
    a, b = (
        turn(torch.randn(shape) / k**0.25)
        for turn, shape in zip(turns, [(m, k), (k, n)], strict=True)
    )
    return lambda a, b: (turns[0](a) @ turns[1](b)).tanh(), a.contiguous(), b.contiguous()


def random_images(rng, axes=2):
    batch = rng.choice([1, 3, 16, 21, 32])
    return torch.randn(batch, rng.randint(1, 9), *(rng.randint(7, 14) for _ in range(axes)))


def random_convolution(rng):
    axes = rng.choice([1, 2, 2, 2])
    x, kernel = random_images(rng, axes), [rng.randint(1, 4) for _ in range(axes)]
    options = [[rng.randint(*span) for _ in range(axes)] for span in ((1, 3), (0, 2), (1, 2))]
    weight = torch.randn(rng.randint(1, 20), x.shape[1], *kernel) / 4
    convolve = functional.conv1d if axes == 1 else functional.conv2d
    return lambda *inputs: convolve(*inputs, *options), x, weight, torch.randn(len(weight))


def random_pooling(rng):
    kernel, stride = ([rng.randint(low, 3) for _ in range(2)] for low in (2, 1))
    options, counts_padding = (kernel, stride, rng.randint(0, 1)), rng.random() < 0.5

    def pool(x):
        average = functional.avg_pool2d(x, *options, count_include_pad=counts_padding)
        halves = functional.adaptive_avg_pool2d(x[..., :6, :4], 2).sum((2, 3), keepdim=True)
        return functional.max_pool2d(x, *options) + average + halves

    return pool, random_images(rng).round()  # with many ties


def random_embedding(rng):
    table = torch.randn(rng.randint(2, 300), rng.randint(1, 70))
    indices = torch.randint(len(table), (rng.randint(1, 90), rng.randint(1, 9)))
    padding = rng.choice([None, 1])
    return lambda table, indices: functional.embedding(indices, table, padding), table, indices


def random_residual_head(rng):
    batch, width, bins = rng.choice([7, 128, 131]), rng.randint(2, 140), rng.randint(2, 101)

    def head(x, gain, inner, outer):
        y = x + (functional.layer_norm(x, [width], gain) @ inner).relu()
        y = functional.normalize(y, dim=1) * y.var(1, keepdim=True)
        return (outer @ y.T).T.log_softmax(1)

    shapes = (batch, width), (width,), (width, width), (bins, width)
    return head, *(torch.randn(shape) / shape[-1] ** 0.25 for shape in shapes)


RANDOM = [
    random_product,
    random_convolution,
    random_pooling,
    random_embedding,
    random_residual_head,
]


@pytest.mark.parametrize("seed", with_slow(range(24), *range(4, 24)))
@pytest.mark.parametrize("draw", RANDOM)
def test_values_and_gradients_at_random_shapes_on_any_number_of_threads(draw, seed, caplog):
    function, *inputs = value_and_gradients(*draw(random.Random(seed)))
    expected = function(*inputs)
    library, results = Library(lambda _, *rest: function(*rest), expected, *inputs), []
    for threads in (1, 3):
        results.append([torch.zeros(value.shape) for value in expected])
        work = Work(Job(library, [4], [*results[-1], *inputs]))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(Work.run, [work] * threads))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    for found, wanted in zip(results[0], expected, strict=True):
        assert (found - wanted).abs().max() <= 1e-4 * wanted.abs().max()
    assert not caplog.messages


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_f"), reason="already the case")
def test_without_avx_512(monkeypatch):
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX', 'g++')} -march=haswell")
    for seed, draw in enumerate([random_product, random_convolution] * 3):
        check(*value_and_gradients(*draw(random.Random(seed))), atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16") or "-march" in os.environ.get("CXX", ""),
    reason="needs bfloat16 instructions",
)
@pytest.mark.parametrize("turn", [torch.t, torch.clone])
def test_bfloat16_rounds_only_the_operands(turn):
    a, b, result = (
        turn(torch.randn(531, 275)).contiguous(),
        torch.randn(275, 133),
        torch.zeros(531, 133),
    )
    library = Library(lambda _, a, b: [turn(a) @ b], result, a, b, bfloat16=True)
    Work(Job(library, [1], [result, a, b])).run()
    expected = turn(a).bfloat16().float() @ b.bfloat16().float()
    torch.testing.assert_close(result, expected, atol=2e-4, rtol=1e-5)


def test_scatters_whole_numbers_and_truth_values():
    def idioms(x, index, small):
        zeros, mask, large = torch.zeros_like(x), x > 0, index + 2**60
        return [
            zeros.scatter(1, index[:, :1], torch.ones_like(x)),
            zeros.scatter(1, index[:, :1], 0.5),
            zeros.scatter(1, index // 4, torch.ones_like(x)),
            zeros.scatter_add(1, index[:1], x),
            (mask + (x > 1)).float() + (~mask.gather(1, index)).float().sum(1, keepdim=True),
            small.min(0).indices,
            large % 1_000_003 - index % -3,
            x % -0.7,
            x.view(torch.int32),
            functional.pad(y := x + 1, (0, 0)).relu_() + y,
            torch.cat([x[:0], x[:0]]).sum() + (x * 1e-8).expm1() * 1e8,
        ]

    check(idioms, torch.randn(5, 7), torch.randint(7, (5, 3)), torch.tensor([3, 0, 1]).byte())
    with pytest.raises(CompileError, match="layout"):
        compiled(lambda x: [(x.T * 2).as_strided((3,), (1,))], torch.randn(3, 3))


def test_an_entry_rounds_alike_wherever_a_loop_is_cut():
    """Threads cut a loop at any multiple of 16, and the compiler treats remainders differently."""
    x = torch.randn(3, 1).expand(3, 16 * 7 + 5).contiguous()
    (y,) = compiled(
        lambda x, on: [x[0] * x[1] + torch.where(on, x[2], 0)], x, torch.ones(117).bool()
    )
    assert torch.equal(y, x[0] * x[1] + x[2])


def test_attention_without_dropout_is_not_random():
    attend = functional.scaled_dot_product_attention
    check(*value_and_gradients(attend, *torch.randn(3, 2, 2, 4, 8)), atol=1e-4)
