"""Conservative Q-learning (Kumar et al., 2020), for learning from a fixed dataset.

It is DQN with a penalty on the values of actions that the data does not show.
"""

from __future__ import annotations

from torch import Tensor

from agilerl.algorithms.dqn import DQN, Networks, td_target, value_of
from agilerl.algorithms.dqn import Hyperparameters as DQNHyperparameters
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.batch import ReplayBatch
from agilerl.engine.phase import Phase
from agilerl.hpo.ranges import RLParameter

__all__ = ["CQL", "CQN"]


def conservative_loss(networks: Networks, batch: ReplayBatch, hp: Hyperparameters) -> Tensor:
    q = networks.actor(batch.obs)  # [batch, actions]
    taken = value_of(q, batch.action)
    penalty = q.logsumexp(-1) - taken
    return (taken - td_target(networks, batch, hp)) ** 2 + hp.cql_alpha * penalty


class CQN(DQN):
    """Conservative Q-learning for a Discrete action space."""

    algo = "CQN"
    phases = (Phase("loss", trains=("actor",), loss=conservative_loss, targets=("actor",)),)
    meant_for_datasets = True

    cql_alpha = Hyperparameter(
        1.0, "The weight of the penalty. 0 is DQN.", low=0, search=RLParameter(0.1, 10, 0.5, 2)
    )


class Hyperparameters(DQNHyperparameters, CQN):
    """As the loss reads them."""


CQL = CQN
