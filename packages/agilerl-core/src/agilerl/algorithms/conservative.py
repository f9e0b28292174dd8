"""How off-policy algorithms keep to the actions that a fixed dataset shows.

Nothing corrects a value that is too high for an action that is never tried, so an unguarded
learner seeks out just those. Q-learners get CQL's penalty (Kumar et al., 2020). An actor imitates
the data's actions, above all those that its critic prefers to its own (Wang et al., 2020). It does
not follow the critic's gradient, which leads out of the data.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from agilerl.algorithms import ddpg, dqn, dqn_rainbow, sac, td3
from agilerl.algorithms.continuous import NoisyBatch
from agilerl.algorithms.critics import value
from agilerl.algorithms.hyperparameter import AsTensors
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.batch import ReplayBatch
from agilerl.engine.phase import Critic, Loss, Phase

_WORSE = 0.02
"""The weight of an action that the critic does not prefer. It brings a stray actor back."""


def conservative_phases(agent: OffPolicyAlgorithm) -> tuple[Phase, ...] | None:
    """Its phases for a dataset, or None if its way of learning is not known here."""
    phases = agent.learner.phases
    if isinstance(agent, dqn.DQN):
        values: Callable[..., Tensor] = _q_values
        if isinstance(agent, dqn_rainbow.RainbowDQN):
            values = functools.partial(_expected_values, agent.count_actions())
        loss = functools.partial(_penalised, phases[0].loss, values)
        return dataclasses.replace(phases[0], loss=loss), *phases[1:]
    for i, phase in enumerate(phases):
        if phase.loss is sac.actor_loss:
            guarded = dataclasses.replace(phase, loss=_soft_imitation)
        elif isinstance(own := phase.loss, functools.partial) and own.func is ddpg.actor_loss:
            guarded = dataclasses.replace(phase, loss=functools.partial(_imitation, *own.args))
        elif phase.loss is td3.smooth_actor_loss:
            guarded = dataclasses.replace(phase, loss=functools.partial(_imitation, "critic_1"))
        else:
            continue
        return *phases[:i], guarded, *phases[i + 1 :]
    return None


def _q_values(networks: dqn.Networks, batch: ReplayBatch, hp: AsTensors) -> Tensor:
    return networks.actor(batch.obs)


def _expected_values(
    actions: int, networks: dqn.Networks, batch: ReplayBatch, hp: dqn_rainbow.Hyperparameters
) -> Tensor:
    """Above the lowest atom, which is the same for all actions."""
    logits = dqn_rainbow.logits_of(networks.actor, batch.obs, actions, None)
    low, high = dqn_rainbow.support(hp)
    return dqn_rainbow.action_values(logits) * (high - low) / (logits.shape[-1] - 1)


def _penalised(
    own: Loss,
    values: Callable[..., Tensor],
    networks: dqn.Networks,
    batch: ReplayBatch,
    hp: AsTensors,
) -> tuple[Tensor, Tensor]:
    """The error, from which priorities come, stays the algorithm's own."""
    result, q = own(networks, batch, hp), values(networks, batch, hp)
    loss, error = result if isinstance(result, tuple) else (result, result.detach().abs().sqrt())
    return loss + q.logsumexp(-1) - dqn.value_of(q, batch.action), error


def _toward_the_data(wanted: Tensor, own: Tensor, critic: Critic, batch: ReplayBatch) -> Tensor:
    with torch.no_grad():
        better = value(critic(batch.obs, batch.action)) > value(critic(batch.obs, own))
    return (_WORSE + (1 - _WORSE) * better.float()) * ((wanted - batch.action) ** 2).sum(1)


def _imitation(critic: str, networks: ddpg.Networks, batch: ReplayBatch, hp: AsTensors) -> Tensor:
    wanted = networks.actor(batch.obs)
    return _toward_the_data(wanted, wanted.clamp(-1, 1), vars(networks)[critic], batch)


def _soft_imitation(networks: sac.Networks, batch: NoisyBatch, hp: sac.Hyperparameters) -> Tensor:
    """The mean imitates. The spread around it is as small as the temperature lets it be."""
    mean, log_std = sac.gaussian(networks.actor, batch.obs)
    action, log_p = sac.squashed(mean.detach(), log_std, batch.noise[:, 1])
    spread = ((action - mean.detach().tanh()) ** 2).sum(1)
    imitation = _toward_the_data(mean.tanh(), action, networks.critic_1, batch)
    return imitation + spread + sac.entropy_loss(networks, log_p, action.shape[1], hp)
