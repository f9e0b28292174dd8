"""One timed run of the quick-start workload. Prints a JSON object.

It uses only the interface that this project shares with the original AgileRL, so the same file
runs in either's environment. `quickstart.py` drives it.
"""

import argparse
import contextlib
import inspect
import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

MEMBERS, ENVS, EVO_STEPS, BATCH = 6, 16, 10_000, 256


def counted(counts: dict[str, int], key: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        counts[key] += 1
        return function(*args, **kwargs)

    return wrapper


def run(options: argparse.Namespace) -> dict[str, Any]:
    launched = time.perf_counter()
    import numpy as np
    import torch
    from gymnasium.envs.box2d import LunarLander

    from agilerl.algorithms.core.registry import HyperparameterConfig, RLParameter
    from agilerl.algorithms.dqn import DQN
    from agilerl.components.replay_buffer import ReplayBuffer
    from agilerl.hpo.mutation import Mutations
    from agilerl.hpo.tournament import TournamentSelection
    from agilerl.training.train_off_policy import train_off_policy
    from agilerl.utils.utils import create_population, make_vect_envs

    counts = {"env_steps": 0, "resets": 0, "learn_calls": 0}
    for owner, method, key in [
        (LunarLander, "step", "env_steps"),
        (LunarLander, "reset", "resets"),
        (DQN, "learn", "learn_calls"),
    ]:
        setattr(owner, method, counted(counts, key, getattr(owner, method)))
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)

    env = make_vect_envs("LunarLander-v3", num_envs=ENVS, should_async_vector=False)
    block = {"hidden_size": [32], "layer_norm": options.variant == "layer_norm"}
    settings = {"BATCH_SIZE": BATCH, "LR": 1e-3, "GAMMA": 0.99, "LEARN_STEP": 1, "TAU": 1e-3}
    population = create_population(
        algo="DQN",
        net_config={"latent_dim": 16, "encoder_config": block, "head_config": dict(block)},
        INIT_HP={**settings, "DOUBLE": True},
        observation_space=env.single_observation_space,
        action_space=env.single_action_space,
        # Only the learning rate evolves, so that both sides do the same work.
        hp_config=HyperparameterConfig(lr=RLParameter(min=1e-4, max=1e-2)),
        population_size=MEMBERS,
        num_envs=ENVS,
    )
    memory = ReplayBuffer(10_000)
    architecture = 0.2 if options.variant == "architecture" else 0.0
    # The original's newer releases dropped this argument, which its older ones require.
    window = [1] if "eval_loop" in inspect.signature(TournamentSelection).parameters else []
    started = time.perf_counter()
    population, fitnesses = train_off_policy(
        env,
        "LunarLander-v3",
        "DQN",
        population,
        memory,
        max_steps=options.generations * EVO_STEPS,
        evo_steps=EVO_STEPS,
        eval_loop=1,
        tournament=TournamentSelection(2, True, MEMBERS, *window),
        mutation=Mutations(0.4, architecture, 0.2, 0.2, 0.0, 0.2, rand_seed=options.seed),
        verbose=False,
    )
    finished = time.perf_counter()
    transitions = sum(int(np.ravel(agent.steps)[-1]) for agent in population)
    return {
        "version": version("agilerl"),
        "torch": torch.__version__,
        "seconds": finished - started,
        "setup_seconds": started - launched,
        "transitions": transitions,
        # The original calls `learn` for each update; ours counts the steps that its engine took.
        "updates": counts["learn_calls"] or sum(agent.updates for agent in population),
        # LunarLander's reset takes a step of its own.
        "evaluation_steps": counts["env_steps"] - counts["resets"] - transitions,
        "best_fitness": float(np.max(fitnesses[-1])),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variant", default="default")
    parser.add_argument("--generations", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    with contextlib.redirect_stdout(sys.stderr):
        result = run(parser.parse_args())
    print(json.dumps(result))
