"""A team's defaults in a run: the single-agent algorithm's for one agent's spaces, and then some.

Rewards are rare in many teams' tasks, and partners add noise to them. So these have larger batches
and fewer updates, and weight decay keeps networks from fitting the noise.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from gymnasium import spaces

from agilerl.algorithms import DQN, PPO, TD3
from agilerl.plugin_api import Problem, Recipe, network_for
from agilerl_marl.envs.spaces import leaves
from agilerl_marl.envs.team import JointSpace

_MILLION = 1_000_000
_DECAY = {"weight_decay": 0.1}


def on_policy(problem: Problem) -> Recipe:
    if any(isinstance(leaf, spaces.Box) for leaf in leaves(problem.action_space)):
        return _extended(PPO.recipe, problem, {})
    rollout = max(int(4096 * _scale(problem)), 32 * problem.num_envs // problem.members)
    values = {"learn_step": rollout, "batch_size": rollout // 16, "gae_lambda": 0.8, "lr": 2e-3}
    values["update_epochs"] = 4 if rollout >= 4096 else 8
    return _extended(PPO.recipe, problem, values | _DECAY, lr=(5e-4, 3e-3), gae_lambda=(0.7, 0.95))


def value_based(problem: Problem) -> Recipe:
    # Epsilon falls from 1 to 0.02 within a twentieth of the budget. The temperature explores on.
    decay = 0.02 ** (20 * problem.num_envs * problem.members / problem.steps)
    values = {"batch_size": 128, "learn_step": 16 * _scale(problem), "double": True}
    values["eps_decay"] = round(decay, 8)
    bounds = round(decay**3, 8), round(decay**0.5, 8)
    return _extended(DQN.recipe, problem, values | _DECAY, eps_decay=bounds)


def actor_critic(problem: Problem) -> Recipe:
    recipe = _extended(
        TD3.recipe, problem, {"learn_step": 16 * _scale(problem), "n_step": 3}, n_step=(1, 5)
    )
    unknown = "num_atoms", "pessimism", "smooth_actor"
    values = {k: v for k, v in recipe.hyperparameters.items() if k not in unknown}
    return replace(recipe, hyperparameters=values)


def _scale(problem: Problem) -> float:
    """The root of the budget in millions, from 1/4 to 1: few steps are each used more often."""
    return 2.0 ** min(max(round(math.log2(problem.steps / _MILLION) / 2), -2), 0)


def _extended(
    single: Callable[[Problem], Recipe],
    problem: Problem,
    values: Mapping[str, object],
    **ranges: tuple[float, float],
) -> Recipe:
    """With large images the single agent's values stand. Any image keeps the usual networks."""
    assert isinstance(problem.observation_space, JointSpace)
    team = problem.observation_space.team
    pairs = zip(team.observation_spaces.values(), team.action_spaces.values(), strict=True)
    agents = [replace(problem, observation_space=seen, action_space=done) for seen, done in pairs]
    largest = max(agents, key=lambda agent: agent.numbers)
    base = single(largest)
    if largest.has_large_images:
        return replace(base, network={})
    width = 128 if problem.steps >= _MILLION and largest.numbers < 100 else 64  # or it is doubled
    network = {} if problem.images else network_for(replace(largest, steps=1), width)
    return Recipe({**base.hyperparameters, **values}, {**base.ranges, **ranges}, network)
