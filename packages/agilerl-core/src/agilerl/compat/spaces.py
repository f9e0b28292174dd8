"""The sizes of spaces, and their values as tensors, for networks and algorithms of one's own."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces

from agilerl.envs.encoding import Encoding
from agilerl.envs.spaces import ARRAY_SPACES, Space, flatten, nest, pick
from agilerl.errors import UsageError
from agilerl.modules.base import Inputs
from agilerl.plugins.translation import translated

Spaces = Space | Sequence["Spaces"] | Mapping[str, "Spaces"]
Size = int | tuple["Size", ...] | dict[str, "Size"]


def _by_leaf(given: Spaces, measure: Callable[[Space], Size]) -> Size:
    if isinstance(given, ARRAY_SPACES):
        return measure(given)
    if isinstance(given, Mapping):
        return {key: _by_leaf(part, measure) for key, part in given.items()}
    if isinstance(given, list | tuple | spaces.Tuple):
        return tuple(_by_leaf(part, measure) for part in given)
    raise UsageError(f"Expected spaces of a fixed size, not {given!r}.")


def get_input_size_from_space(observation_space: Spaces) -> Size:
    """The shape that a network gets: a Box's own, and otherwise that of a one-hot vector."""

    def shape(leaf: Space) -> Size:
        return leaf.shape if isinstance(leaf, spaces.Box) else (int(spaces.flatdim(leaf)),)

    return _by_leaf(observation_space, shape)


def get_output_size_from_space(action_space: Spaces) -> Size:
    """One output for each choice, bit or number."""
    return _by_leaf(action_space, lambda leaf: int(spaces.flatdim(leaf)))


def get_obs_shape(space: Spaces) -> Size:
    """As it is stored, with one number for a Discrete."""
    return _by_leaf(space, lambda leaf: leaf.shape or (1,))


def get_num_actions(space: Spaces) -> Size:
    """The numbers in one action."""
    return _by_leaf(space, lambda leaf: int(np.prod(leaf.shape or ())))


def is_image_space(space: Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3


def get_vect_dim(observation: object, observation_space: Space) -> int:
    """The number of observations in what may be a batch."""
    path, leaf = next(iter(flatten(observation_space).items()))
    shape = np.shape(pick(observation, path))
    return shape[0] if len(shape) > len(leaf.shape) else 1


def obs_to_tensor(obs: object, device: str | torch.device) -> Inputs:
    leaves = flatten(obs).items()
    return nest({path: torch.as_tensor(leaf, device=device).float() for path, leaf in leaves})


def to_torch_tensor(data: object, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.as_tensor(data, dtype=dtype)


@translated
def preprocess_observation(
    observation_space: Space,
    observation: object,
    device: str | torch.device = "cpu",
    normalize_images: bool = True,
) -> Inputs:
    """A batch of floats, with choices one-hot and images of bytes from 0 to 1."""
    return encoded(Encoding(observation_space, normalize_images), observation, device)


def encoded(encoding: Encoding, observation: object, device: str | torch.device) -> Inputs:
    return encoding({path: x.to(device) for path, x in encoding.batch(observation).items()})
