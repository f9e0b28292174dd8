"""Hands freed memory back during a large pass on a CPU.

glibc's allocator seldom reuses the hole that a freed tensor leaves between autograd's small
objects. Left alone, the holes of one pass outweigh all that it keeps.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

_EVERY = 3


@contextlib.contextmanager
def trimming(layers: Sequence[nn.Module]) -> Iterator[None]:
    """After every few of these layers, forward and backward."""
    with contextlib.ExitStack() as undo:
        for layer in layers[::_EVERY] if platform.libc_ver()[0] == "glibc" else ():
            undo.enter_context(layer.register_forward_hook(_after_layer))
        yield


def _after_layer(layer: nn.Module, arguments: Any, output: Any) -> None:
    _trim()
    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(_trim)


def _trim(*_: Any) -> None:
    ctypes.CDLL(None).malloc_trim(0)
