"""Log-probabilities of chosen tokens, without the tensor of all logits."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from agilerl_llm._model._backbone import Backbone
from agilerl_llm._model._heap import trimming
from agilerl_llm._model._lora import Lora
from agilerl_llm._model._trie import Tokens, Trie, common_length, padded, rows_of

_CHUNK = 2**23
"""Logits that exist at one time."""
_KEPT_BYTES = 2**31
"""What a pass may keep for its backward pass, unless the user sets its size."""
_TRIMMED_BYTES = 2**29
_RECOMPUTED_TOKENS, _FEWEST_TOKENS = 4096, 512
_KNOWN_PASSES = 256


@dataclass(frozen=True, eq=False)
class Sample:
    """A sequence, and the positions of the tokens in it that count. It ends with one of them."""

    tokens: Tokens
    scored: np.ndarray

    @classmethod
    def after(cls, prompt: Tokens, response: Tokens) -> Self:
        tokens = np.concatenate([prompt, response]).astype(np.int64)
        return cls(tokens, np.arange(len(prompt), len(tokens)))

    @classmethod
    def masked(cls, tokens: Tokens, mask: np.ndarray) -> Self:
        """`mask[t]` says whether token t + 1 counts."""
        scored = np.flatnonzero(mask) + 1
        return cls(tokens[: scored.max(initial=0) + 1].astype(np.int64), scored)

    @property
    def key(self) -> str:
        return hashlib.blake2b(self.tokens.tobytes() + b"|" + self.scored.tobytes()).hexdigest()


@dataclass(frozen=True)
class Scorer:
    """Runs samples through the model in passes of a size that memory allows."""

    backbone: Backbone
    shared: bool
    temperature: float = 1.0
    unit: int = 1
    """This many samples in a row stay in one pass."""
    samples_per_pass: int | None = None
    recompute: bool | None = None
    """Gradient checkpointing. None is for passes that would otherwise keep too much."""

    def passes(self, samples: Sequence[Sample]) -> Iterator[slice]:
        start = 0
        while start < len(samples):
            count = self.samples_per_pass or self._fitting(samples[start:])
            end = min(start + max(self.unit, count // self.unit * self.unit), len(samples))
            yield slice(start, end)
            start = end

    def _fitting(self, samples: Sequence[Sample]) -> int:
        room = _KEPT_BYTES // self.backbone.token_bytes
        if self.recompute or (self.recompute is None and room < _FEWEST_TOKENS):
            room = _RECOMPUTED_TOKENS
        # Checkpointing costs less than computing a long prompt again in another pass.
        more = len(samples[0].tokens) + _RECOMPUTED_TOKENS
        more = more if self.shared and self.recompute is not False else 0
        for count, size in enumerate(self._sizes(samples)):
            shared = common_length(samples[count - 1].tokens, samples[count].tokens)
            if count and size > (max(room, more) if shared > room // 4 else room):
                return count
        return len(samples)

    def _sizes(self, samples: Sequence[Sample]) -> Iterator[int]:
        """Tokens that go through the model for the first one, two, ... samples, or a few more."""
        total, longest, before = 0, 0, np.empty(0, np.int64)
        for count, sample in enumerate(samples, 1):
            total += len(sample.tokens) - common_length(before, sample.tokens)
            longest, before = max(longest, len(sample.tokens)), sample.tokens
            yield total if self.shared else count * longest

    @contextlib.contextmanager
    def learning(
        self, lora: Lora, samples: Sequence[Sample], dropout: tuple[float, int] | None
    ) -> Iterator[Tensor]:
        """Log-probabilities as [samples, most scored], zero where there are fewer.

        The backward pass belongs inside the block.
        """
        kept = max(self._sizes(samples)) * self.backbone.token_bytes
        recompute = kept > _KEPT_BYTES if self.recompute is None else self.recompute
        trims = self.backbone.device.type == "cpu" and kept > _TRIMMED_BYTES
        with (
            torch.enable_grad(),
            trimming(self.backbone.layers if trims else []),
            self.backbone.wearing(lora, dropout, recompute),
            self.backbone.sharing(self.shared),
        ):
            yield self._score(samples)

    @torch.no_grad()
    def __call__(self, lora: Lora | None, samples: Sequence[Sample]) -> Tensor:
        """The same without gradient."""
        with self.backbone.wearing(lora), self.backbone.sharing(self.shared):
            return self._score(samples)

    def each(self, lora: Lora | None, samples: Sequence[Sample]) -> list[Tensor]:
        """For any number of samples, each one's own, without padding."""
        rows = (row for part in self.passes(samples) for row in self(lora, samples[part]))
        return [row[: len(sample.scored)] for row, sample in zip(rows, samples, strict=True)]

    def remembered(self, frozen: Lora | None, samples: Sequence[Sample]) -> Tensor:
        """Members meet the same rows, so the first one does this work for all.

        Rounding depends on what shares a pass. The key is the whole pass, so that no result depends
        on whether it was found here.
        """
        known = self.backbone.known
        key = (frozen and frozen.checksum, self.shared, self.temperature, *(s.key for s in samples))
        known[key] = known.pop(key) if key in known else self(frozen, samples)
        if len(known) > _KNOWN_PASSES:
            del known[next(iter(known))]
        return known[key]

    def _score(self, samples: Sequence[Sample]) -> Tensor:
        backbone, inputs = self.backbone, [sample.tokens[:-1] for sample in samples]

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(backbone.device)

        if self.shared:
            trie = Trie(inputs, backbone.device)
            features, paths = (
                backbone.packed_features(trie.tokens, trie.positions, trie),
                trie.paths,
            )
        else:
            tokens, mask = padded(inputs), padded([np.ones_like(row) for row in inputs], 0)
            features = backbone.features(tensor(tokens), tensor(mask)).flatten(0, 1)
            paths = list(np.arange(tokens.size).reshape(tokens.shape))
        nodes = np.concatenate([path[s.scored - 1] for path, s in zip(paths, samples, strict=True)])
        targets = np.concatenate([sample.tokens[sample.scored] for sample in samples])
        flat = _Picked.apply(
            rows_of(features, tensor(nodes)),
            tensor(targets),
            backbone,
            self.temperature,
        )
        mask_of_scored = scored_mask(samples, backbone.device)
        return flat.new_zeros(mask_of_scored.shape).masked_scatter(mask_of_scored, flat)


