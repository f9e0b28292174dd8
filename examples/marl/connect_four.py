"""Self-play at Connect Four, with a curriculum of scripted opponents. It needs pygame-ce."""

import argparse

import numpy as np
from pettingzoo.classic.connect_four.connect_four import raw_env
from torch import nn

import agilerl
from agilerl.self_play import SelfPlay, random_player

GAME = "classic/connect_four-v3"
LINES = np.array(
    [
        [7 * (row + i * down) + column + i * across for i in range(4)]
        for row in range(6)
        for column in range(7)
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1))
        if row + 3 * down < 6 and 0 <= column + 3 * across < 7
    ]
)
INCIDENCE = np.eye(42, dtype=np.float32)[LINES].sum(1)  # [lines, cells]


class QuickGame(raw_env):
    """PettingZoo's game for training, without its checks and with a faster search for a line."""

    def check_for_winner(self):
        piece = self.agents.index(self.agent_selection) + 1
        return (INCIDENCE @ np.equal(self.board, piece)).max() == 4


class Lines(nn.Module):
    """Reads every 4x4 square with the same weights, so a threat is learned only once."""

    def __init__(self):
        super().__init__()
        self.squares = nn.Conv2d(2, 32, 4)

    def forward(self, observation):
        return self.squares(observation["observation"]).relu().flatten(1)


def blocker(observation, mask, rng):
    """Wins or blocks when it can, and otherwise moves at random."""
    discs = observation["observation"].reshape(42, 2)
    for threes in (INCIDENCE @ discs == 3).T:  # its own, and then the other's
        cells = [
            cell
            for cell in LINES[threes].ravel().tolist()
            if not discs[cell].any() and (cell >= 35 or discs[cell + 7].any())
        ]
        if cells:
            return cells[rng.integers(len(cells))] % 7
    return None


def wins(agent, opponent, games=200):
    """Half of the games are played moving second."""
    return agilerl.evaluate(agent, SelfPlay(GAME, opponent=opponent), episodes=games).parts["wins"]


def train(steps=800_000, **options):
    curriculum = {"curriculum": [random_player, blocker], "promote_at": [0.7, 0.95]}
    return agilerl.train(
        "PPO",
        SelfPlay(QuickGame, **curriculum, opening=1),
        steps=steps,
        population=2,
        network={"encoder_cls": Lines},
        # With little entropy, a player settles for stacking one column, which beats only chance.
        hyperparameters={
            "ent_coef": (0.04, 0.06),
            "lr": (7e-4, 1.5e-3),
            "gamma": 0.97,
            "noise_hold": 1,
            "gae_lambda": 0.9,
            "update_epochs": 4,
            "learn_step": 2048,
            "batch_size": 256,
        },
        settings={"training.evo_steps": 20_480, "training.eval_episodes": 8},
        **options,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="?", type=int, default=800_000)
    parser.add_argument("--seed", type=int, default=0)
    run = train(**vars(parser.parse_args()))
    for opponent in (random_player, blocker):
        print(f"The champion wins {wins(run.best, opponent):.1%} against {opponent.__name__}.")
