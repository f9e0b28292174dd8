"""The runs that get killed: off-policy, on-policy, and a plugin's."""

import numpy as np
import pandas as pd

import agilerl
from agilerl.data import replay
from support import SMALL_RUN

_X = np.random.default_rng(0).normal(size=(200, 2))
_PLAYED = SMALL_RUN | {"training.evo_steps": 50, "training.eval_steps": 20}
RUNS = {
    "RainbowDQN": (
        {"task": "CartPole-v1"},
        {
            "settings": _PLAYED | {"replay_buffer.max_size": 450},
            "hyperparameters": {"learn_step": 20},
        },
    ),
    "PPO": (
        {"task": "CartPole-v1"},
        {"settings": _PLAYED, "hyperparameters": {"update_epochs": 2}},
    ),
    "NeuralUCB": (
        {"task": pd.DataFrame({"a": _X[:, 0], "b": _X[:, 1], "arm": _X.prod(1) > 0})},
        {"label": "arm", "settings": {"training.evo_steps": 10}},
    ),
}
PIECE_BYTES = 2000


def train(name, selection, out):
    replay.PIECE_BYTES = PIECE_BYTES
    objects, options = RUNS[name]
    steps = 6 * 3 * options["settings"]["training.evo_steps"]
    options = options | {"selection": selection, "population": 3, "seed": 0, "progress": False}
    if selection == "leader":  # so that it has trials
        options["settings"] = options["settings"] | {"mutation.try_first": ["lr"]}
    return agilerl.train(name, **objects, **options, steps=steps, out=out)
