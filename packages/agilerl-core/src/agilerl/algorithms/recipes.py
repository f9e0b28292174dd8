"""A run's defaults for problems beyond classic control, from the spaces and the budget alone.

The declared defaults suit a few numbers and a few thousand steps, and stay for such problems.
docs/benchmarks.md has the trials behind the values here.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gymnasium import spaces

from agilerl.envs.encoding import Encoding, Leaf
from agilerl.envs.spaces import Space, flatten

_FEW_NUMBERS, _MANY_NUMBERS = 10, 100
"""In an observation and an action together."""
_USUAL_STEPS, _LONG_RUN = 300_000, 2_000_000
_LEAST_ROLLOUT = 32
"""Steps of each environment in a rollout."""
_GRID = 16
"""Up to this side, an image is taken for a grid, in which every cell counts."""
_NESTED = spaces.Dict, spaces.Tuple
_CODES = 12
"""In a grid of bytes, the values from 1 to this may stand for kinds of things."""


@dataclass(frozen=True)
class Problem:
    """What a recipe may go by: a run's spaces and its budget."""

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

    @functools.cached_property
    def images(self) -> list[Leaf]:
        leaves = Encoding(self.observation_space, arrange=True).leaves.values()
        return [leaf for leaf in leaves if leaf.is_image]

    @property
    def has_large_images(self) -> bool:
        return any(leaf.is_large for leaf in self.images)


@dataclass(frozen=True)
class Recipe:
    """Each entry takes the place of a declared default. What the user gives still comes first."""

    hyperparameters: Mapping[str, object] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Where the declared search range does not suit the new value."""
    network: Mapping[str, object] = field(default_factory=dict)


def _continuous(problem: Problem, **own: object) -> Recipe:
    values = {
        "batch_size": 64 if problem.images else 128,
        "learn_step": _steps_per_update(problem, usual=2 if problem.has_large_images else 1),
        "n_step": 1,
        "tau": 0.01,
        "lr_actor": 1e-3,
        "lr_critic": 1e-3,
        "num_atoms": 51,
        "random_steps": min(2000, problem.steps // 20) // problem.members,
    }
    ranges = {"n_step": (1, 3), "lr_critic": (3e-4, 2e-3), "tau": (0.005, 0.03)}
    return Recipe(
        _shared(problem) | values | own, ranges, network_for(problem, 128, reads_actions=True)
    )


def sac(problem: Problem) -> Recipe:
    return _continuous(problem, target_entropy=-0.5, pessimism=0.7)


def ddpg(problem: Problem) -> Recipe:
    return _continuous(problem, tau=0.02, expl_noise=0.2)


def td3(problem: Problem) -> Recipe:
    return _continuous(problem, tau=0.02, expl_noise=0.2, pessimism=0.7, smooth_actor=True)


def bc(problem: Problem) -> Recipe:
    return Recipe(_shared(problem) | {"batch_size": 256}, network=network_for(problem, 128))


def offline_actor_critic(problem: Problem) -> Recipe:
    values = {"batch_size": 256, "tau": 0.02, "lr_actor": 1e-3, "lr_critic": 1e-3}
    network = network_for(problem, 128, reads_actions=True)
    return Recipe(_shared(problem) | values, {"lr_critic": (3e-4, 2e-3)}, network)


def dqn(problem: Problem) -> Recipe:
    # Epsilon falls from 1 to 0.02 within the first fifth of the budget.
    decay = 0.02 ** (5 * problem.num_envs * problem.members / problem.steps)
    values = {
        "batch_size": 32,
        "learn_step": _steps_per_update(problem, usual=4),
        "n_step": 3,
        "lr": (lr := 5e-4 if problem.has_large_images else 2e-3),
        "double": False,
        "eps_end": 0.02,
        "eps_decay": round(decay, 8),
    }
    ranges = {"lr": (lr / 4, lr * 1.5), "eps_end": (0.01, 0.1)}
    ranges["eps_decay"] = round(decay**3, 8), round(decay**0.5, 8)
    return Recipe(_shared(problem) | values, ranges, network_for(problem, 64))


def rainbow(problem: Problem) -> Recipe:
    recipe = dqn(problem)
    return replace(recipe, hyperparameters={**recipe.hyperparameters, "double": True})


def ppo(problem: Problem) -> Recipe:
    values: dict[str, object] = {"learn_step": 2048, "lr": 5e-4}
    ranges: dict[str, tuple[float, float]] = {}
    if isinstance(problem.action_space, spaces.Box):
        values |= {"action_std_init": -1.0, "ent_coef": 1e-4, "lr": 7e-4, "gae_lambda": 0.92}
        ranges["ent_coef"] = 1e-5, 3e-3
    if problem.has_large_images:
        values |= {"learn_step": 1024, "update_epochs": 4, "ent_coef": 0.01}
        ranges.clear()
    if (rollout := _LEAST_ROLLOUT * problem.num_envs // problem.members) > 2048:
        values |= {"learn_step": rollout, "batch_size": rollout // 16}
    return Recipe(_shared(problem) | values, ranges, network_for(problem, 64))


def _shared(problem: Problem) -> dict[str, object]:
    return {"anneal_lr": True, "standardise": not problem.images}


def _steps_per_update(problem: Problem, usual: float) -> float:
    """Updates grow with the root of the budget: few steps must each be used more often."""
    return usual * 2 ** min(max(round(math.log2(problem.steps / _USUAL_STEPS) / 2), -1), 2)


def network_for(problem: Problem, width: int, reads_actions: bool = False) -> dict[str, object]:
    """Mutations keep a population near these widths, and so in few shapes. One agent may grow.

    A critic that `reads_actions` gets them after any convolutions, so it needs a layer there.
    """
    encoder: dict[str, object] = {"output_layernorm": True}
    if not (images := problem.images):
        width *= 1 + (problem.numbers >= _MANY_NUMBERS or problem.steps >= _LONG_RUN)
    else:
        width = 256 if problem.has_large_images else width
        encoder |= _convolutions(images, problem.steps)
    low, is_nested = width * 3 // 4, isinstance(problem.observation_space, _NESTED)
    high = width * 3 // 2 if problem.members == 1 else width
    head = {"hidden_size": [width], "layer_norm": True, "max_hidden_layers": 2}
    head |= {"min_mlp_nodes": low, "max_mlp_nodes": high}
    return {
        "latent_dim": width,
        "min_latent_dim": low,
        "max_latent_dim": high,
        "encoder_config": {"cnn_config": encoder} if images and is_nested else encoder,
        "head_config": head if reads_actions or is_nested or not images else {"hidden_size": []},
    }


def _convolutions(images: Sequence[Leaf], steps: int) -> dict[str, object]:
    """Empty where the CNN's own choice for each image's size will do."""
    sides, options = [side for leaf in images for side in leaf.encoded[1:]], dict[str, object]()
    if min(sides) >= 3 and max(sides) <= _GRID:
        layers, options["global_max"] = [(16, 3, 1, 1), (16, 3, 1, 0)], True
        if len(tops := {leaf.largest_code for leaf in images}) == 1 and (top := tops.pop()) > 1:
            options["codes"], layers = [min(_CODES, top), top], [(16, 1, 1, 0), *layers]
    elif min(sides) >= 64 and max(sides) < 128 and steps < _LONG_RUN:
        layers = [(16, 8, 4, 0), (32, 4, 2, 0)]  # Mnih et al., 2013
    else:
        return {}
    keys = "channel_size", "kernel_size", "stride_size", "padding_size"
    return options | dict(zip(keys, map(list, zip(*layers, strict=True)), strict=True))
