"""One offline run, by us or by d3rlpy, in this interpreter. It prints one JSON object.

Its seconds run from before the imports to the end of training. Ours include compiling, checkpoints
and the episodes that the run plays; the peer plays none until afterwards.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable

import gymnasium
import numpy as np

_EPISODES = 20
Policy = Callable[[np.ndarray], np.ndarray]


def ours(options: argparse.Namespace) -> tuple[Policy, dict[str, object]]:
    """The policy at the last update, since the peer chooses no champion."""
    import agilerl
    from agilerl.runs.folder import RunFolder

    with tempfile.TemporaryDirectory() as out:
        run = agilerl.train(
            *(options.algorithm, options.task),
            dataset=options.data,
            steps=options.updates,
            seed=options.seed,
            out=out,
            progress=False,
            settings={"training.score_episodes": 1},
        )
        checkpoint = RunFolder(out).read_checkpoint()
    assert checkpoint
    run.best.load_state_dict(checkpoint["members"][0])
    return run.best.act, {"verdict": run.verdict}


def peer(options: argparse.Namespace) -> tuple[Policy, dict[str, object]]:
    """With the scalers of d3rlpy's own reproductions of the two papers."""
    import d3rlpy
    import torch
    from d3rlpy import algos, preprocessing

    torch.set_num_threads(1)
    d3rlpy.seed(options.seed)
    if options.algorithm == "TD3BC":
        config = algos.TD3PlusBCConfig(observation_scaler=preprocessing.StandardObservationScaler())
    else:
        decay = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=options.updates)
        config = algos.IQLConfig(
            reward_scaler=preprocessing.ReturnBasedRewardScaler(multiplier=1000.0),
            actor_optim_factory=d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=decay),
        )
    learner = config.create()
    learner.fit(
        d3rlpy.dataset.MDPDataset(**np.load(options.data)),
        n_steps=options.updates,
        n_steps_per_epoch=options.updates,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
    )
    return lambda obs: learner.predict(obs[None].astype(np.float32))[0], {}


def mean_return(policy: Policy, task: str) -> float:
    env, total = gymnasium.make(task), 0.0
    for seed in range(_EPISODES):
        (obs, _), over = env.reset(seed=seed), False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            total, over = total + float(reward), terminated or truncated
    return total / _EPISODES


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("side", "algorithm", "task", "data"):
        parser.add_argument(f"--{name}")
    for name in ("updates", "seed"):
        parser.add_argument(f"--{name}", type=int)
    options, started = parser.parse_args(), time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        policy, more = (ours if options.side == "ours" else peer)(options)
    seconds = round(time.perf_counter() - started, 1)
    print(json.dumps({"score": mean_return(policy, options.task), "seconds": seconds, **more}))


if __name__ == "__main__":
    main()
