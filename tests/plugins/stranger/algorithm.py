"""Expected Sarsa on rollouts, with n-step returns to the rollout's end and sticky exploration."""

import numpy as np
from gymnasium import spaces

from agilerl.plugin_api import Hyperparameter, Phase, RLParameter, RolloutAlgorithm, UsageError


def loss(networks, batch, hp):
    return (networks.actor(batch.obs).gather(1, batch.action[:, None])[:, 0] - batch.target) ** 2


class Sarsa(RolloutAlgorithm):
    algo = "Sarsa"
    phases = (Phase("loss", ("actor",), loss, clip="max_grad_norm"),)

    update_epochs = RolloutAlgorithm.update_epochs.with_default(3)
    batch_size = RolloutAlgorithm.batch_size.with_default(32)
    lr = Hyperparameter(3e-3, "Adam's step size.", above=0, search=RLParameter(1e-3, 1e-2))
    max_grad_norm = Hyperparameter(10.0, "The largest norm of the gradient.", above=0)
    random_steps = Hyperparameter(500, "Those over which exploration falls.", low=1)
    epsilon = Hyperparameter(0.2, "The lasting chance of a random action.", low=0, high=1)

    def default_network(self):
        return {"encoder_config": {"output_layernorm": True}, "head_config": {"activation": "Tanh"}}

    def build_networks(self):
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(f"Sarsa needs a Discrete action space, not {self.action_space}.")
        return {"actor": self.make_actor(int(self.action_space.n))}

    def annealed(self):
        return super().annealed() | {"epsilon": self.epsilon * (1 - self.progress / 2)}

    def choose(self, output, mask):
        return np.where(mask, np.nan_to_num(output), -np.inf).argmax(1) + self.first_action

    def explore(self, output, mask, hp, memory, rng):
        """A random action makes it likelier that the episode's next one is random too."""
        chance = np.maximum(hp.epsilon * (1 - self.progress / 2), 1 - hp.steps / hp.random_steps)
        memory["random"] = rng.random(len(output)) < chance + 0.5 * memory.get("random", 0)
        values = np.where(memory["random"][:, None], rng.random(output.shape), output)
        return self.choose(values, mask)

    def state_values(self, output, mask):
        return (output * mask).sum(1) / np.maximum(mask.sum(1), 1)

    def targets(self, rollout, hp):
        target, later = np.zeros(rollout.reward.shape), 0
        for step in reversed(range(len(target))):
            later = np.where(rollout.stops[step], rollout.next_value[step], later)
            target[step] = later = rollout.reward[step] + hp.gamma[step] * later
        return {"target": target}
