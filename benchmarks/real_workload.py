"""Stable-Baselines3's time for a step of a case of `real.py`. Prints a JSON object.

It has the published networks, batches and updates, and is timed after its first updates.
"""

import argparse
import contextlib
import json
import sys

from real_speed_workload import Case, peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=["SAC", "TD3", "PPO", "DQN"])
    parser.add_argument("--task")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    which = options.algorithm, options.task
    if options.algorithm == "PPO":
        case = Case(*which, 64, 64, 0, 6144, target=0, rollout=2048, epochs=10, envs=32)
    elif options.algorithm == "DQN":
        case = Case(*which, 128, 32, 0, 1024, target=0)
    else:
        case = Case(*which, 256, 256, 0, 384, target=0)
    with contextlib.redirect_stdout(sys.stderr):
        result = peer(case, 0, "sb3", options.threads, case.envs)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
