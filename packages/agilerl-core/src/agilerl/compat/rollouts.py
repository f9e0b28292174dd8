"""Rollouts for hand-written on-policy loops: collected here, or kept by the loop as lists."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack, cast

import numpy as np
import torch
from gymnasium import spaces

from agilerl.algorithms.on_policy import Decision, OnPolicyAlgorithm
from agilerl.compat.final_obs import AfterReset
from agilerl.data.normalizer import RewardGuard
from agilerl.data.rollout import Rollout
from agilerl.engine.inference import infer, member_by_member
from agilerl.engine.learner import Tensors
from agilerl.envs.spaces import Array, Space, flatten, nest, vector_value
from agilerl.envs.vectorize import OPEN_EPISODES
from agilerl.envs.wrappers import warn_bypassed
from agilerl.errors import UsageError, integer, refuse_unknown
from agilerl.training.evaluation import adopt_statistics, vec_env_for
from agilerl.training.on_policy import RolloutSource

_PARTS = ("obs", "actions", "log_probs", "rewards", "dones", "values", "next_obs", "next_done")


class ActionCall(NamedTuple):
    """One call of `get_action`. A loop's lists do not hold its mask and state."""

    action: Array
    log_prob: Array
    mask: Array
    state: Array


def action_calls(agent: OnPolicyAlgorithm) -> deque[ActionCall]:
    return cast(deque[ActionCall], agent.scratch.setdefault("calls", deque()))


def take_rollout(agent: OnPolicyAlgorithm, experiences: Sequence[object] | None) -> Rollout:
    """The rollout for `learn`, which the agent then forgets."""
    collected = agent.scratch.get("rollout")
    rollout = collected if experiences is None else listed_rollout(agent, experiences)
    if not isinstance(rollout, Rollout):
        raise UsageError("There is nothing to learn from. Call `collect_rollouts` first.")
    agent.scratch["rollout"] = None
    action_calls(agent).clear()
    return rollout


def listed_rollout(agent: OnPolicyAlgorithm, experiences: Sequence[Any]) -> Rollout:
    if not isinstance(experiences, list | tuple) or len(experiences) != len(_PARTS):
        raise UsageError(f"`learn` takes nothing, or ({', '.join(_PARTS)}).")
    obs, actions, log_probs, rewards, dones, values, next_obs, next_done = experiences
    if not len(rewards):
        raise UsageError("There is nothing to learn from: the rollout has no steps.")
    reward = _numbers(rewards).reshape(len(rewards), -1, *agent.reward_shape)
    shape = reward.shape[:2]

    def column(name: str, given: Array) -> Array:
        if len(given) != math.prod(shape):
            raise UsageError(f"There are {math.prod(shape)} rewards, but {len(given)} {name}.")
        return given.reshape(*shape, *given.shape[1:])

    def scalars(name: str, given: Iterable[object]) -> Array:
        return column(name, _numbers(given).reshape(-1, *agent.reward_shape))

    steps = [agent.encoding.batch(step) for step in _by_step(obs, agent.observation_space)]
    fields = {
        f"obs{path}": column("obs", torch.cat([step[path] for step in steps]).cpu().numpy())
        for path in steps[0]
    }
    flat = [agent.distribution.from_env(step) for step in _by_step(actions, agent.action_space)]
    fields["action"] = column("actions", np.concatenate(flat))
    fields["log_prob"] = scalars("log_probs", log_probs).astype(np.float32)
    before = scalars("dones", dones) != 0
    ended = np.concatenate([before[1:], _numbers([next_done]).reshape(before[:1].shape) != 0])

    mask = np.ones_like(agent.read_inputs(next_obs, None)[1])
    calls = list(_matching_calls(action_calls(agent), fields))
    if mask.size:
        fields["mask"] = np.stack([mask if call is None else call.mask for call in calls])
    if agent.recurrent:
        if None in calls:
            raise UsageError(
                "A recurrent agent learns only from its own latest `get_action` calls."
            )
        fields["state"] = np.stack([call.state for call in calls if call])
        fields["starts"] = before.reshape(*shape, -1).all(2)

    def value_of(reached: object, step: int) -> Array:
        """The value of what a step led to, with the recurrent state that it left."""
        state = agent.get_initial_hidden_state(shape[1])
        if agent.recurrent:
            seen = {f"obs{path}": fields[f"obs{path}"][step] for path in steps[0]}
            state = _decision(agent, seen, mask, fields["state"][step]).state
        mean, deviation = agent.value_scale()
        return (
            mean
            + deviation * _decision(agent, agent.read_inputs(reached, None)[0], mask, state).value
        )

    final, stops = np.zeros(reward.shape), ended.copy()
    final[-1], stops[-1] = np.where(ended[-1], 0, value_of(next_obs, -1)), True
    # The lists cannot tell a truncation from a termination, but `make_vect_envs`'s arrays can.
    for step, after in enumerate([*obs[1:], next_obs] if isinstance(obs, list) else ()):
        leaves = flatten(after)
        if (cut := getattr(next(iter(leaves.values())), "truncated", None)) is not None:
            reached = nest({path: _led_to(leaf) for path, leaf in leaves.items()})
            final[step] = np.where(cut, value_of(reached, step), final[step])
            stops[step] |= cut
    value = scalars("values", values)
    return Rollout(fields, np.zeros(shape, np.int64), reward, value, stops, final)


