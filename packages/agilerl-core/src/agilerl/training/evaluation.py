"""Greedy play: whole episodes that score agents, and single moves for agents as opponents."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from gymnasium.spaces import Box

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.data.replay import Indices
from agilerl.engine.engine import Engine
from agilerl.engine.inference import ActionFunction, member_by_member
from agilerl.envs.checks import observation_writer
from agilerl.envs.spaces import Space, empty_observations, env_value
from agilerl.envs.vec import Array, Step, VecEnv, next_seed
from agilerl.envs.vectorize import as_vec_env
from agilerl.envs.wrappers import Bypass
from agilerl.errors import integer
from agilerl.protocols import Score
from agilerl.training.collector import Actor, Collector, Schedule
from agilerl.training.fitness import Fitness, Trajectory

_log = logging.getLogger("agilerl")

SAFETY_LIMIT = 10_000
"""Steps after which an episode is cut, in an environment that shows no time limit."""
_PATIENCE = 12
"""One such episode is played this many times as long, to see whether it ends by itself."""


class Episode(NamedTuple):
    total: float
    """The return."""
    by_player: Mapping[str, float]
    """Each player's return, if the agent stands for several."""
    length: int
    fitness: float | None = None
    """By the user's own measure, if there is one."""


Watcher = Callable[[Step], None]


def _score(episode: Episode) -> float:
    if episode.fitness is None:
        return Score(episode.total, episode.by_player)
    return Score(episode.fitness, {"return": episode.total})


@runtime_checkable
class PlaysOwnEpisodes(Protocol):
    """An agent that is not scored by simply playing each episode once, as a team with sides."""

    def evaluation_episodes(
        self,
        evaluator: "Evaluator",
        policy: ActionFunction,
        agents: int,
        seeds: Sequence[int],
        watch: Watcher | None,
    ) -> list[list[Episode]]:
        """[agents][seeds], made from any calls of `evaluator.play`, for members like this one."""


