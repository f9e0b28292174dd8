"""A traced graph gives what its function gives, on other inputs than its examples."""

import subprocess
import sys

import pytest
import torch

from agilerl.engine.trace import trace


def in_place(x, y):
    total = torch.tensor([1.0, 2.0, 3.0])
    total += x
    total[:2].mul_(y[:2])
    return [total]


def filled_under_a_view(x, y):
    total = x + y
    view = total[1:]
    return [view, total.masked_fill_(x > 0, 7)]


@pytest.mark.parametrize(
    "function",
    [
        in_place,
        filled_under_a_view,
        lambda x, y: [z := x + y, 2 * z, z.masked_fill_((x > 0).logical_and_(y < 1), 7), z + 1],
        lambda x, y: [y, x.detach(), *x.split(2), *torch.max(x * y, 0)],
        lambda x, y: [x * int(torch.ones(2).sum()), torch.eye(3) @ y],
        lambda x, y: [torch.vmap(torch.func.grad(lambda a, b: a.minimum(b) * a))(x, y)],
    ],
)
def test_a_graph_repeats_its_function(function):
    generator = torch.Generator().manual_seed(0)
    example = torch.zeros(3)
    graph = trace(function, example, example)
    for _ in range(3):
        x, y = torch.randn(2, 3, generator=generator)
        torch.testing.assert_close(list(graph(x, y)), function(x, y))


@pytest.mark.parametrize("read", [lambda x: x.sum() > 0, lambda x: x.unbind()[0].item()])
def test_a_branch_on_an_input_is_refused(read):
    with pytest.raises(RuntimeError, match="branch on a tensor's value"):
        trace(lambda x: [x if read(x) else -x], torch.ones(3))


@pytest.mark.parametrize(("name", "task"), [("DQN", "FrozenLake-v1"), ("PPO", "Pendulum-v1")])
def test_a_compiled_run_does_not_import_torchs_compiler(name, task, tmp_path):
    program = f"""
import sys, agilerl
agilerl.train(
    {name!r}, {task!r}, steps=400, population=2, engine="compiled", out="run", seed=0,
    progress=False, settings={{"training.score_episodes": 2}},
)
assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
