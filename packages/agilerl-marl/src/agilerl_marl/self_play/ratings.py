"""Elo ratings from results, by maximum likelihood (Bradley and Terry, 1952)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agilerl_marl.envs.trees import Array

_POINTS = 400 / math.log(10)
"""For each unit of log-odds."""


class Result(NamedTuple):
    round: int
    first: int
    second: int
    points: float
    """The first's: 1 for a win, a half for a draw."""


def rate(results: Sequence[Result], unknown: int, known: Sequence[float]) -> Array:
    """[unknown, rounds]. Players are numbered from the unknown on to the known.

    A row's mean is the rating, and its spread gives the rating's standard error. Each player also
    counts one draw against the best known one, so that winning every game has a finite rating.
    """
    rounds, first, second, points = map(np.array, zip(*results, strict=True))
    sides = np.eye(unknown + len(known))[first] - np.eye(unknown + len(known))[second]
    head_start, sides = sides[:, unknown:] @ known / _POINTS, sides[:, :unknown]
    best = max(known) / _POINTS
    ratings = np.full(unknown, best)
    for _ in range(200):
        chance, drawn = _logistic(sides @ ratings + head_start), _logistic(ratings - best)
        curvature = (sides.T * chance * (1 - chance)) @ sides + np.diag(drawn * (1 - drawn))
        step = np.linalg.solve(curvature, sides.T @ (points - chance) + 0.5 - drawn)
        ratings += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break
    surprise = (sides.T * (points - chance)) @ np.eye(rounds.max() + 1)[rounds]
    surprise -= surprise.mean(1, keepdims=True)
    return _POINTS * (ratings[:, None] + surprise.shape[1] * surprise / np.diag(curvature)[:, None])


def _logistic(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)
