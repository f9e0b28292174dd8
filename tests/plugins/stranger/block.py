import numpy as np

from agilerl.modules import EvolvableModule
from agilerl.modules.base import mutation
from agilerl.modules.layers import Dense


class Gated(EvolvableModule):
    padded_sizes = ("width",)

    def __init__(self, num_inputs, num_outputs, width=25):
        super().__init__()
        self.sizes, self.width = {"num_inputs": num_inputs, "num_outputs": num_outputs}, width
        self.value, self.gate = Dense(num_inputs, width), Dense(num_inputs, width)
        self.output = Dense(width, num_outputs)

    @property
    def init_dict(self):
        return self.sizes | {"width": self.width}

    def forward(self, x):
        return self.output(self.value(x) * self.gate(x).sigmoid()).relu()

    @mutation("node")
    def add_node(self, seed=0):
        if self.width == 32:
            return None
        rng = np.random.default_rng(seed)
        self.value.add_outputs(1, rng)
        self.gate.add_outputs(1, rng)
        self.output.add_inputs(1)
        self.width += 1
        return {"seed": seed}
