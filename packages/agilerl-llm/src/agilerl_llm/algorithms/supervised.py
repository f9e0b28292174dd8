"""What the algorithms that learn from a fixed dataset share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import torch

from agilerl_llm.algorithms.base import LLMAlgorithm, LossFn, TrainResult, mean_metrics
from agilerl_llm.batch import DatasetBatch
from agilerl_llm.data.loaders import DataLoader
from agilerl_llm.data.rows import Row


class SupervisedAlgorithm(LLMAlgorithm):
    """A subclass gives `loss_fn` and `score`."""

    samples_per_row: ClassVar[int] = 1

    @abstractmethod
    def loss_fn(self, batch: DatasetBatch) -> LossFn:
        """For the rows of one optimiser step."""

    @classmethod
    def train_together(
        cls, agents: Sequence[Self], data: DataLoader, batches: Sequence[Sequence[Row]]
    ) -> list[TrainResult]:
        pairs = zip(agents, batches, strict=True)
        return [TrainResult(agent.train_on(data, rows)) for agent, rows in pairs]

    def train_on(self, data: DataLoader, rows: Sequence[Row]) -> dict[str, float]:
        self.processor.adopt(data.format)
        return self.update(data.batch(rows, self.max_length()))

    def update(self, batch: DatasetBatch) -> dict[str, float]:
        """Learn it `update_epochs` times, in steps of `batch_size` rows."""
        self.backbone.check_tokens(sample.tokens for sample in batch.samples)
        size, metrics = self.samples_per_row, []
        for rows in self.minibatches(len(batch.samples) // size):
            step = batch.take([size * row + i for row in rows.tolist() for i in range(size)])
            metrics.append(self.optimizer_step(self.scorer(size), step.samples, self.loss_fn(step)))
        return mean_metrics(metrics)

    @torch.no_grad()
    def measure(self, batch: DatasetBatch) -> dict[str, float]:
        """The metrics of `update`, without a step."""
        self.backbone.check_tokens(sample.tokens for sample in batch.samples)
        loss_fn, scorer = self.loss_fn(batch), self.scorer(self.samples_per_row)
        return self.sum_metrics(scorer.forward(self.adapter.lora, batch.samples, loss_fn))
