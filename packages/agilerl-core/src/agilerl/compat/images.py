"""Observation layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from agilerl.compat.vector_env import AfterReset


def obs_channels_to_first(obs: Any) -> Any:
    """Images, batched or not, from [..., H, W, C] to [..., C, H, W]. Anything else is unchanged."""
    if isinstance(obs, Mapping):
        return {key: obs_channels_to_first(part) for key, part in obs.items()}
    if isinstance(obs, tuple):
        return tuple(map(obs_channels_to_first, obs))
    if isinstance(obs, AfterReset) and obs.reached is not None:
        moved, reached = map(obs_channels_to_first, (np.asarray(obs), obs.reached))
        return AfterReset.of(moved, reached, obs.truncated)
    if np.ndim(obs) < 3:
        return obs
    return obs.movedim(-1, -3) if isinstance(obs, Tensor) else np.moveaxis(obs, -1, -3)
