"""Text in an observation, such as a mission, as a fixed number of bits."""

import functools
import re
import zlib

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

__all__ = ["word_bits"]

_BITS = 256


class Words(spaces.MultiBinary):
    """What stands for a space of text. Wherever its values are taken, so is the text itself."""

    def __init__(self) -> None:
        super().__init__(_BITS)

    def __repr__(self) -> str:
        return "Words()"


def is_text(leaf: spaces.Space[object]) -> bool:
    return isinstance(leaf, Words) or getattr(leaf.dtype, "kind", "") == "U"


def with_words(space: spaces.Space[object]) -> spaces.Space[object]:
    """With `Words` in the place of each space of text. It is the same object if there is none."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return Words() if isinstance(space, spaces.Space) and is_text(space) else space
    old = list(space.values() if isinstance(space, spaces.Dict) else space)
    new = list(map(with_words, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(zip(space.keys(), new, strict=True)))
    return spaces.Tuple(new)


def word_bits(text: ArrayLike) -> NDArray[np.int8]:
    """256 bits for a text, or for each of several. Numbers are taken to be such bits already.

    Each run of one, two or three words sets one bit by its hash. The longer runs give the order.
    """
    if isinstance(text, str):
        return _bits(text).copy()
    if (given := np.asarray(text)).dtype.kind not in "UO":
        return (given != 0).astype(np.int8)
    return np.reshape([_bits(one) for one in given.flat], (*given.shape, _BITS))


@functools.lru_cache(4096)
def _bits(text: str) -> NDArray[np.int8]:
    words, bits = re.findall(r"\w+|[^\w\s]", text.casefold()), np.zeros(_BITS, np.int8)
    for term in (" ".join(words[i : i + n]) for n in (1, 2, 3) for i in range(len(words) + 1 - n)):
        bits[zlib.crc32(term.encode(errors="surrogatepass")) % _BITS] = 1
    return bits
