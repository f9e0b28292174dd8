"""Old names, until the last test has moved to `ReplayStorage`'s methods."""

import sys
import types

from agilerl.data import replay
from agilerl.data.replay import ReplayStorage

in_pieces, restore, _LEAST_BYTES = ReplayStorage.in_pieces, ReplayStorage.restore, 2**20


class _Forwarding(types.ModuleType):
    def __setattr__(self, name: str, value: int) -> None:
        replay.PIECE_BYTES = value if name == "_LEAST_BYTES" else replay.PIECE_BYTES
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Forwarding
