"""PettingZoo's environments as Gymnasium's, whose one agent is the whole team."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv

from agilerl.plugin_api import Array, Players, Space
from agilerl_marl.envs.spaces import AgentID, ByAgent, blank, map_leaves
from agilerl_marl.envs.state import GlobalState, global_state
from agilerl_marl.envs.stepper import Options, TeamStep, TeamStepper
from agilerl_marl.envs.team import FINAL_INFO, STATE, JointObservation, TeamSpec, stack_agents

AGGREGATES: dict[str, Callable[..., Array]] = {"mean": np.mean, "sum": np.sum}


@dataclass(frozen=True)
class Form:
    """What an algorithm needs of joint observations and actions."""

    flat: bool = False
    """Whether an action is a flat vector, rather than a dict of the agents' actions."""
    state: bool | Space | None = False
    """Whether observations hold the environment's state; None if it has one of a fair size. A space
    stands for blanks, which do for acting.
    """
    ids: Sequence[AgentID] | None = None
    """The agents' order, if not the environment's own."""


@dataclass(frozen=True)
class Scoring:
    """What a user has said about how the agents' returns make a score."""

    aggregate: str = "mean"
    sides: object = None
    strict: bool = False
    """Whether a new run will rank members by it, so that what would mislead that is refused."""


def joint_env(env: ParallelEnv, form: Form, scoring: Scoring) -> "JointEnv | JointVectorEnv":
    """A single or a vector environment. Its reward is the `aggregate` of the agents' own."""
    return (JointVectorEnv if hasattr(env, "num_envs") else JointEnv)(env, form, scoring)


class JointEnv(gymnasium.Env[object, Array | Mapping[str, object]]):
    _obs: JointObservation[Array]

    def __init__(self, env: ParallelEnv, form: Form, scoring: Scoring) -> None:
        self._stepper, self.scoring = TeamStepper(env, form.ids, scoring.strict), scoring
        team, self._state = self._stepper.team, None
        if not isinstance(form.state, bool | None):
            blanks = map_leaves(blank, form.state)
            self._state = GlobalState(form.state, lambda: blanks)
        elif form.state is not False:
            observed = list(team.observation_spaces.values())
            self._state = global_state(self._stepper.env, observed, required=bool(form.state))
        self._team = team = team.with_state(self._state.space if self._state else None)
        self.form = replace(form, state=self._state.space if self._state else False)
        """That of another environment with the same spaces, which need not have the state."""
        self._weight = float(AGGREGATES[scoring.aggregate](np.ones(len(team.ids)))) / len(team.ids)
        self.observation_space, self.action_space = team.joint_spaces(form.flat)

    def reset(
        self, *, seed: int | None = None, options: Options = None
    ) -> tuple[JointObservation[Array], dict[str, object]]:
        self._latest = dict(zip(self._team.ids, self._team.blanks.values(), strict=True))
        self._last_state = self._state and self._state.blank
        return self._observe(self._stepper.reset(seed, options)), {}

    def step(
        self, action: Array | Mapping[str, object]
    ) -> tuple[JointObservation[Array], float, bool, bool, dict[str, object]]:
        result = self._stepper.step(self._team.legal_actions(action, self._obs))
        truncated = result.over and bool(result.players.truncated.any())
        terminated, reward = result.over and not truncated, sum(result.table[0].tolist())
        return self._observe(result), self._weight * reward, terminated, truncated, {}

    def _observe(self, result: TeamStep) -> JointObservation[Array]:
        # An absent agent keeps its last observation, whose array the environment may reuse.
        for agent, obs in result.observations.items():
            self._latest[agent] = (
                obs.copy() if type(obs) is np.ndarray else map_leaves(_copied, obs)
            )
        joint = self._team.observe_one(self._latest, result.infos, result.table)
        if self._state:
            joint[STATE] = self._last_state = self._state.read(self._last_state, result.over)
        self._obs = joint
        return joint

    @property
    def unwrapped(self) -> ParallelEnv:
        """The core compares these, to check that a task makes a new environment each time."""
        return getattr(self._stepper.env, "unwrapped", self._stepper.env)

    def close(self) -> None:
        self._stepper.env.close()


class JointVectorEnv(VectorEnv[object, Array | Mapping[str, object], Array]):
    """It calls only a vector environment's public methods, so that any wrappers take effect."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, env: ParallelEnv, form: Form, scoring: Scoring) -> None:
        blanks = None if isinstance(form.state, bool) else form.state
        self._team = TeamSpec.of(env, form.ids).with_state(blanks)
        self._env, self.scoring = env, scoring
        self._aggregate = AGGREGATES[scoring.aggregate]
        self.num_envs = env.num_envs
        self.single_observation_space, self.single_action_space = self._team.joint_spaces(form.flat)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: Options = None
    ) -> tuple[JointObservation[Array], dict[str, object]]:
        self._done = np.zeros((self.num_envs, len(self._team.ids)), bool)
        self._obs = self._team.observe_batch(*self._env.reset(seed=seed, options=options))
        return self._obs, {}

    def step(
        self, actions: Array | Mapping[str, object]
    ) -> tuple[JointObservation[Array], Array, Array, Array, dict[str, object]]:
        team, previous = self._team, self._obs.agents
        observations, *results, infos = self._env.step(team.legal_actions(actions, self._obs))
        reward, terminated, truncated = (
            stack_agents(by_agent, team.ids, self.num_envs) for by_agent in results
        )
        done = (terminated > 0) | (truncated > 0)
        over, just_done = np.asarray(done.all(1)), done & ~self._done
        outcome = Players(
            reward, just_done & (terminated > 0), just_done & (terminated == 0), just_done | ~done
        )
        self._done, info = done & ~over[:, None], dict[str, object]()
        if over.any():
            last = {a: x.get(FINAL_INFO, {}) for a, x in infos.items() if isinstance(x, Mapping)}
            final = team.observe_batch(final_observations(observations), last, outcome, previous)
            info["final_obs"] = [
                map_leaves(lambda x, i=i: x[i], final) for i in range(self.num_envs)
            ]
        truncated, going_on = over & outcome.truncated.any(1), ~over[:, None]
        outcome = Players._make([*(x * going_on for x in outcome[:3]), outcome.present | ~going_on])
        self._obs = team.observe_batch(observations, infos, outcome, previous)
        return self._obs, self._aggregate(reward, 1), over & ~truncated, truncated, info


def final_observations(observations: ByAgent[object]) -> ByAgent[object]:
    """With the episode's last observations in the rows that a vector environment has reset."""
    return map_leaves(
        lambda x: x if getattr(x, "reached", None) is None else x.reached, observations
    )


def _copied(leaf: object) -> object:
    return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf
