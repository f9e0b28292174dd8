"""`agilerl.typing`: the names with which scripts annotate their code."""

import enum
from collections.abc import Mapping

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from agilerl.protocols import Algorithm

ArrayOrTensor = np.ndarray | torch.Tensor
ArrayDict = dict[str, np.ndarray]
StandardTensorDict = dict[str, torch.Tensor]
NumpyObsType = np.ndarray | ArrayDict | tuple[np.ndarray, ...]
TorchObsType = torch.Tensor | StandardTensorDict | tuple[torch.Tensor, ...]
ObservationType = NumpyObsType | TorchObsType | float
MultiAgentObservationType = dict[str, ObservationType]
ActionType = int | float | ArrayOrTensor
ExperiencesType = Mapping[str, ObservationType] | tuple[ObservationType, ...]
InfosDict = dict[str, dict[str, object]]
NetConfigType = ConfigType = dict[str, object]
KernelSizeType = int | tuple[int, ...]
DeviceType = str | torch.device
GymEnvType = str | gymnasium.Env | gymnasium.vector.VectorEnv
PopulationType = list[Algorithm]
SupportedActionSpaces = spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete
SupportedObsSpaces = SupportedActionSpaces | spaces.Dict | spaces.Tuple


class BPTTSequenceType(enum.Enum):
    """How a recurrent agent's rollout is cut into sequences. Here they never overlap."""

    CHUNKED = "chunked"
    MAXIMUM = "maximum"
    FIFTY_PERCENT_OVERLAP = "fifty_percent_overlap"
