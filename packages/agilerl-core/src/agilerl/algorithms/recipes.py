"""A run's defaults for problems beyond classic control, from the spaces and the budget alone.

The declared defaults suit a few numbers and a few thousand steps, and stay for such problems.
docs/benchmarks.md has the trials behind the values here.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gymnasium import spaces

from agilerl.envs.encoding import Encoding
from agilerl.envs.spaces import Space, flatten

_FEW_NUMBERS, _MANY_NUMBERS = 10, 100
"""In an observation and an action together."""
_USUAL_STEPS, _LONG_RUN = 300_000, 1_000_000
_CODES = 12
"""In a grid of bytes, the values from 1 to this may stand for kinds of things."""


@dataclass(frozen=True)
class Problem:
    observation_space: Space
    action_space: Space
    steps: int
    """The budget, summed over the population."""
    members: int
    num_envs: int

    @property
    def numbers(self) -> int:
        """In an observation and an action. A choice counts as one, however many values it has."""
        leaves = flatten((self.observation_space, self.action_space)).values()
        return sum(math.prod(leaf.shape or ()) for leaf in leaves)

    @property
    def is_small(self) -> bool:
        return self.numbers <= _FEW_NUMBERS

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.observation_space, arrange=True)


@dataclass(frozen=True)
class Recipe:
    """Each entry takes the place of a declared default. What the user gives still comes first."""

    hyperparameters: Mapping[str, object] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Where the declared search range does not suit the new value."""
    network: Mapping[str, object] = field(default_factory=dict)


def _continuous(problem: Problem, **own: object) -> Recipe:
    values = {
        "batch_size": 256 if problem.steps >= _LONG_RUN else 128,
        "learn_step": _steps_per_update(problem, usual=1),
        "n_step": 1,
        "tau": 0.01,
        "lr_actor": 1e-3,
        "lr_critic": 1e-3,
        "num_atoms": 51,
        "random_steps": min(2000, problem.steps // 20) // problem.members,
    }
    ranges = {"n_step": (1, 3), "lr_critic": (3e-4, 2e-3), "tau": (0.005, 0.03)}
    return Recipe(_shared(problem) | values | own, ranges, _network(problem, 128))


def sac(problem: Problem) -> Recipe:
    return _continuous(problem, alpha=0.01, target_entropy=-0.5)


def td3(problem: Problem) -> Recipe:
    return _continuous(problem)


def dqn(problem: Problem) -> Recipe:
    # Epsilon falls from 1 to 0.02 within the first fifth of the budget.
    decay = 0.02 ** (5 * problem.num_envs * problem.members / problem.steps)
    values = {
        "batch_size": 32,
        "learn_step": _steps_per_update(problem, usual=4),
        "n_step": 3,
        "lr": 2e-3,
        "double": False,
        "eps_end": 0.02,
        "eps_decay": round(decay, 8),
    }
    ranges = {"lr": (5e-4, 3e-3), "eps_decay": (round(decay**3, 8), round(decay ** (1 / 2), 8))}
    return Recipe(
        _shared(problem) | values, ranges | {"eps_end": (0.01, 0.1)}, _network(problem, 64)
    )


def rainbow(problem: Problem) -> Recipe:
    return dqn(problem)


def ppo(problem: Problem) -> Recipe:
    values: dict[str, object] = {"learn_step": 2048, "lr": 5e-4}
    ranges: dict[str, tuple[float, float]] = {}
    if isinstance(problem.action_space, spaces.Box):
        values["ent_coef"], ranges["ent_coef"] = 1e-4, (1e-5, 3e-3)
    return Recipe(_shared(problem) | values, ranges, _network(problem, 64))


def _shared(problem: Problem) -> dict[str, object]:
    return {"anneal_lr": True, "standardise": not problem.encoding.has_image}


def _steps_per_update(problem: Problem, usual: float) -> float:
    """Updates grow with the root of the budget: few steps must each be used more often."""
    return usual * 2 ** min(max(round(math.log2(problem.steps / _USUAL_STEPS) / 2), -1), 2)


def _network(problem: Problem, width: int) -> dict[str, object]:
    encoding = problem.encoding
    images = [leaf for leaf in encoding.leaves.values() if leaf.is_image]
    if not images:
        wide = problem.numbers >= _MANY_NUMBERS or problem.steps >= 10 * _USUAL_STEPS
        return _dense(2 * width if wide else width)
    if (side := min(min(leaf.encoded[1:]) for leaf in images)) > 16 or side < 5:
        return {}
    cnn: dict[str, object] = {"global_max": True}
    layers = [(16, 3, 1, 1), (16, 3, 1, 0)]
    if len(largest := {leaf.largest_code for leaf in images}) == 1 and (top := largest.pop()) > 1:
        cnn["codes"], layers = [min(_CODES, top), top], [(16, 1, 1, 0), *layers]
    keys = "channel_size", "kernel_size", "stride_size", "padding_size"
    cnn |= dict(zip(keys, map(list, zip(*layers, strict=True)), strict=True))
    return _dense(width) | {"encoder_config": cnn if "" in encoding.leaves else {"cnn_config": cnn}}


def _dense(width: int) -> dict[str, object]:
    """Two hidden layers. Mutations keep within a quarter of the width, and so in few shapes."""
    low = width * 3 // 4
    head = {"hidden_size": [width], "layer_norm": True, "max_hidden_layers": 2}
    head |= {"min_mlp_nodes": low, "max_mlp_nodes": width}
    return {
        "latent_dim": width,
        "min_latent_dim": low,
        "max_latent_dim": width,
        "head_config": head,
    }
