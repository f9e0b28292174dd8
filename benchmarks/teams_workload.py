"""One timed run of MADDPG or IPPO on simple_spread_v4. Prints a JSON object.

It uses only the interface that this project shares with the original AgileRL, so the same file
runs in either's environment. `teams.py` drives it.
"""

import argparse
import contextlib
import functools
import inspect
import json
import sys
import time
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

MEMBERS, ENVS, EPISODES = 4, 8, 100
SETTINGS: dict[str, dict[str, Any]] = {
    "MADDPG": {
        "BATCH_SIZE": 128,
        "LR_ACTOR": 1e-3,
        "LR_CRITIC": 1e-3,
        "GAMMA": 0.95,
        "TAU": 0.01,
        "LEARN_STEP": 8,
        "POLICY_FREQ": 1,
        "N_STEP": 1,
        "SHARE_POLICIES": True,  # as the original always does
    },
    "IPPO": {
        "BATCH_SIZE": 128,
        "LR": 1e-3,
        "GAMMA": 0.95,
        "GAE_LAMBDA": 0.95,
        "LEARN_STEP": 1000,
        "UPDATE_EPOCHS": 4,
        "CLIP_COEF": 0.2,
        "ENT_COEF": 0.01,
        "VF_COEF": 0.5,
        "MAX_GRAD_NORM": 0.5,
        "TARGET_KL": None,
        "ACTION_STD_INIT": 0.0,
    },
}
EVO_STEPS = {"MADDPG": 2_000, "IPPO": 5_000}


def make_env() -> Any:
    return import_module("mpe2.simple_spread_v4").parallel_env()


def make_memory(agents: list[str]) -> Any:
    if not find_spec(name := "agilerl.components.multi_agent_replay_buffer"):
        return import_module("agilerl.components.replay_buffer").ReplayBuffer(100_000)
    fields = ["obs", "action", "reward", "next_obs", "done"]
    return import_module(name).MultiAgentReplayBuffer(100_000, fields, agents)


def mean_return(agent: Any) -> float:
    """Per agent, by one rule for both sides: each one's `test` on the same seeded episodes."""
    env, total = make_env(), 0.0
    reset = env.reset
    for seed in range(EPISODES):
        env.reset = lambda *_, seed=seed, **__: reset(seed=seed)
        total += float(agent.test(env, loop=1))
    return total / EPISODES / len(env.possible_agents)


def run(options: argparse.Namespace) -> dict[str, Any]:
    import numpy as np
    import torch

    from agilerl.algorithms.core.registry import HyperparameterConfig, RLParameter
    from agilerl.hpo.mutation import Mutations
    from agilerl.hpo.tournament import TournamentSelection
    from agilerl.utils.utils import create_population

    name, off_policy = options.algorithm, options.algorithm == "MADDPG"
    loop = f"train_multi_agent_{'off' if off_policy else 'on'}_policy"
    train = getattr(import_module(f"agilerl.training.{loop}"), loop)
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    np.random.seed(options.seed)  # noqa: NPY002
    steps = [0]
    adam_step = torch.optim.Adam.step

    def counted(*arguments: Any, **more: Any) -> Any:
        steps[0] += 1
        return adam_step(*arguments, **more)

    torch.optim.Adam.step = counted  # type: ignore[method-assign]
    # Each side's default: ours steps them in this process, and the original has only workers.
    env = import_module("agilerl.utils.utils").make_multi_agent_vect_envs(make_env, ENVS)
    env.reset(seed=options.seed)
    agents = list(env.agents)
    block = {"hidden_size": [64], "layer_norm": True}
    rate = "lr_critic" if off_policy else "lr"
    ours = "+" in version("agilerl")
    # Three agents share IPPO's networks. The original's batch counts their rows, and ours steps.
    rows = {"BATCH_SIZE": 43} if ours and not off_policy else {}
    population = create_population(
        algo=name,
        net_config={"latent_dim": 64, "encoder_config": block, "head_config": dict(block)},
        INIT_HP={**SETTINGS[name], **rows, "AGENT_IDS": agents},
        observation_space=[env.single_observation_space(agent) for agent in agents],  # type: ignore[arg-type]
        action_space=[env.single_action_space(agent) for agent in agents],  # type: ignore[arg-type]
        # Only a learning rate evolves, so that both sides do the same work.
        hp_config=HyperparameterConfig(**{rate: RLParameter(min=1e-4, max=1e-2)}),
        population_size=MEMBERS,
        num_envs=ENVS,
    )
    if off_policy:
        train = functools.partial(train, memory=make_memory(agents))
    # The original's newer releases dropped this argument, which its older ones require.
    window = [1] if "eval_loop" in inspect.signature(TournamentSelection).parameters else []
    started = time.perf_counter()
    population, _ = train(
        env,
        "simple_spread_v4",
        name,
        population,
        max_steps=options.generations * EVO_STEPS[name],
        evo_steps=EVO_STEPS[name],
        eval_loop=1,
        tournament=TournamentSelection(2, True, MEMBERS, *window),
        mutation=Mutations(0.6, 0, 0, 0, 0, 0.4, rand_seed=options.seed),
        verbose=False,
    )
    seconds = time.perf_counter() - started
    env.close()
    torch.set_num_threads(1)
    best = max(population, key=lambda agent: np.sum(agent.fitness[-1]))
    # The original has an optimiser for each network; ours counts the updates of its engine.
    optimisers = 2 * len(agents) if off_policy else 2
    return {
        "version": version("agilerl"),
        "seconds": seconds,
        "transitions": sum(int(np.ravel(agent.steps)[-1]) for agent in population),
        "updates": sum(a.updates for a in population) if ours else steps[0] // optimisers,
        "return": mean_return(best),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=SETTINGS, required=True)
    parser.add_argument("--generations", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    with contextlib.redirect_stdout(sys.stderr):
        result = run(parser.parse_args())
    print(json.dumps(result))