def scored_mask(samples: Sequence[Sample], device: torch.device) -> Tensor:
    lengths = torch.tensor([len(sample.scored) for sample in samples])
    return (torch.arange(int(lengths.max())) < lengths[:, None]).to(device)


class _Picked(torch.autograd.Function):
    """Each log-probability depends on one row of features. So its gradient, one more such row, is
    taken while that chunk's logits exist, and the backward pass only scales it.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, targets: Tensor, backbone: Backbone, temperature: float
    ) -> Tensor:
        values, slopes, wanted = [], [], ctx.needs_input_grad[0]
        rows = max(1, _CHUNK // backbone.vocabulary)
        for chunk, chosen in zip(features.split(rows), targets[:, None].split(rows), strict=True):
            with torch.set_grad_enabled(wanted):
                chunk = chunk.detach().requires_grad_(wanted)
                logits = backbone.logits(chunk)
            logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
            values.append(logprobs.gather(1, chosen)[:, 0])
            if wanted:  # the slope in the logits is (one-hot - probabilities) / temperature
                excess = logprobs.exp_().scatter_(1, chosen, values[-1].expm1()[:, None])
                slopes.append(torch.autograd.grad(logits, chunk, excess)[0] / -temperature)
        if wanted:
            ctx.save_for_backward(torch.cat(slopes))
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (slopes,) = ctx.saved_tensors
        return (gradient[:, None] * slopes).to(slopes.dtype), None, None, None
