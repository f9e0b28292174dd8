"""Observation layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from agilerl.envs._after_reset import AfterReset
from agilerl.plugins._paths import plugin_attributes

__all__ = ["obs_channels_to_first"]
__getattr__ = plugin_attributes(__name__)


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
