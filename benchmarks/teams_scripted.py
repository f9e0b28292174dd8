"""Policies written by hand for two of mpe2's tasks. They too see only observations."""

import itertools
from collections.abc import Callable, Mapping
from importlib import import_module

import numpy as np

Policy = Callable[[Mapping[str, np.ndarray]], Mapping[str, int]]
_COASTING, _NEAR = 0.4, 0.1
"""A particle coasts for so many times its velocity, and one push takes it twice this far."""


def _toward(offset: np.ndarray, velocity: np.ndarray) -> int:
    """Actions are none, left, right, down and up."""
    gap = offset - _COASTING * velocity
    axis = int(np.abs(gap).argmax())
    return 0 if abs(gap[axis]) < _NEAR else 1 + 2 * axis + int(gap[axis] > 0)


def spread(observations: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Each agent heads for its landmark in the assignment with the least total distance."""
    actions = {}
    for agent, seen in observations.items():
        landmarks, agents = seen[4:10].reshape(3, 2), np.vstack([[0, 0], seen[10:14].reshape(2, 2)])
        orders = [landmarks[list(order)] for order in itertools.permutations(range(3))]
        lengths = [np.linalg.norm(goals - agents, axis=1).sum() for goals in orders]
        actions[agent] = _toward(orders[int(np.argmin(lengths))][0], seen[:2])
    return actions


def speaker_listener(observations: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The speaker names the goal's colour, and the listener heads for what it has heard."""
    seen = observations["listener_0"]
    landmarks, heard = seen[2:8].reshape(3, 2), seen[8:]
    goal = landmarks[heard.argmax()] if heard.any() else landmarks.mean(0)
    return {
        "speaker_0": int(observations["speaker_0"].argmax()),
        "listener_0": _toward(goal, seen[:2]),
    }


SCRIPTS: dict[str, Policy] = {
    "mpe2.simple_spread_v4": spread,
    "mpe2.simple_speaker_listener_v4": speaker_listener,
}


def mean_return(task: str, policy: Policy | None, episodes: int) -> float:
    """Per agent, from seed 0 on. Without a policy the agents act at random."""
    env, total, rng = import_module(task).parallel_env(), 0.0, np.random.default_rng(0)
    for seed in range(episodes):
        observations, _ = env.reset(seed=seed)
        while env.agents:
            drawn = {agent: int(rng.integers(env.action_space(agent).n)) for agent in env.agents}
            observations, rewards, *_ = env.step(policy(observations) if policy else drawn)
            total += float(np.mean(list(rewards.values())))
    return total / episodes
