"""How the observations of any space reach a network."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor

from agilerl.envs.checks import WholeNumbers
from agilerl.envs.players import is_reserved
from agilerl.envs.spaces import (
    ARRAY_SPACES,
    Array,
    Space,
    categories,
    flatten,
    nest,
    pick,
    raw_dtype,
    signature,
)
from agilerl.envs.text import Words, word_bits
from agilerl.errors import UsageError

_log = logging.getLogger("agilerl")
_HUGE_IMAGE, _MANY_CATEGORIES = 100_000, 5_000
_SMALL_IMAGE = 24 * 24


class Leaf:
    """A space that is not nested. Its `encoded` shape is read off its own output."""

    def __init__(self, space: Space, normalize_images: bool, arrange: bool) -> None:
        self.shape: tuple[int, ...] = tuple(space.shape or ())
        self.dtype, axes = raw_dtype(space), len(self.shape)
        grey = axes == 2 and self.dtype == np.uint8 and min(self.shape) >= 8
        self.is_image = isinstance(space, spaces.Box) and (
            (axes >= 3 or grey) if arrange else axes == 3
        )
        self._arrange = arrange
        self._is_text = isinstance(space, Words)
        self._whole = WholeNumbers(space) if self.dtype.kind != "f" else None
        self._channels_last = axes >= 3 and self.shape[-1] < self.shape[-3]
        self.is_large = self.is_image and math.prod(sorted(self.shape)[-2:]) > _SMALL_IMAGE
        self.largest_code = 0
        """Of an image of bytes, which is divided by it. 0 for anything else."""
        self._categories = categories(space)
        self.features = 0
        """How many running statistics it has: one for each number, or one for a whole image."""
        if isinstance(space, spaces.Box) and not self.is_image:
            self.features = math.prod(self.shape)
        elif isinstance(space, spaces.Box) and normalize_images:
            if self.dtype == np.uint8:
                self.largest_code = max(int(space.high.max()), 1)
            else:
                self.features = 1
        self.encoded = tuple(self(self.batch(np.zeros(self.shape))).shape[1:])

    def batch(self, values: ArrayLike | Tensor, strict: bool = False) -> Tensor:
        if not isinstance(values, Tensor):
            values = word_bits(values) if self._is_text else values
            values = self._whole(values) if strict and self._whole else values
            values = torch.from_numpy(np.array(values, dtype=self.dtype))
        given = tuple(values.shape)
        column = not self.shape and given[1:] == (1,)
        squeezed = math.prod(self.shape) == 1 and len(given) == 1
        if self.shape not in (given, given[1:]) and not column and not squeezed:
            raise UsageError(
                f"Expected an observation of shape {self.shape} or a batch of them, not {given}."
            )
        return values.reshape(-1, *self.shape)

    @property
    def is_categorical(self) -> bool:
        return bool(self._categories)

    def is_known(self, raw: Tensor) -> bool:
        return not self._categories or bool((self(raw).sum(1) == len(self._categories)).all())

    def __call__(self, raw: Tensor, traced: bool = False) -> Tensor:
        """[..., *shape] to floats: [N, width], or [N, channels, height, width]."""
        if self.is_image:
            raw = raw.reshape(-1, *self.shape)
            if self._arrange:  # a stack of colour frames becomes more channels
                raw = raw.movedim(-1, -3) if self._channels_last else raw
                raw = raw.reshape(raw.shape[0], -1, *raw.shape[-2:])
                if raw.stride(1) != 1 and self.is_large and not traced:
                    # Torch convolves faster with channels last in memory, and bytes move faster.
                    raw = torch.stack(raw.unbind(1), -1).movedim(-1, 1)
            return raw.to(torch.float32, copy=True).mul_(1 / (self.largest_code or 1))
        if len(self.shape) != 1 or raw.shape[1:] != self.shape:
            raw = raw.reshape(-1, math.prod(self.shape))
        if not self._categories:
            return raw.float()
        hot = [
            raw[:, i, None] == torch.arange(start, start + count, device=raw.device)
            for i, (start, count) in enumerate(self._categories)
        ]
        return torch.cat(hot, dim=1).float()


class Encoding:
    """Raw observations are a table of tensors by leaf. Encoded ones are nested like the space.

    `arrange` puts images' channels first. Without it they keep the environment's layout.
    """

    def __init__(self, space: Space, normalize_images: bool = True, arrange: bool = False) -> None:
        parts = flatten(space)
        for part in parts.values():
            if not isinstance(part, ARRAY_SPACES) or not math.prod(part.shape or ()):
                raise UsageError(
                    f"The observation space {part} is not supported: it has no fixed size. Use "
                    "Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
                )
        if not parts:
            raise UsageError(f"The observation space {space} is empty.")
        self.space, self.normalize_images, self.arrange = space, normalize_images, arrange
        self.strict = True
        """Whether values that their type would cut are refused. Agents of format 1 had them cut."""
        self.leaves = {path: Leaf(part, normalize_images, arrange) for path, part in parts.items()}
        for path, leaf in self.leaves.items():
            leaf.features *= not is_reserved(path)
        self.features = sum(leaf.features for leaf in self.leaves.values())
        self.has_image = any(leaf.is_image for leaf in self.leaves.values())
        self.width = sum(math.prod(leaf.encoded) for leaf in self.leaves.values())

    def note_costs(self) -> None:
        for leaf in self.leaves.values():
            if leaf.is_image and math.prod(leaf.shape) > _HUGE_IMAGE:
                _log.warning(
                    "Images of shape %s are slow to learn from. Gymnasium's ResizeObservation "
                    "shrinks them, and AtariPreprocessing or EnvPool prepare Atari games.",
                    leaf.shape,
                )
            elif leaf.is_categorical and leaf.encoded[0] > _MANY_CATEGORIES:
                _log.warning(
                    "A Discrete observation becomes one input for each of its %s values, which is "
                    "slow and shares nothing between them. If a value stands for several numbers, "
                    "such as a row and a column, give those as MultiDiscrete or Box.",
                    f"{leaf.encoded[0]:,}",
                )

    @property
    def signature(self) -> object:
        """Equal for two spaces if a network for one can take the other's observations."""
        return signature(self.space)

    def example(self, rows: int) -> dict[str, Tensor]:
        leaves = self.leaves.items()
        return {path: leaf.batch(np.zeros((rows, *leaf.shape))) for path, leaf in leaves}

    def batch(self, observations: object) -> dict[str, Tensor]:
        """One observation or several, as raw [N, *shape] tensors."""
        try:
            parts = {path: pick(observations, path) for path in self.leaves}
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"An observation does not fit {self.space}: {error!r}.") from None
        raw = {path: self.leaves[path].batch(part, self.strict) for path, part in parts.items()}
        if len({len(part) for part in raw.values()}) > 1:
            sizes = {path: len(part) for path, part in raw.items()}
            raise UsageError(f"The parts of an observation differ in batch size: {sizes}.")
        return raw

    def refuse_unknown_categories(self, raw: Mapping[str, Tensor]) -> None:
        for path, leaf in self.leaves.items():
            if not leaf.is_known(raw[path]):
                raise UsageError(f"An observation lies outside its space: {raw[path].tolist()}.")

    def samples(
        self, raw: Mapping[str, Array | Tensor], rows: Array | slice = slice(None)
    ) -> list[Array]:
        """For each leaf that has running statistics, its values as [many, features]."""
        return [
            torch.as_tensor(raw[path]).detach().cpu().numpy()[rows].reshape(-1, leaf.features)
            for path, leaf in self.leaves.items()
            if leaf.features
        ]

    def __call__(
        self, raw: Mapping[str, Tensor], scales: Tensor | None = None, traced: bool = False
    ) -> Any:
        """`scales` is [5, features]: each feature's shift and factor, the limit at which it is
        clipped, and the end and slope of a flatter stretch beyond that limit. If this is `traced`,
        images keep their layout in memory.
        """
        encoded, start = {}, 0
        for path, leaf in self.leaves.items():
            x = leaf(raw[path], traced)
            if scales is not None and leaf.features:
                end = start + leaf.features
                columns = scales if leaf.features == self.features else scales[:, start:end]
                shift, factor, limit, tail, slope = columns.unbind()
                x, start = ((x - shift) * factor).clamp(-tail, tail), end
                clipped = x.clamp(-limit, limit)
                x = clipped + slope * (x - clipped)
            encoded[path] = x
        return nest(encoded)
