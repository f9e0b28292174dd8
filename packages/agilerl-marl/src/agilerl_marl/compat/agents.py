"""The methods that a hand-written loop calls on a team: `get_action`, `learn` and `test`.

Each converts dicts by agent to joint values, and calls the single-agent algorithm's method.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pettingzoo import ParallelEnv

from agilerl.plugin_api import PLAYERS, AfterReset, Array, ByRow, Players, UsageError, infer, number
from agilerl.protocols import Score
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm, for_observed
from agilerl_marl.algorithms.ippo import IPPO
from agilerl_marl.algorithms.maddpg import MADDPG
from agilerl_marl.algorithms.qmix import VDN
from agilerl_marl.compat.replay import ROLES, TeamSample, as_rows
from agilerl_marl.compat.vector_env import (
    hide_nonfinite,
    restore_marks,
    truncations_of,
    warn_of_reuse,
)
from agilerl_marl.envs.joint import JointEnv, JointVectorEnv, Scoring, final_observations, joint_env
from agilerl_marl.envs.spaces import (
    AgentID,
    ByAgent,
    Info,
    as_array,
    is_missing,
    leaves,
    map_leaves,
)
from agilerl_marl.envs.team import LIMITS, JointObservation, TeamSpec, stack_agents

_ROLLOUT = ("obs", "actions", "log_probs", "rewards", "dones", "values", "next_obs", "next_done")
_MIN_LOGGED_CALLS = 10_000


def team_test(
    self: MultiAgentRLAlgorithm,
    env: ParallelEnv,
    swap_channels: bool = False,
    max_steps: int | None = None,
    loop: int = 1,
    sum_scores: bool = True,
) -> float | Array:
    """The sum of the agents' mean returns, which joins `fitness`.

    Without `sum_scores` it returns an array of them, and their mean joins `fitness`.
    """
    joint = scored_env(self, env, sum_scores)
    score = super(MultiAgentRLAlgorithm, self).test(joint, swap_channels, max_steps, loop)
    return score if sum_scores else returns_by_agent(self, score)


def scored_env(
    agent: MultiAgentRLAlgorithm, env: ParallelEnv, sum_scores: bool
) -> JointEnv | JointVectorEnv:
    """`env` as a joint one. The agent is told how that aggregates returns."""
    agent.aggregate = "sum" if sum_scores else "mean"
    return joint_env(env, agent.form, Scoring(agent.aggregate))


def returns_by_agent(agent: MultiAgentRLAlgorithm, score: float) -> Array:
    parts = score.parts if isinstance(score, Score) else {}
    return np.array([parts.get(name, score) for name in agent.players])


def warn_of_blank_state(agent: MultiAgentRLAlgorithm) -> None:
    if agent.team.state_space is not None:
        warnings.warn(
            "This team's central networks have learned with `env.state()`, which only a run gives "
            "them, so they must now learn to do without. To keep it, use start_from.",
            stacklevel=3,
        )


def _check_fields(experiences: object, names: Collection[str]) -> Sequence[ByAgent[object]]:
    fields = experiences if isinstance(experiences, list | tuple) else ()
    if len(fields) != len(names) or not all(isinstance(field, Mapping) for field in fields):
        raise UsageError(f"`learn` takes ({', '.join(names)}), each a dict by agent.")
    return fields


# MADDPG, MATD3, VDN and QMIX


def maddpg_get_action(
    self: MADDPG, obs: ByAgent[object], infos: ByAgent[Info] | None = None, training: bool = True
) -> tuple[dict[AgentID, object], dict[AgentID, Array]]:
    """By agent, a batch of legal actions for the environment, and the same for a buffer.

    Those are flat, with each choice one-hot, and NaN where the agent is absent.
    """
    joint = _observed(self, obs, infos)
    return _both_forms(self.team, obs, joint, super(MADDPG, self).get_action(joint, training))


def vdn_get_action(
    self: VDN, obs: ByAgent[object], infos: ByAgent[Info] | None = None, epsilon: float = 0.0
) -> tuple[dict[AgentID, object], dict[AgentID, Array]]:
    """As MADDPG's. In training each agent draws its action, at random with the chance `epsilon`."""
    _refuse_memory(self)
    joint = _observed(self, obs, infos)
    inputs, mask = self.read_inputs(joint, None)
    ones = np.ones(len(mask))
    hp = ByRow(age=ones, eps_start=0, eps_decay=0, eps_hold=ones)
    hp.eps_end = number("epsilon", epsilon, 0, 1) * ones * self.training
    hp.temperature = self.temperature * ones * self.training
    chosen = self.explore(infer(self.learner, inputs), mask, hp, {}, self.rng)
    return _both_forms(self.team, obs, joint, chosen)


def vdn_learn(self: VDN, experiences: object) -> float:
    """One update on what MADDPG's `learn` takes. Returns the team's loss."""
    _refuse_memory(self)
    warn_of_blank_state(self)
    return super(VDN, self).learn(_joint_batch(self.team, experiences))


def _refuse_memory(agent: VDN) -> None:
    if agent.recurrent:
        raise UsageError(
            f"A recurrent {agent.algo} learns from whole stretches of episodes. Use agilerl.train "
            "or train_multi_agent_off_policy, and `act` to play."
        )


def _observed(
    agent: MultiAgentRLAlgorithm, obs: ByAgent[object], infos: ByAgent[Info] | None
) -> JointObservation[Array]:
    joint = agent.team.observe_batch(restore_marks(obs), infos)
    agent.note_limits(joint)
    return joint


def _both_forms(
    team: TeamSpec, obs: ByAgent[object], joint: JointObservation[Array], chosen: Array
) -> tuple[dict[AgentID, object], dict[AgentID, Array]]:
    actions = team.legal_actions(chosen, joint)
    acting = joint.players.acting > 0
    flat = {
        agent: np.where(acting[:, [index]], team.actions[index].flatten(actions[agent]), np.nan)
        for index, agent in enumerate(team.ids)
    }
    return for_observed(obs, actions), for_observed(obs, flat)


def maddpg_learn(self: MADDPG, experiences: object) -> dict[AgentID, tuple[float | None, float]]:
    """One update on `(obs, action, reward, next_obs, done)`, each a dict of batches by agent.

    Returns each agent's actor loss, if that was due, and its critics' loss.
    """
    warn_of_blank_state(self)
    actor_losses, critic_losses = super(MADDPG, self).learn(_joint_batch(self.team, experiences))
    pairs = zip(actor_losses or [None] * self.n_agents, critic_losses, strict=True)
    return dict(zip(self.team.ids, pairs, strict=True))


def _joint_batch(team: TeamSpec, experiences: object) -> Mapping[str, object]:
    """What DDPG's `learn` takes, from a buffer's sample or any tuple of dicts like it."""
    if isinstance(experiences, TeamSample):
        if team.state_space is None and experiences.matches(team):
            return experiences.joint
        experiences = experiences.in_order()
    obs, actions, rewards, next_obs, dones = _check_fields(experiences, ROLES)
    joint = team.observe_batch(obs)
    acted = joint.players.present  # a view, so that clearing a flag changes `joint`
    rows = len(acted)
    flat = np.full((rows, team.width), np.nan, np.float32)
    for index, (agent, entries) in enumerate(zip(team.ids, team.entries, strict=True)):
        if (given := actions.get(agent)) is not None:
            nested = isinstance(given, Mapping | tuple)
            is_flat = not nested and as_array(given).size == rows * team.widths[index]
            flat[:, entries] = (
                as_rows(given, rows) if is_flat else team.actions[index].flatten(given)
            )
        acted[:, index] *= ~is_missing(flat[:, entries])
    reward, done = (stack_agents(field, team.ids, rows) for field in (rewards, dones))
    reward, done = np.where((acted == 0) & np.isnan(reward), 0, reward), done != 0
    outcome = Players(reward, done, np.zeros_like(done), ~done)
    final = hide_nonfinite(final_observations(next_obs), dones)
    return {
        "obs": joint,
        "action": np.nan_to_num(flat),
        "reward": reward.mean(1),
        "next_obs": team.observe_batch(final, None, outcome),
        "done": done.all(1),
    }


# IPPO and MAPPO


class _ActionCall(NamedTuple):
    """One `get_action`, as PPO saw it."""

    flags: dict[str, Array]
    """The joint observation's players and limits."""
    action: object
    """As drawn, before any forced value."""
    log_prob: Array


class _ActionLog:
    """What `get_action` knew from infos and marks, which a loop's lists do not keep.

    A call is found again by the actions and the [rows, agents] log-probabilities that it returned.
    """

    def __init__(self, team: TeamSpec) -> None:
        self._team, self._count = team, 0
        self._calls: dict[bytes, _ActionCall] = {}
        self._marked: dict[int, tuple[Array, ByAgent[object]]] = {}
        """By the call's number, its log-probabilities and observations, if those mark an end."""

    def add_observations(self, obs: ByAgent[object], log_prob: Array, capacity: int) -> None:
        if _marks_ends(obs) and self._count < capacity:
            self._marked[self._count] = log_prob, obs
        self._count += 1

    def add_call(
        self, actions: ByAgent[object], log_prob: Array, call: _ActionCall, capacity: int
    ) -> None:
        self._calls[self._key(_flatten(self._team, actions, len(log_prob)), log_prob)] = call
        if len(self._calls) > capacity:
            del self._calls[next(iter(self._calls))]

    def find_observations(self, step: int, log_prob: Array) -> ByAgent[object] | None:
        logged, obs = self._marked.get(step, (np.zeros(0), None))
        return obs if np.array_equal(logged, log_prob, equal_nan=True) else None

    def find_call(self, flat: Array, log_prob: Array) -> _ActionCall | None:
        return self._calls.get(self._key(flat, log_prob))

    def _key(self, flat: Array, log_prob: Array) -> bytes:
        absent = np.repeat(np.isnan(log_prob), self._team.widths, axis=1)
        parts = np.where(absent, 0, flat), np.nan_to_num(log_prob, nan=1e30)
        return np.concatenate(parts, 1, dtype=np.float32).tobytes()


def _action_log(agent: IPPO) -> _ActionLog:
    if not isinstance(log := agent.scratch.get("team_actions"), _ActionLog):
        log = agent.scratch["team_actions"] = _ActionLog(agent.team)
    return log


def ippo_get_action(
    self: IPPO,
    obs: ByAgent[object],
    infos: ByAgent[Info] | None = None,
    hidden_state: Array | None = None,
) -> tuple[dict[AgentID, object] | Array, ...]:
    """Dicts by agent of legal actions, their log-probabilities, entropies and values.

    A log-probability is NaN where the agent is absent. A recurrent team also returns its next
    `hidden_state`.
    """
    team, obs = self.team, restore_marks(obs)
    joint = team.observe_batch(obs, infos)
    self.note_limits(joint)
    drawn, raw, entropy, value, *state = super(IPPO, self).get_action(joint, None, hidden_state)
    actions = team.legal_actions(drawn, joint)
    log_prob = np.where(joint.players.acting > 0, raw, np.nan)
    if self.training:
        log, capacity = _action_log(self), max(self.learn_step, _MIN_LOGGED_CALLS)
        log.add_observations(obs, log_prob, capacity)
        allowed, forced = joint.limits
        if not allowed.all() or forced.any() or np.isnan(log_prob).any():
            flags = {key: joint[key] for key in (PLAYERS, LIMITS)}
            call = _ActionCall(flags, map_leaves(np.copy, drawn), raw)
            log.add_call(actions, log_prob, call, capacity)
    tables = (dict(zip(team.ids, x.T.copy(), strict=True)) for x in (log_prob, entropy, value))
    return *(for_observed(obs, by_agent) for by_agent in (actions, *tables)), *state


def ippo_learn(self: IPPO, experiences: object = None) -> dict[AgentID, float]:
    """Run the epochs on PPO's tuple, of dicts by agent. Returns each agent's loss."""
    warn_of_blank_state(self)
    losses = super(IPPO, self).learn(_joint_rollout(self.team, experiences, _action_log(self)))
    self.scratch.pop("team_actions", None)
    return dict(zip(self.team.ids, losses, strict=True))


