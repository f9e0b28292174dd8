"""Environments that fail on cue. Files in the working folder give the cues, in any process."""

import contextlib
import itertools
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil


class Pole(gymnasium.Wrapper):
    """At its `after`th step it does what a file says: `die-once`, `die`, `raise` or `nan`; or
    `sleep-once`, `spin-once` or `freeze-once`.
    """

    def __init__(self, after=30):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.left = after

    def step(self, action):
        observation, *rest = super().step(action)
        self.left -= 1
        if self.left == 0:
            if node := os.environ.get("RAY_RAYLET_PID"):
                Path(f"node-{node}").touch()
            die_on_cue()
            hang_on_cue()
            if Path("raise").exists():
                raise KeyError("wheel")
        if self.left <= 0 and Path("nan").exists():
            observation = observation * np.nan
        return observation, *rest


def die_on_cue():
    try:
        Path("die-once").unlink()
    except FileNotFoundError:
        if not Path("die").exists():
            return
    psutil.Process().kill()


def hang_on_cue():
    ways = {
        "sleep": lambda: time.sleep(1000),
        "spin": lambda: sum(itertools.repeat(0)),  # in C, with the interpreter's lock held
        "freeze": psutil.Process().suspend,
    }
    for name, hang in ways.items():
        with contextlib.suppress(FileNotFoundError):
            Path(f"{name}-once").unlink()
            Path("hanging").write_text(str(os.getpid()))
            hang()
