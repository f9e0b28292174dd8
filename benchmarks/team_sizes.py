"""How a step's cost grows with the agents that share a policy. Run nothing else meanwhile.

One member trains on a task that itself costs next to nothing, with the declared hyperparameters.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import agilerl

ALGORITHMS = ["IPPO", "MAPPO", "VDN", "QMIX", "MADDPG"]
SIZES, GENERATIONS, STEPS = (3, 30), 3, 2048


class Crowd(ParallelEnv):
    """Each agent observes 16 random numbers, and earns the one that it picks of the first five."""

    def __init__(self, size: int) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(size)]

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(0, 1, (16,))

    def action_space(self, agent: str) -> spaces.Space[np.int64]:
        return spaces.Discrete(5)

    def reset(self, seed: int | None = None, options: object = None) -> tuple[object, ...]:
        self.agents, self.time, self.rng = self.possible_agents, 0, np.random.default_rng(seed)
        return self._observations(), {}

    def step(self, actions: dict[str, int]) -> tuple[object, ...]:
        self.time += 1
        rewards = {agent: self.seen[agent][action] for agent, action in actions.items()}
        self.agents = self.agents if self.time < 32 else []
        return self._observations(), rewards, False, not self.agents, {}

    def _observations(self) -> dict[str, np.ndarray]:
        drawn = self.rng.random((len(self.possible_agents), 16), np.float32)
        self.seen = dict(zip(self.possible_agents, drawn, strict=True))
        return self.seen


def timed(algorithm: str, size: int) -> tuple[float, float]:
    """Microseconds for a later step, and seconds for the first generation, which compiles."""
    slower = {} if algorithm.endswith("PPO") else {"learn_step": 16, "batch_size": 128}
    with tempfile.TemporaryDirectory() as out:
        agilerl.train(
            algorithm,
            functools.partial(Crowd, size),
            steps=(GENERATIONS + 1) * STEPS,
            population=1,
            hyperparameters={"share_policies": True, **slower},
            network={"latent_dim": 64},
            sides="one",
            settings={
                "training.evo_steps": STEPS,
                "training.engine": "compiled",
                "training.score_episodes": 2,
            },
            out=out,
            seed=0,
            progress=False,
        )
        rows = map(json.loads, (Path(out) / "journal.jsonl").read_text().splitlines())
        seconds = [row["seconds"] for row in rows if row["event"] == "generation"]
    return 1e6 * float(np.median(np.diff(seconds))) / STEPS, seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    print(f"| Algorithm | µs a step, {SIZES} agents | Ratio | First generation, s |\n{'|---' * 4}|")
    for algorithm in parser.parse_args().algorithms:
        (few, start), (many, later) = (timed(algorithm, size) for size in SIZES)
        cells = f"{few:,.0f}; {many:,.0f} | {many / few:.1f} | {start:.0f}; {later:.0f}"
        print(f"| {algorithm} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
