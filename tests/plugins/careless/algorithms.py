# ruff: noqa: NPY002
import time

import numpy as np
import torch

from agilerl.algorithms import DQN
from agilerl.plugin_api import Phase
from stranger.algorithm import Sarsa, loss

STEPS = 0


def learning_by(function):
    return (Phase("loss", ("actor",), function),)


class Misfiled(Sarsa):
    algo = "Misfiled"


class FlatTargets(Sarsa):
    algo = "FlatTargets"

    def targets(self, rollout, hp):
        return {"target": rollout.reward.ravel()}


# They ignore the seed.


class NumpyExplorer(DQN):
    algo = "NumpyExplorer"

    def explore(self, output, mask, hp, memory, rng):
        return self.choose(output + np.random.normal(size=output.shape), mask)


class TorchExplorer(Sarsa):
    algo = "TorchExplorer"

    def explore(self, output, mask, hp, memory, rng):
        drawn = torch.distributions.Categorical(logits=torch.from_numpy(output)).sample()
        return drawn.numpy() + self.first_action


class UnseededExplorer(Sarsa):
    algo = "UnseededExplorer"

    def explore(self, output, mask, hp, memory, rng):
        return super().explore(output, mask, hp, memory, np.random.default_rng())


class FixedGenerator(Sarsa):
    algo = "FixedGenerator"

    def __init__(self, *spaces, **options):
        super().__init__(*spaces, **options)
        self.noise = np.random.default_rng(42)

    def explore(self, output, mask, hp, memory, rng):
        return super().explore(output, mask, hp, memory, self.noise)


class LateInit(Sarsa):
    algo = "LateInit"

    def __init__(self, *spaces, **options):
        super().__init__(*spaces, **options)
        torch.nn.init.orthogonal_(next(self.actor.parameters()))


class UnseededInit(DQN):
    algo = "UnseededInit"

    def build_networks(self):
        layer = torch.nn.Linear(3, 3)
        layer.bias.data += torch.from_numpy(np.random.default_rng().normal(size=3))
        return {"actor": layer}


class FixedInit(DQN):
    algo = "FixedInit"

    def build_networks(self):
        torch.manual_seed(0)
        return {"actor": torch.nn.Linear(3, 3)}


class NoisyLoss(Sarsa):
    algo = "NoisyLoss"
    phases = learning_by(lambda *given: loss(*given) * np.random.uniform(0.5, 2))


# They lose state.


class Counting(Sarsa):
    """The count changes nothing until long after a check's run has ended."""

    algo = "Counting"
    calls = 0

    def explore(self, output, mask, hp, memory, rng):
        self.calls += 1
        return super().explore(output * (self.calls < 10**5), mask, hp, memory, rng)


class GlobalCounting(DQN):
    algo = "GlobalCounting"

    def explore(self, output, mask, hp, memory, rng):
        global STEPS
        STEPS += 1
        return self.choose(output + rng.normal(size=output.shape) * 10 / STEPS, mask)


class Centring(Sarsa):
    algo = "Centring"

    def __init__(self, *spaces, **options):
        super().__init__(*spaces, **options)
        self.mean_reward = torch.zeros(())

    def targets(self, rollout, hp):
        self.mean_reward = 0.9 * self.mean_reward + 0.1 * rollout.reward.mean()
        return {"target": super().targets(rollout, hp)["target"] - float(self.mean_reward)}


class Mended(Centring):
    """It saves what matters, and its other attributes are only for looking at."""

    algo = "Mended"

    def __init__(self, *spaces, **options):
        super().__init__(*spaces, **options)
        self.created = time.time()

    def targets(self, rollout, hp):
        self.last_reward = rollout.reward.mean()
        return super().targets(rollout, hp)

    def state_dict(self):
        return super().state_dict() | {"mean_reward": self.mean_reward.clone()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.mean_reward = state["mean_reward"].clone()


# They do not learn.


class Ascending(Sarsa):
    algo = "Ascending"
    phases = learning_by(lambda *given: -loss(*given))


class Costs(Sarsa):
    algo = "Costs"

    def targets(self, rollout, hp):
        return {"target": -rollout.reward}


class Detached(Sarsa):
    algo = "Detached"
    phases = learning_by(lambda *given: loss(*given).detach())


def only_the_target(networks, batch, hp):
    value = networks.actor(batch.obs).detach().gather(1, batch.action[:, None])[:, 0]
    later = networks.actor_target(batch.next_obs.requires_grad_()).amax(1)
    return (value - batch.reward - batch.discount * later) ** 2


class WrongTermDetached(DQN):
    algo = "WrongTermDetached"
    phases = (Phase("loss", ("actor",), only_the_target, targets=("actor",)),)
