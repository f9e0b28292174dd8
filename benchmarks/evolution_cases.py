"""The tasks and contestants of `evolution.py`."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """At its steps one agent takes up to three minutes on a core."""

    algorithm: str
    task: str
    steps: int
    wrong_defaults: bool = False
    least_gain: float = 0
    """The unit of its scale, if one agent gains less than this over random play."""


CASES = [
    Case("SAC", "HalfCheetah-v4", 150_000),
    Case("SAC", "Walker2d-v4", 150_000),
    Case("PPO", "Hopper-v4", 700_000),
    Case("PPO", "HalfCheetah-v4", 1_000_000),
    Case("DQN", "MinAtar/SpaceInvaders-v1", 500_000),
    Case("PPO", "Swimmer-v4", 600_000, wrong_defaults=True),
    Case("PPO", "MountainCarContinuous-v0", 1_000_000, wrong_defaults=True),
    Case("PPO", "FrozenLake8x8-v1", 1_000_000, wrong_defaults=True, least_gain=0.1),
]


@dataclass(frozen=True)
class Contestant:
    population: int | None = None
    selection: str | None = None
    steps: float = 1
    """As a multiple of the case's."""
    draws: int = 0
    """If not 0, it is the best of so many single agents, with values drawn from the wide ranges."""
    seeds: Sequence[int] = range(1, 6)
    """None of them has taken part in designing the strategy."""
    only_wrong_defaults: bool = False


CONTESTANTS = {
    "default": Contestant(),
    "single": Contestant(population=1),
    "unselected": Contestant(population=4, selection="none", seeds=range(1, 4)),
    "draws": Contestant(population=1, steps=1 / 4, draws=4, seeds=range(1, 4)),
    "sweep": Contestant(population=1, draws=16, seeds=[1], only_wrong_defaults=True),
    "doubled": Contestant(steps=2, only_wrong_defaults=True),
    "tournament": Contestant(population=8, selection="tournament", seeds=[1]),
    "multi_frequency": Contestant(population=8, selection="multi_frequency", seeds=[1]),
}