class Evaluator:
    """Plays one episode for each agent and seed on `envs`, and scores its return or its `fitness`.

    Every episode that starts is played out, or cut after `limit` steps, so short ones are not
    favoured.
    """

    def __init__(
        self,
        envs: VecEnv,
        limit: int | None = None,
        fitness: Fitness | None = None,
    ) -> None:
        self.envs, self.fitness = envs, fitness
        self.limit = None if limit is None else integer("max_steps", limit)
        self.steps = 0
        """Taken so far."""

    def score(
        self,
        agents: Sequence[RLAlgorithm],
        policy: ActionFunction,
        seeds: Sequence[int],
        watch: Watcher | None = None,
    ) -> list[list[float]]:
        """[agents][seeds]. `policy` acts for all the agents, which are of one kind."""
        first = agents[0]
        if isinstance(first, PlaysOwnEpisodes):
            episodes = first.evaluation_episodes(self, policy, len(agents), seeds, watch)
        else:
            episodes = self.play(policy, len(agents), seeds, first.players, watch)
        return [list(map(_score, row)) for row in episodes]

    def score_agent(self, agent: RLAlgorithm, seeds: Sequence[int]) -> list[float]:
        """For one agent outside any population."""
        own, allowed = agent.action_space, self.envs.action_space
        self.envs.check_fits(agent.observation_space, allowed if _lies_in(own, allowed) else own)
        return self.score([agent], agent.greedy_policy(member_by_member([agent.learner])), seeds)[0]

    def play(
        self,
        policy: ActionFunction,
        agents: int,
        seeds: Sequence[int],
        players: Sequence[str] = (),
        watch: Watcher | None = None,
        limit: int | None = None,
    ) -> list[list[Episode]]:
        """[agents][seeds]. `watch` sees every step, and `limit` replaces the evaluator's own."""
        envs, limit = self.envs, limit or self.limit
        if limit or envs.has_time_limit:
            return self._run(policy, agents, seeds, limit or math.inf, players, watch).episodes
        horizon = envs.horizon or SAFETY_LIMIT
        queue = self._run(policy, agents, seeds, horizon, players, watch)
        if queue.cut and envs.horizon is None:
            agent, episode = queue.cut[0]
            envs.horizon = self._find_horizon(policy, agent, seeds[episode], horizon)
            if envs.horizon > horizon:
                return self.play(policy, agents, seeds, players)
        if queue.cut:
            _log.warning(
                "The environment declares no time limit, so evaluation episodes were cut at %d "
                "steps. Set eval_steps to choose another limit.",
                horizon,
            )
        return queue.episodes

    def _find_horizon(self, policy: ActionFunction, agent: int, seed: int, horizon: int) -> int:
        """A longer one, if the episode that was cut turns out to end by itself."""
        longer = _PATIENCE * horizon
        _log.info("An episode has not ended after %d steps. It is tried for %d.", horizon, longer)

        def alone(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
            return policy(np.full_like(owners, agent), obs, mask, starts)

        return horizon if self._run(alone, 1, [seed], longer).cut else longer

    def _run(
        self,
        policy: ActionFunction,
        agents: int,
        seeds: Sequence[int],
        limit: float,
        players: Sequence[str] = (),
        watch: Watcher | None = None,
    ) -> "EpisodeQueue":
        collector = Collector(self.envs, GreedyActor(policy, self.envs.num_envs))
        queue = EpisodeQueue(collector, agents, seeds, limit, players, self.fitness)
        while queue.refill():
            step = collector.step(queue)
            self.steps += len(step.indices)
            if watch:
                watch(step)
        return queue


def _lies_in(own: Space, allowed: Space) -> bool:
    """An agent from a log alone acts only as far as the log does."""
    if not (isinstance(own, Box) and isinstance(allowed, Box) and own.shape == allowed.shape):
        return False
    return bool((own.low >= allowed.low).all() and (own.high <= allowed.high).all())


class GreedyActor(Actor):
    def __init__(self, policy: ActionFunction, envs: int) -> None:
        self._policy = policy
        self._starts = self._no_starts = np.zeros(envs, bool)

    def act(self, owners: Indices, obs: Array, mask: Array) -> Array:
        starts, self._starts = self._starts, self._no_starts
        return self._policy(owners, obs, mask, starts)

    def reset(self, indices: Indices) -> None:
        self._starts = self._starts.copy()
        self._starts[indices] = True


class EpisodeQueue(Schedule):
    """Gives each (agent, episode) pair to an environment as one becomes free."""

    def __init__(
        self,
        collector: Collector,
        agents: int,
        seeds: Sequence[int],
        limit: float,
        players: Sequence[str],
        fitness: Fitness | None = None,
    ) -> None:
        self._fitness, self._trajectories = fitness, dict[int, Trajectory]()
        self._other_seeds: dict[tuple[int, int], int] = {}
        """Of the pairs that are played again, since a fault cost them their episode."""
        self._collector, self._seeds, self._limit, self._players = collector, seeds, limit, players
        envs = collector.envs
        self.owners, self.active = np.zeros(envs.num_envs, np.int64), np.zeros(envs.num_envs, bool)
        self.episodes = [[Episode(0.0, {}, 0)] * len(seeds) for _ in range(agents)]
        """[agents][seeds], complete once `refill` has returned False."""
        self.cut: list[tuple[int, int]] = []
        """The pairs that reached the limit."""
        self._waves, self._wave = _waves(envs, agents, len(seeds)), deque[tuple[int, int]]()
        self._clock = self._running = 0
        # By environment:
        self._episode, self._began = np.zeros((2, envs.num_envs), np.int64)
        self._by_player = np.zeros((envs.num_envs, len(players)))

    def refill(self) -> bool:
        """Record the episodes that have ended, and start others. False when all are done."""
        finished = self._collector.finished
        while finished:
            env, agent, total = finished.pop()
            by_player = dict(zip(self._players, self._by_player[env].tolist(), strict=True))
            length = self._clock - self._began.item(env)
            fitness = self._fitness(self._trajectories.pop(env)) if self._fitness else None
            self.episodes[agent][self._episode[env]] = Episode(total, by_player, length, fitness)
            self.active[env] = False
            self._running -= 1
        if self._clock:
            self._requeue_lost()
        if not self._running and not self._wave and self._waves:
            self._wave = self._waves.popleft()
        if self._wave and self._running < len(self.active):
            free = (~self.active).nonzero()[0][: len(self._wave)]
            agents, episodes = zip(*(self._wave.popleft() for _ in free), strict=True)
            self.owners[free], self._episode[free] = agents, episodes
            self.active[free], self._began[free], self._by_player[free] = True, self._clock, 0
            self._running += len(free)
            self._trajectories |= {env: Trajectory() for env in free.tolist() if self._fitness}
            self._collector.start(free, list(map(self._seed_of, agents, episodes)))
        return self._running > 0

    def _seed_of(self, agent: int, episode: int) -> int:
        return self._other_seeds.get((agent, episode), self._seeds[episode])

    def _requeue_lost(self) -> None:
        for env in (env for env in self._collector.envs.lost if self.active[env]):
            pair = self.owners.item(env), self._episode.item(env)
            self._other_seeds[pair] = next_seed(self._seed_of(*pair))
            self._wave.append(pair)
            self.active[env] = False
            self._running -= 1

    def advance(self, step: Step) -> Step:
        step = self._counted(step)
        if self._fitness:
            self._fitness.record(step, self._collector.envs, self._trajectories)
        return step

    def _counted(self, step: Step) -> Step:
        if not self._collector.envs.independent:
            step = Step(*(column[self.active[step.indices]] for column in step))
        if self._players:
            self._by_player[step.indices] += step.by_player()[0]
        self._clock += 1
        if self._clock < self._limit:
            return step
        late = self._began[step.indices] <= self._clock - self._limit
        self.cut += [(self.owners[i], self._episode[i]) for i in step.indices[late & ~step.ended]]
        return step._replace(ended=step.ended | late)


def _waves(envs: VecEnv, agents: int, episodes: int) -> deque[deque[tuple[int, int]]]:
    """(agent, episode) pairs, in groups of which each must end before the next begins."""
    by_agent = [[(agent, episode) for episode in range(episodes)] for agent in range(agents)]
    # Environments that share one seed take one agent at a time, so all play the same episodes.
    queues = [[pair for pairs in by_agent for pair in pairs]] if envs.seeds_per_env else by_agent
    size = max(agents * episodes, 1) if envs.independent else envs.num_envs
    return deque(deque(pairs[i : i + size]) for pairs in queues for i in range(0, len(pairs), size))


def episode_seeds(count: int, *key: int) -> list[int]:
    """Seeds of which a shorter list is the start of a longer one."""
    return np.random.default_rng(key).integers(2**31, size=count).tolist()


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
    if "NormalizeObservation" in envs.bypassed:
        agent.learner.normalizer.standardise = True


class Lineup:
    """Agents that play greedily, a move at a time, at the engine's speed.

    `engine` is a path that a run has resolved: plain, stacked or compiled.
    """

    def __init__(self, engine: str = "plain") -> None:
        self._engine = Engine(engine)

    def use(self, agents: Sequence[RLAlgorithm]) -> None:
        """They are of one kind, and must not learn while in use. Earlier players become invalid."""
        self._first = agents[0]
        self._forward = self._engine.forward_for([agent.learner for agent in agents])
        self._obs = empty_observations(self._first.observation_space, 1)
        self._write = observation_writer(self._first.observation_space, False)

    def player(self, place: int) -> Callable[[object, Array], object]:
        """`play(observation, mask)` for one episode of `agents[place]`. A mask is flat and bool."""
        policy, space = self._first.greedy_policy(self._forward), self._first.action_space
        owner, starts = np.array([place]), np.zeros(1, bool)

        def play(observation: object, mask: Array) -> object:
            self._write(self._obs, 0, observation)
            return env_value(space, policy(owner, self._obs, mask[None], starts)[0])

        return play
