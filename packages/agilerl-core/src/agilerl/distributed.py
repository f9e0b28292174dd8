"""The processes of a data-parallel run. Each holds the same population and runs the same code."""

import contextlib
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import distributed

from agilerl.errors import UsageError, WriteError

T = TypeVar("T")


def spans(length: int, parts: int) -> list[slice]:
    """Nearly equal parts of that many things, in order. Some may be empty."""
    cuts = [-(-length * i // parts) for i in range(parts + 1)]
    return list(map(slice, cuts, cuts[1:]))


@dataclass(frozen=True)
class Shard:
    """In a state: this process's rows of a tensor that is divided as `torch.chunk` divides it."""

    local: torch.Tensor
    rows: int
    """Of the whole tensor."""


class Ranks:
    """The processes of an `accelerate.Accelerator`, or without one this process alone.

    Every process must make the same calls in the same order, apart from `span` and `spans`.
    """

    def __init__(self, accelerator: Any = None) -> None:
        self.accelerator, self.index, self.count = accelerator, 0, 1
        if accelerator is None:
            return
        if not hasattr(accelerator, "distributed_type"):
            raise UsageError(f"accelerator must be an accelerate.Accelerator, not {accelerator!r}.")
        if (kind := accelerator.distributed_type.value) in ("MEGATRON_LM", "XLA"):
            raise UsageError(
                f"The accelerator can be data-parallel, FSDP or DeepSpeed, not {kind}."
            )
        if accelerator.gradient_accumulation_steps != 1:
            warnings.warn(
                "The accelerator's gradient_accumulation_steps is not used. batch_size is the "
                "size of a whole step.",
                stacklevel=2,
            )
        # On a CPU, Accelerate leaves launched processes apart unless it is told cpu=True.
        if not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            distributed.init_process_group("gloo")
        if distributed.is_initialized():
            self.index, self.count = distributed.get_rank(), distributed.get_world_size()

    @property
    def is_main(self) -> bool:
        return self.index == 0

    @property
    def wants_fsdp(self) -> bool:
        return self.accelerator is not None and self.accelerator.distributed_type.value == "FSDP"

    def refuse_fsdp(self) -> None:
        if self.wants_fsdp:
            raise UsageError("FSDP divides only language models. Launch this without it.")

    def spans(self, length: int) -> list[slice]:
        return spans(length, self.count)

    def span(self, length: int) -> slice:
        return self.spans(length)[self.index]

    def each(self, value: T) -> list[T]:
        """Every process's value. Tensors in it must be on the CPU."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def joined(self, items: Iterable[T]) -> list[T]:
        """The items of all the processes, in their order."""
        return [item for part in self.each(list(items)) for item in part]

    def on_main(self, work: Callable[[], T]) -> T:
        """The main process does the work. All get its result, or its `UsageError`."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome = [work() if self.is_main else None]
        except UsageError as error:
            outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], UsageError):
            raise outcome[0]
        return outcome[0]

    def add_up(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each by its sum over the processes."""
        for tensor in tensors if self.count > 1 else ():
            distributed.all_reduce(tensor)

    def blend(self, tensors: Sequence[torch.Tensor], weight: float) -> list[torch.Tensor]:
        """Their sums over the processes, each with its own `weight`, in one exchange."""
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors]) * weight
        self.add_up([flat])
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    @contextlib.contextmanager
    def gathered(self, state: T, folder: Path) -> Iterator[T]:
        """On the main process, `state` with a whole tensor for each `Shard`. They are mapped from
        files in `folder`, so that no process needs the memory for them.
        """
        wholes: dict[int, torch.Tensor] = {}

        def visit(value: object) -> object:
            if isinstance(value, dict):
                return {key: visit(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(visit, value))
            if not isinstance(value, Shard):
                return value
            if (key := id(value.local)) not in wholes:
                wholes[key] = self._whole(value, str(Path(scratch, str(key))))
            return wholes[key]

        with contextlib.ExitStack() as undo:
            scratch = ""
            if self.is_main:
                folder.mkdir(parents=True, exist_ok=True)
                for abandoned in folder.glob(".shards*.writing"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                made = tempfile.TemporaryDirectory(".writing", ".shards", folder, True)
                scratch = undo.enter_context(made)
            yield cast(T, visit(state))

    def _whole(self, shard: Shard, file: str) -> torch.Tensor:
        local, each = shard.local.detach(), -(-shard.rows // self.count)
        padded = local.new_zeros((each, *local.shape[1:]))
        padded[: len(local)] = local
        parts = [torch.empty_like(padded) for _ in range(self.count)] if self.is_main else None
        distributed.gather(padded, parts)
        if parts is None:
            return local
        shape = (shard.rows, *local.shape[1:])
        try:  # on a full disk, writing to a mapped file would end the process with no message
            Path(file).write_bytes(bytes(math.prod(shape) * local.itemsize))
        except OSError as error:
            raise WriteError.of(Path(file), error) from error
        whole = torch.from_file(file, True, math.prod(shape), dtype=local.dtype).view(shape)
        return whole.copy_(torch.cat(parts)[: shard.rows])

    def wait(self) -> None:
        """Return once every process has come here."""
        self.each(None)
