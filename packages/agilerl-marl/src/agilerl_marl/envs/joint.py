"""PettingZoo's environments as Gymnasium's, whose one agent is the whole team."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from agilerl.plugin_api import Players
from agilerl_marl.envs.referee import Referee, Turn
from agilerl_marl.envs.team import AGENTS, Team
from agilerl_marl.envs.trees import Array, ByAgent, array, leaves, mapped

AGGREGATES: dict[str, Any] = {"mean": np.mean, "sum": np.sum}
FINAL_INFO = "final_info"


class Scoring(NamedTuple):
    """What a user has said about how the agents' returns make a score."""

    aggregate: str = "mean"
    sides: object = None
    ranks: bool = False
    """Whether a new run will rank members by it. What would mislead that is then refused."""


def joined(env: Any, flat: bool, scoring: Scoring, ids: Sequence[Any] | None = None) -> Any:
    """A single or a vector environment. Its reward is the `aggregate` of the agents' own."""
    return (JointVector if hasattr(env, "num_envs") else Joint)(env, flat, scoring, ids)


class Joint(gymnasium.Env[Any, Any]):
    def __init__(self, env: Any, flat: bool, scoring: Scoring, ids: Sequence[Any] | None) -> None:
        self._referee, self.scoring = Referee(env, ids, scoring.ranks), scoring
        self._team = team = self._referee.team
        self._weight = AGGREGATES[scoring.aggregate](np.ones(len(team.ids))) / len(team.ids)
        self.observation_space, self.action_space = team.joint_spaces(flat)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._latest = dict(zip(self._team.ids, self._team.blanks.values(), strict=True))
        return self._show(self._referee.reset(seed, options)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turn = self._referee.step(self._team.legal_actions(action, self._shown))
        cut = turn.over and bool(turn.players.truncated.any())
        reward = self._weight * turn.players.reward.sum()
        return self._show(turn), reward, turn.over and not cut, cut, {}

    def _show(self, turn: Turn) -> dict[str, Any]:
        # Copies, since an agent that goes absent keeps its last, which the environment may reuse.
        for agent, own in turn.observations.items():
            self._latest[agent] = own.copy() if type(own) is np.ndarray else mapped(_copied, own)
        self._shown = self._team.observe(self._latest, turn.infos, turn.players)
        return self._shown

    @property
    def unwrapped(self) -> Any:
        """By this, the core tells whether a task makes a new environment each time."""
        return getattr(self._referee.env, "unwrapped", self._referee.env)

    def close(self) -> None:
        self._referee.env.close()


class JointVector(VectorEnv[Any, Any, Any]):
    """Over the public methods of our vector environments, so that wrappers of those take effect."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, env: Any, flat: bool, scoring: Scoring, ids: Sequence[Any] | None) -> None:
        self._env, self._team, self.scoring = env, Team.of(env, ids), scoring
        self._aggregate = AGGREGATES[scoring.aggregate]
        self.num_envs = env.num_envs
        self.single_observation_space, self.single_action_space = self._team.joint_spaces(flat)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._gone = np.zeros((self.num_envs, len(self._team.ids)), bool)
        self._shown = self._team.observe_batch(*self._env.reset(seed=seed, options=options))
        return self._shown, {}

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        team, before = self._team, self._shown[AGENTS]
        observations, *results, infos = self._env.step(team.legal_actions(actions, self._shown))
        reward, terminal, cut = (columns(each, team.ids, self.num_envs) for each in results)
        gone = (terminal > 0) | (cut > 0)
        over, left = np.asarray(gone.all(1)), gone & ~self._gone
        outcome = Players(reward, left & (terminal > 0), left & (terminal == 0), left | ~gone)
        self._gone, info = gone & ~over[:, None], {}
        if over.any():
            last = {a: own.get(FINAL_INFO) for a, own in infos.items() if isinstance(own, Mapping)}
            final = team.observe_batch(reached(observations), last, outcome, before)
            info["final_obs"] = [mapped(lambda x, i=i: x[i], final) for i in range(self.num_envs)]
        cut, going_on = over & outcome.truncated.any(1), ~over[:, None]
        outcome = Players._make([*(x * going_on for x in outcome[:3]), outcome.present | ~going_on])
        self._shown = team.observe_batch(observations, infos, outcome, before)
        return self._shown, self._aggregate(reward, 1), over & ~cut, cut, info


def columns(by_agent: ByAgent, ids: Sequence[Any], rows: int) -> Array:
    """[rows, agents] from a dict of numbers. What is missing is zero."""
    table = np.zeros((rows, len(ids)))
    for place, agent in enumerate(ids):
        if by_agent.get(agent) is not None:
            table[:, place] = array(by_agent[agent]).ravel()
    return table


def reached(observations: Any) -> Any:
    """Where a step really led, also for the environments that it has reset."""
    return mapped(lambda x: x if getattr(x, "reached", None) is None else x.reached, observations)


def cuts_of(observations: ByAgent) -> dict[Any, Any]:
    """By agent, where a vector environment has truncated it, or None if it has noted nothing."""
    return {a: getattr(next(leaves(own)), "truncated", None) for a, own in observations.items()}


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf
