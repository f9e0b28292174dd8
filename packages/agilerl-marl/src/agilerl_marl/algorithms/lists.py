"""From the dicts of lists that a hand-written on-policy loop keeps, to a team's joint lists."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from agilerl.plugin_api import PLAYERS, AfterReset, Players, UsageError
from agilerl_marl.envs.copies import original, point_out_reuse
from agilerl_marl.envs.joint import columns, cuts_of, reached
from agilerl_marl.envs.team import LIMITS, Team, limits_of
from agilerl_marl.envs.trees import Array, ByAgent, leaves, mapped, without_wrecks

_PARTS = ("obs", "actions", "log_probs", "rewards", "dones", "values", "next_obs", "next_done")
_FEWEST_KEPT = 10_000


class _Call(NamedTuple):
    standing: dict[str, Array]
    drawn: Any
    log_prob: Array


class Calls:
    """What `get_action` knew from infos, for which the lists have no place."""

    def __init__(self) -> None:
        self._calls: dict[bytes, _Call] = {}
        self._count = 0
        self._ends: dict[int, tuple[Array, ByAgent]] = {}
        """By the call's number, its log-probabilities and observations, if they tell of an end."""

    def add(
        self,
        team: Team,
        obs: ByAgent,
        actions: ByAgent,
        shown: Array,
        joint: Any,
        drawn: Any,
        log_prob: Array,
        rollout: int,
    ) -> None:
        if _tells_of_ends(obs) and self._count < max(rollout, _FEWEST_KEPT):
            self._ends[self._count] = shown, obs
        self._count += 1
        allowed, dictated = limits_of(joint)
        if allowed.all() and not dictated.any() and not np.isnan(shown).any():
            return
        call = _Call({k: joint[k] for k in (PLAYERS, LIMITS)}, mapped(np.copy, drawn), log_prob)
        self._calls[_key(_flat(team, actions, len(shown)), team, shown)] = call
        if len(self._calls) > max(rollout, _FEWEST_KEPT):
            del self._calls[next(iter(self._calls))]

    def find(self, team: Team, flat: Array, shown: Array) -> _Call | None:
        return self._calls.get(_key(flat, team, shown))

    def observed(self, step: int, shown: Array) -> ByAgent | None:
        """What the lists may hold only a copy of."""
        own, obs = self._ends.get(step, (np.zeros(0), None))
        return obs if np.array_equal(own, shown, equal_nan=True) else None


def joint_lists(team: Team, experiences: Any, calls: Calls) -> tuple[Any, ...]:
    shaped = isinstance(experiences, list | tuple) and len(experiences) == len(_PARTS)
    if not shaped or not all(isinstance(part, Mapping) for part in experiences):
        raise UsageError(f"`learn` takes ({', '.join(_PARTS)}), each a dict by agent.")
    lengths = {_length(own) for part in experiences[:6] for own in part.values()}
    if len(lengths) != 1:
        raise UsageError(
            f"Every list needs an entry for each step, but their lengths are {sorted(lengths)}. "
            "Give None where an agent is absent."
        )
    steps = [
        _step(
            team,
            calls,
            t,
            *({a: _at(own, t) for a, own in part.items()} for part in experiences[:6]),
        )
        for t in range(lengths.pop())
    ]
    if not steps:
        raise UsageError("There is nothing to learn from: the rollout has no steps.")
    if len(steps) > 1:
        point_out_reuse(*({a: _at(own, t) for a, own in experiences[0].items()} for t in (0, 1)))
    next_done = experiences[7]
    next_obs = without_wrecks(original(experiences[6]), next_done)
    last = _marked(team, next_obs, team.observe_batch(next_obs))
    return (
        *map(list, zip(*steps, strict=True)),
        last,
        columns(next_done, team.ids, len(last[PLAYERS])),
    )


def _step(
    team: Team, calls: Calls, time: int, obs: ByAgent, actions: ByAgent, *numbers: ByAgent
) -> Any:
    joint = team.observe_batch(obs)
    rows = len(joint[PLAYERS])
    given = {agent: numbers[0].get(agent) for agent in team.ids}
    shown = columns({a: np.nan if own is None else own for a, own in given.items()}, team.ids, rows)
    flat = _flat(team, actions, rows)
    if call := calls.find(team, flat, shown):
        joint, action, log_prob = joint | call.standing, call.drawn, call.log_prob
    else:
        Players.of(joint[PLAYERS]).present[np.isnan(shown)] = 0
        action = dict(zip(team.names, team.legal_actions(flat, joint).values(), strict=True))
        log_prob = np.nan_to_num(shown)
    reward, done, value = (columns(each, team.ids, rows) for each in numbers[1:])
    absent = Players.of(joint[PLAYERS]).acting == 0
    reward, value = (np.where(absent & np.isnan(x), 0, x) for x in (reward, value))
    # Those who have no flag, since they had left, are done when all the others are.
    flagged = [numbers[2].get(agent) is not None for agent in team.ids]
    if any(flagged):
        done[done[:, flagged].all(1)] = 1
    return (
        _marked(team, calls.observed(time, shown) or obs, joint),
        action,
        log_prob,
        reward,
        done,
        value,
    )


def _tells_of_ends(obs: ByAgent) -> bool:
    return any(cut is not None for cut in cuts_of(obs).values())


def _marked(team: Team, obs: ByAgent, joint: Any) -> Any:
    """With what a vector environment has noted on these observations about episodes' ends."""
    if not _tells_of_ends(obs):
        return joint
    truncated = columns(cuts_of(obs), team.ids, len(joint[PLAYERS])) > 0
    final = team.observe_batch(reached(obs))
    return mapped(lambda now, then: AfterReset.of(now, then, truncated), joint, final)


def _flat(team: Team, actions: ByAgent, rows: int) -> Array:
    flat = np.zeros((rows, team.width), np.float32)
    for agent, own, entries in zip(team.ids, team.actions, team.entries, strict=True):
        if actions.get(agent) is not None:
            flat[:, entries] = np.nan_to_num(own.flatten(actions[agent]))
    return flat


def _key(flat: Array, team: Team, shown: Array) -> bytes:
    absent = np.repeat(np.isnan(shown), [own.width for own in team.actions], axis=1)
    parts = np.where(absent, 0, flat), np.nan_to_num(shown, nan=1e30)
    return np.concatenate(parts, 1, dtype=np.float32).tobytes()


def _length(steps: Any) -> int:
    return len(steps if isinstance(steps, list) else next(leaves(steps)))


def _at(steps: Any, t: int) -> Any:
    """From a list of steps, or from their stacked leaves."""
    return steps[t] if isinstance(steps, list) else mapped(lambda leaf: leaf[t], steps)
