"""Long columns of rows: what they cost, and how they are made and read."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl._errors import UsageError
from agilerl.envs._nested import field_of

Indices = NDArray[np.int64]
SCALARS = ("reward", "done")
"""Kept as float32 on the host, where n-step windows are worked out."""


def row_bytes(example: Mapping[str, Any]) -> int:
    """What a buffer needs for one row of this flat table. `next_obs` costs only its link."""
    sizes = (
        math.prod(value.shape[1:]) * (4 if name in SCALARS else value.dtype.itemsize)
        for name, value in example.items()
        if field_of(name) != "next_obs"
    )
    return sum(sizes) + 8


def refuse_beyond_memory(
    what: str, size: int, advice: str, device: torch.device | None = None
) -> None:
    """Allocation is lazy, so it would succeed, and the process be killed hours later."""
    if device is not None and device.type == "cuda":
        owner, total = "the GPU", torch.cuda.get_device_properties(device).total_memory
    else:
        owner, total = "this machine", psutil.virtual_memory().total
    if size > total:
        raise UsageError(
            f"{what} needs {size / 1e9:,.1f} GB, but {owner} has {total / 1e9:,.1f} GB. {advice}"
        )


def resized(column: Tensor, length: int, filled: int = 0, **options: Any) -> Tensor:
    """A new column that begins with `filled` rows of the old. The rest is left untouched."""
    try:
        new = column.new_empty((length, *column.shape[1:]), **options)
    except RuntimeError:
        size = length * math.prod(column.shape[1:]) * options.get("dtype", column.dtype).itemsize
        raise UsageError(
            f"The replay buffer needs another {size / 1e9:,.1f} GB, which is not available. "
            "Lower max_size."
        ) from None
    new[:filled] = column[:filled]
    return new


def take(column: Tensor, rows: Indices) -> Tensor:
    if column.is_cpu:  # several times as fast as torch for short rows
        return torch.from_numpy(column.numpy().take(rows, axis=0))
    return column[torch.from_numpy(rows).to(column.device)]


def put(column: Tensor, rows: Indices, values: Tensor) -> None:
    if column.is_cpu:
        column.numpy()[rows] = values.numpy(force=True)
    else:
        column[torch.from_numpy(rows).to(column.device)] = values.to(column)
