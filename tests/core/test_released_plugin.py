"""An algorithm written as the manual of the first release has it: untyped, and asking `hasattr`."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from agilerl.algorithms import DQN
from agilerl.algorithms.core.registry import RLParameter
from agilerl.plugin_api import Hyperparameter, Phase


def loss(networks, batch, hp):
    after = networks.actor_target(batch.next_obs)
    if hasattr(batch, "next_action_mask"):
        after = torch.where(batch.next_action_mask.bool(), after, -1e9)
    target = batch.reward + hp.bonus + batch.discount * after.amax(1)
    return (networks.actor(batch.obs)[:, 0] - target) ** 2


class Released(DQN):
    phases = (Phase("loss", ("actor",), loss, "lr", None, ("actor",)),)
    bonus = Hyperparameter(1.0, "Added to each reward.", search=RLParameter(0.5, 2))


@pytest.mark.parametrize(("more", "target"), [({}, 7), ({"next_action_mask": [[1, 0]]}, 3)])
def test_a_mask_is_in_the_batch_only_if_there_is_one(more, target):
    actor = torch.nn.Linear(1, 2)
    actor.bias.data = torch.tensor([0.0, 8.0])
    agent = Released(spaces.Box(0, 1, (1,)), spaces.Discrete(2), actor_network=actor, gamma=0.5)
    step = {"obs": [[0.0]], "action": [0], "reward": [2.0], "next_obs": [[0.0]], "done": [0]}
    assert agent.learn({k: np.array(v) for k, v in (step | more).items()}) == target**2
