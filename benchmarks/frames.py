"""The memory that a replay of a million Atari frames takes, beside the frames' own bytes.

It plays random Breakout with the usual preprocessing, and then adds those steps again and again.
"""

import argparse
import itertools

import ale_py
import gymnasium
import numpy as np
import psutil
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from agilerl.components.replay_buffer import ReplayBuffer

ENVS, EPISODES = 16, 8


def recorded_steps() -> list[dict[str, object]]:
    gymnasium.register_envs(ale_py)
    game = gymnasium.make("ALE/Breakout-v5", frameskip=1)
    env, steps = FrameStackObservation(AtariPreprocessing(game), 4), []
    env.action_space.seed(0)
    for seed in range(EPISODES):
        obs, done = env.reset(seed=seed)[0], False
        while not done:
            after, reward, done, *_ = env.step(action := env.action_space.sample())
            steps.append(dict(obs=obs, action=action, reward=reward, next_obs=after, done=done))  # noqa: C408
            obs = after
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1_000_000)
    frames, steps = parser.parse_args().frames, recorded_steps()
    streams = [itertools.islice(itertools.cycle(steps), 97 * i, None) for i in range(ENVS)]
    buffer, process = ReplayBuffer(frames), psutil.Process()
    while buffer.counter < 1.05 * frames:  # so that the ring has turned
        rows = list(map(next, streams))
        buffer.add({name: np.array([row[name] for row in rows]) for name in rows[0]})
    used, own = process.memory_info().rss, frames * 84 * 84
    print(
        f"The whole process holds {used / 1e9:.2f} GB, {used / own:.2f} times {own / 1e9:.2f} GB."
    )


if __name__ == "__main__":
    main()