class _RolloutStep(NamedTuple):
    """One entry of each of a loop's lists."""

    obs: ByAgent[object]
    actions: ByAgent[object]
    log_probs: ByAgent[object]
    rewards: ByAgent[object]
    dones: ByAgent[object]
    values: ByAgent[object]


def _joint_rollout(team: TeamSpec, experiences: object, log: _ActionLog) -> tuple[object, ...]:
    *lists, next_obs, next_done = _check_fields(experiences, _ROLLOUT)
    lengths = {_length(entries) for by_agent in lists for entries in by_agent.values()}
    if len(lengths) != 1:
        raise UsageError(
            f"Every list needs an entry for each step, but their lengths are {sorted(lengths)}. "
            "Give None where an agent is absent."
        )
    steps = [
        _RolloutStep(*({a: _entry(x, t) for a, x in by_agent.items()} for by_agent in lists))
        for t in range(lengths.pop())
    ]
    if not steps:
        raise UsageError("There is nothing to learn from: the rollout has no steps.")
    rows = [_joint_step(team, log, time, step) for time, step in enumerate(steps)]
    if len(steps) > 1:
        warn_of_reuse(steps[0].obs, steps[1].obs)
    next_obs = hide_nonfinite(restore_marks(next_obs), next_done)
    last = _with_marks(team, next_obs, team.observe_batch(next_obs))
    done = stack_agents(next_done, team.ids, len(last[PLAYERS]))
    return *map(list, zip(*rows, strict=True)), last, done


def _joint_step(
    team: TeamSpec, log: _ActionLog, time: int, step: _RolloutStep
) -> tuple[object, ...]:
    joint = team.observe_batch(step.obs)
    rows = len(joint[PLAYERS])
    given = {a: np.nan if (x := step.log_probs.get(a)) is None else x for a in team.ids}
    returned, flat = stack_agents(given, team.ids, rows), _flatten(team, step.actions, rows)
    if call := log.find_call(flat, returned):
        joint.update(call.flags)
        action, log_prob = call.action, call.log_prob
    else:
        joint.players.present[np.isnan(returned)] = 0
        action = dict(zip(team.names, team.legal_actions(flat, joint).values(), strict=True))
        log_prob = np.nan_to_num(returned)
    reward, done, value = (
        stack_agents(x, team.ids, rows) for x in (step.rewards, step.dones, step.values)
    )
    absent = joint.players.acting == 0
    reward, value = (np.where(absent & np.isnan(x), 0, x) for x in (reward, value))
    # Agents that have no flag, since they had left, are done when all the others are.
    flagged = [step.dones.get(agent) is not None for agent in team.ids]
    if any(flagged):
        done[done[:, flagged].all(1)] = 1
    obs = _with_marks(team, log.find_observations(time, returned) or step.obs, joint)
    return obs, action, log_prob, reward, done, value


def _marks_ends(obs: ByAgent[object]) -> bool:
    return any(truncated is not None for truncated in truncations_of(obs).values())


def _with_marks(
    team: TeamSpec, obs: ByAgent[object], joint: JointObservation[Array]
) -> JointObservation[Array]:
    """`joint`, with the ends of episodes that a vector environment has marked on `obs`."""
    if not _marks_ends(obs):
        return joint
    truncated = stack_agents(truncations_of(obs), team.ids, len(joint[PLAYERS])) > 0
    final = team.observe_batch(final_observations(obs))
    return JointObservation(
        map_leaves(lambda x, last: AfterReset.of(x, last, truncated), joint, final)
    )


def _flatten(team: TeamSpec, actions: ByAgent[object], rows: int) -> Array:
    flat = np.zeros((rows, team.width), np.float32)
    for agent, converter, entries in zip(team.ids, team.actions, team.entries, strict=True):
        if actions.get(agent) is not None:
            flat[:, entries] = np.nan_to_num(converter.flatten(actions[agent]))
    return flat


def _length(steps: object) -> int:
    return len(steps if isinstance(steps, list) else next(leaves(steps)))


def _entry(steps: object, time: int) -> object:
    """From a list of steps, or from their stacked leaves."""
    return steps[time] if isinstance(steps, list) else map_leaves(lambda leaf: leaf[time], steps)