def _led_to(leaf: AfterReset) -> Array | None:
    return leaf.reached if (reached := leaf.led_to(leaf)) is None else reached


def _decision(
    agent: OnPolicyAlgorithm, inputs: Mapping[str, Array] | Tensors, mask: Array, state: Array
) -> Decision:
    return agent.decision(infer(agent.learner, {**inputs, **agent.policy_inputs(mask, state)}))


def _numbers(given: Iterable[object]) -> Array:
    parts = (step.detach().cpu() if isinstance(step, torch.Tensor) else step for step in given)
    return np.concatenate([np.ravel(np.asarray(part)) for part in parts]).astype(np.float64)


def _by_step(given: Any, space: Space) -> list[object]:
    """Entries for each step, from a list of them or from their stacked leaves."""
    if isinstance(given, Mapping) and isinstance(space, spaces.Dict):
        parts = {key: _by_step(part, space[key]) for key, part in given.items()}
        return [dict(zip(parts, step, strict=True)) for step in zip(*parts.values(), strict=True)]
    if isinstance(given, tuple) and isinstance(space, spaces.Tuple):
        return list(zip(*map(_by_step, given, space), strict=True))
    return list(given)


def _matching_calls(
    remembered: Sequence[ActionCall], fields: dict[str, Array]
) -> Iterable[ActionCall | None]:
    """For each step, the next remembered call that gave its actions and log-probabilities."""
    calls, start = list(remembered), 0
    for action, log_prob in zip(fields["action"], fields["log_prob"], strict=True):
        for index in range(start, len(calls)):
            call = calls[index]
            if np.array_equal(call.log_prob, log_prob) and np.array_equal(call.action, action):
                start = index + 1
                yield call
                break
        else:
            yield None


class _Position(TypedDict, total=False):
    """Where the last call of `collect_rollouts` left the episodes. None starts new ones."""

    last_obs: object
    last_done: Array | None
    last_scores: Array | None
    last_info: Mapping[str, object] | None


_LAST_OBS = "_agilerl_last_obs"


def collect_rollouts(
    agent: OnPolicyAlgorithm, env: object, n_steps: int | None = None, **last: Unpack[_Position]
) -> list[float] | tuple[list[float], object, Array, Array, dict[str, Array]]:
    """Collect `learn_step` transitions, or `n_steps` in each sub-environment, for `agent.learn()`.

    Returns the scores of the episodes that ended. The others go on in the next call, unless `test`
    or a training loop has used the environment meanwhile. Do not step or reset it yourself.

    Given any of the `last_*` keywords, it adds those scores to the agent's, and also returns the
    keywords' values for the next call. Episodes then go on only if `last_obs` is that value.
    """
    refuse_unknown("keyword of collect_rollouts", last, _Position.__annotations__)
    if not isinstance(agent, OnPolicyAlgorithm):
        raise UsageError(f"Rollouts are for on-policy agents such as PPO, not {agent!r}.")
    if not agent.use_rollout_buffer:
        raise UsageError("This agent has use_rollout_buffer=False. Pass your lists to `learn`.")
    held = getattr(env, "__dict__", {})
    source = held.get(OPEN_EPISODES)
    if source is None or (last and last.get("last_obs") is not held.get(_LAST_OBS, ...)):
        source = RolloutSource(vec_env_for(agent, env), agent.rng, RewardGuard())
        warn_bypassed(source.envs.bypassed)
    envs = source.envs
    adopt_statistics(agent, envs)
    envs.check_fits(agent.observation_space, agent.action_space)
    if source.rng is not agent.rng:  # another agent played last
        source.clear_states()
    vars(env)[OPEN_EPISODES], source.rng = source, agent.rng
    steps = agent.learn_step if n_steps is None else integer("n_steps", n_steps) * envs.num_envs
    source.begin([agent])
    agent.scratch["rollout"] = source.collect(member_by_member([agent.learner]), np.array([steps]))
    agent.note_masks(envs.masked)
    scores = source.finished_returns()[0]
    if not last:
        return scores
    agent.scores += scores
    state = source.collector.state_dict()
    held[_LAST_OBS] = obs = vector_value(envs.observation_space, envs.obs.copy())
    info = {} if envs.mask.all() else {"action_mask": envs.mask.astype(np.int8)}
    return scores, obs, state["state_owners"] < 0, state["returns"], info


collect_rollouts_recurrent = collect_rollouts
