"""One timed run of NeuralUCB or NeuralTS on a table. Prints a JSON object.

It uses only the interface that this project shares with the original AgileRL, so the same file
runs in either's environment. `bandits.py` drives it.
"""

import argparse
import contextlib
import inspect
import json
import sys
import time
from importlib import import_module
from importlib.metadata import version
from typing import Any

MEMBERS, GENERATION, EVALUATION = 4, 500, 100
SETTINGS = {
    "BATCH_SIZE": 64,
    "LR": 1e-3,
    "GAMMA": 1.0,
    "LAMBDA": 1.0,
    "REG": 0.000625,
    "LEARN_STEP": 2,
}


def run(options: argparse.Namespace) -> dict[str, Any]:
    import random

    import numpy as np
    import pandas as pd
    import torch
    from gymnasium import spaces

    from agilerl.algorithms.core.registry import HyperparameterConfig, RLParameter
    from agilerl.components.replay_buffer import ReplayBuffer
    from agilerl.hpo.mutation import Mutations
    from agilerl.hpo.tournament import TournamentSelection
    from agilerl.utils.utils import create_population

    train = import_module("agilerl.training.train_bandits").train_bandits
    torch.set_num_threads(options.threads)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(options.seed)
    rewards: list[float] = []

    class Counting(ReplayBuffer):
        """Every training pull passes through here, on both sides."""

        def add(self, batch: Any) -> None:
            rewards.extend(np.ravel(batch["reward"]).tolist())
            super().add(batch)

    table = pd.read_csv(options.table)
    env = import_module("agilerl.wrappers.learning").BanditEnv(
        table.iloc[:, :-1], table.iloc[:, -1:]
    )
    block = {"hidden_size": [64], "layer_norm": True}
    population = create_population(
        algo=options.algorithm,
        net_config={"latent_dim": 32, "encoder_config": block, "head_config": dict(block)},
        INIT_HP=SETTINGS,
        observation_space=spaces.Box(0, 16, env.context_dim),
        action_space=spaces.Discrete(env.arms),
        # Only a learning rate evolves, so that both sides do the same work.
        hp_config=HyperparameterConfig(lr=RLParameter(min=1e-4, max=1e-2)),
        population_size=MEMBERS,
    )
    # The original's newer releases dropped this argument, which its older ones require.
    window = [1] if "eval_loop" in inspect.signature(TournamentSelection).parameters else []
    started = time.perf_counter()
    train(
        env,
        "table",
        options.algorithm,
        population,
        memory=Counting(10_000),
        max_steps=options.generations * GENERATION,
        episode_steps=GENERATION,
        evo_steps=GENERATION,
        eval_steps=EVALUATION,
        eval_loop=1,
        tournament=TournamentSelection(2, True, MEMBERS, *window),
        mutation=Mutations(0.6, 0, 0, 0, 0, 0.4, rand_seed=options.seed),
        verbose=False,
    )
    seconds = time.perf_counter() - started
    result = {"version": version("agilerl"), "seconds": seconds, "transitions": len(rewards)}
    return result | {"regret": len(rewards) - sum(rewards)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", required=True)
    parser.add_argument("--table", required=True, help="a CSV file whose last column is the label")
    parser.add_argument("--generations", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    with contextlib.redirect_stdout(sys.stderr):
        result = run(parser.parse_args())
    print(json.dumps(result))
