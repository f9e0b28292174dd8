"""One agent may stand for several players, each with its own reward and end.

The environment stays an ordinary one, whose reward is the score. What happened to each player is a
part of the observation, so it needs no channel of its own through workers, buffers and checkpoints.
"""

import json
from typing import Any, NamedTuple, Self

RESERVED = "agilerl:"
"""A Dict observation's keys that begin so hold bookkeeping, which is never rescaled."""
PLAYERS = f"{RESERVED}players"
"""The key of the fields of `Players`, end to end in one float Box."""
PATH = json.dumps([PLAYERS])


class Players(NamedTuple):
    """As of one observation. Each field is [..., players], and a flag is 0 or 1."""

    reward: Any
    """For the step that led here. So are `terminated` and `truncated`."""
    terminated: Any
    truncated: Any
    present: Any
    """Whether the player sees this observation, and has not terminated."""

    @classmethod
    def of(cls, leaf: Any) -> Self:
        """From an array or a tensor."""
        size = leaf.shape[-1] // len(cls._fields)
        return cls(*(leaf[..., i * size : (i + 1) * size] for i in range(len(cls._fields))))

    @property
    def acting(self) -> Any:
        return self.present * (1 - self.truncated)


def widened(by_lane: Any, like: Any) -> Any:
    """`by_lane` with an axis for the players, if `like` has one."""
    return by_lane[..., None] if by_lane.ndim < like.ndim else by_lane
