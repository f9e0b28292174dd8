"""Conservative Q-learning (Kumar et al., 2020), for learning from a fixed dataset.

It is DQN with a penalty on the values of actions that the data does not show.
"""

from typing import Any

from torch import Tensor

from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core.registry import RLParameter
from agilerl.algorithms.dqn import DQN, _target, _value_of
from agilerl.engine._learner import Phase

__all__ = ["CQL", "CQN"]


def _conservative_loss(networks: Any, batch: Any, hp: Any) -> Tensor:
    q = networks.actor(batch.obs)  # [batch, actions]
    taken = _value_of(q, batch.action)
    penalty = q.logsumexp(-1) - taken
    return (taken - _target(networks, batch, hp)) ** 2 + hp.cql_alpha * penalty


class CQN(DQN):
    """Conservative Q-learning for a Discrete action space."""

    algo = "CQN"
    phases = (Phase("loss", trains=("actor",), loss=_conservative_loss, targets=("actor",)),)
    _meant_for_datasets = True

    cql_alpha = Hyperparameter(
        1.0, "The weight of the penalty. 0 is DQN.", low=0, search=RLParameter(0.1, 10, 0.5, 2)
    )


CQL = CQN
