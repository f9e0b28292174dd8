"""Episodes in which each side of a team plays against other opponents than its own."""

import collections
from collections.abc import Callable, Collection, Sequence

import numpy as np

from agilerl.plugin_api import ActionFunction, Array, Episode, Evaluator
from agilerl_marl.envs.joint import AGGREGATES
from agilerl_marl.envs.spaces import leaves
from agilerl_marl.envs.team import TeamSpec, from_records, slices

Sides = tuple[tuple[int, ...], ...]
"""The indices of each side's agents. A cooperative team has one side."""


def play_sides(
    team: TeamSpec,
    sides: Sides,
    aggregate: str,
    evaluator: Evaluator,
    opposed: Callable[[Collection[int]], ActionFunction],
    members: int,
    seeds: Sequence[int],
) -> list[list[Episode]]:
    """Each side plays every seed, which gives its agents' returns.

    `opposed` gives the members' policy with opponents in the places that it is given.
    """
    returns = np.zeros((members, len(seeds), len(team.ids)))
    lengths = np.zeros((members, len(seeds)), int)
    for side in sides:
        others = [index for index in range(len(team.ids)) if index not in side]
        played = evaluator.play(opposed(others), members, seeds, team.names)
        table = np.array([[list(e.by_player.values()) for e in episodes] for episodes in played])
        returns[..., side] = table[..., side]
        lengths += [[episode.length for episode in episodes] for episodes in played]

    def combined(parts: list[float], length: int) -> Episode:
        by_player = dict(zip(team.names, parts, strict=True))
        return Episode(float(AGGREGATES[aggregate](parts)), by_player, length // len(sides))

    rows = zip(returns.tolist(), lengths.tolist(), strict=True)
    return [list(map(combined, *row)) for row in rows]


def with_random_agents(
    team: TeamSpec, policy: ActionFunction, indices: Collection[int], seeds: Sequence[int]
) -> ActionFunction:
    """`policy`, but for the agents at `indices`, whose draws depend on the episode's seed alone."""
    new_episodes = _new_episodes(seeds)
    generators = collections.defaultdict[int, np.random.Generator](lambda: np.random.default_rng(0))

    def mixed(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
        for env, seed in new_episodes(owners, starts).items():
            generators[env] = np.random.default_rng([seed, *b"opponents"])
        joint = policy(owners, obs, mask, starts).copy()
        uniform = np.array([generators[env].random(team.width) for env in range(len(obs))])
        limits = from_records(obs).limits
        for index in indices:
            actions, entries = team.actions[index], team.entries[index]
            flat = actions.from_uniform(uniform[:, entries])
            if joint.dtype.names is None:  # the environment makes a flat action legal
                joint[:, entries] = flat
                continue
            drawn = leaves(actions.unflatten(flat, limits[..., entries]))
            for name, leaf in zip(_fields(team, joint)[index], drawn, strict=True):
                joint[name] = leaf
        return joint

    return mixed


def with_rivals(
    team: TeamSpec,
    policy: ActionFunction,
    indices: Collection[int],
    seeds: Sequence[int],
    rival_policy: ActionFunction,
    rivals: Sequence[int],
) -> ActionFunction:
    """The same with trained opponents: the seed picks one of `rivals` as their policy's owner."""
    new_episodes, chosen = _new_episodes(seeds), dict[int, int]()

    def mixed(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
        chosen.update({e: seed % len(rivals) for e, seed in new_episodes(owners, starts).items()})
        theirs = np.array([rivals[chosen.get(env, 0)] for env in range(len(obs))])
        joint, other = (
            policy(owners, obs, mask, starts).copy(),
            rival_policy(theirs, obs, mask, starts),
        )
        for index in indices:
            if joint.dtype.names is None:
                joint[:, team.entries[index]] = other[:, team.entries[index]]
            for name in _fields(team, joint)[index]:
                joint[name] = other[name]
        return joint

    return mixed


def _new_episodes(seeds: Sequence[int]) -> Callable[[Array, Array], dict[int, int]]:
    """From a policy's `owners` and `starts` to the seeds of the episodes that begin."""
    started = collections.Counter[int]()

    def by_env(owners: Array, starts: Array) -> dict[int, int]:
        found = {}
        for env in starts.nonzero()[0].tolist():  # a member's episodes begin in the seeds' order
            found[env] = seeds[started[owners[env]] % len(seeds)]
            started[owners[env]] += 1
        return found

    return by_env


def _fields(team: TeamSpec, joint: Array) -> list[tuple[str, ...]]:
    """Each agent's in a record array of actions. Flat actions have none."""
    spans = slices([actions.leaves for actions in team.actions])
    return [(joint.dtype.names or ())[span] for span in spans]
