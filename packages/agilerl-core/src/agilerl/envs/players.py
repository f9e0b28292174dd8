"""One agent may stand for several players, each with its own reward and end.

The environment stays an ordinary one, whose reward is the score. What happened to each player is a
part of the observation, so it needs no channel of its own through workers, buffers and checkpoints.
"""

import json
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

_Values = TypeVar("_Values", "NDArray[Any]", "Tensor")

RESERVED = "agilerl:"
"""A Dict observation's keys that begin so hold bookkeeping, which is never rescaled."""
PLAYERS = f"{RESERVED}players"
"""The key of the fields of `Players`, end to end in one float Box."""
PATH = json.dumps([PLAYERS])


def is_reserved(leaf_name: str) -> bool:
    return leaf_name.startswith(f'["{RESERVED}')


class Players(NamedTuple, Generic[_Values]):
    """As of one observation. Each field is [..., players], and a flag is 0 or 1."""

    reward: _Values
    """For the step that led here. So are `terminated` and `truncated`."""
    terminated: _Values
    truncated: _Values
    present: _Values
    """Whether the player sees this observation, and has not terminated."""

    @classmethod
    def of(cls, leaf: _Values) -> "Players[_Values]":
        """Take apart the observation's leaf under `PLAYERS`."""
        size = leaf.shape[-1] // len(cls._fields)
        return cls(*(leaf[..., i * size : (i + 1) * size] for i in range(len(cls._fields))))

    @property
    def acting(self) -> _Values:
        return self.present * (1 - self.truncated)


def widened(per_env: _Values, like: _Values) -> _Values:
    """`per_env` with an axis for the players, if `like` has one."""
    return per_env[..., None] if per_env.ndim < like.ndim else per_env
