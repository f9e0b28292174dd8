import numpy as np
import torch

from agilerl.modules.base import mutation
from stranger.block import Gated


class UnseededWeights(Gated):
    def __init__(self, num_inputs, num_outputs, width=25):
        super().__init__(num_inputs, num_outputs, width)
        self.gate.bias.data += torch.from_numpy(np.random.default_rng().normal(size=width))


class FixedWeights(Gated):
    def __init__(self, num_inputs, num_outputs, width=25):
        torch.manual_seed(0)
        super().__init__(num_inputs, num_outputs, width)


class GlobalGrowth(Gated):
    @mutation("node")
    def add_node(self, seed=0):
        return super().add_node(int(torch.randint(2**31, ()))) and {}


class ForgetsItsSeed(Gated):
    @mutation("node")
    def add_node(self, seed=0):
        return super().add_node(seed) and {}


class StaleInitDict(Gated):
    @property
    def init_dict(self):
        return self.sizes


class RunningMean(Gated):
    mean = 0

    def forward(self, x):
        if self.training:
            self.mean = 0.99 * self.mean + 0.01 * x.detach().mean(0)
        return super().forward(x - self.mean)


class DetachedGate(Gated):
    def forward(self, x):
        return self.output(self.value(x) * self.gate(x).detach().sigmoid()).relu()


class Branching(Gated):
    def forward(self, x):
        return super().forward(x / 10 if x.abs().max() > 10 else x)
