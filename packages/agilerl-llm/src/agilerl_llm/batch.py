"""What the losses read: sequences of tokens, and the batches that are made of them."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import UsageError

Tokens = np.ndarray
"""[length], of token ids."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A sequence, and the positions of the tokens in it that count. It ends with one of them."""

    tokens: Tokens
    scored: np.ndarray
    restarts: tuple[int, ...] = ()
    """Where further sequences begin, which see nothing of those before them."""

    @classmethod
    def of_response(cls, prompt: Tokens, response: Tokens) -> Self:
        tokens = np.concatenate([prompt, response]).astype(np.int64)
        return cls(tokens, np.arange(len(prompt), len(tokens)))

    @classmethod
    def of_mask(cls, tokens: Tokens, mask: np.ndarray) -> Self:
        """`mask[t]` says whether token t + 1 counts. Below zero, it begins a further sequence."""
        scored, restarts = np.flatnonzero(mask > 0) + 1, np.flatnonzero(mask < 0) + 1
        length = scored.max(initial=0) + 1
        restarts = restarts[restarts < length]
        return cls(tokens[:length].astype(np.int64), scored, tuple(restarts.tolist()))

    @property
    def sequences(self) -> list["Sample"]:
        if not self.restarts:
            return [self]
        edges, scored = itertools.pairwise([0, *self.restarts, len(self.tokens)]), self.scored
        return [Sample(self.tokens[a:b], scored[(a < scored) & (scored < b)] - a) for a, b in edges]

    @property
    def turns(self) -> np.ndarray:
        """For each scored token, from 0. Tokens that are not scored lie between two turns."""
        return np.cumsum(np.diff(self.scored, prepend=self.scored[:1]) > 1)

    @property
    def key(self) -> str:
        positions = np.append(self.scored, self.restarts) if self.restarts else self.scored
        return hashlib.blake2b(self.tokens.tobytes() + b"|" + positions.tobytes()).hexdigest()


@dataclass(frozen=True)
class RolloutBatch:
    """Episodes with their rewards, in groups of one size that each share a prompt."""

    samples: list[Sample]
    """Group after group."""
    returns: Tensor  # [prompts, group]
    rewards: list[np.ndarray]
    """Each sample's, one for each of its turns."""
    unscored: Tensor | None = None  # [prompts, group]
    """Where no reward applies. Such a sample has its group's mean, and teaches nothing."""

    @classmethod
    def of(
        cls,
        samples: list[Sample],
        rewards: Sequence[np.ndarray],
        group_size: int,
        limit: int | None,
    ) -> Self:
        """A sample's rewards may be padded with zeros. A single one is its last turn's."""
        returns = np.array([row.sum() for row in rewards]).reshape(-1, group_size)
        if not (finite := np.isfinite(returns).all(1)).all():
            raise UsageError(f"A reward for prompt {finite.argmin() + 1} is NaN or infinite.")
        longest = max(len(one.tokens) for sample in samples for one in sample.sequences)
        if limit and longest > limit:
            raise UsageError(f"A sequence has {longest} tokens, and the limit is {limit}.")
        return cls(samples, torch.from_numpy(returns), list(map(_turn_rewards, samples, rewards)))


@dataclass(frozen=True)
class DatasetBatch:
    """Rows of a dataset. A preference pair is two samples in a row: chosen, then rejected."""

    samples: list[Sample]
    rewards: Sequence[np.ndarray] = ()
    """Of logged dialogues: each sample's, one for each of its turns."""
    return_mean: float = 0.0
    return_std: float = 1.0
    """Over all the training dialogues."""

    @property
    def scored_tokens(self) -> int:
        return sum(len(sample.scored) for sample in self.samples)

    def take(self, indices: Sequence[int]) -> Self:
        rewards = [self.rewards[i] for i in indices] if self.rewards else ()
        return replace(self, samples=[self.samples[i] for i in indices], rewards=rewards)


def _turn_rewards(sample: Sample, rewards: np.ndarray) -> np.ndarray:
    turns = int(sample.turns.max(initial=-1)) + 1
    if len(rewards) == 1:
        return np.append(np.zeros(turns), rewards)[1:]
    if len(rewards) < turns or rewards[turns:].any():
        raise UsageError(f"A mask has {turns} turns, which the rewards {rewards} do not match.")
    return rewards[:turns]
