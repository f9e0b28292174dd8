"""A rollout from the lists that a hand-written on-policy loop keeps."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from agilerl._errors import UsageError
from agilerl.components._rollout import Array, Rollout
from agilerl.engine._acting import infer
from agilerl.envs._after_reset import AfterReset
from agilerl.envs._nested import flatten, nest

_PARTS = ("obs", "actions", "log_probs", "rewards", "dones", "values", "next_obs", "next_done")


class Asked(NamedTuple):
    """One call of `get_action`. The lists have no place for its mask and state."""

    action: Array
    log_prob: Array
    mask: Array
    state: Array


def listed_rollout(agent: Any, experiences: Sequence[Any]) -> Rollout:
    if not isinstance(experiences, list | tuple) or len(experiences) != len(_PARTS):
        raise UsageError(f"`learn` takes nothing, or ({', '.join(_PARTS)}).")
    obs, actions, log_probs, rewards, dones, values, next_obs, next_done = experiences
    if not len(rewards):
        raise UsageError("There is nothing to learn from: the rollout has no steps.")
    reward = _numbers(rewards).reshape(len(rewards), -1, *agent._by_player)
    shape = reward.shape[:2]

    def column(name: str, given: Array) -> Array:
        if len(given) != math.prod(shape):
            raise UsageError(f"There are {math.prod(shape)} rewards, but {len(given)} {name}.")
        return given.reshape(*shape, *given.shape[1:])

    def scalars(name: str, given: Any) -> Array:
        return column(name, _numbers(given).reshape(-1, *agent._by_player))

    steps = [agent._encoding.batch(each) for each in _by_step(obs, agent.observation_space)]
    fields = {
        f"obs{path}": column("obs", torch.cat([step[path] for step in steps]).cpu().numpy())
        for path in steps[0]
    }
    flat = [agent._distribution.from_env(each) for each in _by_step(actions, agent.action_space)]
    fields["action"] = column("actions", np.concatenate(flat))
    fields["log_prob"] = scalars("log_probs", log_probs).astype(np.float32)
    before = scalars("dones", dones) != 0
    ended = np.concatenate([before[1:], _numbers([next_done]).reshape(before[:1].shape) != 0])

    mask = np.ones_like(agent._inputs(next_obs, None)[1])
    calls = list(_matching(agent._asked, fields))
    if mask.size:
        fields["mask"] = np.stack([mask if call is None else call.mask for call in calls])
    if agent.recurrent:
        if None in calls:
            raise UsageError(
                "A recurrent agent learns only from its own latest `get_action` calls."
            )
        fields["state"] = np.stack([call.state for call in calls if call])
        fields["starts"] = before.reshape(*shape, -1).all(2)

    def worth(reached: Any, step: int) -> Array:
        """The value of what a step led to, with the memory that it left."""
        state = agent.get_initial_hidden_state(shape[1])
        if agent.recurrent:
            own = {f"obs{path}": fields[f"obs{path}"][step] for path in steps[0]}
            state = _decision(agent, own, mask, fields["state"][step]).state
        mean, deviation = agent._value_scale()
        return (
            mean + deviation * _decision(agent, agent._inputs(reached, None)[0], mask, state).value
        )

    final, stops = np.zeros(reward.shape), ended.copy()
    final[-1], stops[-1] = np.where(ended[-1], 0, worth(next_obs, -1)), True
    # The lists cannot tell a truncation from a termination, but `make_vect_envs`'s arrays can.
    for step, after in enumerate([*obs[1:], next_obs] if isinstance(obs, list) else ()):
        leaves = flatten(after)
        if (cut := getattr(next(iter(leaves.values())), "truncated", None)) is not None:
            reached = nest({path: _led_to(leaf) for path, leaf in leaves.items()})
            final[step] = np.where(cut, worth(reached, step), final[step])
            stops[step] |= cut
    value = scalars("values", values)
    return Rollout(fields, np.zeros(shape, np.int64), reward, value, stops, final)


def _led_to(leaf: AfterReset) -> Array | None:
    return leaf.reached if (own := leaf.led_to(leaf)) is None else own


def _decision(agent: Any, inputs: Any, mask: Array, state: Array) -> Any:
    return agent._decision(infer(agent._learner, inputs | agent._extras(mask, state)))


def _numbers(given: Any) -> Array:
    parts = (each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in given)
    return np.concatenate([np.ravel(np.asarray(part)) for part in parts]).astype(np.float64)


def _by_step(given: Any, space: spaces.Space[Any]) -> list[Any]:
    """Entries for each step, from a list of them or from their stacked leaves."""
    if isinstance(given, dict):
        parts = {key: _by_step(part, space[key]) for key, part in given.items()}  # type: ignore[index]
        return [dict(zip(parts, step, strict=True)) for step in zip(*parts.values(), strict=True)]
    if isinstance(given, tuple) and isinstance(space, spaces.Tuple):
        return list(zip(*map(_by_step, given, space), strict=True))
    return list(given)


def _matching(asked: Sequence[Asked], fields: dict[str, Array]) -> Iterable[Asked | None]:
    """For each step, the next remembered call that gave its actions and log-probabilities."""
    calls, start = list(asked), 0
    for action, log_prob in zip(fields["action"], fields["log_prob"], strict=True):
        for place in range(start, len(calls)):
            call = calls[place]
            if np.array_equal(call.log_prob, log_prob) and np.array_equal(call.action, action):
                start = place + 1
                yield call
                break
        else:
            yield None
