"""One call that samples from any buffer, and a buffer as a dataset for torch's `DataLoader`."""

from collections.abc import Callable, Iterator

from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from agilerl.compat.buffers import (
    MultiStepReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    Sample,
)
from agilerl.errors import UsageError, integer
from agilerl.plugins.translation import HasAgileRLMembers


class ReplayDataset(IterableDataset[object]):
    """Each pass gives one fresh batch."""

    def __init__(self, buffer: ReplayBuffer, batch_size: int = 256) -> None:
        if not callable(getattr(buffer, "sample", None)):
            raise UsageError(f"Expected a replay buffer, not {buffer!r}.")
        self.buffer, self.batch_size = buffer, integer("batch_size", batch_size)

    def __iter__(self) -> Iterator[object]:
        yield self.buffer.sample(self.batch_size)


class Sampler(HasAgileRLMembers):
    """`sample` is whichever of the four methods suits what it was given.

    With a `dataset`, every process draws from its own buffer, onto the device of a `dataloader`
    that an accelerator has prepared.
    """

    def __init__(
        self,
        memory: ReplayBuffer | None = None,
        dataset: ReplayDataset | None = None,
        dataloader: DataLoader[object] | None = None,
    ) -> None:
        source = memory if dataset is None else dataset.buffer
        if source is None or (dataset is None) != (dataloader is None):
            raise UsageError("Give a Sampler memory, or else a dataset and its dataloader.")
        self.memory, self.dataset, self.dataloader = source, dataset, dataloader
        self.sample: Callable[..., object] = self.sample_standard
        if dataset is not None:
            self.sample = self.sample_distributed
        elif isinstance(memory, PrioritizedReplayBuffer):
            self.sample = self.sample_per
        elif isinstance(memory, MultiStepReplayBuffer):
            self.sample = self.sample_n_step

    def sample_standard(self, batch_size: int, return_idx: bool | None = False) -> object:
        return self.memory.sample(batch_size, **{"return_idx": True} if return_idx else {})

    def sample_distributed(self, batch_size: int, return_idx: bool | None = None) -> object:
        batch = self.sample_standard(batch_size, return_idx)
        device = getattr(self.dataloader, "device", None)
        return batch.to(device) if device and isinstance(batch, Sample) else batch

    def sample_per(self, batch_size: int, beta: float) -> object:
        if not isinstance(self.memory, PrioritizedReplayBuffer):
            raise UsageError("sample_per needs a PrioritizedReplayBuffer.")
        return self.memory.sample(batch_size, beta)

    def sample_n_step(self, idxs: ArrayLike | Tensor) -> object:
        if not isinstance(self.memory, MultiStepReplayBuffer):
            raise UsageError("sample_n_step needs a MultiStepReplayBuffer.")
        return self.memory.sample_from_indices(idxs)

    @classmethod
    def create_dataloader(
        cls, dataset: ReplayDataset, batch_size: int | None = None, **options: object
    ) -> DataLoader[object]:
        return DataLoader(dataset, batch_size, **options)  # type: ignore[arg-type]
