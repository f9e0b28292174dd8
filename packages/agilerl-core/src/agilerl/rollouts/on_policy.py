"""Rollouts for hand-written loops."""

from typing import Any

import numpy as np

from agilerl._errors import UsageError, integer
from agilerl.algorithms.core._on_policy import OnPolicyAlgorithm
from agilerl.components._reward_guard import RewardGuard
from agilerl.engine._acting import member_by_member
from agilerl.envs._given import OPEN_EPISODES
from agilerl.envs._statistics import say_what_is_left_out
from agilerl.rollouts._gatherer import Gatherer

__all__ = ["collect_rollouts", "collect_rollouts_recurrent"]


def collect_rollouts(agent: OnPolicyAlgorithm, env: Any, n_steps: int | None = None) -> list[float]:
    """Gather `learn_step` transitions, or `n_steps` in each sub-environment, for `agent.learn()`.

    Returns the scores of the episodes that ended. The others go on in the next call, unless `test`
    or a training loop has used the environment meanwhile. Do not step or reset it yourself.
    """
    if not isinstance(agent, OnPolicyAlgorithm):
        raise UsageError(f"Rollouts are for on-policy agents such as PPO, not {agent!r}.")
    gatherer = getattr(env, "__dict__", {}).get(OPEN_EPISODES)
    if gatherer is None:
        gatherer = Gatherer(agent._lanes_for(env), agent.rng, RewardGuard())
        say_what_is_left_out(gatherer.lanes.traits.left_out)
    agent._learn_from(gatherer.lanes)
    gatherer.lanes.check_fits(agent.observation_space, agent.action_space)
    if gatherer.rng is not agent.rng:  # another agent has played last
        gatherer.clear_memories()
    vars(env)[OPEN_EPISODES], gatherer.rng = gatherer, agent.rng
    steps = (
        agent.learn_step if n_steps is None else integer("n_steps", n_steps) * gatherer.lanes.count
    )
    gatherer.begin([agent])
    agent._rollout = gatherer.gather(member_by_member([agent._learner]), np.array([steps]))
    agent._note_masks(gatherer.lanes.restricted)
    return gatherer.finished[0]


collect_rollouts_recurrent = collect_rollouts
