"""Regret on two nonlinear tasks, against LinUCB and against epsilon-greedy on the same network.

python benchmarks/bandits_learning.py
"""

import argparse
import json
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from measuring import span

from agilerl import algorithms
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.plugin_api import Hyperparameter
from agilerl.training.train_bandits import train_bandits  # type: ignore[import-not-found]

EPSILONS, ALPHAS = (0.1, 0.01, 0.0), (0.1, 1.0, 10.0)


class Cosine:
    """Zhou et al. (2020): an arm with the unit vector x pays cos(3 x·a), and noise."""

    observation_space, action_space = spaces.Box(-1, 1, (10,)), spaces.Discrete(4)

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.secret, self.regrets = self._directions(1)[0], list[float]()

    def _directions(self, count: int) -> Any:
        vectors = self.rng.standard_normal((count, 10))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def reset(self) -> Any:
        self.context = self._directions(4)
        return self.context

    def step(self, arm: int) -> tuple[Any, float]:
        means = np.cos(3 * self.context @ self.secret)
        self.regrets.append(means.max() - means[arm])
        return self.reset(), means[arm] + 0.3 * self.rng.standard_normal()


class Wheel(gymnasium.Env[Any, Any]):
    """Riquelme et al. (2018): arm 0 pays a little more than the rest, but on the unit disc's rim
    each quadrant has an arm that pays 50.
    """

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(5)

    def __init__(self, seed: int) -> None:
        self.rng, self.regrets = np.random.default_rng(seed), list[float]()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.radius, self.turn = self.rng.random() ** 0.5, self.rng.random()
        angle = 2 * np.pi * self.turn
        return self.radius * np.array([np.cos(angle), np.sin(angle)]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        means = np.array([1.2, 1, 1, 1, 1])
        means[1 + int(4 * self.turn)] += 49 * (self.radius > 0.9)
        self.regrets.append(means.max() - means[action])
        return self.reset()[0], means[action] + 0.01 * self.rng.standard_normal(), False, False, {}


class EpsilonGreedy(algorithms.NeuralUCB):
    gamma = Hyperparameter(0.0, "No other exploration.")
    epsilon = Hyperparameter(0.1, "The chance of a random arm.")

    def explore(self, reward: Any, deviation: Any) -> Any:
        return self.rng.random(len(reward)) if self.rng.random() < self.epsilon else reward


def neural(kind: Any, env: Any, seed: int, pulls: int, **options: float) -> None:
    shared = isinstance(env, gymnasium.Env)
    agent = kind(
        env.observation_space, env.action_space, seed=seed, shared_context=shared, **options
    )
    steps = {"max_steps": pulls, "evo_steps": pulls, "episode_steps": pulls, "eval_steps": 1}
    train_bandits(env, "task", "bandit", [agent], ReplayBuffer(pulls), **steps, verbose=False)


def linear(alpha: float, env: Any, pulls: int) -> None:
    """LinUCB (Li et al., 2010), with an intercept. A shared context has weights for each arm."""
    shared, arms = isinstance(env, gymnasium.Env), env.action_space.n
    size = (env.observation_space.shape[0] + 1) * (arms if shared else 1)
    inverse, total = np.eye(size), np.zeros(size)
    context = env.reset()[0] if shared else env.reset()
    for _ in range(pulls):
        rows = np.kron(np.eye(arms), [*context, 1]) if shared else np.c_[context, np.ones(arms)]
        arm = (rows @ inverse @ total + alpha * (rows @ inverse * rows).sum(1) ** 0.5).argmax()
        context, reward = env.step(arm)[:2]
        direction = inverse @ rows[arm]
        inverse -= np.outer(direction, direction) / (1 + rows[arm] @ direction)
        total += reward * rows[arm]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--pulls", type=int, default=3000)
    options = parser.parse_args()
    pulls = options.pulls
    players: dict[str, Any] = {
        name: lambda env, seed, name=name: neural(getattr(algorithms, name), env, seed, pulls)
        for name in ("NeuralUCB", "NeuralTS")
    }
    for e in EPSILONS:
        players[f"Epsilon {e:g}" if e else "Greedy"] = lambda env, seed, e=e: neural(
            EpsilonGreedy, env, seed, pulls, epsilon=e
        )
    for a in ALPHAS:
        players[f"LinUCB, alpha {a:g}"] = lambda env, seed, a=a: linear(a, env, pulls)
    print("| Agent | Cosine | Wheel |\n|---|---|---|")
    for name, play in players.items():
        cells = []
        for task in (Cosine, Wheel):
            regrets = []
            for seed in options.seeds:
                play(env := task(seed), seed)
                regrets.append(sum(env.regrets[:pulls]))
            print(json.dumps([name, task.__name__, regrets]), file=sys.stderr, flush=True)
            cells.append(span(regrets))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
