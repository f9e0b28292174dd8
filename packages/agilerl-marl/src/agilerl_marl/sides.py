"""Teams whose agents' interests are opposed: who is against whom.

The sum of opposed agents' returns says nothing about how well they play. So the sides are read from
the user or inferred from the rewards of random play, and each is scored apart.
"""

import collections
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from agilerl.plugin_api import (
    Array,
    Evaluator,
    Step,
    UsageError,
    refuse_unknown,
)
from agilerl_marl.envs.team import JointObservation, TeamSpec, from_records, prefix
from agilerl_marl.opponents import Sides as Sides
from agilerl_marl.opponents import with_random_agents

_log = logging.getLogger("agilerl")
_STEP_CORRELATION, _EPISODE_CORRELATION = -0.3, -0.5
"""The correlation of two agents' rewards, and of their returns, below which they are opposed."""
_WEAK_CORRELATION = -0.1
"""The same for rewards, if it is highly significant. Other rewards may drown the contested ones."""
_ALLIED_CORRELATION = 0.5
_Z_EARLY, _Z_LAST = 3.0, 2.0
"""Standard errors by which a conflict must stand out: while more episodes can follow, and after."""
_CANCELLED, _ROUNDING = 0.05, 1e-6
"""The variance of the agents' total, as a share of their own, below which it counts as constant."""
_MIN_EPISODES, _PATIENCE = 8, 32
"""Episodes that it takes to trust a correlation, and to trust that rewards never vary."""
_EPISODE_COUNTS = (2, 8, 16, 32, 64, 128)
"""Of random play, after which the rewards are tested."""
_MAX_STEPS, _MAX_LENGTH = 4000, 500
"""Of all those episodes, and of one."""


def one_side(count: int) -> Sides:
    return (tuple(range(count)),)


def read_sides(given: object, names: Sequence[str]) -> Sides:
    """From `one`, or from a list of sides, each an id, a prefix or a list of those.

    As text, `,` separates sides and `+` joins agents. Any who are left out form a last side.
    """
    if isinstance(given, str):
        if given.strip().lower() == "one":
            return one_side(len(names))
        given = [[word.strip() for word in side.split("+")] for side in given.split(",")]
    if not isinstance(given, list | tuple) or not given:
        raise UsageError(f"sides must be `one`, or a list of ids or prefixes, not {given!r}.")
    sides, remaining = [], set(range(len(names)))
    for side in given:
        words = list(map(str, side if isinstance(side, list | tuple) else [side]))
        refuse_unknown("agent in sides", words, [*names, *map(prefix, names)])
        members = {index for index, name in enumerate(names) if {name, prefix(name)} & set(words)}
        if twice := members - remaining:
            raise UsageError(f"{names[min(twice)]} is on two sides.")
        sides.append(members)
        remaining -= members
    return tuple(sorted(tuple(sorted(side)) for side in (*sides, remaining) if side))


def side_name(side: Sequence[int], names: Sequence[str]) -> str:
    """As `read_sides` takes it, with a prefix in place of all who have it."""
    others = {prefix(name) for index, name in enumerate(names) if index not in side}
    words = (names[i] if prefix(names[i]) in others else prefix(names[i]) for i in side)
    return "+".join(dict.fromkeys(words))


def describe_sides(sides: Sides, names: Sequence[str]) -> str:
    return " against ".join(", ".join(names[index] for index in side) for side in sides)


# Inferring the sides from rewards


class Verdict(NamedTuple):
    sides: Sides
    settled: bool
    """Whether further episodes are unlikely to change it."""
    rivals: bool
    """Whether agents of one side take rewards from each other, though they can also all fail."""


def sides_from_rewards(episodes: Sequence[Array], last: bool) -> Verdict:
    """From each episode's rewards, [steps, agents], under play in which all act independently."""
    count, agents = len(episodes), episodes[0].shape[1]
    returns = np.array([rewards.sum(0) for rewards in episodes])
    centred, by_step = _centred(returns), _residuals(episodes)
    if all((rewards == rewards[:, :1]).all() for rewards in episodes):
        varies = any(rewards.any() for rewards in by_step)
        return Verdict(one_side(agents), varies or count >= _PATIENCE, False)

    pairs = agents * (agents - 1) / 2
    z = math.sqrt((_Z_LAST if last else _Z_EARLY) ** 2 + 2 * math.log(pairs))
    of_steps, of_returns = _Correlation.of(by_step), _Correlation.of(list(centred[:, None]))
    # Agents who share out one resource also have anticorrelated returns, but they can both fail.
    worst = (centred == centred.min(0)).astype(float)
    apart, both_fail = of_returns.below(_EPISODE_CORRELATION, z), worst.T @ worst > 0
    opposed = of_steps.below(_STEP_CORRELATION, z)
    opposed |= of_steps.below(_WEAK_CORRELATION, max(z, _Z_EARLY))
    opposed |= apart & ~both_fail
    if count >= _MIN_EPISODES:
        # A shared cost for each step may hide that the rest of their returns cancel.
        lengths = _centred(np.array([[len(rewards)] for rewards in episodes], float))
        rest = centred - lengths @ np.linalg.lstsq(lengths, centred, rcond=None)[0]
        opposed |= _cancelling(centred, _CANCELLED) | _cancelling(rest.round(9), _ROUNDING)
    clear = of_steps.above(_STEP_CORRELATION) & (of_returns.above(_EPISODE_CORRELATION) | both_fail)
    still = ~np.any([rewards.any(0) for rewards in by_step], axis=0)
    clear |= (still[:, None] | still) & (count >= _PATIENCE * (1 if still.all() else 2))
    settled = count >= _MIN_EPISODES and bool((opposed | clear).all())
    return Verdict(
        _partition(opposed, of_steps.correlation), settled, bool((apart & ~opposed).any())
    )


