"""Self-play at Connect Four, with a curriculum of scripted opponents. It needs pygame-ce."""

import argparse

import numpy as np

import agilerl
from agilerl.self_play import SelfPlay, random_player

GAME = "classic/connect_four-v3"
UNCHECKED = "pettingzoo.classic.connect_four.connect_four:raw_env"  # the same, and twice as fast
LINE_DETECTOR = {"channel_size": [32], "kernel_size": [4], "stride_size": [1]}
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


def blocker(observation, mask, rng):
    """Wins or blocks when it can, and otherwise moves at random."""
    for side in (0, 1):
        if len(columns := completing(observation, side)):
            return rng.choice(columns)
    return None


def wins(agent, opponent, games=200):
    """Half of the games are played moving second."""
    return agilerl.evaluate(agent, SelfPlay(GAME, opponent=opponent), episodes=games).parts["wins"]


def train(steps=800_000, curriculum=(random_player, blocker), **options):
    return agilerl.train(
        "PPO",
        SelfPlay(UNCHECKED, curriculum=curriculum, promote_at=[0.7, 0.95][: len(curriculum)]),
        steps=steps,
        population=4,
        # With little entropy, a player settles for stacking one column, which beats only chance.
        hyperparameters={
            "ent_coef": (0.02, 0.06),
            "lr": (7e-4, 2e-3),
            "gamma": 0.97,
            "gae_lambda": 0.9,
            "update_epochs": 4,
            "learn_step": 2048,
            "batch_size": 256,
        },
        network={"encoder_config": {"cnn_config": LINE_DETECTOR}},
        # Convolutions compile well when all members keep one architecture.
        engine="compiled",
        settings={"mutation.probabilities.rl_hp_mut": 1, "training.evo_steps": 8192},
        **options,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="?", type=int, default=800_000)
    parser.add_argument("--seed", type=int, default=0)
    run = train(**vars(parser.parse_args()))
    for opponent in (random_player, blocker):
        print(f"The champion wins {wins(run.best, opponent):.1%} against {opponent.__name__}.")
