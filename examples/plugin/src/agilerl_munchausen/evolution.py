"""A mutation and a selection rule. Both serve any algorithm."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from agilerl.protocols import Algorithm, MutationSettings

SHRINK = 0.8


@torch.no_grad()
def shrink_and_perturb(
    agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
) -> dict[str, Any]:
    """Make trained weights pliable again (Ash and Adams, 2020)."""
    for network in agent.networks().values():
        for matrix in (p for p in network.parameters() if p.ndim > 1 and p.requires_grad):
            noise = torch.from_numpy(rng.standard_normal(matrix.shape)).to(matrix)
            matrix.mul_(SHRINK).add_(noise * settings.mutation_sd * matrix[0].numel() ** -0.5)
    return {"shrink": SHRINK}


class Truncation:
    """Mutated copies of the best quarter replace the worst quarter (Jaderberg et al., 2017)."""

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        ranked = sorted(range(len(members)), key=lambda i: -members[i].fitness[-1])
        cut = max(len(ranked) // 4, int(len(ranked) > 1))
        return ranked[: len(ranked) - cut] + rng.choice(ranked[:cut], cut).tolist()
