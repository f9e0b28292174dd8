"""Gymnasium spaces: how their values reach a network, and how a space is stored."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from agilerl._errors import UsageError

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Encoding:
    """Raw observations to network inputs. Its `width` is read off its own output."""

    def __init__(self, space: spaces.Space[Any], normalize_images: bool = True) -> None:
        if not isinstance(space, _ARRAY_SPACES):
            raise UsageError(
                f"The observation space {space} is not supported. This release takes Box, "
                "Discrete, MultiDiscrete and MultiBinary; gymnasium.wrappers.FlattenObservation "
                "turns a Dict or Tuple into a Box."
            )
        self.shape: tuple[int, ...] = tuple(space.shape or ())
        self.is_image = isinstance(space, spaces.Box) and len(self.shape) == 3
        self.dtype = np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)
        self._scale = 1 / 255 if self.is_image and normalize_images and self.dtype == "uint8" else 1
        self._categories: list[tuple[int, int]] = []
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            starts = np.ravel(space.start).tolist()
            self._categories = list(zip(starts, np.ravel(counts).tolist(), strict=True))
            self.dtype = np.dtype(np.int64)
        self.width = self(self.batch(np.zeros(self.shape))).shape[-1]

    @property
    def signature(self) -> Any:
        """Equal for two spaces if a network for one can take the other's observations."""
        return self.shape, self.width

    def batch(self, observations: Any) -> Tensor:
        """One observation or several as a raw [N, *shape] tensor."""
        if not isinstance(observations, Tensor):
            observations = torch.from_numpy(np.array(observations, dtype=self.dtype))
        given = tuple(observations.shape)
        column = not self.shape and given[1:] == (1,)
        if self.shape not in (given, given[1:]) and not column:
            raise UsageError(
                f"Expected an observation of shape {self.shape} or a batch of them, not {given}."
            )
        return observations.reshape(-1, *self.shape)

    def refuse_unknown_categories(self, raw: Tensor) -> None:
        if self._categories and (self(raw).sum(1) != len(self._categories)).any():
            raise UsageError(f"An observation lies outside its space: {raw.tolist()}.")

    def __call__(self, raw: Tensor) -> Tensor:
        """[N, *shape] to floats: [N, width], or the same shape for images."""
        if self.is_image:
            return raw.float() * self._scale
        raw = raw.reshape(len(raw), -1)
        if not self._categories:
            return raw.float()
        hot = [
            raw[:, i, None] == torch.arange(start, start + count, device=raw.device)
            for i, (start, count) in enumerate(self._categories)
        ]
        return torch.cat(hot, dim=1).float()


def raw_dtype(leaf: spaces.Space[Any]) -> np.dtype[Any]:
    """The type in which observations of a space that is not nested are held and stored."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return np.dtype(np.int64)
    return np.dtype(np.uint8 if leaf.dtype == np.uint8 else np.float32)


def space_state(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        arguments: dict[str, Any] = {"low": space.low, "high": space.high}
    elif isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        arguments = {"nvec": space.nvec, "start": space.start}
    else:
        assert isinstance(space, spaces.MultiBinary)
        return {"type": "MultiBinary", "n": space.n}
    kind = next(kind for kind in _ARRAY_SPACES if isinstance(space, kind))
    return {"type": kind.__name__, "dtype": str(space.dtype), **arguments}


def restore_space(state: dict[str, Any]) -> spaces.Space[Any]:
    arguments = dict(state)
    kind = {kind.__name__: kind for kind in _ARRAY_SPACES}[arguments.pop("type")]
    return kind(**arguments)


def channels_first(space: spaces.Space[Any]) -> spaces.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, channels_first(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(channels_first, space))
    if isinstance(space, spaces.Box) and len(space.shape) == 3:
        low, high = (np.moveaxis(bound, -1, 0) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    return space
