"""Can it learn from memory, from pixels and from a dataset? Each comparison prints a table.

Every run has the default settings but for those in its row.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

import agilerl

Row = tuple[str, list[float]]


def train(algorithm: str, task: Any, **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as out:
        return agilerl.train(algorithm, task, out=out, progress=False, **options)


def score(algorithm: str, task: Any, **options: Any) -> float:
    return train(algorithm, task, **options).score


def blind_pendulum() -> gymnasium.Env:
    """Pendulum without its angular velocity."""
    space = gymnasium.spaces.Box(-1, 1, (2,))
    env = gymnasium.make("Pendulum-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[:2], space)


def memory(seeds: list[int]) -> Iterator[Row]:
    for recurrent in (True, False):
        options = {"steps": 1_500_000, "target": -200, "hyperparameters": {"recurrent": recurrent}}
        scores = [score("PPO", blind_pendulum, seed=seed, **options) for seed in seeds]
        yield f"PPO, recurrent={recurrent}", scores


class Catch(gymnasium.Env):
    """Move a red paddle under a green ball, on 10x10 pixels. Random play catches 1 in 10."""

    observation_space = gymnasium.spaces.Box(0, 255, (10, 10, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(10, size=2)
        return self._draw(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 9)
        landed = self.row == 9
        return self._draw(), float(landed and self.paddle == self.column), landed, False, {}

    def _draw(self) -> np.ndarray:
        image = np.zeros((10, 10, 3), np.uint8)
        image[9, self.paddle, 0] = image[self.row, self.column, 1] = 255
        return image


def pixels(seeds: list[int]) -> Iterator[Row]:
    yield "PPO", [score("PPO", Catch, target=0.9, seed=seed) for seed in seeds]


def record_cartpole(name: str) -> list[float]:
    """A Minari dataset of a balancing rule, with 10% to 100% of an episode's actions random."""
    import minari
    from minari.data_collector import EpisodeBuffer

    env, rng, episodes = gymnasium.make("CartPole-v1"), np.random.default_rng(0), []
    for seed in range(60):
        seen, steps, done = [env.reset(seed=seed)[0]], [], False
        while not done:
            action = int(seen[-1] @ [0.02, 0.1, 1, 0.3] > 0)
            if rng.random() < (0.1, 0.6, 0.8, 1.0)[seed % 4]:
                action = int(rng.integers(2))
            obs, reward, terminated, truncated, _ = env.step(action)
            seen.append(obs)
            steps.append((action, reward, terminated, truncated))
            done = terminated or truncated
        names = "actions", "rewards", "terminations", "truncations"
        columns: dict[str, Any] = dict(zip(names, map(list, zip(*steps, strict=True)), strict=True))
        episodes.append(EpisodeBuffer(observations=seen, **columns))
    with warnings.catch_warnings(action="ignore"):  # of the author's name and other metadata
        minari.create_dataset_from_buffers(name, episodes, env)
    return [float(sum(episode.rewards)) for episode in episodes]


def offline(seeds: list[int]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        yield "The data's episodes", record_cartpole(name := "cartpole/mixed-v0")
        for population in (8, 1):
            for algorithm in ("CQL", "DQN"):
                options = {"dataset": name, "steps": 10_000 * population, "population": population}
                runs = [train(algorithm, "CartPole-v1", seed=seed, **options) for seed in seeds]
                yield f"{algorithm}, population={population}: champion", [r.score for r in runs]
                # A champion is picked by playing, which a user with only data may be unable to do.
                last = [member["fitness"] for run in runs for member in run.journal[-1]["members"]]
                yield f"{algorithm}, population={population}: members at the end", last


def main() -> None:
    comparisons = {each.__name__: each for each in (memory, pixels, offline)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=comparisons)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    options = parser.parse_args()
    for name in options.only or comparisons:
        print(f"\n| {name} | Mean | Range | Count |\n|---|---|---|---|")
        for label, scores in comparisons[name](options.seeds):
            spread = f"{min(scores):.4g} to {max(scores):.4g}"
            print(
                f"| {label} | {statistics.fmean(scores):.4g} | {spread} | {len(scores)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
