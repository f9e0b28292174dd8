"""The built-in blocks and their padded forms, by the class names that stored data uses."""

from typing import Any

from agilerl.modules._padded import PaddedMLP
from agilerl.modules._recurrence import PaddedLSTM
from agilerl.modules.cnn import EvolvableCNN
from agilerl.modules.lstm import EvolvableLSTM
from agilerl.modules.mlp import EvolvableMLP

BLOCKS: dict[str, type[Any]] = {
    kind.__name__: kind for kind in (EvolvableCNN, EvolvableLSTM, EvolvableMLP)
}
PADDINGS: dict[str, type[Any]] = {"EvolvableLSTM": PaddedLSTM, "EvolvableMLP": PaddedMLP}
