"""The built-in blocks and their padded forms, by the class names that stored data uses."""

from typing import Any

from agilerl.modules.cnn import EvolvableCNN
from agilerl.modules.converted import MakeEvolvable
from agilerl.modules.lstm import EvolvableLSTM
from agilerl.modules.mlp import EvolvableMLP
from agilerl.modules.multi_input import EvolvableMultiInput, PaddedMultiInput
from agilerl.modules.padded import PaddedMLP
from agilerl.modules.padded_cnn import PaddedCNN
from agilerl.modules.padded_towers import PaddedResNet, PaddedSimBa
from agilerl.modules.recurrence import PaddedLSTM
from agilerl.modules.resnet import EvolvableResNet
from agilerl.modules.simba import EvolvableSimBa

_KINDS: dict[type[Any], type[Any]] = {
    EvolvableCNN: PaddedCNN,
    EvolvableLSTM: PaddedLSTM,
    EvolvableMLP: PaddedMLP,
    EvolvableMultiInput: PaddedMultiInput,
    EvolvableResNet: PaddedResNet,
    EvolvableSimBa: PaddedSimBa,
    MakeEvolvable: PaddedMLP,
}
BLOCKS = {block.__name__: block for block in _KINDS}
PADDINGS = {block.__name__: padding for block, padding in _KINDS.items()}
