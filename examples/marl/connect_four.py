"""Self-play at Connect Four, with a curriculum of scripted opponents. It needs pygame-ce."""

import argparse

import numpy as np

import agilerl
from agilerl.self_play import SelfPlay, random_player

GAME = "classic/connect_four-v3"
UNCHECKED = "pettingzoo.classic.connect_four.connect_four:raw_env"  # the same, and twice as fast
LINES = np.array(
    [
        [7 * (row + i * down) + column + i * across for i in range(4)]
        for row in range(6)
        for column in range(7)
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1))
        if row + 3 * down < 6 and 0 <= column + 3 * across < 7
    ]
)


def completing(observation, side):
    """The columns in which a disc of this side, 0 for one's own, would make four in a line."""
    discs = observation["observation"].reshape(42, 2)
    empty = np.append(discs.sum(1) == 0, [False] * 7)
    cells = LINES[discs[LINES, side].sum(1) == 3].ravel()
    return cells[empty[cells] & ~empty[cells + 7]] % 7


def winner(observation, mask, rng):
    """Wins when it can, and otherwise moves at random."""
    columns = completing(observation, 0)
    return rng.choice(columns) if len(columns) else None


def blocker(observation, mask, rng):
    """Wins or blocks when it can, and otherwise moves at random."""
    for side in (0, 1):
        if len(columns := completing(observation, side)):
            return rng.choice(columns)
    return None


def wins(agent, opponent, games=200):
    """Half of the games are played moving second."""
    return agilerl.evaluate(agent, SelfPlay(GAME, opponent=opponent), episodes=games).parts["wins"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="?", type=int, default=600_000)
    parser.add_argument("--algorithm", default="PPO")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    task = SelfPlay(UNCHECKED, curriculum=[random_player, winner, blocker])
    run = agilerl.train(options.algorithm, task, steps=options.steps, seed=options.seed)
    for opponent in (random_player, blocker):
        print(f"The champion wins {wins(run.best, opponent):.1%} against {opponent.__name__}.")
