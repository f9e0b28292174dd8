"""Log-probabilities of chosen tokens, without the tensor of all logits."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import Ranks
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.heap import trimming
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.trie import Tokens, Trie, common_length, padded, rows_of

_CHUNK = 2**23
"""Logits that exist at one time."""
_KEPT_BYTES = 2**31
"""What a pass may keep for its backward pass, unless the user sets its size."""
_TRIMMED_BYTES = 2**29
_RECOMPUTED_TOKENS, _FEWEST_TOKENS = 4096, 512
_KNOWN_BATCHES = 256
Head = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Sample:
    """A sequence, and the positions of the tokens in it that count. It ends with one of them."""

    tokens: Tokens
    scored: np.ndarray
    restarts: tuple[int, ...] = ()
    """Where further sequences begin, which see nothing of those before them."""

    @classmethod
    def after(cls, prompt: Tokens, response: Tokens) -> Self:
        tokens = np.concatenate([prompt, response]).astype(np.int64)
        return cls(tokens, np.arange(len(prompt), len(tokens)))

    @classmethod
    def masked(cls, tokens: Tokens, mask: np.ndarray) -> Self:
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
        places = np.append(self.scored, self.restarts) if self.restarts else self.scored
        return hashlib.blake2b(self.tokens.tobytes() + b"|" + places.tobytes()).hexdigest()


IDLE = Sample.after(np.zeros(1), np.zeros(1))


@dataclass(eq=False)
class Pass:
    """What the model made of a few samples. A row is a scored token, sample after sample."""

    scorer: "Scorer"
    features: Tensor  # [rows, width]
    targets: Tensor  # [rows]
    mask: Tensor  # [samples, most scored]

    @functools.cached_property
    def logprobs(self) -> Tensor:
        """[rows]"""
        backbone, temperature = self.scorer.backbone, self.scorer.temperature
        head = (backbone.logits, backbone.vocabulary)
        return picked(self.features, self.targets, *head, temperature)

    @property
    def logp(self) -> Tensor:
        return self.spread(self.logprobs)

    def spread(self, rows: Tensor) -> Tensor:
        """[rows, ...] to [samples, most scored, ...], with zeros where there are fewer."""
        mask = self.mask.view(*self.mask.shape, *[1] * (rows.ndim - 1))
        return rows.new_zeros((*self.mask.shape, *rows.shape[1:])).masked_scatter(mask, rows)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split(self.mask.sum(1).tolist())


Reading = Callable[[Pass], Tensor]
"""From a pass to something for each of its rows."""


def _logprobs(scored: Pass) -> Tensor:
    return scored.logprobs


@dataclass(frozen=True)
class Scorer:
    """Runs samples through the model in passes of a size that memory allows.

    Every process is given all the samples, and runs its own part of them.
    """

    backbone: Backbone
    ranks: Ranks
    shared: bool
    temperature: float = 1.0
    unit: int = 1
    """This many samples in a row stay in one pass."""
    samples_per_pass: int | None = None
    recompute: bool | None = None
    """Gradient checkpointing. None is for passes that would otherwise keep too much."""

    def passes(self, samples: Sequence[Sample]) -> list[slice | None]:
        """This process's. None is one that it must make only to lend its shards to the others."""
        spans = self.ranks.spans(len(samples) // self.unit)
        plans = [
            list(self._divide(samples, s.start * self.unit, s.stop * self.unit)) for s in spans
        ]
        own = plans[self.ranks.index]
        idle = max(map(len, plans)) - len(own) if self.backbone.shards else 0
        return [*own, *[None] * idle]

    def _divide(self, samples: Sequence[Sample], start: int, stop: int) -> Iterator[slice]:
        while start < stop:
            count = self.samples_per_pass or self._fitting(samples[start:stop])
            end = min(start + max(self.unit, count // self.unit * self.unit), stop)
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
        total, count, longest, before = 0, 0, 0, np.empty(0, np.int64)
        for sample in samples:
            for tokens in (sequence.tokens for sequence in sample.sequences):
                total += len(tokens) - common_length(before, tokens)
                count, longest, before = count + 1, max(longest, len(tokens)), tokens
            yield total if self.shared else count * longest

    @contextlib.contextmanager
    def learning(
        self, lora: Lora, samples: Sequence[Sample], dropout: tuple[float, int] | None
    ) -> Iterator[Pass]:
        """One pass with gradient. The backward pass belongs inside the block."""
        kept = max(self._sizes(samples)) * self.backbone.token_bytes
        # Without checkpointing, a pass would keep the weights of every layer that it gathered.
        large = kept > _KEPT_BYTES or bool(self.backbone.shards)
        recompute = large if self.recompute is None else self.recompute
        trims = self.backbone.device.type == "cpu" and kept > _TRIMMED_BYTES
        with (
            torch.enable_grad(),
            trimming(self.backbone.layers if trims else []),
            self.backbone.wearing(lora, dropout, recompute),
            self.backbone.sharing(self.shared),
        ):
            yield self._score(samples)

    def reading(self, lora: Lora | None, samples: Sequence[Sample]) -> Iterator[tuple[slice, Pass]]:
        """This process's passes, without gradient."""
        for part in self.passes(samples):
            with torch.no_grad(), self.backbone.wearing(lora), self.backbone.sharing(self.shared):
                scored = self._score(samples[part] if part else [IDLE])
            if part:
                yield part, scored

    @torch.no_grad()
    def each(
        self, lora: Lora | None, samples: Sequence[Sample], read: Reading = _logprobs
    ) -> list[Tensor]:
        """Each sample's rows, whichever process ran it. By default its log-probabilities."""
        passes = self.reading(lora, samples)
        own = [row.clone() for _, scored in passes for row in scored.split(read(scored).cpu())]
        return [row.to(self.backbone.device) for row in self.ranks.joined(own)]

    def remembered(self, frozen: Lora | None, samples: Sequence[Sample]) -> list[Tensor]:
        """Members meet the same rows, so the first one does this work for all.

        Rounding depends on what shares a pass. The key has all that decides this, so that no result
        depends on whether it was found here.
        """
        known = self.backbone.known
        settings = (self.shared, self.temperature, self.ranks.count, self.samples_per_pass)
        key = (frozen and frozen.checksum, *settings, self.recompute, *(s.key for s in samples))
        known[key] = known.pop(key) if key in known else self.each(frozen, samples)
        if len(known) > _KNOWN_BATCHES:
            del known[next(iter(known))]
        return known[key]

    def _score(self, samples: Sequence[Sample]) -> Pass:
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        backbone, inputs = self.backbone, [sequence.tokens[:-1] for sequence in sequences]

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
        nodes = np.concatenate([p[s.scored - 1] for p, s in zip(paths, sequences, strict=True)])
        targets = np.concatenate([sample.tokens[sample.scored] for sample in samples])
        lengths = np.array([len(sample.scored) for sample in samples])
        scored = tensor(np.arange(lengths.max()) < lengths[:, None])
        return Pass(self, rows_of(features, tensor(nodes)), tensor(targets), scored)


def picked(
    features: Tensor, targets: Tensor, head: Head, vocabulary: int, temperature: float = 1.0
) -> Tensor:
    """The log-probability of each target under the softmax of `head`, which is frozen."""
    return _Picked.apply(features, targets, head, vocabulary, temperature)


class _Picked(torch.autograd.Function):
    """Each log-probability depends on one row of features. So its gradient, one more such row, is
    taken while that chunk's logits exist, and the backward pass only scales it.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, targets: Tensor, head: Head, vocabulary: int, temperature: float
    ) -> Tensor:
        values, slopes, wanted = [], [], ctx.needs_input_grad[0]
        rows = max(1, _CHUNK // vocabulary)
        for chunk, chosen in zip(features.split(rows), targets[:, None].split(rows), strict=True):
            with torch.set_grad_enabled(wanted):
                chunk = chunk.detach().requires_grad_(wanted)
                logits = head(chunk)
            logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
            values.append(logprobs.gather(1, chosen)[:, 0])
            if wanted:  # the slope in the logits is (one-hot - probabilities) / temperature
                excess = logprobs.exp_().scatter_(1, chosen, values[-1].expm1()[:, None])
                slopes.append(torch.autograd.grad(logits, chunk, excess)[0] / -temperature)
        if wanted:
            ctx.save_for_backward(torch.cat(slopes))
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        (slopes,) = ctx.saved_tensors
        return (gradient[:, None] * slopes).to(slopes.dtype), None, None, None, None
