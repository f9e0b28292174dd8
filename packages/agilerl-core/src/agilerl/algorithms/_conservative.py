"""How off-policy algorithms keep to the actions that a fixed dataset shows.

Nothing corrects a value that is too high for an action that is never tried, so an unguarded
learner seeks out just those. Q-learners get CQL's penalty (Kumar et al., 2020). An actor imitates
the data's actions, above all those that its critic prefers to its own (Wang et al., 2020). It does
not follow the critic's gradient, which leads out of the data.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from agilerl.algorithms import ddpg, dqn_rainbow, sac
from agilerl.algorithms.core._off_policy import OffPolicyAlgorithm
from agilerl.algorithms.dqn import DQN, _value_of
from agilerl.engine._learner import Phase

_WORSE = 0.02
"""The weight of an action that the critic does not prefer. It brings a stray actor back."""

_Fields = SimpleNamespace
_Values = Callable[[_Fields, _Fields, _Fields], Tensor]


def conservative_phases(agent: OffPolicyAlgorithm) -> tuple[Phase, ...] | None:
    """Its phases for a dataset, or None if its way of learning is not known here."""
    phases = agent._learner.phases
    if isinstance(agent, DQN):
        values: _Values = _plain_values
        if isinstance(agent, dqn_rainbow.RainbowDQN):
            values = functools.partial(_expected_values, agent._count_actions())
        loss = functools.partial(_penalised, phases[0].loss, values)
        return dataclasses.replace(phases[0], loss=loss), *phases[1:]
    for place, phase in enumerate(phases):
        if phase.loss is sac._actor_loss:
            guarded = dataclasses.replace(phase, loss=_soft_imitation)
        elif isinstance(own := phase.loss, functools.partial) and own.func is ddpg._actor_loss:
            guarded = dataclasses.replace(phase, loss=functools.partial(_imitation, *own.args))
        else:
            continue
        return *phases[:place], guarded, *phases[place + 1 :]
    return None


def _plain_values(networks: _Fields, batch: _Fields, hp: _Fields) -> Tensor:
    return networks.actor(batch.obs)


def _expected_values(actions: int, networks: _Fields, batch: _Fields, hp: _Fields) -> Tensor:
    """Above the lowest atom, which is the same for all actions."""
    logits = dqn_rainbow._logits(networks.actor, batch.obs, actions, None)
    low, high = dqn_rainbow._support(hp)
    return dqn_rainbow._mean_atom(logits) * (high - low) / (logits.shape[-1] - 1)


def _penalised(
    own: Callable[[_Fields, _Fields, _Fields], Tensor | tuple[Tensor, Tensor]],
    values: _Values,
    networks: _Fields,
    batch: _Fields,
    hp: _Fields,
) -> tuple[Tensor, Tensor]:
    """The error, from which priorities come, stays the algorithm's own."""
    result, q = own(networks, batch, hp), values(networks, batch, hp)
    loss, error = result if isinstance(result, tuple) else (result, result.detach().abs().sqrt())
    return loss + q.logsumexp(-1) - _value_of(q, batch.action), error


def _toward_the_data(
    wanted: Tensor, own: Tensor, critic: Callable[..., Tensor], batch: _Fields
) -> Tensor:
    with torch.no_grad():
        better = critic(batch.obs, batch.action) > critic(batch.obs, own)
    return (_WORSE + (1 - _WORSE) * better[:, 0].float()) * ((wanted - batch.action) ** 2).sum(1)


def _imitation(critic: str, networks: _Fields, batch: _Fields, hp: _Fields) -> Tensor:
    wanted = networks.actor(batch.obs)
    return _toward_the_data(wanted, wanted.clamp(-1, 1), getattr(networks, critic), batch)


def _soft_imitation(networks: _Fields, batch: _Fields, hp: _Fields) -> Tensor:
    """The mean imitates. The spread around it is as small as the temperature lets it be."""
    mean, log_std = sac._gaussian(networks.actor, batch.obs)
    action, log_p = sac._squashed(mean.detach(), log_std, batch.noise[:, 1])
    spread = ((action - mean.detach().tanh()) ** 2).sum(1)
    imitation = _toward_the_data(mean.tanh(), action, networks.critic_1, batch)
    return imitation + spread + sac._tempered(networks, log_p, action.shape[1], hp)
