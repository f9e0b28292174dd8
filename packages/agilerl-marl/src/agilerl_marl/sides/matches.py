"""Episodes in which some agents act at random: to find the sides, and to score each of them."""

import collections
import json
import logging
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, cast

import numpy as np

from agilerl.plugin_api import PLAYERS, Players, Step
from agilerl.protocols import Score
from agilerl_marl.envs.team import Team, limits_in, slices
from agilerl_marl.envs.trees import Array, leaves
from agilerl_marl.sides.evidence import judge
from agilerl_marl.sides.named import Sides, spelt, together

_log = logging.getLogger("agilerl")
_LOOKS = (2, 8, 16, 32, 64, 128)
"""Episodes after which the rewards are judged."""
_MOST_STEPS, _LONGEST = 4000, 500
"""Of all those episodes, and of one."""

Policy = Callable[[Array, Array, Array, Array], Array]
"""The core's: from each lane's member, observation, mask and whether it begins, to actions."""
Play = Callable[..., tuple[list[list[float]], int]]
"""`play(policy, members, seeds, limit, watch=None)` on some lanes, to scores and steps."""


class Finding(NamedTuple):
    sides: Sides
    usual: Array
    """Each agent's return if that never varied, or else NaN."""
    steps: int


def find_sides(team: Team, play: Play, blank: Array, limit: int | None) -> Finding:
    """From seeded episodes of random play, as few as settle it. `blank` is the lanes' actions."""
    episodes, running = list[Array](), collections.defaultdict[int, list[Array]](list)
    count, longest = len(team.ids), min(limit or _LONGEST, _LONGEST)

    def keep(step: Step) -> None:
        rewards = Players.of(step.next_obs[json.dumps([PLAYERS])]).reward.astype(np.float64)
        for lane, own, ended in zip(step.indices.tolist(), rewards, step.ended, strict=True):
            running[lane].append(np.where(np.isfinite(own), own, 0))
            if ended:
                episodes.append(np.array(running.pop(lane)))

    steps = 0
    for look in _LOOKS if count > 1 else ():
        affordable = _MOST_STEPS * len(episodes) // steps if steps else look
        seeds = range(len(episodes), min(look, affordable))
        policy = _with_random(team, lambda *_: blank, range(count), seeds)
        steps += play(policy, 1, seeds, longest, keep)[1]
        last = look == _LOOKS[-1] or steps + steps / len(episodes) > _MOST_STEPS
        if (verdict := judge(episodes, last)).settled or last:
            break
    if not episodes:
        return Finding(together(count), np.full(count, np.nan), 0)
    if len(verdict.sides) > 1:
        announce(verdict.sides, team)
    elif verdict.rivals:
        _log.warning(
            "Some agents gain what others miss, but they can also all fail, so they are scored as "
            "one team. If they are rivals, name their `sides`."
        )
    returns = np.array([own.sum(0) for own in episodes])
    # What an episode that was cut would have earned is not known, unless it earned nothing.
    known = max(map(len, episodes)) < longest or longest == limit
    fixed = np.isclose(returns, returns[0]).all(0) & (known | (returns[0] == 0))
    return Finding(verdict.sides, np.where(fixed, returns[0], np.nan), steps)


def announce(sides: Sides, team: Team) -> None:
    _log.warning(
        "The rewards show opposed interests: %s. So each side is scored against opponents that "
        "act at random. To score them as one team, give sides=one.",
        spelt(sides, team.names),
    )


def side_by_side(
    team: Team,
    sides: Sides,
    aggregate: Callable[[Sequence[float]], float],
    play: Play,
    policy: Policy,
    members: int,
    seeds: Sequence[int],
    limit: int | None,
) -> tuple[list[list[float]], int]:
    """Each side plays every episode against the same random opponents, and gives its own parts."""
    returns, steps = np.zeros((members, len(seeds), len(team.ids))), 0
    for side in sides:
        others = [place for place in range(len(team.ids)) if place not in side]
        scores, taken = play(_with_random(team, policy, others, seeds), members, seeds, limit)
        table = returns_of(scores)
        returns[..., side], steps = table[..., side], steps + taken
    return [
        [Score(aggregate(parts), dict(zip(team.names, parts, strict=True))) for parts in own]
        for own in returns.tolist()
    ], steps


def returns_of(scores: Sequence[Sequence[float]]) -> Array:
    """[members, episodes, agents]."""
    return np.array([[list(cast(Score, score).parts.values()) for score in own] for own in scores])


def _with_random(
    team: Team, policy: Policy, places: Collection[int], seeds: Sequence[int]
) -> Policy:
    """`policy`, but for the agents at `places`, whose draws depend on the episode's seed alone."""
    begun = collections.Counter[int]()
    generators = collections.defaultdict[int, np.random.Generator](lambda: np.random.default_rng(0))
    fields = slices([len(list(leaves(own.space))) for own in team.actions])

    def mixed(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
        for lane in starts.nonzero()[0].tolist():  # a member's episodes begin in their order
            seed = seeds[begun[owners[lane]] % len(seeds)]
            generators[lane] = np.random.default_rng([seed, *b"opponents"])
            begun[owners[lane]] += 1
        actions = policy(owners, obs, mask, starts).copy()
        uniform = np.array([generators[lane].random(team.width) for lane in range(len(obs))])
        limits = limits_in(obs)
        for place in places:
            own, entries = team.actions[place], team.entries[place]
            flat = own.spread(uniform[:, entries])
            if actions.dtype.names is None:  # the environment makes a flat action legal
                actions[:, entries] = flat
                continue
            drawn = leaves(own.unflatten(flat, limits[..., entries]))
            for name, leaf in zip(actions.dtype.names[fields[place]], drawn, strict=True):
                actions[name] = leaf
        return actions

    return mixed
