"""The learning rate's schedule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agilerl.plugin_api import UsageError

__all__ = ["CosineLRScheduleConfig"]


@dataclass
class CosineLRScheduleConfig:
    """A linear warm-up, then a cosine decay. `num_epochs` counts optimiser steps, not passes."""

    num_epochs: int
    warmup_proportion: float


def as_hyperparameters(given: Any) -> dict[str, Any]:
    """From the configuration, or a mapping of its two fields."""
    fields = vars(given) if isinstance(given, CosineLRScheduleConfig) else given
    if not isinstance(fields, Mapping) or set(fields) != {"num_epochs", "warmup_proportion"}:
        raise UsageError(f"A cosine schedule has num_epochs and warmup_proportion, not {given!r}.")
    return {
        "schedule_steps": fields["num_epochs"],
        "warmup_proportion": fields["warmup_proportion"],
    }


def cosine_factor(step: int, steps: int, warmup_proportion: float) -> float:
    """The share of the full rate at a step, counted from 0. No step has none."""
    warmup, step = int(steps * warmup_proportion), min(step, steps - 1)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
