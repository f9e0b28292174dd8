"""The learning rate's schedule."""

import math
from dataclasses import dataclass

__all__ = ["CosineLRScheduleConfig"]


@dataclass
class CosineLRScheduleConfig:
    """A linear warm-up, then a cosine decay. `num_epochs` counts optimiser steps, not passes."""

    num_epochs: int
    warmup_proportion: float


def cosine_factor(step: int, steps: int, warmup_proportion: float) -> float:
    """The share of the full rate at a step, counted from 0. No step has none."""
    warmup, step = int(steps * warmup_proportion), min(step, steps - 1)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
