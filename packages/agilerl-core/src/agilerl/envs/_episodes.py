"""Whole episodes for evaluation: a fixed number for each agent, from the same seeds."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from agilerl.envs._lanes import Array, Lanes, Step

_log = logging.getLogger("agilerl")

SAFETY_LIMIT = 10_000
"""Steps after which an episode is cut, in an environment that declares no time limit."""

Policy = Callable[[Array, Array, Array, Array], Array]
"""(agent of each lane, observations, masks, which lanes begin an episode) to actions."""


def episode_seeds(count: int, *key: int) -> list[int]:
    """Seeds of which a shorter list is the start of a longer one."""
    return np.random.default_rng(key).integers(2**31, size=count).tolist()


def play(
    lanes: Lanes,
    policy: Policy,
    agents: int,
    seeds: Sequence[int],
    limit: int | None = None,
    watch: Callable[[Step], None] | None = None,
) -> tuple[Array, int]:
    """Returns [agents, episodes] and the steps taken.

    Every episode that starts is played out, so short ones are not favoured.
    """
    cut = limit or (np.inf if lanes.has_time_limit else SAFETY_LIMIT)
    returns = np.zeros((agents, len(seeds)))
    # Lanes that restart together take one agent at a time, so that each meets the same episodes.
    waves = [
        [(agent, episode) for episode in range(first, min(first + lanes.count, len(seeds)))]
        for agent in range(agents)
        for first in range(0, len(seeds), lanes.count)
    ]
    if lanes.independent:
        waves = [[job for wave in waves for job in wave]]
    agent_of, episode_of, age = (np.zeros(lanes.count, np.int64) for _ in range(3))
    busy = np.zeros(lanes.count, bool)
    steps = overlong = 0
    for jobs in waves:
        while jobs or busy.any():
            if jobs and not busy.all():
                free = (~busy).nonzero()[0][: len(jobs)]
                (agent_of[free], episode_of[free]), jobs = (
                    zip(*jobs[: len(free)], strict=True),
                    jobs[len(free) :],
                )
                busy[free], age[free] = True, 0
                lanes.start(free.tolist(), [seeds[episode] for episode in episode_of[free]])
            step = lanes.step(policy(agent_of, lanes.obs, lanes.mask, busy & (age == 0)), busy)
            if not lanes.independent:
                step = Step(*(column[busy[step.lanes]] for column in step))
            moved = step.lanes
            returns[agent_of[moved], episode_of[moved]] += step.reward
            age[moved] += 1
            steps += len(moved)
            late = age[moved] >= cut
            overlong += int(np.count_nonzero(late & ~step.ended))
            step = step._replace(ended=step.ended | late)
            busy[moved[step.ended]] = False
            if watch:
                watch(step)
    if overlong and not limit:
        _log.warning(
            "The environment declares no time limit, so evaluation episodes were cut at %d steps. "
            "Set eval_steps to choose another limit.",
            SAFETY_LIMIT,
        )
    return returns, steps
