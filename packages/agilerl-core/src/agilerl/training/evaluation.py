"""Whole episodes for evaluation: a fixed number for each agent, from the same seeds."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.engine.inference import ActionFunction, member_by_member
from agilerl.envs.running_stats import Bypass
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.envs.vectorize import as_vec_env
from agilerl.errors import integer
from agilerl.protocols import Score

_log = logging.getLogger("agilerl")

SAFETY_LIMIT = 10_000
"""Steps after which an episode is cut, in an environment that shows no time limit."""
_PATIENCE = 12
"""One such episode is played this many times as long, to see whether it ends by itself."""


@runtime_checkable
class PlaysOwnEpisodes(Protocol):
    """An agent whose episodes are not simply played and summed, as a team with sides."""

    def play_episodes(
        self,
        envs: VecEnv,
        policy: ActionFunction,
        agents: int,
        seeds: Sequence[int],
        limit: int | None,
        watch: Callable[[Step], None] | None = None,
    ) -> tuple[list[list[float]], int]:
        """In place of `play`, for `agents` members like this one."""


def play_for(
    agent: RLAlgorithm,
    envs: VecEnv,
    policy: ActionFunction,
    agents: int,
    seeds: Sequence[int],
    limit: int | None,
    watch: Callable[[Step], None] | None = None,
) -> tuple[list[list[float]], int]:
    if isinstance(agent, PlaysOwnEpisodes):
        return agent.play_episodes(envs, policy, agents, seeds, limit, watch)
    return play(envs, policy, agents, seeds, limit, watch, agent.players)


def score_agent(
    agent: RLAlgorithm, envs: VecEnv, seeds: Sequence[int], limit: int | None
) -> list[float]:
    envs.check_fits(agent.observation_space, agent.action_space)
    limit = None if limit is None else integer("max_steps", limit)
    policy = agent.greedy_policy(member_by_member([agent.learner]))
    return play_for(agent, envs, policy, 1, seeds, limit)[0][0]


def vec_env_for(
    agent: RLAlgorithm, env: object, swap_channels: bool = False, training: bool = True
) -> VecEnv:
    return as_vec_env(env, swap_channels, bypass_for(agent, training))


def bypass_for(agent: RLAlgorithm, training: bool) -> Bypass:
    """Which wrappers with running statistics this agent does without."""
    standardise = agent.learner.normalizer.standardise or (training and not agent.updates)
    return Bypass(standardise, training)


def adopt_statistics(agent: RLAlgorithm, envs: VecEnv) -> None:
    """The agent takes over the work of the wrappers that were left out."""
    if "NormalizeObservation" in envs.traits.left_out:
        agent.learner.normalizer.standardise = True


def episode_seeds(count: int, *key: int) -> list[int]:
    """Seeds of which a shorter list is the start of a longer one."""
    return np.random.default_rng(key).integers(2**31, size=count).tolist()


def play(
    lanes: VecEnv,
    policy: ActionFunction,
    agents: int,
    seeds: Sequence[int],
    limit: int | None = None,
    watch: Callable[[Step], None] | None = None,
    players: Sequence[str] = (),
) -> tuple[list[list[float]], int]:
    """Each agent's returns, with a part for each of any `players`, and the steps taken.

    Every episode that starts is played out, so short ones are not favoured.
    """
    if limit or lanes.traits.has_time_limit:
        return _play(lanes, policy, agents, seeds, limit or np.inf, watch, players)[:2]
    cut = lanes.known.get("horizon", SAFETY_LIMIT)
    returns, steps, overlong = _play(lanes, policy, agents, seeds, cut, watch, players)
    if overlong and "horizon" not in lanes.known:
        (agent, episode), long = overlong[0], _PATIENCE * cut
        _log.info("An episode has not ended after %d steps. It is tried for %d.", cut, long)

        def alone(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
            return policy(np.full_like(owners, agent), obs, mask, starts)

        _, trial, endless = _play(lanes, alone, 1, seeds[episode : episode + 1], long)
        lanes.known["horizon"], steps = cut if endless else long, steps + trial
        if not endless:
            returns, again = play(lanes, policy, agents, seeds, players=players)
            return returns, steps + again
    if overlong:
        _log.warning(
            "The environment declares no time limit, so evaluation episodes were cut at %d steps. "
            "Set eval_steps to choose another limit.",
            cut,
        )
    return returns, steps


def _play(
    lanes: VecEnv,
    policy: ActionFunction,
    agents: int,
    seeds: Sequence[int],
    cut: float,
    watch: Callable[[Step], None] | None = None,
    players: Sequence[str] = (),
) -> tuple[list[list[float]], int, list[tuple[int, int]]]:
    """Also returns the agent and the episode wherever one was cut."""
    overlong: list[tuple[int, int]] = []
    returns = np.zeros((agents, len(seeds), 1 + len(players)))
    agent_of, episode_of, began = (np.zeros(lanes.count, np.int64) for _ in range(3))
    busy, totals = np.zeros(lanes.count, bool), np.zeros((lanes.count, 1 + len(players)))
    no_starts = np.zeros(lanes.count, bool)
    steps = clock = running = 0
    for jobs in _waves(lanes, agents, len(seeds)):
        while jobs or running:
            starts = no_starts
            if jobs and running < lanes.count:
                free, starts = (~busy).nonzero()[0][: len(jobs)], no_starts.copy()
                agent_of[free], episode_of[free] = np.transpose([jobs.popleft() for _ in free])
                busy[free], starts[free], began[free], totals[free] = True, True, clock, 0
                running += len(free)
                lanes.start(free.tolist(), [seeds[episode] for episode in episode_of[free]])
            step = lanes.step(policy(agent_of, lanes.obs, lanes.mask, starts), busy)
            if not lanes.independent:
                step = Step(*(column[busy[step.indices]] for column in step))
            totals[step.indices, 0] += step.reward
            if players:
                totals[step.indices, 1:] += step.by_player()[0]
            steps, clock = steps + len(step.indices), clock + 1
            if clock >= cut:
                late = began[step.indices] <= clock - cut
                overlong += [(agent_of[i], episode_of[i]) for i in step.indices[late & ~step.ended]]
                step = step._replace(ended=step.ended | late)
            if len(done := step.indices[step.ended]):
                returns[agent_of[done], episode_of[done]] = totals[done]
                busy[done], running = False, running - len(done)
            if watch:
                watch(step)
    scores: list[list[float]] = [
        [Score(total, dict(zip(players, parts, strict=True))) for total, *parts in own]
        for own in returns.tolist()
    ]
    return scores, steps, overlong


def _waves(lanes: VecEnv, agents: int, episodes: int) -> list[deque[tuple[int, int]]]:
    """(agent, episode) pairs, in groups of which each must end before the next begins."""
    own = [[(agent, episode) for episode in range(episodes)] for agent in range(agents)]
    # VecEnv that share one seed take one agent at a time, so that each meets the same episodes.
    queues = [[job for jobs in own for job in jobs]] if lanes.seeds_each else own
    size = max(agents * episodes, 1) if lanes.independent else lanes.count
    return [deque(jobs[i : i + size]) for jobs in queues for i in range(0, len(jobs), size)]
