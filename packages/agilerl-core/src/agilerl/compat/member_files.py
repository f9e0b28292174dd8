"""The files that AgileRL's loops save between generations: checkpoints, and the best member."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from agilerl.compat.evolution import save_population_checkpoint
from agilerl.errors import integer
from agilerl.protocols import Algorithm
from agilerl.storage import PathLike


@dataclass
class MemberFiles:
    label: str
    """It names the files that have no path."""
    every: int | None
    """A member's steps between checkpoints."""
    checkpoint_path: PathLike | None
    overwrite: bool
    save_elite: bool
    elite_path: PathLike | None

    def __post_init__(self) -> None:
        self.every = None if self.every is None else integer("checkpoint", self.every)

    def warn_of_unused_paths(self, stacklevel: int) -> None:
        for path, is_used, keyword in (
            (self.elite_path, self.save_elite, "save_elite"),
            (self.checkpoint_path, self.every, "checkpoint"),
        ):
            if path is not None and not is_used:
                message = f"Nothing is saved to {path} without `{keyword}`."
                warnings.warn(message, stacklevel=stacklevel + 1)

    def save(self, members: Sequence[Algorithm]) -> None:
        """Once they have been scored."""
        label = re.sub(r'[\\/:*?"<>|]', "-", self.label)
        if self.save_elite:
            elite = max(members, key=lambda member: member.fitness[-1])
            elite.save_checkpoint(f"{_stem(self.elite_path or f'{label}-elite')}.pt")
        before, now = members[0].steps[-2:]
        if self.every and now // self.every > before // self.every:
            save_population_checkpoint(
                members, _stem(self.checkpoint_path or label), self.overwrite
            )


def _stem(path: PathLike) -> str:
    return str(path).removesuffix(".pt")