def sides_from_returns(returns: Array, constant: Array) -> Sides:
    """From [episodes, agents] returns, given the `constant` returns of random play, or NaN.

    Two are opposed if one has risen while the other fell, and they have never moved together.
    """
    moved = np.where(np.isclose(returns, constant), 0, np.nan_to_num(np.sign(returns - constant)))
    up, down = (moved > 0).astype(float), (moved < 0).astype(float)
    return _partition((up.T @ down + down.T @ up > 0) & (up.T @ up + down.T @ down == 0))


def _partition(opposed: Array, affinity: Array | None = None) -> Sides:
    """Each agent joins, of the sides that hold no opponent of it, that with the most `affinity`."""
    affinity, sides = np.zeros(opposed.shape) if affinity is None else affinity, list[list[int]]()
    for index in range(len(opposed)):
        if friendly := [side for side in sides if not opposed[index, side].any()]:
            best = np.argmax([affinity[index, side].mean() for side in friendly])
            friendly[best].append(index)
        else:
            sides.append([index])
    return tuple(map(tuple, sides))


def _cancelling(returns: Array, share: float) -> Array:
    """If the agents' total hardly varies, all who are not allied are opposed."""
    relation = _Correlation.of(list(returns[:, None]))
    cancels = np.square(returns.sum(1)).sum() < share * np.square(returns).sum()
    return cancels & relation.varying & (relation.correlation < _ALLIED_CORRELATION)


class _Correlation(NamedTuple):
    """Each field is [agents, agents]."""

    correlation: Array
    error: Array
    """Its standard error if the two are unrelated. Steps are not independent, but episodes are."""
    varying: Array

    @classmethod
    def of(cls, episodes: Sequence[Array]) -> "_Correlation":
        total, squares = np.zeros((2, *[episodes[0].shape[1]] * 2))
        for rewards in episodes:
            total += (products := rewards.T @ rewards)
            squares += products**2
        sizes = np.sqrt(np.outer(total.diagonal(), total.diagonal()))
        divisor = np.where(sizes > 0, sizes, 1)
        return cls(total / divisor, np.sqrt(squares) / divisor, sizes > 0)

    def below(self, level: float, errors: float) -> Array:
        return self.correlation < np.minimum(level, -errors * self.error)

    def above(self, level: float) -> Array:
        return self.varying & (self.correlation - _Z_LAST * self.error > level)


def _residuals(episodes: Sequence[Array]) -> list[Array]:
    """Less the mean reward at that time, so that trends and the order of turns show no relation."""
    table = np.full((len(episodes), max(map(len, episodes)), episodes[0].shape[1]), np.nan)
    for row, rewards in zip(table, episodes, strict=True):
        row[: len(rewards)] = rewards
    return [row[: len(rewards)] for row, rewards in zip(_centred(table), episodes, strict=True)]


def _centred(table: Array) -> Array:
    """Rounding must not pass for variation."""
    mean = np.nanmean(table, axis=0)
    return np.where(np.isclose(table, mean, rtol=1e-6, atol=0), 0, table - mean)


# Episodes in which some agents act at random


class Detection(NamedTuple):
    sides: Sides
    constant_returns: Array
    """Each agent's return under random play if that never varied, or else NaN."""


def detect_sides(
    team: TeamSpec, evaluator: Evaluator, watch: Callable[[JointObservation[Array]], None]
) -> Detection:
    """From seeded episodes of random play, as few as settle it. `watch` sees each observation."""
    episodes, running = list[Array](), collections.defaultdict[int, list[Array]](list)
    agents, limit = len(team.ids), min(evaluator.limit or _MAX_LENGTH, _MAX_LENGTH)
    zeros = evaluator.envs.empty_actions(evaluator.envs.num_envs)

    def idle(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
        watch(from_records(obs))
        return zeros

    def record(step: Step) -> None:
        rewards = from_records(step.next_obs).players.reward.astype(np.float64)
        for index, row, ended in zip(step.indices.tolist(), rewards, step.ended, strict=True):
            running[index].append(np.where(np.isfinite(row), row, 0))
            if ended:
                episodes.append(np.array(running.pop(index)))

    steps, steps_before = 0, evaluator.steps
    for count in _EPISODE_COUNTS if agents > 1 else ():
        affordable = _MAX_STEPS * len(episodes) // steps if steps else count
        seeds = range(len(episodes), min(count, affordable))
        policy = with_random_agents(team, idle, range(agents), seeds)
        evaluator.play(policy, 1, seeds, team.names, record, limit)
        steps = evaluator.steps - steps_before
        last = count == _EPISODE_COUNTS[-1] or steps + steps / len(episodes) > _MAX_STEPS
        if (verdict := sides_from_rewards(episodes, last)).settled or last:
            break
    if not episodes:
        return Detection(one_side(agents), np.full(agents, np.nan))
    if len(verdict.sides) > 1:
        warn_of_sides(verdict.sides, team)
    elif verdict.rivals:
        _log.warning(
            "Some agents gain what others miss, but they can also all fail, so they are scored as "
            "one team. If they are rivals, name their `sides`."
        )
    returns = np.array([rewards.sum(0) for rewards in episodes])
    # What an episode that was cut would have earned is not known, unless it earned nothing.
    complete = max(map(len, episodes)) < limit or limit == evaluator.limit
    constant = np.isclose(returns, returns[0]).all(0) & (complete | (returns[0] == 0))
    return Detection(verdict.sides, np.where(constant, returns[0], np.nan))


def warn_of_sides(sides: Sides, team: TeamSpec) -> None:
    _log.warning(
        "The rewards show opposed interests: %s. So each side is scored apart. To "
        "score them as one team, give sides=one.",
        describe_sides(sides, team.names),
    )
